"""Datasets that are read in order, from the hub, from URLs or from a plugin."""
