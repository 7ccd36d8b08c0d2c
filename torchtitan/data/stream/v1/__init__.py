"""The reader of streams that checkpoints of version 1 were saved with. It serves only runs that resume from one."""
