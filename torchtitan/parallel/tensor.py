"""Tensor parallelism, with sequence parallelism and a split vocabulary.

Between sublayers each rank holds a slice of the sequence. A split sublayer gathers the sequence, computes with its
share of the weights, and reduce-scatters the sum. Parameters are DTensors, for FSDP and checkpoints; the model
computes on their local tensors, so that every kernel runs as on one device.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard, distribute_tensor

from torchtitan.config.schema import ParallelismConfig
from torchtitan.kernels.loss import VocabShard
from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.models.layers.head import Head
from torchtitan.models.layers.mlp import MoE
from torchtitan.models.layers.norm import ProjectionNorm
from torchtitan.models.plan import ShardingPlan, Sublayer
from torchtitan.parallel.async_tp import all_reduce, overlap_sublayer
from torchtitan.parallel.parts import blocks_of, child, sparse_layers, substitute_weights
from torchtitan.runtime.shards import chunk_range

_SEQUENCE = Shard(1)


def is_split(layer: int, chosen: list[int] | None) -> bool:
    return chosen is None or layer in chosen


def apply_tensor_parallel(
    model: nn.Module, plan: ShardingPlan, mesh: DeviceMesh, settings: ParallelismConfig, overlap: bool = False
) -> None:
    """With `overlap`, the split sublayers take the form that async tensor parallelism needs."""
    placements: dict[Tensor, Placement] = {}
    for layer, block in blocks_of(model, plan).items():
        if (attention := child(block, plan.attention.name)) is not None:
            if is_split(layer, settings.tensor_parallel_attention_layers):
                placements |= _split_sublayer(attention, own_plan(attention, plan.attention), mesh, overlap)
            else:
                _repeat_on_whole_sequence(attention, mesh)
        if (mlp := child(block, plan.mlp.name)) is not None:
            if is_split(layer, settings.tensor_parallel_mlp_layers):
                placements |= _split_sublayer(mlp, plan.mlp, mesh, overlap)
            else:
                _separate_dropout(mlp, mesh)  # it treats each position alone, so it runs on the slice
    for layer, moe in sparse_layers(model, plan).items():
        _separate_dropout(moe, mesh)
        # Under expert parallelism they are distributed already.
        if is_split(layer, settings.tensor_parallel_mlp_layers) and not isinstance(moe.experts.w1, DTensor):
            placements |= _split_experts(moe, mesh)
    for name in filter(None, (plan.embedding, plan.positions)):
        if (embedding := child(model, name)) is not None:
            placements[embedding.weight] = Shard(0)
            _split_embedding(embedding, mesh)
    if (head := child(model, plan.head)) is not None:
        placements |= dict.fromkeys(head.parameters(), Shard(0))
        _split_head(head, mesh, loss_parallel=not settings.disable_loss_parallel)
    _distribute(model, placements, mesh)


def own_plan(module: nn.Module, usual: Sublayer) -> Sublayer:
    """Latent attention has other linears than the model's plan names."""
    return own if isinstance(own := getattr(module, "plan", None), Sublayer) else usual


def compute_on_local_weights(model: nn.Module, plan: ShardingPlan) -> None:
    """While a part runs, its parameters read as this rank's plain tensors."""
    ends = (child(model, name) for name in (plan.embedding, plan.positions, plan.final_norm, plan.head) if name)
    for part in (*blocks_of(model, plan).values(), *ends):
        if part is not None:
            substitute_weights(part, lambda weight: isinstance(weight, DTensor), _localised)


def gradient_placement(weight: DTensor) -> Placement:
    """A replicated weight sees one slice of the sequence on each rank, so its gradients must be summed."""
    return Partial() if weight.placements[0].is_replicate() else weight.placements[0]


def _localised(weight: DTensor) -> Tensor:
    return weight.to_local(grad_placements=[gradient_placement(weight)])


def _distribute(model: nn.Module, placements: dict[Tensor, Placement], mesh: DeviceMesh) -> None:
    """Each parameter is converted once, so that a tied one stays tied."""

    def distributed(weight: nn.Parameter) -> nn.Parameter:
        shards = distribute_tensor(weight, mesh, [placements.get(weight, Replicate())], src_data_rank=None)
        return nn.Parameter(shards, weight.requires_grad)

    converted = {weight: distributed(weight) for weight in model.parameters() if not isinstance(weight, DTensor)}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, converted.get(weight, weight))


def _gather_sequence(x: Tensor, mesh: DeviceMesh) -> Tensor:
    whole = DTensor.from_local(x, mesh, [_SEQUENCE], run_check=False).redistribute(mesh, [Replicate()])
    return whole.to_local(grad_placements=[Partial()])


def _sum_and_scatter(x: Tensor, mesh: DeviceMesh) -> Tensor:
    return DTensor.from_local(x, mesh, [Partial()], run_check=False).redistribute(mesh, [_SEQUENCE]).to_local()


