"""Resolves a configuration for a number of ranks, with its checks and notes. It imports no torch."""
