"""Finds the tensors that only a garbage collection frees, for `training.gc_debug`."""

import collections
import gc
from typing import Any

import torch

from torchtitan.log import logger

_LISTED = 5


def collect_and_log_cycles(step: int) -> None:
    flags, known = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
    finally:
        gc.set_debug(flags)
    if found := _describe(gc.garbage[known:]):
        logger.warning(f"gc_debug: after step {step}, reference cycles held {found}.")
    del gc.garbage[known:]
    gc.collect()


def _describe(garbage: list[Any]) -> str | None:
    # By `type`: `isinstance` would ask each object for its class, which runs the code of lazy modules and proxies.
    tensors = [item for item in garbage if issubclass(type(item), torch.Tensor)]
    if not tensors:
        return None
    tensors.sort(key=_bytes, reverse=True)
    largest = ", ".join(f"{str(each.dtype).removeprefix('torch.')}{list(each.shape)}" for each in tensors[:_LISTED])
    kinds = collections.Counter(type(item) for item in garbage if not issubclass(type(item), torch.Tensor))
    telling = sorted(kinds, key=lambda kind: (kind.__module__ == "builtins", -kinds[kind]))[:_LISTED]
    return (
        f"{len(tensors):,} tensors of {sum(map(_bytes, tensors)):,} bytes. The largest: {largest}. "
        f"The cycles' objects: {', '.join(f'{kinds[kind]:,} {kind.__qualname__}' for kind in telling)}"
    )


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
