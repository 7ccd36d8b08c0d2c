"""Gated DeltaNet as a mixer (Yang et al., 2024)."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from torchtitan.errors import InputError
from torchtitan.layout.model_cost import MixerCost
from torchtitan.models.specs.mixer import Mixer
from torchtitan.models.specs.params import Init, NormSpec, Params, ParamSpec, linear_params, matrix_elements

if TYPE_CHECKING:
    import numpy as np
    from torch import nn

    from torchtitan.kernels.choice import Kernels


def _initial_conv(size: int, uniform: np.ndarray, index: np.ndarray) -> np.ndarray:
    return (2 * uniform - 1) / math.sqrt(size)


def _initial_a_log(uniform: np.ndarray, index: np.ndarray) -> np.ndarray:
    """The rate of decay is uniform up to 16. Nearer to 0 than 0.01, a head's decay would hardly train."""
    import numpy as np

    return np.log(0.01 + (16 - 0.01) * uniform)


def _initial_dt_bias(uniform: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Inverts the softplus of a step size that is log-uniform from 0.001 to 0.1."""
    import numpy as np

    return np.log(np.expm1(0.001 * 100**uniform))


@dataclass(frozen=True)
class GatedDeltaSpec(Mixer):
    """Each value head has a state of `key_dim` by `value_dim`, and neighbouring value heads share a key head.

    Tensor parallelism splits the heads, and context parallelism passes the states on.
    """

    n_key_heads: int
    n_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int = 4
    norm_eps: float = 1e-6  # of the output norm
    negative_eigenvalues: bool = False  # beta is then twice the sigmoid
    # Qwen's heads start by forgetting almost at once, and OLMo's remember up to thousands of tokens.
    init: Literal["olmo", "qwen"] = field(default="olmo", compare=False)

    supports_tensor_parallel = supports_context_parallel = supports_cache = True
    may_reread_weights = may_draw_random_numbers = False
    projection: ClassVar[str | None] = "project"

    @property
    def name(self) -> str:
        return "Gated DeltaNet"

    @property
    def key_channels(self) -> int:
        return self.n_key_heads * self.key_dim

    @property
    def value_channels(self) -> int:
        return self.n_value_heads * self.value_dim

    @property
    def chunk_size(self) -> int:
        """The tokens that mix by matmuls. With more than a key has channels, those would outweigh the state's."""
        return min(64, max(16, 2 ** int(math.log2(self.key_dim))))

    def check(self) -> None:
        if self.n_value_heads % self.n_key_heads:
            below = self.n_value_heads // self.n_key_heads * self.n_key_heads
            raise InputError(
                f"model.linear_value_heads = {self.n_value_heads} must be a multiple of the {self.n_key_heads} key "
                f"heads of Gated DeltaNet. Use {f'{below} or ' if below else ''}{below + self.n_key_heads}, or change "
                "model.linear_key_heads."
            )

    def tensors(self, dim: int, output_std: float) -> Params:
        keys, values, heads = self.key_channels, self.value_channels, self.n_value_heads
        params: Params = {}
        for name, width in {"q": keys, "k": keys, "v": values, "z": values, "a": heads, "b": heads}.items():
            params |= linear_params(f"w{name}", dim, width, tp_dim=0)
        taps = Init(function=functools.partial(_initial_conv, self.conv_size))
        for name, width in {"q": keys, "k": keys, "v": values}.items():
            params[f"conv_{name}.weight"] = ParamSpec((width, 1, self.conv_size), taps, tp_dim=0)
        dt_bias = Init(mean=1.0) if self.init == "qwen" else Init(function=_initial_dt_bias)
        for name, init in {"A_log": Init(function=_initial_a_log), "dt_bias": dt_bias}.items():
            params[name] = ParamSpec((heads,), init, tp_dim=0, decay_scale=0)
        params |= NormSpec().tensors("norm", self.value_dim)
        return params | linear_params("wo", values, dim, output_std, tp_dim=1)

    def cost(self, dim: int) -> MixerCost:
        keys, values, heads, chunk = self.key_channels, self.value_channels, self.n_value_heads, self.chunk_size
        convolved, state = 2 * keys + values, values * self.key_dim
        return MixerCost(
            weights=matrix_elements(self.tensors(dim, output_std=0.0)),
            tp_sizes=(("Gated DeltaNet key heads", self.n_key_heads), ("Gated DeltaNet value heads", heads)),
            # A token reads the state with its key and its query, and writes it. Chunks are not the model's own work.
            flops=6 * (3 * state + self.conv_size * convolved),
            activations=2 * convolved + 2 * keys + 3 * values,
            float32_activations=values + heads * (chunk + 5) + state // chunk,
            # The state's further columns add their errors, their outputs, and their part of each chunk's state.
            cp_activations=heads * self.key_dim * (2 * chunk + self.key_dim) // chunk,
            state=state + heads * self.key_dim**2,
        )

    def module(self, dim: int, kernels: Kernels, dropout: float) -> nn.Module:
        from torchtitan.models.layers.gated_delta import GatedDeltaNet

        return GatedDeltaNet(self, dim, kernels, dropout)

    def apply_context_parallel(self, module: Any, context: Any) -> None:
        module.pieces = replace(module.pieces, group=context.group, head_tail=context.head_tail)
