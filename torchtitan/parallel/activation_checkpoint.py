"""Activation checkpointing: backward recomputes what forward did not keep."""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.kernels.saved_ops import ALWAYS_KEPT, KEPT_OPERATOR, MATMULS
from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.models.description import ModelDescription
from torchtitan.models.layers.router import Router
from torchtitan.parallel.parts import blocks_of
from torchtitan.runtime.shards import local

Shape = tuple[int, ...]


def apply_activation_checkpoint(
    model: nn.Module, description: ModelDescription, settings: ActivationCheckpointConfig
) -> None:
    blocks = blocks_of(model, description)
    with_backward = {layer: block for layer, block in blocks.items() if layer not in description.forward_only_layers}
    recompute_blocks(with_backward, settings, description.blocks)


def recompute_blocks(
    blocks: Mapping[int, nn.Module], settings: ActivationCheckpointConfig, parent: str = "layers"
) -> None:
    """Checkpoints the blocks that the settings choose. `parent` is the path of the module that holds them."""
    if not settings.recomputes:
        return
    if settings.mode == "memory_budget":  # it is for the compiler to spend, but not on a router's choices
        for router in (each for block in blocks.values() for each in _routers(block)):
            wrap_forward(router, _recomputed(settings, frozenset(), has_router=True))
        return
    every = 1 if settings.mode == "full" or settings.by_operator else max(1, int(settings.selective_ac_option))
    for layer, block in blocks.items():
        if (layer + 1) % every == 0:
            forced = _forced_shapes(block, f"{parent}.{layer}", settings)
            wrap_forward(block, _recomputed(settings, forced, has_router=bool(_routers(block))))


def block_linears(model: nn.Module, description: ModelDescription) -> list[str]:
    modules = model.get_submodule(description.blocks).named_modules(prefix=description.blocks)
    return [name for name, module in modules if isinstance(module, nn.Linear)]


def unmatched_forced_notes(settings: ActivationCheckpointConfig, linears: Collection[str]) -> list[str]:
    """Returns a note for each name that matches no linear, except the default, a router that a dense model lacks."""
    parts, default = (
        each.per_op_sac_force_recompute_mm_shapes_by_fqns for each in (settings, ActivationCheckpointConfig())
    )
    return [
        f"{part!r} in activation_checkpoint.per_op_sac_force_recompute_mm_shapes_by_fqns matches no linear of a block."
        for part in parts
        if part not in default and not any(part in name for name in linears)
    ]


def _routers(block: nn.Module) -> list[Router]:
    return [module for module in block.modules() if isinstance(module, Router)]


def _recomputed(
    settings: ActivationCheckpointConfig, forced: frozenset[Shape], has_router: bool
) -> Callable[[Forward], Forward]:
    """Returns a wrapper that checkpoints a forward. With `has_router`, the router's choices are never recomputed."""
    options: dict[str, Any] = {
        "use_reentrant": False,
        "preserve_rng_state": settings.preserve_rng_state,
        "early_stop": settings.early_stop,
        "determinism_check": settings.determinism_check,
    }
    if settings.by_operator:
        options["context_fn"] = functools.partial(_keep_costly_results, forced)
        return lambda forward: functools.partial(checkpoint, forward, **options)
    return lambda forward: functools.partial(_checkpoint_whole, settings.debug, has_router, forward, **options)


def _checkpoint_whole(debug: bool, has_router: bool, *args: Any, **kwargs: Any) -> Any:
    """Checkpoints a whole call. `debug` would replace the `context_fn`, which the compiler always has."""
    if not torch.compiler.is_compiling():
        return checkpoint(*args, **kwargs, debug=debug)
    if has_router:
        return checkpoint(*args, **kwargs, context_fn=_keep_decisions)
    return checkpoint(*args, **kwargs)


def _keep_decisions() -> Any:
    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        return CheckpointPolicy.MUST_SAVE if operator.name() == KEPT_OPERATOR else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _forced_shapes(block: nn.Module, prefix: str, settings: ActivationCheckpointConfig) -> frozenset[Shape]:
    parts = settings.per_op_sac_force_recompute_mm_shapes_by_fqns
    return frozenset(
        tuple(local(module.weight).shape)
        for name, module in block.named_modules(prefix=prefix)
        if isinstance(module, nn.Linear) and any(part in name for part in parts)
    )


def _weight_shape(operator: str, arguments: tuple[Any, ...]) -> Shape:
    """Returns the shape of a matmul's second operand, as `nn.Linear` stores it."""
    weight = arguments[1][0] if isinstance(arguments[1], list | tuple) else arguments[1]
    return tuple(weight.shape if "linear" in operator else reversed(weight.shape))


def _keep_costly_results(forced: frozenset[Shape]) -> Any:
    """Keeps attention, reduce-scatters and every other matmul. Those of a `forced` shape are never kept or counted."""
    matmuls = {False: itertools.count(), True: itertools.count()}

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = operator.name()
        if name not in MATMULS:
            keep = name in ALWAYS_KEPT
        elif forced and _weight_shape(name, args) in forced:
            keep = False
        else:
            keep = next(matmuls[context.is_recompute]) % 2 == 0
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
