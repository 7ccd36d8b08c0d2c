"""Checks at start-up that the parameters are sharded as far as the layout implies."""

from collections.abc import Mapping

from torch import Tensor

from torchtitan.config.schema import ParallelismConfig
from torchtitan.errors import RunError
from torchtitan.layout.degrees import Layout
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import family_of
from torchtitan.parallel.tensor import is_split
from torchtitan.runtime.shards import shard_count

_NAMED = 8


def check_sharding(
    weights: Mapping[str, Tensor],
    description: ModelDescription,
    layout: Layout,
    settings: ParallelismConfig,
    bitwise: bool = False,
) -> None:
    """Raises `RunError` if this rank holds more of the parameters than the layout implies."""
    held = implied = 0.0
    excess = {}
    for name, weight in weights.items():
        split = _should_be_split(name, description, settings, bitwise)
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


def _should_be_split(name: str, description: ModelDescription, settings: ParallelismConfig, bitwise: bool) -> bool:
    param, unit = description.params[name], description.unit_of(name)
    if param.routed and (bitwise or settings.expert_parallel_degree > 1):
        return settings.expert_parallel_degree > 1
    if unit is not None and not is_split(unit, settings):
        return False
    # Where placements were inferred and not declared, a matrix that they leave whole may have been missed.
    return param.tp_dim is not None or (len(param.shape) > 1 and not family_of(description.shape).has_specs)
