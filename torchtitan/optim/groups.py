"""Finds the entry of `[[optimizer.groups]]` that applies to a parameter: the first that matches its name."""

import re
from collections.abc import Collection, Sequence

from torchtitan.config.schema import OptimizerGroupConfig
from torchtitan.errors import InputError, shown

_NO_GROUP = OptimizerGroupConfig(match="")


def group_of(name: str, groups: Sequence[OptimizerGroupConfig]) -> OptimizerGroupConfig:
    return next((group for group in groups if re.search(group.match, name)), _NO_GROUP)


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
