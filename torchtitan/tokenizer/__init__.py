"""Loads, trains and exports tokenizers, finds tokens by their text, and decodes tokens one at a time."""
