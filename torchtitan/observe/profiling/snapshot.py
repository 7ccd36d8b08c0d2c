"""A CPU's allocations during one step, in the format of CUDA's snapshots, so that the same viewer opens them.

The profiler misses what other threads free, as gloo's do, and PyTorch's own converter fails once such an address is
used again. Here a block also ends when another takes its place.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from torchtitan.observe.profiling.compat import MemoryEvent

# A CPU's allocator has no segments. Addresses this close are drawn as one.
SEGMENT_GAP = 1 << 20


def cpu_snapshot(events: Sequence[MemoryEvent]) -> dict[str, Any]:
    older = _older_tensors(events)
    live = _LiveBlocks()
    for block in older:
        live.add(block)

    frames = cache(_frames)  # so that the pickle holds each stack once
    trace: list[dict[str, Any]] = []

    def record(action: str, block: MemoryEvent) -> None:
        trace.append(
            {"action": action, "addr": block.address, "size": block.size, "stream": 0, "frames": frames(block.stack)}
        )

    for event in events:
        if event.kind == "use":
            continue
        for block in live.add(event) if event.kind == "alloc" else live.remove(event.address):
            record("free_requested", block)
            record("free_completed", block)
        if event.kind == "alloc":
            record("alloc", event)

    spans = _spans([*older, *(event for event in events if event.kind == "alloc")])
    return {"device_traces": [trace], "segments": [_segment(*span, live.within(*span)) for span in spans]}


class _LiveBlocks:
    """Blocks that do not overlap, by address."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._blocks: dict[int, MemoryEvent] = {}

    def within(self, start: int, end: int) -> list[MemoryEvent]:
        first, last = max(bisect_left(self._starts, start) - 1, 0), bisect_left(self._starts, end)
        near = (self._blocks[address] for address in self._starts[first:last])
        return [block for block in near if block.end > start]

    def add(self, block: MemoryEvent) -> list[MemoryEvent]:
        """Returns the blocks that were in its way."""
        displaced = self.within(block.address, block.end)
        for other in displaced:
            self.remove(other.address)
        insort(self._starts, block.address)
        self._blocks[block.address] = block
        return displaced

    def remove(self, address: int) -> list[MemoryEvent]:
        if address not in self._blocks:
            return []
        del self._starts[bisect_left(self._starts, address)]
        return [self._blocks.pop(address)]


def _older_tensors(events: Iterable[MemoryEvent]) -> list[MemoryEvent]:
    """Finds the tensors that the step used but did not allocate, such as weights, at their largest view's size."""
    allocated = set()
    sizes: dict[int, int] = {}
    for event in events:
        if event.kind == "alloc":
            allocated.add(event.address)
        elif event.kind == "use" and event.address not in allocated:
            sizes[event.address] = max(event.size, sizes.get(event.address, 0))
    return [MemoryEvent("alloc", address, size) for address, size in sizes.items()]


def _spans(blocks: Iterable[MemoryEvent]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for start, end in sorted({(block.address, block.end) for block in blocks}):
        if spans and start <= spans[-1][1] + SEGMENT_GAP:
            spans[-1] = spans[-1][0], max(spans[-1][1], end)
        else:
            spans.append((start, end))
    return spans


def _segment(start: int, end: int, live: list[MemoryEvent]) -> dict[str, Any]:
    def piece(state: str, size: int, stack: tuple[str, ...] = ()) -> dict[str, Any]:
        return {"state": state, "size": size, "requested_size": size, "frames": _frames(stack)}

    pieces, reached = [], start
    for block in live:
        pieces += [piece("inactive", block.address - reached), piece("active_allocated", block.size, block.stack)]
        reached = block.end
    pieces.append(piece("inactive", end - reached))
    return {
        "device": 0,
        "stream": 0,
        "address": start,
        "total_size": end - start,
        "allocated_size": sum(block.size for block in live),
        "blocks": [piece for piece in pieces if piece["size"]],
    }


def _frames(stack: tuple[str, ...]) -> list[dict[str, Any]]:
    return [{"filename": "", "line": 0, "name": operator} for operator in stack]
