"""A digest of a tensor's bits that is computed on its device, and that adds up over its shards.

It is the sum, modulo 2^64, of each element's bits times a pseudo-random odd key for each of its indices. The bits enter
32 at a time, so a change in one element always changes it. It finds faults, and is no defence against a forger.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

# A chunk is widened to int64. On a CPU it stays in the cache, and on a GPU it is worth a launch.
_CPU_CHUNK, _DEVICE_CHUNK = 2**16, 2**23
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def tensor_digest(values: Tensor, starts: Sequence[int] | None = None) -> Tensor:
    """Returns the digest of a plain tensor of any dtype, as an int64 scalar on its device, without waiting for that.

    If `values` is a shard, `starts` gives its first index along each dimension of the whole tensor.
    """
    if not values.numel():
        return torch.zeros((), dtype=torch.int64, device=values.device)
    *outer, last = starts or [0] * max(1, values.ndim)
    words = math.ceil(values.itemsize / 4)
    rows = (
        values.detach().contiguous().view(-1).view(_WORDS[values.itemsize // words]).view(values.shape[:-1].numel(), -1)
    )
    chunk = _CPU_CHUNK if values.is_cpu else _DEVICE_CHUNK
    sums = torch.zeros(len(rows), dtype=torch.int64, device=values.device)
    for at, columns in enumerate(rows.split(chunk, dim=1)):
        keys = _keys(len(outer), last * words + at * chunk, columns.size(1), values.device)
        sums += torch.cat([part.long().mul_(keys).sum(dim=1) for part in columns.split(chunk // len(keys))])
    sums = sums.view(values.shape[:-1])
    for dim, start in reversed(list(enumerate(outer))):
        sums = (sums * _keys(dim, start, sums.size(-1), values.device)).sum(dim=-1)
    return sums


def _keys(dim: int, start: int, count: int, device: torch.device) -> Tensor:
    """Returns SplitMix64's outputs for those indices of a dimension, made odd."""
    first = (dim << 48) + start + 1
    keys = torch.arange(first, first + count, device=device) * _signed(0x9E3779B97F4A7C15)
    keys = _folded(keys, 30) * _signed(0xBF58476D1CE4E5B9)
    keys = _folded(keys, 27) * _signed(0x94D049BB133111EB)
    return _folded(keys, 31) | 1


def _folded(keys: Tensor, bits: int) -> Tensor:
    return keys ^ ((keys >> bits) & (2 ** (64 - bits) - 1))  # the mask undoes the sign's extension


def _signed(number: int) -> int:
    return number - 2**64
