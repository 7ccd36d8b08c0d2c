"""What a rank runs on: its machine and device, the other ranks and their meshes, seeds, signals and its launcher."""
