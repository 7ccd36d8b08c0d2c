"""What decides how a job rounds. `training.bitwise` keeps a run's bits for as long as none of it changes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from torchtitan import __version__
from torchtitan.config.keys import KEYS
from torchtitan.errors import shown
from torchtitan.runtime.device import hardware_kind
from torchtitan.training.job import Job

BITWISE = "training.bitwise"
_PLATFORM = ("hardware", "kernels", "torch", "torchtitan")
# Each of these keys, with those that matter only while it is on, or above 1.
_ROUNDING_KEYS = {
    BITWISE: ("training.bitwise_microbatch_size",),
    "parallelism.tensor_parallel_degree": (
        "parallelism.tensor_parallel_attention_layers",
        "parallelism.tensor_parallel_mlp_layers",
        "parallelism.disable_loss_parallel",
    ),
    "parallelism.context_parallel_degree": (
        "parallelism.context_parallel_rotate_method",
        "parallelism.context_parallel_load_balancer",
    ),
    "compile.enable": ("compile.components", "compile.backend"),
    "training.mixed_precision_param": (),
    "optimizer.muon.precision": (),
    "optimizer.implementation": (),
    "debug.reference_kernels": (),
}


def _is_on(value: object) -> bool:
    return value is True or (type(value) is int and value > 1)


def platform_of(job: Job) -> dict[str, str]:
    """Describes what the job computes with, apart from its settings. All ranks call it together."""
    kernels = dataclasses.replace(job.kernels, missing=None)
    own = (hardware_kind(job.world.device), str(kernels), str(torch.__version__), __version__)
    found = sorted(job.world.merge(dict.fromkeys(zip(_PLATFORM, own, strict=True))))  # the nodes may differ
    return {name: " and ".join(value for key, value in found if key == name) for name in _PLATFORM}


def rounding_changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Describes each change in the rounding. Each argument holds a job's settings by dotted key, and its platform."""

    def both(key: str) -> list[Any]:
        return [each.get(key, KEYS[key].default if key in KEYS else None) for each in (before, now)]

    keys = [name for name in _PLATFORM if name in before and name in now]
    for key, dependents in _ROUNDING_KEYS.items():
        keys += [key, *dependents] if all(map(_is_on, both(key))) else [key]
    values = {key: both(key) for key in keys}
    return [f"{key} = {shown(new, 200)}, was {shown(old, 200)}" for key, (old, new) in values.items() if old != new]
