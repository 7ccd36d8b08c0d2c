"""Locations, and what all readers and writers of files share. No torch here."""
