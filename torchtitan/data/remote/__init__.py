"""Text at URLs and on the hub: which files there are, and their bytes."""
