"""How many tokens' logits the chunked loss holds at once. No torch here, since the planner asks too."""

# Logits held at once. A GPU needs large matmuls to stay busy; a CPU gains from staying in its cache.
_CHUNK_ELEMENTS = {"cpu": 2**21, "cuda": 2**28}
# Each chunk rereads the whole weight and its gradient, so very few rows would be bound by memory traffic.
_MIN_CHUNK_ROWS = 256


def chunk_rows(vocab: int, device_type: str) -> int:
    return max(_MIN_CHUNK_ROWS, _CHUNK_ELEMENTS.get(device_type, 0) // vocab // 64 * 64)
