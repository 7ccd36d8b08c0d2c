"""The trainer as a library. Import these names from `torchtitan` itself."""
