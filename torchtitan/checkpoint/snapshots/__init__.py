"""A job's state in host memory, where it outlives the ranks."""
