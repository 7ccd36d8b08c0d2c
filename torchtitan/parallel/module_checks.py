"""Refuses a plugin's module or mixer where a layout, a document mask or the KV cache would change what it computes.

All of these assume that tokens meet only in `attend`, and that the plan names every part. A module declares neither,
so a copy with random weights reads a few tokens, and shows what depends on what.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.config.schema import ParallelismConfig
from torchtitan.errors import InputError, shown
from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import BatchPlan, Layout
from torchtitan.layout.pipeline import PipelinePlan
from torchtitan.log import logger
from torchtitan.models.build import build_module
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import describe, family_of
from torchtitan.models.layers.norm import ProjectionNorm
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.parallel.module_probe import PROBE_LENGTH, ModuleProbe, TokenwiseAttention, UnsuitedModule, differ
from torchtitan.parallel.parts import blocks_of
from torchtitan.parallel.tensor import is_split

_LONGEST = 2048  # tokens that are read before a parameter counts as unused


def check_module(
    shape: ModelShape,
    layout: Layout,
    settings: ParallelismConfig,
    device: torch.device,
    pipeline: PipelinePlan | None = None,
    document_masking: bool = False,
    uses_fsdp: bool = False,
) -> None:
    """Raises `InputError` if the family has a plugin's module or mixer that such a job would compute wrongly.

    `uses_fsdp` is for a job that has FSDP even on one rank.
    """
    description = describe(shape)
    if all(isinstance(unit.mixer, AttentionSpec | GatedDeltaSpec) for unit in description.units if unit.mixer):
        return
    try:
        _check_parameters(build_module(shape), description, layout, pipeline, uses_fsdp or layout.ranks > 1)
        if document_masking and (part := ModuleProbe(shape, device, masking=True).mixing_documents()):
            raise UnsuitedModule(
                f"{part} mixes tokens outside `attend`, so one document or conversation would see the one before it. "
                "Start afresh wherever `positions` is 0, or train on plain text with data.document_masking = false."
            )
        if family_of(shape).has_specs:  # its mixers declare their rules for the layouts
            return
        if layout.cp > 1 and (part := ModuleProbe(shape, device).mixing_without_attend(TokenwiseAttention())):
            raise UnsuitedModule(
                f"{part} mixes tokens outside `attend`, or counts their positions itself, and a rank of context "
                "parallelism holds only part of a sequence. Set parallelism.context_parallel_degree = 1."
            )
        if layout.tp > 1:
            _check_tensor_parallel(ModuleProbe(shape, device), layout.tp, settings)
    except UnsuitedModule as error:
        raise InputError(f"model.name = {shown(shape.family)}: {error}") from None


def check_parameters_are_used(shape: ModelShape, device: torch.device, seq_len: int) -> None:
    """Raises `InputError` if the family is a plugin's module with a trainable parameter that it never reads."""
    if family_of(shape).has_specs:
        return
    probe = ModuleProbe(shape, device)
    # A short text may miss one that only some tokens or positions use, such as an expert.
    if probe.unread(min(seq_len, PROBE_LENGTH)) and (unread := probe.unread(min(seq_len, _LONGEST))):
        more = f" and {len(unread) - 1} more" if len(unread) > 1 else ""
        raise InputError(
            f"model.name = {shown(shape.family)}: its forward pass never reads the parameter {unread[0]}{more}. Use "
            "it, freeze it with requires_grad = False, or remove it."
        )


def check_blank_sequences(shape: ModelShape, batches: Iterable[BatchPlan], device: torch.device) -> None:
    """Raises `InputError` if one of the batches has blank sequences, and a plugin's own loss would count them."""
    padded = next((batch for batch in batches if batch.blank_share), None)
    if padded and not family_of(shape).has_specs and ModuleProbe(shape, device).counts_ignored_labels():
        raise InputError(
            f"model.name = {shown(shape.family)}: its loss counts tokens whose label is {IGNORE}, and so would count "
            f"the blank sequences with which this layout fills its batch of {padded.global_size}. Leave those tokens "
            f"out of the loss, or use a global batch of {padded.rows * padded.replicas}."
        )


def suits_the_cache(shape: ModelShape, device: torch.device) -> bool:
    """Returns whether the model can generate from the keys and values of one call to `attend` in each block."""
    if family_of(shape).has_specs:
        return True
    probe, backend = ModuleProbe(shape, device), TokenwiseAttention()
    lacking = not all(hasattr(module, "attend") for _, module in probe.sublayers("mixer"))
    try:
        if part := probe.mixing_without_attend(backend):
            reason = f"{part} mixes tokens outside `attend`, or counts their positions itself"
        elif lacking or backend.calls != 2 * len(
            blocks_of(probe.model, probe.description)
        ):  # the probe reads two texts
            reason = "not every block calls `attend` exactly once"
        else:
            return True
    except UnsuitedModule as error:
        reason = str(error).rstrip(".")
    logger.warning(f"note: {shape.family} generates without the KV cache, which is slower: {reason}.")
    return False


