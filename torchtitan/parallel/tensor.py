"""Tensor parallelism, with sequence parallelism and a split vocabulary.

Between sublayers each rank holds a slice of the sequence. A split sublayer gathers the sequence, computes with its
share of the weights, and reduce-scatters the sum. Parameters are DTensors, for FSDP and checkpoints; the model
computes on their local tensors, so that every kernel runs as on one device.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from torchtitan.config.schema import ParallelismConfig
from torchtitan.kernels.dropout import Dropout, dropouts_of
from torchtitan.kernels.loss import VocabShard
from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.models.description import ModelDescription
from torchtitan.models.layers.head import Head
from torchtitan.models.layers.mlp import MoE
from torchtitan.models.layers.norm import split_projection_norms
from torchtitan.models.specs.decoder import StageUnit
from torchtitan.parallel import ordered_sums
from torchtitan.parallel.async_tp import all_reduce, overlap_sublayer
from torchtitan.parallel.parts import blocks_of, module_at, substitute_weights, units_of
from torchtitan.runtime.shards import chunk_range

_SEQUENCE = Shard(1)


def is_split(unit: StageUnit, settings: ParallelismConfig) -> bool:
    """Returns whether the job divides the unit's weights. It may choose that for each layer's mixer and MLP."""
    if unit.layer is None:
        return True
    chosen = settings.tensor_parallel_attention_layers if unit.kind == "mixer" else settings.tensor_parallel_mlp_layers
    return chosen is None or unit.layer in chosen


def sharded_dim(
    name: str, description: ModelDescription, settings: ParallelismConfig, bitwise: bool = False
) -> int | None:
    """Returns the dimension along which the job divides that parameter, or None if every rank holds all of it."""
    param, unit = description.params[name], description.unit_of(name)
    if param.routed and bitwise:  # a sum over slices of their channels could never equal that of expert parallelism
        return None
    return param.tp_dim if unit and is_split(unit, settings) else None


def apply_tensor_parallel(
    model: nn.Module,
    description: ModelDescription,
    mesh: DeviceMesh,
    settings: ParallelismConfig,
    overlap: bool = False,
    bitwise: bool = False,
) -> None:
    """With `overlap`, the split sublayers take the form that async tensor parallelism needs.

    With `bitwise`, every sum over the ranks is in rank order, and the routed experts stay whole.
    """
    collectives = _OrderedCollectives(mesh) if bitwise else _Collectives(mesh)
    for unit, module in units_of(model, description, "mixer", "mlp"):
        if is_split(unit, settings):
            _split_sublayer(module, unit, description, collectives, overlap)
        elif unit.kind == "mixer":
            _repeat_on_whole_sequence(module, collectives)
        else:
            _separate_dropout(module.modules(), mesh)  # an MLP treats each position alone, so it runs on the slice
    for unit, moe in units_of(model, description, "moe"):
        _separate_dropout(moe.modules(), mesh)
        if is_split(unit, settings) and moe.dispatcher is None:  # a dispatcher's experts are whole
            _split_experts(moe, collectives)
    _separate_dropout(_dropouts_between_units(model, description), mesh)
    for path in description.embedding.modules:
        if (embedding := module_at(model, path)) is not None:
            _split_embedding(embedding, collectives)
    if (head := module_at(model, description.head.module)) is not None:
        _split_head(head, collectives, loss_parallel=not settings.disable_loss_parallel)
    _distribute(model, description, mesh, settings, bitwise)


def compute_on_local_weights(model: nn.Module, description: ModelDescription) -> None:
    """Makes each part's parameters read as this rank's plain tensors while the part runs."""
    ends = (module_at(model, path) for unit in description.units if unit.layer is None for path in unit.modules)
    for part in (*blocks_of(model, description).values(), *ends):
        if part is not None:
            substitute_weights(part, lambda weight: isinstance(weight, DTensor), _localised)


def gradient_placement(weight: DTensor) -> Placement:
    """A replicated weight sees only some positions or heads on each rank, so its gradients must be summed."""
    return Partial() if weight.placements[0].is_replicate() else weight.placements[0]


def _localised(weight: DTensor) -> Tensor:
    return weight.to_local(grad_placements=[gradient_placement(weight)])


def _distribute(
    model: nn.Module, description: ModelDescription, mesh: DeviceMesh, settings: ParallelismConfig, bitwise: bool
) -> None:
    """Turns the parameters into DTensors. Each is converted once, so that a tied one stays tied."""
    converted = {}
    for name, weight in model.named_parameters():
        if not isinstance(weight, DTensor):
            dim = sharded_dim(name, description, settings, bitwise)
            shards = distribute_tensor(weight, mesh, [Replicate() if dim is None else Shard(dim)], src_data_rank=None)
            converted[weight] = nn.Parameter(shards, weight.requires_grad)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, converted.get(weight, weight))


class _Collectives:
    """What the split parts exchange. The back end chooses the order of each sum."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, self.size, self.group = mesh, mesh.size(), mesh.get_group().group_name

    def gather_sequence(self, x: Tensor) -> Tensor:
        whole = DTensor.from_local(x, self.mesh, [_SEQUENCE], run_check=False).redistribute(self.mesh, [Replicate()])
        return whole.to_local(grad_placements=[Partial()])

    def sum_and_scatter(self, x: Tensor) -> Tensor:
        terms = DTensor.from_local(x, self.mesh, [Partial()], run_check=False)
        return terms.redistribute(self.mesh, [_SEQUENCE]).to_local()

    def sum_over_ranks(self) -> Callable[[Tensor], Tensor]:
        """Returns an all-reduce that autograd does not follow."""
        return functools.partial(all_reduce, operation="sum", group=self.group)


