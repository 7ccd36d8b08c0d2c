"""Builds this rank's part of the model. The order of the transformations is here, and nowhere else."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from torchtitan.config.schema import (
    ActivationCheckpointConfig,
    CompileConfig,
    Float8Config,
    MxLinearConfig,
    ParallelismConfig,
)
from torchtitan.errors import InputError
from torchtitan.kernels.attention import AttentionBackend
from torchtitan.kernels.exact_sums import GradientGrid
from torchtitan.layout.pipeline import PipelinePlan
from torchtitan.models.build import allocate, saved_buffers
from torchtitan.models.description import ModelDescription
from torchtitan.parallel.accumulation import Runner, WholeModel
from torchtitan.parallel.activation_checkpoint import apply_activation_checkpoint
from torchtitan.parallel.bitwise import ExactSums, round_gradients
from torchtitan.parallel.compile import apply_compile, compile_backward
from torchtitan.parallel.context import apply_context_parallel
from torchtitan.parallel.expert import apply_expert_parallel, keep_experts_local
from torchtitan.parallel.fsdp import KeepingUnsharded, apply_fsdp, apply_mixed_precision
from torchtitan.parallel.parts import sparse_layers
from torchtitan.parallel.pipeline import Pipeline, SharedParameter, keep_stage, shared_parameters
from torchtitan.parallel.quantization import (
    PrecomputingScales,
    apply_float8,
    apply_mx,
    check_float8_shapes,
    check_mx_shapes,
)
from torchtitan.parallel.tensor import apply_tensor_parallel, compute_on_local_weights
from torchtitan.runtime import compat
from torchtitan.runtime.mesh import Meshes


@dataclass(frozen=True)
class ParallelModel:
    """This rank's part of a model: all of it, or some pipeline stages."""

    description: ModelDescription
    stages: list[nn.Module]
    weights: dict[str, nn.Parameter]  # those that this rank owns and saves, by their names in the whole model
    runner: Runner
    # The parameters that several stages use. Their gradients are complete only after `runner.finish()`.
    shared: Sequence[SharedParameter] = ()
    grid: GradientGrid | None = None  # with `training.bitwise`, what the terms of the gradients are rounded to

    def buffers(self) -> list[tuple[str, torch.Tensor]]:
        """Returns the buffers that a checkpoint holds. Each stage has a copy of any that belongs to no layer."""
        return [item for stage in self.stages for item in saved_buffers(stage).items()]

    @contextlib.contextmanager
    def without_effect(self) -> Iterator[None]:
        """Starts the block's passes without gradients, drops those that they leave, and restores the buffers."""
        buffers = [
            (module, name, buffer, buffer.clone())
            for stage in self.stages
            for module in stage.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        for stage in self.stages:
            stage.zero_grad()
        yield
        for stage in self.stages:
            stage.zero_grad()
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer.copy_(before))


