"""The decoder of every built-in family, for one device."""

import torch
from torch import Tensor, nn

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.loss import IGNORE
from torchtitan.models.layers.block import Block
from torchtitan.models.layers.cache import KVCache
from torchtitan.models.layers.embedding import Embedding
from torchtitan.models.layers.head import Head
from torchtitan.models.layers.norm import Norm
from torchtitan.models.layers.rope import rotations
from torchtitan.models.layers.router import PADDING
from torchtitan.models.spec import DecoderSpec


class Decoder(nn.Module):
    """A part that is set to None is skipped, which is all that a pipeline stage needs."""

    def __init__(self, spec: DecoderSpec, kernels: Kernels, dropout: float = 0.0) -> None:
        super().__init__()
        self.spec, self._is_sparse = spec, bool(spec.routers)
        self.tok_embeddings: Embedding | None = Embedding(spec.vocab_size, spec.dim, spec.embedding_scale)
        blocks = (Block(layer, spec.dim, kernels, dropout) for layer in spec.layers)
        self.layers = nn.ModuleDict({str(index): block for index, block in enumerate(blocks)})
        self.norm: Norm | None = Norm(spec.final_norm, spec.dim, kernels.pointwise)
        self.output: Head | None = Head(spec.dim, spec.vocab_size, kernels, spec.logit_softcap)
        if spec.tie_embeddings:
            self.output.weight = self.tok_embeddings.weight

    def forward(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        cache: KVCache | None = None,
        scoring: bool = False,
        at: Tensor | None = None,
    ) -> Tensor:
        """Tokens, positions and labels are [batch, seq]. `Head` says what is returned, and what the last two mean."""
        if positions is None:
            positions = torch.arange(x.size(1), device=x.device)[None]
        positions = positions.contiguous()  # a compiled block would be compiled again for other strides
        real = None
        if self._is_sparse and labels is not None:
            real = (labels != PADDING).contiguous()
            labels = labels.where(real, IGNORE)
        specs = {int(index): self.spec.layers[int(index)].attention for index in self.layers}
        kinds = dict.fromkeys((spec.rope, spec.rope_dim) for spec in specs.values())
        rotation = {(rope, size): rope and rotations(positions, rope, size) for rope, size in kinds}
        if self.tok_embeddings is not None:
            x = self.tok_embeddings(x)
        for (index, spec), block in zip(specs.items(), self.layers.values(), strict=True):
            x = block(x, rotation[spec.rope, spec.rope_dim], positions, None if cache is None else cache[index], real)
        if self.norm is not None:
            x = self.norm(x)
        return x if self.output is None else self.output(x, labels, scoring, at)