class _OrderedCollectives(_Collectives):
    def gather_sequence(self, x: Tensor) -> Tensor:
        return ordered_sums.SequenceExchange.apply(x, True, self.size, self.group)

    def sum_and_scatter(self, x: Tensor) -> Tensor:
        return ordered_sums.SequenceExchange.apply(x, False, self.size, self.group)

    def sum_over_ranks(self) -> Callable[[Tensor], Tensor]:
        return functools.partial(ordered_sums.all_reduce, size=self.size, group=self.group)


def _split_sublayer(
    module: nn.Module, unit: StageUnit, description: ModelDescription, collectives: _Collectives, overlap: bool
) -> None:
    mesh, sum_over_ranks = collectives.mesh, collectives.sum_over_ranks()

    def wrapper(forward: Forward) -> Forward:
        def split(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return collectives.sum_and_scatter(forward(collectives.gather_sequence(x), *args, **kwargs))

        return split

    for name in description.linears(unit, 1):
        linear = module_at(module, name)
        if getattr(linear, "bias", None) is not None:
            _share_bias(linear, mesh.size())
    if unit.mixer is not None:
        unit.mixer.apply_tensor_parallel(module, sum_over_ranks)
    else:
        split_projection_norms(module, sum_over_ranks, "tensor_parallel_mlp_layers")
    if overlap:
        overlap_sublayer(module, unit, description, mesh)
        if unit.projection:
            _separate_dropout(module.modules(), mesh)  # what follows the rows now runs on the slice
    else:
        wrap_forward(module, wrapper)


def _split_experts(moe: MoE, collectives: _Collectives) -> None:
    """Runs each rank's hidden channels of the experts on the whole sequence. A rank routes only its own slice."""

    def wrapper(forward: Forward) -> Forward:
        def on_whole_sequence(x: Tensor, weights: Tensor, choices: Tensor, *tensors: Tensor) -> Tensor:
            routing = collectives.gather_sequence(torch.stack([weights, choices.to(weights.dtype)], dim=-1))
            whole = collectives.gather_sequence(x), routing[..., 0], routing[..., 1].long()
            return collectives.sum_and_scatter(forward(*whole, *tensors))

        return on_whole_sequence

    wrap_forward(moe.apply_experts, wrapper)


def _share_bias(linear: nn.Linear, ranks: int) -> None:
    """Makes each rank add only its share of the bias, since the ranks' outputs are summed."""
    wrap_forward(linear, lambda forward: lambda x: forward(x) - linear.bias * (1 - 1 / ranks))


def _repeat_on_whole_sequence(module: nn.Module, collectives: _Collectives) -> None:
    size, rank = collectives.size, collectives.mesh.get_local_rank()

    def wrapper(forward: Forward) -> Forward:
        def repeated(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return forward(collectives.gather_sequence(x), *args, **kwargs).chunk(size, dim=1)[rank]

        return repeated

    wrap_forward(module, wrapper)


def _separate_dropout(modules: Iterable[nn.Module], mesh: DeviceMesh) -> None:
    """Gives the dropouts among those modules, which run on this rank's slice of the sequence, that slice's masks."""
    size, rank = mesh.size(), mesh.get_local_rank()

    def wrapper(dropout: nn.Dropout, forward: Forward) -> Forward:
        def on_slice(x: Tensor) -> Tensor:
            if not dropout.training or (isinstance(dropout, Dropout) and dropout.follows_sequences(x)):
                return forward(x)
            return x * forward(x.new_ones(size, *x.shape))[rank]  # the group shares PyTorch's generator

        return on_slice

    for dropout in modules:
        if isinstance(dropout, nn.Dropout) and dropout.p > 0:
            wrap_forward(dropout, functools.partial(wrapper, dropout))
            if isinstance(dropout, Dropout):
                dropout.narrow([rank], size)


def _dropouts_between_units(model: nn.Module, description: ModelDescription) -> set[Dropout]:
    """Returns a plugin's dropouts on the residual stream, as after the embedding."""
    paths = [unit.module for unit in description.units if unit.kind != "norm"] + [*description.embedding.modules]
    parts = (module_at(model, path) for path in paths)
    return {*dropouts_of(model)}.difference(*(dropouts_of(part) for part in parts if part is not None))


def _split_embedding(embedding: nn.Embedding, collectives: _Collectives) -> None:
    rows = chunk_range(range(embedding.num_embeddings), collectives.size, collectives.mesh.get_local_rank())

    def wrapper(forward: Forward) -> Forward:
        def look_up(tokens: Tensor) -> Tensor:
            mine = (tokens >= rows.start) & (tokens < rows.stop)
            own = forward(torch.where(mine, tokens - rows.start, 0)) * mine[..., None]
            # FSDP's backward hook on a view would be lost to an update in place.
            return collectives.sum_and_scatter(own).clone()

        return look_up

    wrap_forward(embedding, wrapper)


def _split_head(head: nn.Linear, collectives: _Collectives, loss_parallel: bool) -> None:
    vocab, mesh = head.out_features, collectives.mesh
    rows = chunk_range(range(vocab), mesh.size(), mesh.get_local_rank())

    def gather_logits(own: Tensor) -> Tensor:
        batch, seq, _ = own.shape
        shape, stride = torch.Size([batch, seq, vocab]), (seq * vocab, vocab, 1)
        return DTensor.from_local(own, mesh, [Shard(2)], run_check=False, shape=shape, stride=stride).full_tensor()

    def on_whole_sequence(forward: Forward) -> Forward:
        return lambda hidden, *args, **kwargs: forward(collectives.gather_sequence(hidden), *args, **kwargs)

    wrap_forward(head, on_whole_sequence)
    if not isinstance(head, Head):  # a plugin's plain linear, from whose logits it computes its own loss
        wrap_forward(head, lambda forward: lambda hidden: gather_logits(forward(hidden)))
        return
    head.gather_logits = gather_logits
    if head.fused_loss and loss_parallel:
        head.fused_loss = dataclasses.replace(head.fused_loss, shard=VocabShard(rows.start, mesh.get_group()))
    else:
        head.fused_loss = None
