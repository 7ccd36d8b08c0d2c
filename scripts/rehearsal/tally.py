"""Counts one steady step's kernel launches, the bytes of their operands, and its collectives."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from scripts.rehearsal import compat
from scripts.rehearsal.record import Work
from torchtitan.planning.dry_run.compat import DispatchMode, named_arguments

# These launch nothing here, since the process group is fake. The argument holds the whole payload.
_COLLECTIVES = {
    "c10d::_allgather_base_": "output_tensor",
    "c10d::_reduce_scatter_base_": "input_tensor",
    "c10d::allreduce_": "tensors",
    "c10d::alltoall_base_": "input",
}
# These touch only as much of their first operand as they have indices, or none of it.
_SPARING = {f"aten::{name}" for name in ("gather", "scatter_", "embedding", "index_select", "zeros_like", "new_zeros")}


def _bytes(*operands: Any) -> int:
    """Each tensor on the device counts once, whether it is read, written or both."""
    tensors = [x for x in tree_leaves(operands) if isinstance(x, Tensor) and x.is_cuda]
    return sum({(x.data_ptr(), x.shape): min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors}.values())


class Tally(DispatchMode):
    def __init__(self, work: dict[str, Work]) -> None:
        super().__init__()
        self._work, self.launches = work, 0  # the stand-in driver reports each launch

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with compat.before_triton_kernels(lambda operands: self._add("compiled kernels", 1, _bytes(operands))), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Tensor) and hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor comes back here as its local tensors
        before, name, kwargs = self.launches, func.name().partition(".")[0], kwargs or {}
        result = func(*args, **kwargs)
        if name in _COLLECTIVES:
            self._add(name, 1, _bytes(named_arguments(func, args, kwargs)[_COLLECTIVES[name]]))
        elif self.launches > before and not name.startswith("c10d::"):
            written = None if name.endswith("_") else result
            self._add(name, self.launches - before, _bytes(args[name in _SPARING :], kwargs, written))
        return result

    def _add(self, name: str, launches: int, size: int) -> None:
        so_far = self._work.get(name, Work(0, 0))
        self._work[name] = Work(so_far.launches + launches, so_far.bytes + size)
