"""Rotary position embeddings over adjacent pairs of channels."""

import math

import torch
from torch import Tensor

from torchtitan.models.rope_spec import LinearScaling, Llama3Scaling, RopeSpec, YarnScaling


def rotations(positions: Tensor, rope: RopeSpec, head_dim: int) -> Tensor:
    """Positions [batch, seq] to cosines and sines [batch, seq, 1, head_dim / 2, 2]."""
    # In float32, the angle at position 100,000 would be off by 0.004.
    channels = torch.arange(0, head_dim, 2, dtype=torch.float64, device=positions.device)
    frequencies, scaling = rope.theta ** (-channels / head_dim), rope.scaling
    if isinstance(scaling, LinearScaling):
        frequencies = frequencies / scaling.factor
    elif isinstance(scaling, Llama3Scaling):
        turns = frequencies * scaling.original_length / math.tau
        few, many = scaling.low_freq_factor, scaling.high_freq_factor
        kept = ((turns - few) / (many - few)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling.factor)
    elif isinstance(scaling, YarnScaling):
        first, last = _ramp_ends(scaling, rope.theta, head_dim)
        stretched = ((channels / 2 - first) / (last - first or 0.001)).clamp(0, 1)
        frequencies = frequencies * (1 - stretched + stretched / scaling.factor)
    angles = positions[..., None, None] * frequencies
    rotation = torch.stack([angles.cos(), angles.sin()], dim=-1)
    return (rotation * scaling.attention_factor if isinstance(scaling, YarnScaling) else rotation).float()


def _ramp_ends(yarn: YarnScaling, theta: float, head_dim: int) -> tuple[float, float]:
    """The pairs of channels that turn `beta_fast` and `beta_slow` times within the original length."""
    first, last = (
        head_dim / 2 * math.log(yarn.original_length / (turns * math.tau), theta)
        for turns in (yarn.beta_fast, yarn.beta_slow)
    )
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)
