"""Builds the teacher beside a student, and joins the two."""

import dataclasses

import torch
from torch import nn

from torchtitan.errors import InputError
from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.divergence import SoftTargets
from torchtitan.kernels.linear import Linear
from torchtitan.model_builder import local_batch_shape, microbatch_counts, parallelizer_for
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


def build_teacher(
    recipe: Recipe, meshes: Meshes, device: torch.device, dtype: torch.dtype, kernels: Kernels
) -> Teacher:
    """Builds this rank's stage of the job's teacher, with empty weights. `kernels` are the teacher's."""
    theirs = recipe.teacher
    assert theirs is not None
    description, plan = theirs.description, theirs.pipeline
    stage = build_module(theirs.shape, kernels).eval()
    for weight in stage.parameters():  # the buffers keep their dtype, as in training
        weight.data = weight.data.to(dtype)
    head = stage.get_submodule(description.head.module)
    if not isinstance(head, nn.Linear) or type(head) not in (Head, Linear, nn.Linear):
        raise about_teacher(recipe.config, f"Its output layer is a {type(head).__name__}. Use a Head or a Linear.")
    units = tuple(unit.name for unit in description.units)
    if plan:
        units = plan.stages[plan.stages_of(meshes.pp.get_local_rank())[0]]
    keep_stage(stage, description, tuple(name for name in units if name != description.head.name))
    shapes = 2 * len({*map(local_batch_shape, recipe.phases)})  # both models' blocks are one function to the compiler
    parallelizer = dataclasses.replace(parallelizer_for(theirs, meshes, device, dtype, kernels), shapes=shapes)
    parallelizer.transform(stage, description)
    head_input = HeadInput()
    if description.head.name in units:
        parent, _, name = description.head.module.rpartition(".")
        setattr(stage.get_submodule(parent), name, head_input)
    model = ParallelModel(description, [stage], dict(stage.named_parameters()), WholeModel(stage))
    scorer = Scorer(model, plan, meshes, device, dtype, theirs.shape.dim)
    return Teacher(scorer, microbatch_counts(recipe), head_input, head)


def taught_by(
    teacher: Teacher, recipe: Recipe, student: ParallelModel, objective: Objective
) -> tuple[ParallelModel, SoftTargets | None]:
    """Returns the student, whose passes now distil, and on the rank with its loss, the teacher's empty output layer."""
    config, meshes, device = recipe.config, teacher.scorer.meshes, teacher.scorer.device
    settings, bitwise = config.distillation, config.training.bitwise
    objective.add(term := DistillationLoss(settings.weight, settings.temperature, meshes.tp, device, bitwise))
    head, targets = module_at(student.stages[-1], student.description.head.module), None
    if head is not None:
        if not isinstance(head, Head):
            raise InputError(OWN_LOSS)
        rows = range(recipe.shape.vocab_size)
        if head.fused_loss and head.fused_loss.shard:
            rows = chunk_range(rows, meshes.tp.size(), meshes.tp.get_local_rank())
        rows = range(rows.start, min(rows.stop, recipe.shared_vocab_size))
        weight = torch.empty(len(rows), teacher.head.in_features, dtype=teacher.scorer.dtype, device=device)
        bias = None if teacher.head.bias is None else weight.new_empty(len(rows))
        targets = SoftTargets(term.kernel, weight[:0], weight, bias, getattr(teacher.head, "softcap", None), rows.start)
        term.attach(student.stages, head, targets)
        if head.fused_loss:
            compile_divergence(term.kernel, config.compile, head.fused_loss.mostly_ignored, bitwise)
    return dataclasses.replace(student, runner=Distilling(student.runner, teacher)), targets
