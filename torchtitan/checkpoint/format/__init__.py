"""The files of a checkpoint: how they are written, indexed, checked and read."""
