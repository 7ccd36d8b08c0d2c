"""Rotary position embeddings as data, with the ways to stretch them to a longer context."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True)
class Llama3Scaling:
    """Channels that turn fewer than `low_freq_factor` times in the original length are stretched in full, and those
    that turn more than `high_freq_factor` times not at all."""

    factor: float
    original_length: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class YarnScaling:
    """The same idea, with `beta_slow` and `beta_fast` turns as the limits and a ramp that is linear in the channel."""

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool  # whether the ramp begins and ends at whole channels
    attention_factor: float  # multiplies the queries and the keys


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
