"""Mixed precision on one rank. It rounds as FSDP does, without the copies that FSDP makes even of a single shard."""

import torch
from torch import nn

from torchtitan.models.plan import ShardingPlan
from torchtitan.parallel.parts import blocks_of, child, substitute_weights


def compute_in(dtype: torch.dtype, model: nn.Module, plan: ShardingPlan) -> None:
    """Each part casts its weights when it runs, so that backward widens their gradients as soon as it has them."""
    ends = [child(model, plan.embedding), child(model, plan.head)]
    tied = ends[0].weight is ends[1].weight  # then both read one copy, which the root makes
    remaining = set(model.parameters())
    for part in (*blocks_of(model, plan).values(), *([] if tied else ends), model):
        own = remaining.intersection(part.parameters())
        substitute_weights(part, own.__contains__, lambda weight: weight.to(dtype))
        remaining -= own
