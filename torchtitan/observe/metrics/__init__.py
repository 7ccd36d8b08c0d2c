"""Measures steps, and writes the results to the console, files and services."""
