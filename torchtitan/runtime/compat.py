"""The runtime's calls into PyTorch that are private or depend on its version."""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def flatten_mesh(mesh: DeviceMesh, name: str) -> DeviceMesh:
    return mesh._flatten(name)


def join_meshes(*meshes: DeviceMesh) -> DeviceMesh:
    return DeviceMesh._concatenate(list(meshes))


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # public since 2.14
    setter(timeout, group)


def clone_store(store: dist.Store) -> dist.Store:
    """Opens another connection. Each serves one call at a time, and the first may be blocked in a wait."""
    return store.clone()  # type: ignore[attr-defined]


def lend_store(rendezvous: Any, store: dist.TCPStore) -> None:
    """Keeps torchrun's rendezvous from opening a second store, whose address it never tells a node that joins later."""
    from torch.distributed.elastic.rendezvous import RendezvousStoreInfo

    rendezvous._bootstrap_store_info = RendezvousStoreInfo(store.host, store.port)
    rendezvous._shared_tcp_store_server = store


def cpu_bfloat16_unit() -> str | None:
    if torch.cpu._is_amx_tile_supported():
        return "amx"
    return "avx512" if torch.cpu._is_avx512_bf16_supported() else None


def cpu_has_bfloat16() -> bool:
    return cpu_bfloat16_unit() is not None


def fill_new_tensors(enabled: bool) -> None:
    """Says whether deterministic algorithms fill uninitialised memory."""
    torch.utils.deterministic.fill_uninitialized_memory = enabled  # type: ignore[attr-defined]


def cpu_overloads(names: Sequence[str]) -> Iterator[Any]:
    """Yields the overloads of those ATen operators that have a CPU kernel of their own. The others call these."""
    for packet in (getattr(torch.ops.aten, name) for name in names):
        for operator in (getattr(packet, overload) for overload in packet.overloads()):
            name = operator.name()
            if torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU"):
                yield operator


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether it has a shape and no values, as in a dry run."""
    return isinstance(tensor, torch._subclasses.FakeTensor)


def set_own_threads(count: int) -> None:
    """Sets the threads of this thread's operators. `torch.set_num_threads` also drops oneDNN's cached kernels."""
    for setter in _thread_setters():
        setter(count)


@functools.cache
def _thread_setters() -> list[Callable[[int], Any]]:
    library = ctypes.PyDLL(torch._C.__file__)
    names = ["omp_set_num_threads", *(["MKL_Set_Num_Threads_Local"] if torch.backends.mkl.is_available() else [])]
    if all(hasattr(library, name) for name in names):
        return [getattr(library, name) for name in names]
    return [torch.set_num_threads]


def seed_dtensor_generator(seed: int, mesh: DeviceMesh) -> None:
    """Seeds DTensor, which would otherwise broadcast rank 0's seed to all ranks, across pipeline stages."""
    from torch.distributed.tensor import _random

    if mesh.device_type != "cpu":  # it keeps no generator of its own for a CPU
        _random.manual_seed(seed, mesh)


def schedule_from_csv(stages: list[Any], path: str, **options: Any) -> Any:
    from torch.distributed.pipelining.schedules import _PipelineScheduleRuntime

    schedule = _PipelineScheduleRuntime(stages, **options)
    schedule._load_csv(path)
    return schedule


def enable_async_tensor_parallel(group: dist.ProcessGroup) -> None:
    import torch._inductor.config
    from torch.distributed import _symmetric_memory

    torch._inductor.config._micro_pipeline_tp = True
    # PyTorch warns that the call is needless, yet up to 2.14 its compiler pass fuses nothing without it.
    with contextlib.suppress(AttributeError), warnings.catch_warnings(action="ignore", category=FutureWarning):
        _symmetric_memory.enable_symm_mem_for_group(group.group_name)


def foreach_norm(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list(torch._foreach_norm(tensors))


def record_cuda_memory_history() -> None:
    torch.cuda.memory._record_memory_history(max_entries=100_000)


def cuda_memory_snapshot() -> Any:
    return torch.cuda.memory._snapshot()
