"""Rotary position embeddings over adjacent pairs of channels."""

import math

import torch
from torch import Tensor

from torchtitan.models.shape import ModelShape


def rotations(positions: Tensor, shape: ModelShape) -> Tensor:
    """Positions [batch, seq] to cosines and sines [batch, seq, 1, head_dim / 2, 2]."""
    # In float32, the angle at position 100,000 would be off by 0.004.
    channels = torch.arange(0, shape.head_dim, 2, dtype=torch.float64, device=positions.device)
    frequencies = shape.rope_theta ** (-channels / shape.head_dim)
    if shape.rope_scaling == "llama3":
        turns = frequencies * shape.rope_original_length / math.tau
        few, many = shape.rope_low_freq_factor, shape.rope_high_freq_factor
        kept = ((turns - few) / (many - few)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / shape.rope_factor)
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()