def _check_parameters(
    model: nn.Module, description: ModelDescription, layout: Layout, pipeline: PipelinePlan | None, uses_fsdp: bool
) -> None:
    first_names: dict[Tensor, str] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        layer, unit = description.layer_of(name), description.unit_of(name)
        if layer is None and unit is None and (layout.tp > 1 or pipeline):
            raise UnsuitedModule(
                f"the parameter {name} is in no part that the plan names, so tensor and pipeline parallelism cannot "
                "place it. Move it into one of those parts, or set both degrees to 1."
            )
        if layer is not None and unit is None and pipeline and _divides_block(pipeline, description, layer):
            raise UnsuitedModule(
                f"the parameter {name} is in neither branch that the plan names, and the pipeline divides its "
                "block. Move it into a branch, or give parallelism.pipeline_parallel_split_points whole layers."
            )
        if uses_fsdp and weight.ndim == 0:
            raise UnsuitedModule(f"the parameter {name} has no dimension, and FSDP needs one. Give it the shape (1,).")
        first = first_names.setdefault(weight, name)
        if uses_fsdp and not _may_share(first, name, description):
            raise UnsuitedModule(
                f"{first} and {name} are one parameter, and FSDP would make two of it. Only the embedding and the "
                "head can share one. Give each part its own, or run on one rank in float32."
            )


def _divides_block(pipeline: PipelinePlan, description: ModelDescription, layer: int) -> bool:
    units = {unit.name for unit in description.units if unit.layer == layer}
    return not any(units.issubset(stage) for stage in pipeline.stages)


def _may_share(first: str, second: str, description: ModelDescription) -> bool:
    """Returns whether FSDP keeps one parameter for both names: in one block or part, or in the embedding and head."""
    if description.layer_of(first) is not None or description.layer_of(second) is not None:
        return description.layer_of(first) == description.layer_of(second)
    parts = {first.partition(".")[0], second.partition(".")[0]}
    return len(parts) == 1 or parts == {description.embedding.module, description.head.module}


def _check_tensor_parallel(probe: ModuleProbe, degree: int, settings: ParallelismConfig) -> None:
    sublayers = [*probe.sublayers("mixer"), *probe.sublayers("mlp")]
    split = [(unit, module) for unit, module in sublayers if is_split(unit, settings)]
    gathered = [module for unit, module in sublayers if unit.kind == "mixer" or is_split(unit, settings)]
    if part := probe.mixing_outside(gathered):
        raise UnsuitedModule(
            f"{part} mixes tokens outside attention, where a rank of tensor parallelism holds only part of a sequence. "
            "Move that into the attention branch, or set parallelism.tensor_parallel_degree = 1."
        )
    calls = probe.calls_of([module for _, module in split])
    for unit, module in split:
        dims = {linear: dim for dim in (0, 1) for linear in probe.description.linears(unit, dim)}
        if module in calls and not _shares_add_up(module, dims, degree, *calls[module]):
            name, linears = unit.module, tuple(f"{linear}." for linear in dims)
            key = "tensor_parallel_attention_layers" if unit.kind == "mixer" else "tensor_parallel_mlp_layers"
            others = [f"{name}.{each}" for each, _ in module.named_parameters() if not each.startswith(linears)]
            uncovered = f" The plan does not cover {', '.join(others[:4])}." if others else ""
            raise UnsuitedModule(
                f"{name} is not the sum of the {degree} shares into which the plan's columns and rows divide it."
                f"{uncovered} Leave its layer out of parallelism.{key}, or set parallelism.tensor_parallel_degree = 1."
            )


@torch.no_grad()
def _shares_add_up(module: nn.Module, dims: Mapping[str, int], degree: int, args: Any, kwargs: Any, whole: Any) -> bool:
    """Runs the sublayer as each rank would, with its shard of each linear in `dims`, and compares the sum."""
    if any(isinstance(each, ProjectionNorm) for each in module.children()):  # it sums over the ranks by itself
        return True
    total: Any = 0
    try:
        for rank in range(degree):
            shares = {}
            for name, dim in dims.items():
                linear: Any = module.get_submodule(name)
                shares[f"{name}.weight"] = linear.weight.chunk(degree, dim)[rank]
                if linear.bias is not None:
                    shares[f"{name}.bias"] = linear.bias / degree if dim else linear.bias.chunk(degree)[rank]
            total = total + torch.func.functional_call(module, shares, args, kwargs)
    except Exception:  # a plugin's code may fail in any way on widths that it does not expect
        return False
    return not differ(total, whole)
