"""Loads tokenizers, exports them, and decodes tokens one at a time."""
