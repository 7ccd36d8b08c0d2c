"""Each parameter's settings, from its spec and from the first entry of `[[optimizer.groups]]` that matches it."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torchtitan.config.schema import OptimizerConfig, OptimizerGroupConfig
from torchtitan.errors import InputError, shown
from torchtitan.models.specs.params import ParamSpec

_NO_GROUP = OptimizerGroupConfig(match="")


def group_of(name: str, groups: Sequence[OptimizerGroupConfig]) -> OptimizerGroupConfig:
    return next((group for group in groups if re.search(group.match, name)), _NO_GROUP)


class ParamGroup(NamedTuple):
    """The settings of one weight. Weights with equal settings are updated together."""

    lr_scale: float
    weight_decay: float
    offload_state: bool
    eps_scale: float = 1.0
    decay_center: float = 0.0


def param_group(name: str, param: ParamSpec | None, settings: OptimizerConfig, as_matrix: bool) -> ParamGroup:
    """Multiplies what the job and its groups set for a weight by the multipliers of the weight's spec."""
    group = group_of(name, settings.groups)
    weight_decay = settings.weight_decay if group.weight_decay is None else group.weight_decay
    if param is None:
        return ParamGroup(group.lr_scale, weight_decay, group.offload_state)
    scale = param.matrix_rule_scale if as_matrix else 1.0
    return ParamGroup(
        group.lr_scale * param.lr_scale * scale,
        weight_decay * param.decay_scale / scale,
        group.offload_state,
        param.eps_scale,
        param.decay_center,
    )


def check_groups(groups: Sequence[OptimizerGroupConfig], names: Collection[str]) -> None:
    """Raises `InputError` for a group that applies to none of `names`, which are the whole model's parameters."""
    for group in groups:
        matching = [name for name in names if re.search(group.match, name)]
        setting = f"optimizer.groups: match = {shown(group.match)}"
        if not matching:
            examples = ", ".join(list(names)[:3])
            raise InputError(f"{setting} matches no parameter. Their names are such as {examples}.")
        if all(group_of(name, groups) is not group for name in matching):
            raise InputError(f"{setting} matches only what earlier groups take. The first match wins: move it up.")
