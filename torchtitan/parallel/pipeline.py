"""Pipeline parallelism: splits a model into stages, and runs them under one of PyTorch's schedules."""

import contextlib
import functools
import gc
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.kernels.exact_sums import on_grid
from torchtitan.layout.pipeline import ONE_STAGE_PER_RANK, PipelinePlan
from torchtitan.layout.split_points import Stage
from torchtitan.models.description import ModelDescription
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.compat import SCHEDULES_END_REDUCED, pipeline_stage_type
from torchtitan.parallel.fsdp import reducing_at_once
from torchtitan.parallel.parts import blocks_of
from torchtitan.runtime import compat
from torchtitan.runtime.shards import local


def keep_stage(model: nn.Module, description: ModelDescription, units: Stage) -> None:
    """Removes from a whole model what other stages hold."""
    for unit in description.units:
        if unit.name not in units:
            for path in unit.modules:
                parent, _, name = path.rpartition(".")
                setattr(model.get_submodule(parent), name, None)
    kept = {unit.layer for unit in description.units if unit.name in units}
    for layer in blocks_of(model, description).keys() - kept:
        delattr(model.get_submodule(description.blocks), str(layer))


class SharedParameter(NamedTuple):
    """A parameter that one stage owns and another uses under the name `alias`, as a tied embedding matrix is."""

    name: str
    stage: int
    alias: str
    alias_stage: int


def shared_parameters(description: ModelDescription, plan: PipelinePlan) -> list[SharedParameter]:
    """Returns one entry for each copy of a parameter that lies outside its owner's stage."""
    stage_of = {unit: index for index, units in enumerate(plan.stages) for unit in units}
    copies = {}
    for alias, name in description.tied.items():
        unit, alias_unit = description.unit_of(name), description.unit_of(alias)
        if unit and alias_unit and stage_of[unit.name] != stage_of[alias_unit.name]:
            shared = SharedParameter(name, stage_of[unit.name], alias, stage_of[alias_unit.name])
            copies[name, shared.alias_stage] = shared
    return list(copies.values())


class _ParameterCopy:
    """Keeps one copy of a shared parameter equal to its original, and adds the copy's gradient to the original's."""

    def __init__(
        self, shared: SharedParameter, stages: Mapping[int, nn.Module], plan: PipelinePlan, mesh: DeviceMesh
    ) -> None:
        def held(stage: int, name: str) -> Tensor | None:
            return stages[stage].get_parameter(name) if stage in stages else None

        self._original, self._copy = held(shared.stage, shared.name), held(shared.alias_stage, shared.alias)
        self._group, self._device = mesh.get_group(), mesh.device_type  # offloaded weights are sent via the device
        self._original_rank = dist.get_global_rank(self._group, plan.stage_ranks[shared.stage])
        self._copy_rank = dist.get_global_rank(self._group, plan.stage_ranks[shared.alias_stage])

    def update(self) -> None:
        if self._original is not None and self._copy is not None:
            local(self._copy).copy_(local(self._original))
        elif self._original is not None:
            dist.send(local(self._original).to(self._device), self._copy_rank, self._group)
        elif self._copy is not None:
            local(self._copy).copy_(self._receive(self._copy, self._original_rank))

    def return_gradient(self) -> None:
        gradient = None
        if self._copy is not None and self._copy.requires_grad:
            assert self._copy.grad is not None
            gradient, self._copy.grad = local(self._copy.grad), None
            if self._original is None:
                dist.send(gradient.to(self._device), self._original_rank, self._group)
        if self._original is not None and self._original.requires_grad:
            assert self._original.grad is not None
            if gradient is None:
                gradient = self._receive(self._original.grad, self._copy_rank)
            local(self._original.grad).add_(gradient)

    def _receive(self, like: Tensor, source: int) -> Tensor:
        received = torch.empty_like(local(like), device=self._device)
        dist.recv(received, source, self._group)
        return received.to(local(like).device)


