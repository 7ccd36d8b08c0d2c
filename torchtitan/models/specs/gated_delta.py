"""Gated DeltaNet as a mixer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GatedDeltaSpec:
    n_key_heads: int
    n_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4
    norm_eps: float = 1e-6  # of the output norm
    negative_eigenvalues: bool = False  # beta is then twice the sigmoid

    def check(self) -> None:
        pass
