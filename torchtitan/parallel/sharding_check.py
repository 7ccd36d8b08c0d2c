"""Checks at start-up that the parameters are sharded as far as the layout implies."""

from collections.abc import Mapping

from torch import Tensor

from torchtitan.config.schema import ParallelismConfig
from torchtitan.errors import RunError
from torchtitan.layout.degrees import Layout
from torchtitan.models.plan import PLAN, ShardingPlan
from torchtitan.parallel.tensor import is_split
from torchtitan.runtime.shards import shard_count

_NAMED = 8


def check_sharding(
    weights: Mapping[str, Tensor], plan: ShardingPlan, layout: Layout, settings: ParallelismConfig
) -> None:
    """The expectation comes from the layout and not from the plan's lists, so a matrix that they miss shows."""
    held = implied = 0.0
    excess = {}
    for name, weight in weights.items():
        split = weight.ndim > 1 and not _left_whole(name, plan, settings)
        shards, expected = shard_count(weight), layout.dp_shard * layout.cp * (layout.tp if split else 1)
        held += weight.numel() / shards
        implied += weight.numel() / expected
        if shards < expected:
            excess[f"{name} (in {shards} parts, not {expected})"] = weight.numel() / shards
    if held > implied * (1 + settings.sharding_tolerance):
        worst = sorted(excess, key=lambda name: -excess[name])
        more = f", and {len(worst) - _NAMED} more" if len(worst) > _NAMED else ""
        raise RunError(
            f"A rank holds {held / implied - 1:.0%} more parameters than {layout} implies: {', '.join(worst[:_NAMED])}"
            f"{more}. Fix the model's sharding plan, or raise parallelism.sharding_tolerance."
        )


def _left_whole(name: str, plan: ShardingPlan, settings: ParallelismConfig) -> bool:
    if not name.startswith(f"{plan.blocks}."):
        return False
    layer, sublayer, *within = name.removeprefix(f"{plan.blocks}.").split(".")
    if plan.moe and sublayer == plan.moe:  # its router and shared experts run on the slice of the sequence
        is_divided = settings.expert_parallel_degree > 1 or is_split(int(layer), settings.tensor_parallel_mlp_layers)
        return not (within[0] == "experts" and is_divided)
    if plan is PLAN and within[0] in ("wq_a", "wkv_a"):  # all the heads of latent attention read these
        return True
    chosen = {
        plan.attention.name: settings.tensor_parallel_attention_layers,
        plan.mlp.name: settings.tensor_parallel_mlp_layers,
    }
    return not is_split(int(layer), chosen.get(sublayer))
