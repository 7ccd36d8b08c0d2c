"""The token embedding."""

import torch
from torch import Tensor, nn

from torchtitan.kernels.wrappable import Wrappable


class Embedding(Wrappable, nn.Embedding):
    def __init__(self, vocab_size: int, dim: int, scale: float = 1.0) -> None:
        super().__init__(vocab_size, dim)
        # Gemma rounds the factor to the weights' dtype, and its published weights were trained that way.
        dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64) if scale != 1 else ()
        self._scales = {dtype: torch.tensor(scale, dtype=dtype, device="cpu").item() for dtype in dtypes}

    def reset_parameters(self) -> None:
        """Weights are initialised after sharding, by `models.init`."""

    def compute(self, tokens: Tensor) -> Tensor:
        x = nn.Embedding.forward(self, tokens)
        return x * self._scales[x.dtype] if self._scales else x
