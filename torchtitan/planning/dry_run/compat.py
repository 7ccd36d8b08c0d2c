"""Wraps the private parts of PyTorch on which a dry run rests."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._python_dispatch import TorchDispatchMode

DispatchMode = TorchDispatchMode


@contextlib.contextmanager
def fake_process_group(rank: int, ranks: int) -> Iterator[None]:
    """Joins a process group whose collectives return at once, and move nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def fake_tensors() -> contextlib.AbstractContextManager[Any]:
    return FakeTensorMode(allow_non_fake_inputs=True)


def device_of(fake: Any) -> torch.device:
    return torch.device("meta") if fake.fake_mode.in_kernel_invocation else fake.fake_device


def storage_key(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(operator._schema.arguments, args, strict=False)} | kwargs


def group_of(arguments: dict[str, Any]) -> dist.ProcessGroup:
    """Returns the process group among a collective operator's arguments."""
    group = arguments.get("process_group", arguments.get("group_name"))
    if isinstance(group, str):
        return dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    return group if isinstance(group, dist.ProcessGroup) else dist.ProcessGroup.unbox(group)  # type: ignore[arg-type]


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[[Any], Any]) -> Iterator[None]:
    original, own = getattr(owner, name), name in vars(owner)
    setattr(owner, name, wrapper(original))
    try:
        yield
    finally:
        setattr(owner, name, original) if own else delattr(owner, name)


def around_shape_inference(wrapper: Callable[[Any], Any]) -> contextlib.AbstractContextManager[None]:
    """Wraps DTensor's shape inference, which runs an operator on fake tensors of the whole, unsharded size."""
    return wrapped(ShardingPropagator, "_propagate_tensor_meta_non_cached", wrapper)
