"""Finds the files that a source names, and tells whether they have changed."""
