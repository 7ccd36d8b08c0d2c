"""Token files, and the cache that turns text into them."""
