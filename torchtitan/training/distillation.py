"""Builds the teacher beside a student, and joins the two."""

import dataclasses
from typing import Any

import torch
from torch import nn

from torchtitan.errors import InputError
from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.divergence import SoftTargets
from torchtitan.kernels.linear import Linear
from torchtitan.model_builder import microbatch_counts, parallelizer_for
from torchtitan.models.build import build_module
from torchtitan.models.distillation import OWN_LOSS, DistillationLoss
from torchtitan.models.layers.head import Head
from torchtitan.models.objective import Objective
from torchtitan.parallel.accumulation import WholeModel
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.compile import compile_divergence
from torchtitan.parallel.forward_only import Scorer
from torchtitan.parallel.parts import module_at
from torchtitan.parallel.pipeline import keep_stage
from torchtitan.parallel.teacher import Distilling, HeadInput, Teacher
from torchtitan.recipe.resolve import Recipe
from torchtitan.recipe.teacher import about_teacher
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.shards import chunk_range


def with_teacher(
    recipe: Recipe,
    student: ParallelModel,
    objective: Objective,
    meshes: Meshes,
    device: torch.device,
    dtype: torch.dtype,
    kernels: Kernels,
) -> tuple[ParallelModel, Teacher]:
    """Returns the student, whose passes now distil, and the teacher with empty weights. `kernels` are the teacher's."""
    config, settings = recipe.config, recipe.config.distillation
    term = DistillationLoss(settings.weight, settings.temperature, meshes.tp, device, config.training.bitwise)
    objective.add(term)
    head = module_at(student.stages[-1], student.description.head.module)
    if not isinstance(head, Head | None):
        raise InputError(OWN_LOSS)
    rows = range(recipe.shape.vocab_size)
    if head is not None and head.fused_loss and head.fused_loss.shard:
        rows = chunk_range(rows, meshes.tp.size(), meshes.tp.get_local_rank())
    rows = range(*(min(bound, recipe.shared_vocab_size) for bound in (rows.start, rows.stop)))

    stage, their_head, head_input = _build_stage(recipe, meshes, device, dtype, kernels)
    targets = None
    if head is not None:
        weight = torch.empty(len(rows), their_head.in_features, dtype=dtype, device=device)
        bias = None if their_head.bias is None else weight.new_empty(len(rows))
        targets = SoftTargets(term.kernel, weight[:0], weight, bias, getattr(their_head, "softcap", None))
        term.attach(student.stages, head, targets)
        if head.fused_loss:
            compile_divergence(term.kernel, config.compile, head.fused_loss.mostly_ignored, config.training.bitwise)

    theirs = recipe.teacher
    assert theirs is not None
    model = ParallelModel(theirs.description, [stage], dict(stage.named_parameters()), WholeModel(stage))
    scorer = Scorer(model, theirs.pipeline, meshes, device, dtype, theirs.shape.dim)
    teacher = Teacher(scorer, microbatch_counts(recipe), head_input, targets, rows)
    return dataclasses.replace(student, runner=Distilling(student.runner, teacher)), teacher


def _build_stage(
    recipe: Recipe, meshes: Meshes, device: torch.device, dtype: torch.dtype, kernels: Kernels
) -> tuple[nn.Module, Any, HeadInput]:
    """Returns this rank's stage, the output layer on the meta device, and what stands in for that layer."""
    theirs = recipe.teacher
    assert theirs is not None
    description, plan = theirs.description, theirs.pipeline
    stage = build_module(theirs.shape, kernels).requires_grad_(False).eval()
    for weight in stage.parameters():  # the buffers keep their dtype, as in training
        weight.data = weight.data.to(dtype)
    head = stage.get_submodule(description.head.module)
    if type(head) not in (Head, Linear, nn.Linear):
        raise about_teacher(recipe.config, f"Its output layer is a {type(head).__name__}. Use a Head or a Linear.")
    units = tuple(unit.name for unit in description.units)
    if plan:
        units = plan.stages[plan.stages_of(meshes.pp.get_local_rank())[0]]
    keep_stage(stage, description, tuple(name for name in units if name != description.head.name))
    parallelizer = parallelizer_for(theirs, meshes, device, dtype, kernels)
    # The two models' blocks are one function to the compiler.
    shapes = 2 * parallelizer_for(recipe, meshes, device, dtype, kernels).shapes
    dataclasses.replace(parallelizer, shapes=shapes).transform(stage, description)
    head_input = HeadInput()
    if description.head.name in units:
        parent, _, name = description.head.module.rpartition(".")
        setattr(stage.get_submodule(parent), name, head_input)
    return stage, head, head_input
