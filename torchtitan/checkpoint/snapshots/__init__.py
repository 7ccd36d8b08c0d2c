"""Snapshots are saves to host memory, where a job's state outlives its ranks."""
