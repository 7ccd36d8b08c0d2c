"""What all readers and writers of local and remote files share. Nothing here imports torch."""
