"""Activation checkpointing: backward recomputes what forward did not keep."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torchtitan.config.schema import ActivationCheckpoint
from torchtitan.kernels.costly import ALWAYS_KEPT, MATMULS
from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.parts import Forward, blocks_of, wrap_forward


def apply_recompute(model: nn.Module, plan: ShardingPlan, settings: ActivationCheckpoint) -> None:
    recompute_blocks(blocks_of(model, plan), settings)


def recompute_blocks(blocks: Mapping[int, nn.Module], settings: ActivationCheckpoint) -> None:
    if settings.mode in ("none", "memory_budget"):  # a budget is for the compiler to spend
        return
    option = settings.selective_ac_option.lower() if settings.mode == "selective" else "1"
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": settings.preserve_rng_state}
    if option == "op":
        options["context_fn"] = _keep_costly_results

    def recomputed(forward: Forward) -> Forward:
        return functools.partial(checkpoint, forward, **options)

    every = 1 if option == "op" else max(1, int(option))
    for layer, block in blocks.items():
        if (layer + 1) % every == 0:
            wrap_forward(block, recomputed)


def _keep_costly_results() -> Any:
    """Keeps attention, reduce-scatters and every other matrix product."""
    products = {False: itertools.count(), True: itertools.count()}

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        name = operator.name()
        keep = next(products[context.is_recompute]) % 2 == 0 if name in MATMULS else name in ALWAYS_KEPT
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
