"""Text on the hub, at URLs and from plugins.

`discovery.py` gets each source's `Listing` of files, from `hub.py`, `urls.py` or a checkpoint, and `text.py` opens
those files. `iterables.py` reads what has no files that we can list.
"""