@dataclass(frozen=True)
class Parallelizer:
    meshes: Meshes
    device: torch.device
    dtype: torch.dtype
    attention: AttentionBackend
    parallelism: ParallelismConfig
    recompute: ActivationCheckpointConfig
    compile: CompileConfig
    float8: Float8Config | None = None
    mx: MxLinearConfig | None = None
    offload: bool = False
    keep_unsharded: str = "none"  # as `parallelism.fsdp_keep_unsharded`, where a step accumulates
    round_robin: bool = False  # as `debug.moe_force_load_balance`
    shapes: int = 1  # how many shapes of batch it will train on
    needs_fsdp: bool = True  # as `Recipe.needs_fsdp`
    grid: GradientGrid | None = None  # with `training.bitwise`

    def transform(self, model: nn.Module, description: ModelDescription) -> None:
        """Transforms from the inside out. The model comes on the meta device, and leaves with its shards allocated."""
        meshes, shards, bitwise = self.meshes, self.meshes.dp_shard_cp.size(), self.grid is not None
        if self.float8:
            apply_float8(model, description, self.float8, self.device, self.dtype, sharded=shards > 1)
        if self.mx:
            apply_mx(model, description, self.mx, self.device, self.dtype)
        if meshes.cp.size() > 1:
            apply_context_parallel(model, description, meshes.cp, self.parallelism, self.attention, bitwise)
        for moe in sparse_layers(model, description).values():
            moe.router.round_robin = self.round_robin
        if meshes.ep is not None:
            apply_expert_parallel(model, description, meshes.ep, self.grid)
        elif bitwise:
            keep_experts_local(model, description)
        if meshes.tp.size() > 1:
            overlap = self.parallelism.enable_async_tensor_parallel
            apply_tensor_parallel(model, description, meshes.tp, self.parallelism, overlap, bitwise)
            self._overlap_tensor_parallel()
        if self.float8:
            check_float8_shapes(model, shards)
        if self.mx:
            check_mx_shapes(model, self.mx)
        # The compiler plans the recomputation that is inside its graph, and must see plain weights. Without it,
        # backward calls the block again, and that call needs its local weights too.
        if self.compile.covers_blocks:
            apply_activation_checkpoint(model, description, self.recompute)
        apply_compile(model, description, self.compile, self.recompute, self.shapes, bitwise=bool(self.grid))
        # One rank in float32 stays a plain module: it is what every layout is compared with.
        has_fsdp = meshes.root.size() > 1 or (self.dtype != torch.float32 and self.needs_fsdp) or self.offload
        if self.grid:
            round_gradients(model, description, self.grid, self.dtype, fsdp_widens=has_fsdp and meshes.tp.size() == 1)
        elif meshes.tp.size() > 1 or meshes.ep is not None:
            compute_on_local_weights(model, description)
        elif not self.needs_fsdp and self.dtype != torch.float32:
            apply_mixed_precision(self.dtype, model, description)
        if not self.compile.covers_blocks:
            apply_activation_checkpoint(model, description, self.recompute)
        if has_fsdp:
            # A pipeline would gather again for each microbatch; its split-backward schedules would read freed weights.
            usually = meshes.pp.size() == 1 and self.keep_unsharded == "none"
            reshard = {"always": True, "never": False, "default": usually}[self.parallelism.fsdp_reshard_after_forward]
            apply_fsdp(
                model,
                description,
                meshes.fsdp,
                self.dtype,
                reshard,
                self.offload,
                meshes.expert_fsdp,
                bitwise=bool(self.grid),
            )
        # FSDP fetches only the parameters that are offloaded, so the buffers stay on the device.
        allocate(model, torch.device("cpu") if self.offload else self.device, self.device)

    def whole(self, model: nn.Module, description: ModelDescription) -> ParallelModel:
        self.transform(model, description)
        runner = self._across_accumulation(WholeModel(model), [model])
        runner = compile_backward(runner, model, self.compile)
        return ParallelModel(description, [model], dict(model.named_parameters()), runner, grid=self.grid)

    def pipelined(
        self,
        stages: list[nn.Module],
        description: ModelDescription,
        pipeline: PipelinePlan,
        microbatches: Mapping[int, int],
        width: int,
        split_backward: bool,
    ) -> ParallelModel:
        """`stages` has a copy of the whole model for each of this rank's stages, which is cut down to that stage.

        `microbatches` gives their number for each local batch size, and `width` is the model's dimension.
        """
        meshes = self.meshes
        indices = pipeline.stages_of(meshes.pp.get_local_rank())
        for index, stage in zip(indices, stages, strict=True):
            keep_stage(stage, description, pipeline.stages[index])
            self.transform(stage, description)

        weights = {name: weight for stage in stages for name, weight in stage.named_parameters()}
        weights = {name: weight for name, weight in weights.items() if name not in description.tied}
        shared = shared_parameters(description, pipeline)

        def activation(rows: int, length: int) -> torch.Tensor:
            rows *= 1 + description.cost.mtp_depth  # the embeddings of each depth's tokens travel along
            return torch.empty(rows, length // meshes.tp.size(), width, dtype=self.dtype, device="meta")

        lowest, keywords = description.forward_only_stages(pipeline.stages), description.stage_keywords
        runner = Pipeline(
            stages, pipeline, microbatches, meshes.pp, activation, self.device, split_backward, shared, lowest, keywords
        )
        if self.grid:
            runner.sum_exactly(reduce_each_microbatch=self.parallelism.fsdp_keep_unsharded != "weights_and_gradients")
        return ParallelModel(description, stages, weights, self._across_accumulation(runner, stages), shared, self.grid)

    def _across_accumulation(self, runner: Runner, stages: list[nn.Module]) -> Runner:
        """Adds what is done once a step, not once an accumulation step."""
        if self.keep_unsharded != "none":
            runner = KeepingUnsharded(runner, stages, gradients=self.keep_unsharded == "weights_and_gradients")
        if self.float8 and self.float8.precompute_float8_dynamic_scale_for_fsdp:
            runner = PrecomputingScales(runner, stages)
        if self.grid:
            runner = ExactSums(runner, stages)
        return runner

    def _overlap_tensor_parallel(self) -> None:
        if not self.parallelism.enable_async_tensor_parallel:
            return
        if self.device.type != "cuda":
            raise InputError("parallelism.enable_async_tensor_parallel needs CUDA. Set it to false on a CPU.")
        compat.enable_async_tensor_parallel(self.meshes.tp.get_group())
