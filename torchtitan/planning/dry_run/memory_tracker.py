"""Follows every storage that operators make, and every byte that collectives send."""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchtitan.formula.footprint import KINDS
from torchtitan.kernels import dispatch, experts
from torchtitan.parallel import context, ordered_sums
from torchtitan.planning.dry_run import compat

HOST = "host"  # the kind of what is offloaded
# Each stands for the name of its group, which other traffic may share.
FSDP, ALL_TO_ALL, OPTIMIZER = "fsdp", "all-to-all", "optimizer"
_BODIES: dict[str, Callable[..., Any]] = context.BODIES | dispatch.BODIES | experts.BODIES | ordered_sums.BODIES
_DEVICE = torch.ops.prim.device.default

# The argument that holds a collective's whole payload, or None for its result; and how often a ring sends that.
_COLLECTIVES: dict[str, tuple[str | None, int]] = {
    "c10d::_allgather_base_": ("output_tensor", 1),
    "c10d::allgather_": ("output_tensors", 1),
    "c10d::_reduce_scatter_base_": ("input_tensor", 1),
    "c10d::allreduce_": ("tensors", 2),
    "c10d::alltoall_base_": ("input", 1),
    "c10d::broadcast_": ("tensors", 1),
    "c10d::send": ("tensors", 1),
    "_c10d_functional::all_gather_into_tensor": (None, 1),
    "_c10d_functional::reduce_scatter_tensor": ("input", 1),
    "_c10d_functional::all_reduce": ("input", 2),
    "_c10d_functional::all_to_all_single": ("input", 1),
}
# The kind of memory that an operator's arguments are known to be.
_ARGUMENT_KINDS = {
    "fsdp::all_gather_copy_in": {"all_gather_inputs": "buffers", "all_gather_output": "buffers"},
    "fsdp::chunk_cat": {"tensors": "gradients", "out": "buffers"},
    "c10d::_allgather_base_": {"output_tensor": "buffers"},
    "c10d::_reduce_scatter_base_": {"input_tensor": "buffers", "output_tensor": "gradients"},
    "c10d::recv_": {"tensors": "buffers"},
}


@dataclass(slots=True)
class _Allocation:
    size: int = 0
    kind: str = "activations"  # until its use says otherwise


