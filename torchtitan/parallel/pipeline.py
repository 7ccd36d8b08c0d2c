"""Pipeline parallelism: splits a model into stages, and runs them under one of PyTorch's schedules."""

import gc
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.layout.pipeline import ONE_STAGE_PER_RANK, PipelinePlan
from torchtitan.layout.split_points import Stage
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.compat import pipeline_stage_type
from torchtitan.parallel.parts import blocks_of, child
from torchtitan.runtime import compat
from torchtitan.runtime.shards import local


def keep_stage(model: nn.Module, plan: ShardingPlan, units: Stage) -> None:
    """Removes from a whole model what other stages hold."""
    ends = {"tok_embeddings": (plan.embedding, plan.positions), "norm": (plan.final_norm,), "output": (plan.head,)}
    for unit in ends.keys() - units:
        for name in filter(None, ends[unit]):
            setattr(model, name, None)
    for layer, block in blocks_of(model, plan).items():
        halves = {"attention": plan.attention, "feed_forward": plan.mlp}
        absent = [sublayer for half, sublayer in halves.items() if f"layers.{layer}.{half}" not in units]
        for sublayer in absent:
            for name in filter(None, (sublayer.name, sublayer.norm, sublayer.post_norm)):
                setattr(block, name, None)
        if plan.moe and plan.mlp in absent:
            setattr(block, plan.moe, None)
        if len(absent) == len(halves):
            delattr(model.get_submodule(plan.blocks), str(layer))


class TiedEmbedding:
    """The first stage owns a tied embedding matrix. The last computes with a copy, and sends its gradient back."""

    def __init__(self, stages: list[nn.Module], names: ShardingPlan, plan: PipelinePlan, mesh: DeviceMesh) -> None:
        embedding, head = child(stages[0], names.embedding), child(stages[-1], names.head)
        self.original: Tensor | None = None if embedding is None else embedding.weight
        self.copy: Tensor | None = None if head is None else head.weight
        self._group, self._device = mesh.get_group(), mesh.device_type  # offloaded weights are sent via the device
        self._first, self._last = (dist.get_global_rank(self._group, plan.stage_ranks[end]) for end in (0, -1))

    def share_weight(self) -> None:
        if self.original is not None and self.copy is not None:
            local(self.copy).copy_(local(self.original))
        elif self.original is not None:
            dist.send(local(self.original).to(self._device), self._last, self._group)
        elif self.copy is not None:
            local(self.copy).copy_(self._receive(self.copy, self._first))

    def _receive(self, like: Tensor, source: int) -> Tensor:
        received = torch.empty_like(local(like), device=self._device)
        dist.recv(received, source, self._group)
        return received.to(local(like).device)

    def return_gradient(self) -> None:
        if not any(weight is not None and weight.requires_grad for weight in (self.original, self.copy)):
            return
        gradient = None
        if self.copy is not None:
            assert self.copy.grad is not None
            gradient, self.copy.grad = local(self.copy.grad), None
            if self.original is None:
                dist.send(gradient.to(self._device), self._first, self._group)
        if self.original is not None:
            assert self.original.grad is not None
            if gradient is None:
                gradient = self._receive(self.original, self._last)
            local(self.original.grad).add_(gradient)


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
        tied: TiedEmbedding | None,
    ) -> None:
        """`activation` gives a meta tensor like what passes between two stages, for so many rows of so many tokens."""
        self._modules, self._plan, self._microbatches, self._mesh = modules, plan, microbatches, mesh
        self._activation, self._split_backward = activation, split_backward
        self._tied, self._device, self._scale = tied, device, 1.0
        self._indices = plan.stages_of(mesh.get_local_rank())
        self._has_first, self._has_last = 0 in self._indices, len(plan.stages) - 1 in self._indices
        self._shape, self._schedule = torch.Size(), cast(Any, None)

    def _schedule_for(self, rows: int, length: int) -> Any:
        # Importing it costs seconds, which a job with no pipeline should not pay.
        from torch.distributed.pipelining import schedules

        plan, last, microbatches = self._plan, len(self._plan.stages) - 1, self._microbatches[rows]
        activation = self._activation(rows // microbatches, length).requires_grad_()
        tokens = torch.empty(activation.shape[:2], dtype=torch.int64, device="meta")
        loss = torch.empty((), device="meta", requires_grad=True)
        stages = [
            # Given shapes spare the dry run with which PyTorch would infer them.
            pipeline_stage_type()(
                module,
                index,
                len(plan.stages),
                self._device,
                input_args=(tokens if index == 0 else activation,),
                output_args=(loss if index == last else activation,),
                group=self._mesh.get_group(),
                # With a builder, the I action runs the whole backward pass, and W runs what was built: nothing.
                dw_builder=None if self._split_backward else lambda: lambda: None,
            )
            for index, module in zip(self._indices, self._modules, strict=True)
        ]
        # `scale_grads` would divide again what earlier accumulation steps have summed.
        options: dict[str, Any] = {"n_microbatches": microbatches, "loss_fn": self._loss, "scale_grads": False}
        if plan.table:
            with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
                print(*(",".join(map(str, row)) for row in plan.table.rows), sep="\n", file=file, flush=True)
                return compat.schedule_from_csv(stages, file.name, **options)
        kind: Any = schedules.get_schedule_class(plan.schedule)
        return kind(stages[0] if plan.schedule in ONE_STAGE_PER_RANK else stages, **options)

    def _loss(self, summed: Tensor, labels: Tensor) -> Tensor:
        """The last stage has computed the loss already, fused with its projection."""
        return summed * self._scale

    def begin(self) -> None:
        if self._tied:
            self._tied.share_weight()

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        if batch.tokens.shape != self._shape:  # a schedule holds receive buffers of one shape
            if self._schedule is not None:
                self._schedule = None
                gc.collect()  # its stages refer to each other, and the loop collects only now and then
            self._shape, self._schedule = batch.tokens.shape, self._schedule_for(*batch.tokens.shape)
        self._scale = scale
        losses: list[Tensor] = []
        self._schedule.step(
            *([batch.tokens] if self._has_first else []),
            positions=batch.positions,
            labels=batch.labels,
            target=batch.labels if self._has_last else None,
            losses=losses,
            return_outputs=False,
            **batch.for_objective(fields),
        )
        return sum((loss.detach() for loss in losses), torch.zeros((), device=self._device))

    def finish(self) -> None:
        if self._tied:
            self._tied.return_gradient()
