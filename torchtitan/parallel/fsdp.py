"""FSDP2, which also serves HSDP, DDP (one shard) and their mixed precision, so that layouts round alike."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from torchtitan.kernels.wrappable import wrap_forward
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel import compat
from torchtitan.parallel.accumulation import LocalBatch, Runner, RunnerWrapper
from torchtitan.parallel.parts import blocks_of, child, sparse_layers, substitute_weights
from torchtitan.runtime.shards import local


def apply_fsdp(
    model: nn.Module,
    plan: ShardingPlan,
    mesh: DeviceMesh,
    dtype: torch.dtype,
    reshard: bool,
    offload: bool = False,
    expert_mesh: DeviceMesh | None = None,
) -> None:
    """Under expert parallelism, `expert_mesh` has the ranks that hold the same experts."""
    # Casting a block's inputs would round the RoPE angles too.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    place = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()

    sparse = sparse_layers(model, plan)
    stacked = {weight for moe in sparse.values() for weight in moe.experts.parameters()}

    def shard(module: nn.Module, reshard: bool, mesh: DeviceMesh = mesh) -> None:
        options: dict[str, Any] = {"mp_policy": policy, "offload_policy": place, "reshard_after_forward": reshard}
        if stacked:
            options["shard_placement_fn"] = lambda weight: _even_shards(weight, mesh) if weight in stacked else None
        fully_shard(module, mesh=mesh, **options)
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the step's token count, so gradients are summed, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    embedding, head = child(model, plan.embedding), child(model, plan.head)
    # A tied embedding matrix stays with the root, since one parameter can be in only one group.
    tied = embedding is not None and head is not None and embedding.weight is head.weight
    if embedding is not None and not tied:
        shard(embedding, reshard)
    for layer, block in blocks_of(model, plan).items():
        if expert_mesh is not None and layer in sparse:
            shard(sparse[layer].experts, reshard, expert_mesh)
            wrap_forward(block, functools.partial(functools.partial, sparse[layer].experts))
        shard(block, reshard)
        if expert_mesh is not None and layer in sparse and expert_mesh.size(expert_mesh.ndim - 1) > 1:
            compat.overlap_two_reductions(block)
    if head is not None and not tied:
        shard(head, reshard=False)  # its backward comes next
    shard(model, reshard=False)
    if mesh.device_type == "cuda":
        prefetch_in_order([embedding, *blocks_of(model, plan).values(), head])
        if head is not None:
            keep_last_block(blocks_of(model, plan).values())


def _even_shards(experts: Tensor, mesh: DeviceMesh) -> Shard:
    """Shards the first dimension that divides evenly. FSDP would pad the experts up to one for each rank."""
    sizes = local(experts).shape
    return Shard(next((dim for dim, size in enumerate(sizes) if size % mesh.size(mesh.ndim - 1) == 0), 0))


def prefetch_in_order(parts: list[nn.Module | None]) -> None:
    """Makes each part start the next one's gather. By itself, forward does so only if the host is ahead."""
    sharded: list[Any] = [part for part in parts if isinstance(part, FSDPModule)]
    units = {part: [module for module in part.modules() if isinstance(module, FSDPModule)] for part in sharded}
    for part, following in itertools.pairwise(sharded):
        part.set_modules_to_forward_prefetch(units[following])
        if len(units[part]) > 1:  # by itself, backward looks only one unit ahead, and a block's experts are another
            following.set_modules_to_backward_prefetch(units[part])


def keep_last_block(blocks: Iterable[nn.Module]) -> None:
    """Keeps the last block gathered for backward, since no compute would hide a second gather of it."""
    for block in list(blocks)[-1:]:
        assert isinstance(block, FSDPModule)
        block.set_reshard_after_forward(False)


class KeepingUnsharded(RunnerWrapper):
    """Keeps the weights gathered until a step's last accumulation step. With `gradients`, only that one reduces."""

    def __init__(self, inner: Runner, stages: list[nn.Module], gradients: bool) -> None:
        super().__init__(inner)
        self._gradients = gradients
        self._modules = [module for stage in stages for module in stage.modules() if isinstance(module, FSDPModule)]
        # A pipeline schedule ends each accumulation step with these calls to FSDP, as if it were the last.
        self._endings = ["reshard", "set_reshard_after_backward"]
        if gradients:
            self._endings.append("set_requires_gradient_sync")

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        for module in self._modules:
            module.set_reshard_after_backward(last, recurse=False)
            module.set_requires_gradient_sync(last or not self._gradients, recurse=False)
        with _ignoring([] if last else self._endings, self._modules):
            return super().run(batch, scale, last, fields)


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


def apply_mixed_precision(dtype: torch.dtype, model: nn.Module, plan: ShardingPlan) -> None:
    """Each part casts its weights when it runs, so that backward widens their gradients as soon as it has them."""
    ends = [child(model, plan.embedding), child(model, plan.head)]
    tied = ends[0].weight is ends[1].weight  # then both read one copy, which the root makes
    remaining = set(model.parameters())
    for part in (*blocks_of(model, plan).values(), *([] if tied else ends), model):
        own = remaining.intersection(part.parameters())
        substitute_weights(part, own.__contains__, lambda weight: weight.to(dtype))
        remaining -= own
