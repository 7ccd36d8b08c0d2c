"""Runs one rank's real model, optimizer and step on tensors with no data, in a group with no other ranks."""

import contextlib
import dataclasses
import gc
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.config.keys import replace
from torchtitan.formula.device import Device
from torchtitan.formula.footprint import DIMENSIONS, Footprint
from torchtitan.formula.work import keeps_weights, loss_chunk_rows
from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.loss import NATIVE_SOFTMAX
from torchtitan.kernels.pointwise import Pointwise
from torchtitan.model_builder import build_model, kernels_for
from torchtitan.optim.exchange import MatrixExchange
from torchtitan.optim.groups import group_of
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.rules.specs import spec_of
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.bitwise import ExactSums
from torchtitan.parallel.fsdp import prefetch_in_order
from torchtitan.parallel.teacher import Teacher
from torchtitan.planning.dry_run import compat
from torchtitan.planning.dry_run.heap import heap_growth
from torchtitan.planning.dry_run.memory_tracker import ALL_TO_ALL, FSDP, HOST, OPTIMIZER, MemoryTracker
from torchtitan.recipe.resolve import Recipe
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.shards import local
from torchtitan.training.distillation import build_teacher, taught_by
from torchtitan.training.feed import Batch
from torchtitan.training.job import build_objective, build_optimizer, build_step

_CPU = torch.device("cpu")


