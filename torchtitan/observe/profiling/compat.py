"""The private parts of PyTorch that the profiler reads."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from torch._C._profiler import _EventType, _TensorMetadata


@contextlib.contextmanager
def plotting_memory_budgets(folder: str) -> Iterator[None]:
    """Has the partitioner draw its plots. The cache is off, since it would skip the partitioner."""
    from torch._functorch import config

    options = {"visualize_memory_budget_pareto": True, "memory_budget_pareto_dir": folder}
    log = logging.getLogger("torch._functorch.partitioners")
    with config.patch(options | {"enable_autograd_cache": False}), contextlib.ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)  # it would announce the file in `folder`
        yield


class MemoryEvent(NamedTuple):
    """The allocation, freeing or use of a block. The stack has the innermost operator first."""

    kind: Literal["alloc", "free", "use"]
    address: int
    size: int
    stack: tuple[str, ...] = ()

    @property
    def end(self) -> int:
        return self.address + self.size


def memory_events(profile: Any) -> list[MemoryEvent]:
    """Returns the events, in order of time, of a profile that was taken with shapes and memory."""
    timed: list[tuple[int, MemoryEvent]] = []
    roots = profile.profiler.kineto_results.experimental_event_tree()
    pending: list[tuple[Any, tuple[str, ...]]] = [(root, ()) for root in reversed(roots)]
    while pending:
        node, stack = pending.pop()
        if node.tag == _EventType.Allocation:
            address, change = node.extra_fields.ptr, node.extra_fields.alloc_size
            event = MemoryEvent("alloc" if change > 0 else "free", address, abs(change), stack)
            timed.append((node.start_time_ns, event))
        elif node.tag == _EventType.TorchOp:
            timed += [(node.start_time_ns, use) for use in _uses(node.extra_fields.inputs)]
            stack = (node.name, *stack)
        pending += [(child, stack) for child in reversed(node.children)]
    return [event for _, event in sorted(timed, key=lambda pair: pair[0])]


def _uses(inputs: list[Any]) -> Iterator[MemoryEvent]:
    for given in inputs:
        if isinstance(given, list):
            yield from _uses(given)
        elif isinstance(given, _TensorMetadata) and given.storage_data_ptr and all(given.sizes):
            last = sum((size - 1) * stride for size, stride in zip(given.sizes, given.strides, strict=False))
            yield MemoryEvent("use", given.storage_data_ptr, (last + 1) * given.dtype.itemsize)
