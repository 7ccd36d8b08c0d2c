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
from torchtitan.models.description import ModelDescription
from torchtitan.parallel import compat
from torchtitan.parallel.accumulation import LocalBatch, Runner, RunnerWrapper
from torchtitan.parallel.parts import blocks_of, module_at, self_contained, sparse_layers, substitute_weights
from torchtitan.runtime.shards import local


def apply_fsdp(
    model: nn.Module,
    description: ModelDescription,
    mesh: DeviceMesh,
    dtype: torch.dtype,
    reshard: bool,
    offload: bool = False,
    expert_mesh: DeviceMesh | None = None,
    bitwise: bool = False,
) -> None:
    """Under expert parallelism, `expert_mesh` has the ranks that hold the same experts."""
    reduce_dtype = torch.float64 if bitwise else torch.float32
    # Casting a block's inputs would round the RoPE angles too.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=reduce_dtype, cast_forward_inputs=False)
    place = CPUOffloadPolicy(pin_memory=mesh.device_type == "cuda") if offload else OffloadPolicy()

    sparse = sparse_layers(model, description)
    stacked = {weight for moe in sparse.values() for weight in moe.experts.parameters()}

    def shard(module: nn.Module, reshard: bool, mesh: DeviceMesh = mesh) -> None:
        options: dict[str, Any] = {"mp_policy": policy, "offload_policy": place, "reshard_after_forward": reshard}
        if stacked:
            options["shard_placement_fn"] = lambda each: _even_shards(each, mesh, bitwise) if each in stacked else None
        fully_shard(module, mesh=mesh, **options)
        assert isinstance(module, FSDPModule)
        # The loss is already divided by the step's token count, so gradients are summed, not averaged.
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)

    embedding, head = module_at(model, description.embedding.module), module_at(model, description.head.module)
    ends = self_contained(model, [embedding, head])
    if embedding in ends:
        shard(embedding, reshard)
    for layer, block in blocks_of(model, description).items():
        if expert_mesh is not None and layer in sparse:
            shard(sparse[layer].experts, reshard, expert_mesh)
            _run_inside(sparse[layer].experts, block)
        shard(block, reshard)
        if expert_mesh is not None and layer in sparse and expert_mesh.size(expert_mesh.ndim - 1) > 1:
            compat.overlap_two_reductions(block)
    if head in ends:
        shard(head, reshard=False)  # its backward comes next
    shard(model, reshard=False)
    if mesh.device_type == "cuda":
        prefetch_in_order(model, description)
        if head is not None:
            _keep_last_block(blocks_of(model, description).values())
    else:
        _end_prefetch_with_backward(model, description)


def _run_inside(experts: nn.Module, block: nn.Module) -> None:
    """Calls the experts' module around the whole block, so that its FSDP hooks lie outside what is compiled."""
    wrap_forward(block, lambda forward: functools.partial(experts, forward))


def _even_shards(experts: Tensor, mesh: DeviceMesh, whole_rows: bool) -> Shard:
    """Shards the first dimension that divides evenly. FSDP would pad the experts up to one for each rank.

    The bitwise mode needs `whole_rows` for the gradient norm.
    """
    sizes = local(experts).shape[: -1 if whole_rows else None]
    return Shard(next((dim for dim, size in enumerate(sizes) if size % mesh.size(mesh.ndim - 1) == 0), 0))


def prefetch_in_order(model: nn.Module, description: ModelDescription) -> None:
    """Makes each part start the next one's gather. By itself, forward does so only if the host is ahead."""
    embedding, head = module_at(model, description.embedding.module), module_at(model, description.head.module)
    parts = [embedding, *blocks_of(model, description).values(), head]
    sharded: list[Any] = [part for part in parts if isinstance(part, FSDPModule)]
    units = {part: [module for module in part.modules() if isinstance(module, FSDPModule)] for part in sharded}
    for part, following in itertools.pairwise(sharded):
        part.set_modules_to_forward_prefetch(units[following])
        if len(units[part]) > 1:  # by itself, backward looks only one unit ahead, and a block's experts are another
            following.set_modules_to_backward_prefetch(units[part])
    _end_prefetch_with_backward(model, description)


def _end_prefetch_with_backward(model: nn.Module, description: ModelDescription) -> None:
    """Keeps the lowest part that has a backward pass from gathering the frozen part below it."""
    if not description.forward_only_units:
        return
    blocks = blocks_of(model, description)
    parts = [block for layer, block in blocks.items() if layer not in description.forward_only_layers]
    parts += [module_at(model, description.head.module), model]
    lowest = next(part for part in parts if isinstance(part, FSDPModule))
    units: list[Any] = [lowest] if lowest is model else [m for m in lowest.modules() if isinstance(m, FSDPModule)]
    for unit in units:  # an empty list would stand for FSDP's own choice
        unit.set_modules_to_backward_prefetch(units)


def _keep_last_block(blocks: Iterable[nn.Module]) -> None:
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
def reducing_at_once(stage: nn.Module, all_reduce: bool) -> Iterator[None]:
    """Reduce-scatters during one microbatch's backward pass, which a pipeline schedule would put off to its end."""
    assert isinstance(stage, FSDPModule)
    FSDPModule.set_requires_gradient_sync(stage, True)
    stage.set_requires_all_reduce(all_reduce)
    with _ignoring(["set_requires_gradient_sync"], [stage]):
        yield
    compat.reduce_pending_gradients(stage)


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


def apply_mixed_precision(dtype: torch.dtype, model: nn.Module, description: ModelDescription) -> None:
    """Gives one rank mixed precision that rounds as FSDP does, without the copies that FSDP makes of a single shard.

    Each part casts its weights when it runs, so that backward widens their gradients as soon as it has them.
    """
    ends = [module_at(model, description.embedding.module), module_at(model, description.head.module)]
    remaining = set(model.parameters())
    for part in (*blocks_of(model, description).values(), *self_contained(model, ends), model):
        own = remaining.intersection(part.parameters())
        substitute_weights(part, own.__contains__, lambda weight: weight.to(dtype))
        remaining -= own
