"""FSDP2, which also serves HSDP, DDP (one shard) and mixed precision, so that all layouts round alike."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.accumulation import LocalBatch, Runner, RunnerWrapper
from torchtitan.parallel.parts import blocks_of, child


def apply_fsdp(
    model: nn.Module, plan: ShardingPlan, mesh: DeviceMesh, dtype: torch.dtype, reshard: bool, offload: bool = False
) -> None:
    # Casting a block's inputs would round the RoPE angles too.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    place = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()

    def shard(module: nn.Module, reshard: bool) -> None:
        fully_shard(module, mesh=mesh, mp_policy=policy, offload_policy=place, reshard_after_forward=reshard)
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the step's token count, so gradients are summed, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    embedding, head = child(model, plan.embedding), child(model, plan.head)
    # A tied embedding matrix stays with the root, since one parameter can be in only one group.
    tied = embedding is not None and head is not None and embedding.weight is head.weight
    if embedding is not None and not tied:
        shard(embedding, reshard)
    for block in blocks_of(model, plan).values():
        shard(block, reshard)
    if head is not None and not tied:
        shard(head, reshard=False)  # its backward comes next
    shard(model, reshard=False)
    if mesh.device_type == "cuda":
        prefetch_in_order([embedding, *blocks_of(model, plan).values(), head])


def prefetch_in_order(parts: list[nn.Module | None]) -> None:
    """Each part starts the next one's gather. Backward does so by itself; forward only if the host is ahead."""
    sharded: list[Any] = [part for part in parts if isinstance(part, FSDPModule)]
    for part, following in itertools.pairwise(sharded):
        part.set_modules_to_forward_prefetch([following])


class KeepingUnsharded(RunnerWrapper):
    """The weights stay gathered until a step's last accumulation step. With `gradients`, only that one reduces."""

    def __init__(self, inner: Runner, stages: list[nn.Module], gradients: bool) -> None:
        super().__init__(inner)
        self._gradients = gradients
        self._modules = [module for stage in stages for module in stage.modules() if isinstance(module, FSDPModule)]
        # A pipeline schedule ends each accumulation step with these calls to FSDP, as if it were the last.
        self._endings = ["reshard", "set_reshard_after_backward", *["set_requires_gradient_sync"] * gradients]

    def run(self, batch: LocalBatch, scale: float, last: bool) -> Tensor:
        for module in self._modules:
            module.set_reshard_after_backward(last, recurse=False)
            module.set_requires_gradient_sync(last or not self._gradients, recurse=False)
        with _ignoring([] if last else self._endings, self._modules):
            return super().run(batch, scale, last)


@contextlib.contextmanager
def _ignoring(methods: list[str], modules: list[Any]) -> Iterator[None]:
    pairs = list(itertools.product(modules, methods))
    for module, method in pairs:
        setattr(module, method, lambda *args, **kwargs: None)
    try:
        yield
    finally:
        for module, method in pairs:
            delattr(module, method)
