"""Implements `estimate`, which dry-runs one layout, and `plan`, which searches all layouts by formula."""
