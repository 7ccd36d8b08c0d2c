"""The private parts of PyTorch through which the rehearsal watches a rank."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from torchtitan.planning.dry_run.compat import named_arguments, wrapped

_LIBRARIES: list[torch.library.Library] = []  # a registration lasts as long as its library


def operator_named(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def around_kernel(name: str, wrapper: Callable[[Callable[[], Any], dict[str, Any]], Any]) -> None:
    """`wrapper(run, arguments)` replaces the operator's CUDA kernel.

    Unlike a dispatch mode, this reaches into compiled code and custom operators, and changes nothing for the compiler.
    """
    operator = operator_named(name)
    kernel: Any = torch.library.get_kernel(operator, "CUDA")

    def wrapped(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if name.endswith(".Tensor") and not isinstance(args[1], torch.Tensor):  # a number, unwrapped on its way here
            args = args[0], torch.tensor(args[1], dtype=torch.result_type(*args), device="cpu")
        return wrapper(lambda: kernel.call_boxed(keys, *args, **kwargs), named_arguments(operator, args, kwargs))

    _LIBRARIES.append(torch.library.Library(operator.namespace, "IMPL"))
    with warnings.catch_warnings(action="ignore"):
        _LIBRARIES[-1].impl(operator, wrapped, "CUDA", with_keyset=True, allow_override=True)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def work_of(result: Any) -> dist.Work:
    """Returns the `Work` that a collective's caller gets, given what the collective's operator returns."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


@contextlib.contextmanager
def before_waits(note: Callable[[dist.Work], None]) -> Iterator[None]:
    """A fake group's `wait` does nothing, where NCCL's makes the current stream wait."""

    def noting(wait: Callable[..., bool]) -> Callable[..., bool]:
        def noted(work: dist.Work, *args: Any, **kwargs: Any) -> bool:
            note(work)
            return wait(work, *args, **kwargs)

        return noted

    with wrapped(dist.Work, "wait", noting), wrapped(torch._C._distributed_c10d.FakeWork, "wait", noting):
        yield


def skip_autotuning() -> None:
    """Every candidate takes the same time here, so compiling more than one shows nothing."""
    from torch._inductor import config

    config.triton.autotune_pointwise = False


def before_triton_kernels(note: Callable[[tuple[Any, ...]], None]) -> contextlib.AbstractContextManager[Any]:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    run = CachingAutotuner.run

    def noted(kernel: Any, *operands: Any, **options: Any) -> Any:
        note(operands)
        return run(kernel, *operands, **options)

    return mock.patch.object(CachingAutotuner, "run", noted)


@contextlib.contextmanager
def async_tp_warnings() -> Iterator[list[str]]:
    from torch._inductor.fx_passes import micro_pipeline_tp

    said: list[str] = []
    with mock.patch.object(micro_pipeline_tp.log, "warning", lambda text, *args: said.append(text % args)):
        yield said


class _Workspace:
    """Stands in for symmetric memory, so that PyTorch's real pipelines of copies and matmuls run over it."""

    def __init__(self, group: dist.ProcessGroup, size: int) -> None:
        self.rank, self.world_size = group.rank(), group.size()
        self._memory = torch.empty(size, dtype=torch.uint8, device="cuda")

    def get_buffer(self, rank: int, shape: Any, dtype: torch.dtype, storage_offset: int = 0) -> torch.Tensor:
        return self._memory.view(dtype)[storage_offset:][: torch.Size(shape).numel()].view(shape)

    def barrier(self, channel: int = 0) -> None:
        pass


@contextlib.contextmanager
def symmetric_memory() -> Iterator[None]:
    def workspace(group_name: Any, min_size: int) -> _Workspace:
        return _Workspace(dist.distributed_c10d._resolve_process_group(group_name), min_size)

    with (
        mock.patch.object(_symmetric_memory, "get_symm_mem_workspace", workspace),
        mock.patch.object(_symmetric_memory, "_should_use_multimem_all_gather_matmul", lambda *args: False),
    ):
        yield
