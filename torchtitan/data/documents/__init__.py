"""Reads the documents of text files. `reader.py` is the way in, and calls a module for each kind of file.

Each of those yields the text of every record, and an empty text for a record that has none, so that it can be counted.
"""