def dry_run(recipe: Recipe, rank: int, device: Device, compiled: bool) -> Footprint:
    """Measures one rank. Call it once in a process, since DTensor's caches would keep an earlier run's groups."""
    config, tracker = recipe.config, MemoryTracker(gloo=device.is_cpu)
    gc.disable()  # as in training, where a cycle keeps its tensors for many steps
    dtype = torch.bfloat16 if device.value_bytes(config.training.mixed_precision_param) == 2 else torch.float32
    tensors = contextlib.nullcontext() if config.memory_estimation.disable_fake_mode else compat.fake_tensors()

    def allocating(to_empty: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        def allocate(*args: Any, **kwargs: Any) -> nn.Module:
            with tensors:
                return to_empty(*args, **kwargs)

        return allocate

    with compat.fake_process_group(rank, recipe.layout.ranks):
        meshes = Meshes(recipe.layout, "cpu")
        # The plain loop over the experts has shapes that depend on the values.
        kernels = dataclasses.replace(_kernels(recipe, device, dtype, compiled), grouped_experts=True)
        # A mesh cannot be sliced with fake tensors, so they begin where the model leaves the meta device.
        with compat.wrapped(nn.Module, "to_empty", allocating):
            model, teacher = build_model(recipe, meshes, _CPU, dtype, kernels), None
            if recipe.teacher:
                theirs = dataclasses.replace(_kernels(recipe.teacher, device, dtype, compiled), grouped_experts=True)
                teacher = build_teacher(recipe, meshes, _CPU, dtype, theirs)
        levels = meshes.split_large_groups() if spec_of(config.optimizer).whole_matrices else {}
        if meshes.ep is not None and not device.is_cpu:
            _prefetch_as_on_a_gpu(model)
        with tensors, tracker.watching():
            optimizer = build_optimizer(recipe, model, levels, dtype, kernels, device.is_cpu)
            sent, persistent, temporary = _step(recipe, model, teacher, optimizer, meshes, device, tracker)
        traffic = _by_dimension(sent, meshes)
    memory = tracker.peak()
    on_host = memory.pop(HOST)
    gaps, tensors_peak = None, sum(memory.values())
    if device.is_cpu and tensors_peak < device.capacity:  # the system may refuse more, even as address space
        gaps = max(0, persistent + heap_growth(temporary, not config.debug.reference_kernels) - tensors_peak)
    return Footprint(rank, memory, traffic, on_host, gaps)


def _prefetch_as_on_a_gpu(model: ParallelModel) -> None:
    """Sets a GPU's prefetch order. On a CPU's mesh FSDP looks one unit ahead, which misses the next experts."""
    for stage in model.stages:
        prefetch_in_order(stage, model.description)


def _by_dimension(sent: Counter[str], meshes: Meshes) -> dict[str, int]:
    groups = {name: getattr(meshes, name).get_group().group_name for name in ("pp", "dp_replicate", "cp", "tp")}
    traffic = {name: sent[groups.get(name, FSDP)] for name in DIMENSIONS}
    if sent[OPTIMIZER]:
        traffic[OPTIMIZER] = sent[OPTIMIZER]
    if meshes.ep is None or meshes.expert_replicate is None:
        return traffic
    if (replicas := meshes.expert_replicate.get_group().group_name) != groups["dp_replicate"]:
        traffic["dp_replicate"] += sent[replicas]
    return traffic | {"ep": sent[ALL_TO_ALL]}


class _EagerOnGpu(Pointwise):
    """A GPU's RMSNorm is fused, like our own for the CPU. PyTorch's for the CPU would keep float32 copies."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return Pointwise(use_native=True).rms_norm(x, weight, eps)


def _kernels(recipe: Recipe, device: Device, dtype: torch.dtype, compiled: bool) -> Kernels:
    """Chooses the kernels. For an accelerator they are CPU operators that keep for backward what its own would."""
    config = recipe.config
    if device.is_cpu:
        return kernels_for(recipe, _CPU, dtype)
    name = config.model.attention.lower()
    if name in ("cudnn", "flex") or (name == "auto" and not config.debug.reference_kernels):
        recipe = dataclasses.replace(recipe, config=replace(config, {"model.attention": "sdpa"}))
    if config.model.linear_attention == "fla":  # it keeps less, so the estimate errs on the safe side
        recipe = dataclasses.replace(recipe, config=replace(recipe.config, {"model.linear_attention": "chunked"}))
    kernels = kernels_for(recipe, torch.device("cuda"), dtype)
    if kernels.loss is None:
        return kernels
    loss = dataclasses.replace(kernels.loss, chunk_rows=loss_chunk_rows(recipe, device))
    if compiled:
        loss = dataclasses.replace(loss, softmax=NATIVE_SOFTMAX)
    return dataclasses.replace(kernels, loss=loss, pointwise=Pointwise(True) if compiled else _EagerOnGpu())


def _step(
    recipe: Recipe,
    model: ParallelModel,
    teacher: Teacher | None,
    optimizer: ModelOptimizer,
    meshes: Meshes,
    device: Device,
    tracker: MemoryTracker,
) -> tuple[Counter[str], int, list[tuple[int, int]]]:
    """Returns the bytes that a whole step sends in each group, and its persistent and temporary allocations."""
    config = recipe.config

    def kind(name: str, offloaded: bool = False) -> str:
        return HOST if (offloaded or config.training.enable_cpu_offload) and not device.is_cpu else name

    tracker.label([local(weight) for stage in model.stages for weight in stage.parameters()], kind("parameters"))
    objective = build_objective(recipe, model, meshes, _CPU)
    if teacher:
        model, targets = taught_by(teacher, recipe, model, objective)
        tracker.label([local(weight) for weight in teacher.stage.parameters()], kind("parameters"))
        tracker.label([targets.weight] if targets else [], "parameters")
    step = build_step(recipe, model, objective, optimizer, meshes, _CPU, seed=0)
    for name, state in optimizer.state.items():
        tracker.label([*state.values()], kind("optimizer", group_of(name, config.optimizer.groups).offload_state))
    if step.ema:
        tracker.label([*step.ema.values.values()], kind("optimizer"))
    if step.layer_stats and not config.training.enable_cpu_offload:
        step.layer_stats.begin(0)  # a step that is measured keeps a copy of the weights through the update
    optimizer.observers.append(lambda name, gradient: tracker.label(gradient, kind("gradients")))

    after_pass: list[Counter[str]] = []

    def counting(run: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def counted(*args: Any, **kwargs: Any) -> Tensor:
            before = tracker.sent.copy()
            loss = run(*args, **kwargs)
            after_pass.append(tracker.sent - before)
            return loss

        return counted

    def labelling(narrow: Callable[..., None]) -> Callable[..., None]:
        def labelled(*args: Any) -> None:
            """The optimizer never sees the bitwise mode's float64 sums."""
            weights = (weight for stage in model.stages for weight in stage.parameters())
            tracker.label([local(weight.grad) for weight in weights if weight.grad is not None], kind("gradients"))
            narrow(*args)

        return labelled

    # The second accumulation step adds to the gradients of the first. Any further one repeats the last but one,
    # which must not be the first if only that gathers.
    passes = min(3 if keeps_weights(recipe) else 2, recipe.batch.accumulation_steps)
    shape = (recipe.batch.local_batch_size, config.training.seq_len // recipe.layout.cp)
    batch = [LocalBatch.zeros(*shape, recipe.cost.mtp_depth) for _ in range(passes)]
    with (
        compat.wrapped(model.runner, "run", counting),
        compat.wrapped(MatrixExchange, "run", tracker.in_exchange),
        compat.wrapped(ExactSums, "narrow", labelling),
    ):
        step(Batch(batch, tokens=1, own_tokens=1, sequences=range(passes * shape[0])))
    typical = after_pass[max(0, passes - 2)]
    repeated = Counter({name: sent * (recipe.batch.accumulation_steps - passes) for name, sent in typical.items()})
    return tracker.sent + repeated, tracker.persistent_bytes(), tracker.temporary_allocations()
