"""Starts a node's ranks, and starts them again after a failure."""