class Pipeline:
    def __init__(
        self,
        modules: list[nn.Module],
        plan: PipelinePlan,
        microbatches: Mapping[int, int],
        mesh: DeviceMesh,
        activation: Callable[[int, int], Tensor],
        device: torch.device,
        split_backward: bool,
        shared: Sequence[SharedParameter],
        lowest_trained: int,
        stage_keywords: Callable[[Tensor], Mapping[str, Tensor]],
    ) -> None:
        """`activation` gives a meta tensor like what passes between two stages, for so many rows of so many tokens.

        Backward ends in the stage with the index `lowest_trained`. `stage_keywords` is the description's.
        """
        self._modules, self._plan, self._microbatches, self._mesh = modules, plan, microbatches, mesh
        self._activation, self._split_backward, self._lowest_trained = activation, split_backward, lowest_trained
        self._device, self._scale, self._stage_keywords = device, 1.0, stage_keywords
        self._indices = plan.stages_of(mesh.get_local_rank())
        by_index = dict(zip(self._indices, modules, strict=True))
        self._copies = [_ParameterCopy(each, by_index, plan, mesh) for each in shared]
        self._has_first, self._has_last = 0 in self._indices, len(plan.stages) - 1 in self._indices
        self._shape, self._schedule = torch.Size(), cast(Any, None)
        self._is_exact = self._reduces_each_microbatch = False
        # For each stage, the backward passes until its replicas all-reduce. Before 2.16, they do so once a step.
        self._until_all_reduce: dict[nn.Module, float] = {}

    def sum_exactly(self, reduce_each_microbatch: bool) -> None:
        """Sums the losses on their grid. An exact sum may be reduced early, which spares its float64 unsharded copy."""
        self._is_exact, self._reduces_each_microbatch = True, reduce_each_microbatch

    def _schedule_for(self, rows: int, length: int) -> Any:
        # Importing it costs seconds, which a job with no pipeline should not pay.
        from torch.distributed.pipelining import schedules

        plan, last, microbatches = self._plan, len(self._plan.stages) - 1, self._microbatches[rows]

        def output_of(index: int) -> Tensor:
            return self._activation(rows // microbatches, length).requires_grad_(index >= self._lowest_trained)

        def splits_backward(index: int) -> bool:
            # Except in the first stage, PyTorch's I pass finds the weights on its way to the input's gradient.
            return self._split_backward and (index == 0 or index > self._lowest_trained)

        tokens = torch.empty(rows // microbatches, output_of(0).size(1), dtype=torch.int64, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            # Given shapes spare the dry run with which PyTorch would infer them.
            pipeline_stage_type()(
                module,
                index,
                len(plan.stages),
                self._device,
                rows=rows // microbatches,
                lowest_trained=self._lowest_trained,
                input_args=(tokens if index == 0 else output_of(index - 1),),
                output_args=(loss if index == last else output_of(index),),
                group=self._mesh.get_group(),
                # With a builder, the I action runs the whole backward pass, and W runs what was built: nothing.
                dw_builder=None if splits_backward(index) else lambda: lambda: None,
            )
            for index, module in zip(self._indices, self._modules, strict=True)
        ]
        if self._reduces_each_microbatch:
            for stage, module in zip(stages, self._modules, strict=True):
                stage.around_backward = functools.partial(self._reducing, module)
        # `scale_grads` would divide again what earlier accumulation steps have summed.
        options: dict[str, Any] = {"n_microbatches": microbatches, "loss_fn": self._loss, "scale_grads": False}
        if plan.table:
            with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
                print(*(",".join(map(str, row)) for row in plan.table.rows), sep="\n", file=file, flush=True)
                return compat.schedule_from_csv(stages, file.name, **options)
        kind: Any = schedules.get_schedule_class(plan.schedule)
        return kind(stages[0] if plan.schedule in ONE_STAGE_PER_RANK else stages, **options)

    def _reducing(self, module: nn.Module) -> contextlib.AbstractContextManager[None]:
        self._until_all_reduce[module] -= 1
        return reducing_at_once(module, all_reduce=self._until_all_reduce[module] == 0)

    def _loss(self, summed: Tensor, labels: Tensor) -> Tensor:
        """Scales the loss, which the last stage has computed already, fused with its projection."""
        return summed * self._scale

    def begin(self) -> None:
        for copy in self._copies:
            copy.update()

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        if batch.tokens.shape != self._shape:  # a schedule holds receive buffers of one shape
            if self._schedule is not None:
                self._schedule = None
                gc.collect()  # its stages refer to each other, and the loop collects only now and then
            self._shape, self._schedule = batch.tokens.shape, self._schedule_for(*batch.tokens.shape)
        self._scale = scale
        microbatches = self._microbatches[len(batch.tokens)]
        self._until_all_reduce = dict.fromkeys(
            self._modules, microbatches if last or SCHEDULES_END_REDUCED else math.inf
        )
        losses: list[Tensor] = []
        self._schedule.step(
            *([batch.tokens] if self._has_first else []),
            positions=batch.positions,
            labels=batch.labels,
            target=batch.labels if self._has_last else None,
            losses=losses,
            return_outputs=False,
            **batch.keywords(fields),
            **self._stage_keywords(batch.tokens),
        )
        terms = (on_grid(loss.detach()) if self._is_exact else loss.detach() for loss in losses)
        return sum(terms, torch.zeros((), device=self._device))

    def finish(self) -> None:
        for copy in self._copies:
            copy.return_gradient()