class MemoryTracker(compat.DispatchMode):
    """A storage's kind may become known long after it was made, so the peak is found afterwards, from a log."""

    def __init__(self, gloo: bool) -> None:
        super().__init__()
        self._gloo = gloo
        self.sent: Counter[str] = Counter()  # bytes, by the name of the group
        self._live: dict[int, _Allocation] = {}
        self._log: list[tuple[_Allocation, int]] = []
        self._paused = self._exchanging = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with (
            compat.wrapped(torch.UntypedStorage, "resize_", self._noting_resize),
            compat.around_shape_inference(self._unwatched),
            self,
        ):
            yield

    def in_exchange(self, run: Callable[..., None]) -> Callable[..., None]:
        """Wraps `run` so that all its new memory counts as buffers, and all its traffic as the optimizer's."""

        def exchanging(*args: Any) -> None:
            self._exchanging = True
            run(*args)
            self._exchanging = False

        return exchanging

    def label(self, tensors: Any, kind: str) -> None:
        for tensor in _tensors_in(tensors):
            block = self._note(tensor.untyped_storage())
            # FSDP gathers float32 shards straight from the parameters, which stay parameters.
            if block.kind == "activations" or kind == HOST:
                block.kind = kind

    def peak(self) -> dict[str, int]:
        """Returns the bytes of each kind when their sum is highest, and the most that was ever in host memory."""
        held = dict.fromkeys((*KINDS, HOST), 0)
        best, total, highest, on_host = dict(held), 0, 0, 0
        for block, change in self._log:
            held[block.kind] += change
            if block.kind == HOST:
                on_host = max(on_host, held[HOST])
            elif (total := total + change) > highest:
                best, highest = dict(held), total
        return best | {HOST: on_host}

    def persistent_bytes(self) -> int:
        """Counts the bytes that outlive the step."""
        return sum(block.size for block in self._live.values())

    def temporary_allocations(self) -> list[tuple[int, int]]:
        """Lists each change of an allocation that does not outlive the step, as its identity and its new size."""
        return [(id(block), max(0, change)) for block, change in self._log if not block.size]

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:  # half of all calls
            return compat.device_of(args[0])
        if any(issubclass(kind, Tensor) and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor comes back here as its local tensors
        kwargs = kwargs or {}
        name = func.name()
        if name in ("aten::_local_scalar_dense", "aten::item"):
            # No value here means anything. With these, no step is skipped and every pipeline stage knows its shapes.
            if args[0].dtype == torch.bool:
                return False
            return 1.0 if args[0].is_floating_point() else 1
        if name == "_c10d_functional::wait_tensor":
            return args[0]  # as the real one does; the fake one makes a copy
        if name in _BODIES:
            with self:
                return _BODIES[name](*args, **kwargs)
        result = func(*args, **kwargs)
        if self._paused or func.is_view:
            return result
        for tensor in _tensors_in(result):
            if not tensor.is_meta:
                self._note(tensor.untyped_storage())
        if name in _ARGUMENT_KINDS or name in _COLLECTIVES:
            arguments = compat.named_arguments(func, args, kwargs)
            if name in _COLLECTIVES:
                self._count(name, arguments, result)
            for argument, kind in _ARGUMENT_KINDS.get(name, {}).items():
                self.label(arguments[argument], kind)
        return result

    def _count(self, name: str, arguments: dict[str, Any], result: Any) -> None:
        argument, rounds = _COLLECTIVES[name]
        tensors = list(_tensors_in(arguments[argument] if argument else result))
        payload, group = sum(tensor.nbytes for tensor in tensors), compat.group_of(arguments)
        if tensors[0].dim() == 0:  # the loss and the gradient norm, which belong to no one dimension
            return
        # FSDP may share its group with context parallelism, but only FSDP fills a buffer before the call.
        is_fsdp = name.endswith("_base_") and self._note(tensors[0].untyped_storage()).kind == "buffers"
        share = 1 if name == "c10d::send" else (group.size() - 1) / group.size()
        sender = FSDP if is_fsdp else group.group_name
        if "alltoall" in name:
            sender = ALL_TO_ALL
        self.sent[OPTIMIZER if self._exchanging else sender] += int(rounds * share * payload)
        if self._gloo and ("gather" in name or "scatter" in name):  # it works on a copy of the whole payload
            copy = _Allocation(kind="buffers")
            self._log += [(copy, payload), (copy, -payload)]

    def _note(self, storage: torch.UntypedStorage) -> _Allocation:
        key = compat.storage_key(storage)
        if (block := self._live.get(key)) is None:
            block = self._live[key] = _Allocation(kind="buffers") if self._exchanging else _Allocation()
            weakref.finalize(storage, self._free, key).atexit = False
        if change := storage.nbytes() - block.size:
            block.size += change
            self._log.append((block, change))
        return block

    def _free(self, key: int) -> None:
        block = self._live.pop(key)
        self._log.append((block, -block.size))
        block.size = 0

    def _noting_resize(self, resize: Callable[..., Any]) -> Callable[..., Any]:
        """Watches `resize_`, by which FSDP frees and refills its gathered weights past the dispatcher."""

        def noted(storage: torch.UntypedStorage, size: int) -> Any:
            result = resize(storage, size)
            self._note(storage).kind = "buffers"
            return result

        return noted

    def _unwatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def paused(*args: Any, **kwargs: Any) -> Any:
            before, self._paused = self._paused, True
            try:
                return function(*args, **kwargs)
            finally:
                self._paused = before

        return paused


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
