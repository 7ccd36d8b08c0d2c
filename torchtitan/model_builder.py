"""Builds one rank's kernels and sharded model from a recipe, for training, evaluation and dry runs alike."""

import dataclasses

import torch

from torchtitan.errors import InputError, shown
from torchtitan.kernels.choice import Kernels, Workload, choose_kernels
from torchtitan.kernels.exact_sums import GradientGrid
from torchtitan.kernels.options import WITH_MASKS
from torchtitan.models.build import build_module
from torchtitan.models.families import describe
from torchtitan.parallel.apply import Parallelizer, ParallelModel
from torchtitan.parallel.connections import connect
from torchtitan.parallel.dropout import name_dropouts
from torchtitan.progress import task
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.mesh import Meshes


def kernels_for(recipe: Recipe, device: torch.device, dtype: torch.dtype, conversations: bool = False) -> Kernels:
    config, checkpointing = recipe.config, recipe.config.activation_checkpoint
    if conversations and config.model.attention.lower() not in WITH_MASKS:
        raise InputError(
            f'model.attention = {shown(config.model.attention)} cannot keep conversations apart. Use "auto".'
        )
    work = Workload(
        dtype,
        recipe.shape.head_dim,
        value_dim=recipe.cost.value_dim,
        document_masking=config.data.document_masking or conversations,
        context_parallel=recipe.layout.cp > 1,
        sliding_window=recipe.cost.has_windows,
        separate_projections=checkpointing.by_operator and not config.training.bitwise,
        split_backward=recipe.split_backward,
        bitwise=config.training.bitwise,
        linear_attention=config.model.linear_attention,
    )
    kernels = choose_kernels(device, config.model.attention, config.debug.reference_kernels, work)
    if kernels.loss is None:
        return kernels
    return dataclasses.replace(kernels, loss=dataclasses.replace(kernels.loss, mostly_ignored=conversations))


def build_model(
    recipe: Recipe, meshes: Meshes, device: torch.device, dtype: torch.dtype, kernels: Kernels
) -> ParallelModel:
    config, description = recipe.config, describe(recipe.shape)
    stages = len(recipe.pipeline.stages_of(meshes.pp.get_local_rank())) if recipe.pipeline else 1
    copies = [build_module(recipe.shape, kernels, config.model.dropout, config.debug.seed or 0) for _ in range(stages)]
    name_dropouts(copies, recipe.shape, config.model.dropout, device)
    parallelizer = parallelizer_for(recipe, meshes, device, dtype, kernels)
    if recipe.pipeline is None:
        return parallelizer.whole(copies[0], description)
    return parallelizer.pipelined(
        copies, description, recipe.pipeline, microbatch_counts(recipe), recipe.shape.dim, recipe.split_backward
    )


def parallelizer_for(
    recipe: Recipe, meshes: Meshes, device: torch.device, dtype: torch.dtype, kernels: Kernels
) -> Parallelizer:
    config = recipe.config
    return Parallelizer(
        meshes,
        device,
        dtype,
        kernels.attention,
        config.parallelism,
        config.activation_checkpoint,
        config.compile,
        float8=config.quantize.linear.float8 if config.model.uses_float8 else None,
        mx=config.quantize.linear.mx if config.model.uses_mx else None,
        offload=config.training.enable_cpu_offload,
        keep_unsharded=config.parallelism.fsdp_keep_unsharded if recipe.accumulates else "none",
        round_robin=config.debug.moe_force_load_balance,
        shapes=len({*map(local_batch_shape, recipe.phases)}),
        needs_fsdp=recipe.needs_fsdp,
        grid=_gradient_grid(recipe, device) if config.training.bitwise else None,
    )


def microbatch_counts(recipe: Recipe) -> dict[int, int]:
    """Returns the number of a pipeline's microbatches for each local batch size."""
    return {phase.batch.local_batch_size: phase.pipeline.microbatches for phase in recipe.phases if phase.pipeline}


def _gradient_grid(recipe: Recipe, device: torch.device) -> GradientGrid:
    # A tied weight is used twice, and each rank that shares a sequence may give a term of its own.
    terms = 2 * recipe.layout.tp * recipe.layout.cp / recipe.config.training.bitwise_microbatch_size
    return GradientGrid(device, terms, compiled=fuses_exact_sums(recipe, device))


def fuses_exact_sums(recipe: Recipe, device: torch.device) -> bool:
    """Returns whether the bitwise mode's own kernels are compiled. On a CPU, their passes stay in the cache anyway."""
    return recipe.config.compile.is_on and device.type == "cuda"


def connect_ranks(recipe: Recipe, model: ParallelModel, meshes: Meshes, device: torch.device) -> None:
    ring = recipe.config.parallelism.context_parallel_rotate_method == "alltoall"
    with task("connecting the ranks"):
        connect(meshes, recipe.pipeline, model.shared, ring, device, recipe.config.training.bitwise)


def local_batch_shape(phase: Recipe) -> tuple[int, int]:
    return phase.batch.local_batch_size, phase.config.training.seq_len // phase.layout.cp
