"""Conversations as data: the forms of their records, and their packing into sequences."""