def _split_sublayer(module: nn.Module, plan: Sublayer, mesh: DeviceMesh, overlap: bool) -> dict[Tensor, Placement]:
    def wrapper(forward: Forward) -> Forward:
        return lambda x, *args, **kwargs: _sum_and_scatter(forward(_gather_sequence(x, mesh), *args, **kwargs), mesh)

    dims = {**dict.fromkeys(plan.columns, 0), **dict.fromkeys(plan.rows, 1)}
    placements: dict[Tensor, Placement] = {}
    for name, dim in dims.items():
        linear: Any = module.get_submodule(name)
        placements[linear.weight] = Shard(dim)
        if linear.bias is not None and dim == 0:
            placements[linear.bias] = Shard(0)
        elif linear.bias is not None:
            _share_bias(linear, mesh.size())
    for norm in module.children():
        if isinstance(norm, ProjectionNorm) and norm.weight is not None:
            placements[norm.weight] = Shard(0)
            norm.sum_over_ranks = functools.partial(all_reduce, operation="sum", group=mesh.get_group().group_name)
    if overlap:
        overlap_sublayer(module, plan, mesh)
        if plan.project:
            _separate_dropout(module, mesh)  # what follows the rows now runs on the slice
    else:
        wrap_forward(module, wrapper)
    return placements


def _split_experts(moe: MoE, mesh: DeviceMesh) -> dict[Tensor, Placement]:

    def wrapper(forward: Forward) -> Forward:
        def on_whole_sequence(x: Tensor, weights: Tensor, choices: Tensor, *matrices: Tensor) -> Tensor:
            routing = _gather_sequence(torch.stack([weights, choices.to(weights.dtype)], dim=-1), mesh)
            whole = _gather_sequence(x, mesh), routing[..., 0], routing[..., 1].long()
            return _sum_and_scatter(forward(*whole, *matrices), mesh)

        return on_whole_sequence

    wrap_forward(moe.apply_experts, wrapper)
    return {moe.experts.w1: Shard(1), moe.experts.w2: Shard(2), moe.experts.w3: Shard(1)}


def _share_bias(linear: nn.Linear, ranks: int) -> None:
    """Makes each rank add only its share of the bias, since the ranks' outputs are summed."""
    wrap_forward(linear, lambda forward: lambda x: forward(x) - linear.bias * (1 - 1 / ranks))


def _repeat_on_whole_sequence(module: nn.Module, mesh: DeviceMesh) -> None:
    size, rank = mesh.size(), mesh.get_local_rank()

    def wrapper(forward: Forward) -> Forward:
        return lambda x, *args, **kwargs: forward(_gather_sequence(x, mesh), *args, **kwargs).chunk(size, dim=1)[rank]

    wrap_forward(module, wrapper)


def _separate_dropout(module: nn.Module, mesh: DeviceMesh) -> None:
    """Gives each slice of the sequence its own dropout masks, although the group shares a generator."""
    size, rank = mesh.size(), mesh.get_local_rank()

    def wrapper(forward: Forward) -> Forward:
        return lambda x: x * forward(x.new_ones(size, *x.shape))[rank]

    for dropout in module.modules():
        if isinstance(dropout, nn.Dropout) and dropout.p > 0:
            wrap_forward(dropout, wrapper)


def _split_embedding(embedding: nn.Embedding, mesh: DeviceMesh) -> None:
    rows = chunk_range(range(embedding.num_embeddings), mesh.size(), mesh.get_local_rank())

    def wrapper(forward: Forward) -> Forward:
        def look_up(tokens: Tensor) -> Tensor:
            mine = (tokens >= rows.start) & (tokens < rows.stop)
            # FSDP's backward hook on a view would be lost to an update in place.
            return _sum_and_scatter(forward((tokens - rows.start) * mine) * mine[..., None], mesh).clone()

        return look_up

    wrap_forward(embedding, wrapper)


def _split_head(head: nn.Linear, mesh: DeviceMesh, loss_parallel: bool) -> None:
    vocab = head.out_features
    rows = chunk_range(range(vocab), mesh.size(), mesh.get_local_rank())

    def gather_logits(own: Tensor) -> Tensor:
        batch, seq, _ = own.shape
        shape, stride = torch.Size([batch, seq, vocab]), (seq * vocab, vocab, 1)
        return DTensor.from_local(own, mesh, [Shard(2)], run_check=False, shape=shape, stride=stride).full_tensor()

    def on_whole_sequence(forward: Forward) -> Forward:
        return lambda hidden, *args, **kwargs: forward(_gather_sequence(hidden, mesh), *args, **kwargs)

    wrap_forward(head, on_whole_sequence)
    if not isinstance(head, Head):  # a plugin's plain linear, from whose logits it computes its own loss
        wrap_forward(head, lambda forward: lambda hidden: gather_logits(forward(hidden)))
        return
    head.gather_logits = gather_logits
    if head.fused_loss and loss_parallel:
        head.fused_loss = dataclasses.replace(head.fused_loss, shard=VocabShard(rows.start, mesh.get_group()))
    else:
        head.fused_loss = None
