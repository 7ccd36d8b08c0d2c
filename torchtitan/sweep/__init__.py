"""Sweeps: the trials of a grid, their checks and folders, and running them in turn."""
