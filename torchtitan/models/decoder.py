"""The decoder of every family of layer specs, for one device."""

from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.loss import IGNORE
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.init import only_parameters_on_meta
from torchtitan.models.layers.cache import GenerationCache
from torchtitan.models.layers.head import Head
from torchtitan.models.layers.mlp import FeedForward, MoE
from torchtitan.models.layers.norm import Norm
from torchtitan.models.layers.router import PADDING, Replay
from torchtitan.models.specs.decoder import DecoderSpec, LayerSpec
from torchtitan.models.specs.mixer import MixerInputs
from torchtitan.models.specs.mlp import MLPSpec, MoESpec
from torchtitan.models.specs.params import NormSpec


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


class DecoderBlock(Wrappable):
    """A pipeline stage sets a branch to None if another stage has it."""

    def __init__(self, spec: LayerSpec, dim: int, kernels: Kernels, dropout: float) -> None:
        super().__init__()

        def norm(spec: NormSpec | None) -> Norm | None:
            return None if spec is None else Norm(spec, dim, kernels.pointwise)

        self.attention_norm = norm(spec.pre_norm)
        self.attention: nn.Module | None = spec.attention.module(dim, kernels, dropout)  # the mixer, of any kind
        self.attention_post_norm = norm(spec.post_norm)
        self.ffn_norm = norm(spec.pre_norm) if spec.mlp else None
        self.feed_forward = FeedForward(spec.mlp, dim, kernels, dropout) if isinstance(spec.mlp, MLPSpec) else None
        self.moe = MoE(spec.mlp, dim, kernels, dropout) if isinstance(spec.mlp, MoESpec) else None
        self.ffn_post_norm = norm(spec.post_norm) if spec.mlp else None

    def compute(
        self, x: Tensor, inputs: MixerInputs, real: Tensor | None = None, replay: Replay | None = None
    ) -> Tensor:
        """`real` [batch, seq] is false at padding, which a router leaves out of its balancing."""
        if self.attention is not None:
            x = x + _normed(self.attention_post_norm, self.attention(_normed(self.attention_norm, x), inputs))
        if self.feed_forward is not None:
            x = x + _normed(self.ffn_post_norm, self.feed_forward(_normed(self.ffn_norm, x)))
        if self.moe is not None:
            x = x + _normed(self.ffn_post_norm, self.moe(_normed(self.ffn_norm, x), replay, real))
        return x


class MTPBlock(DecoderBlock):
    """One depth of multi-token prediction: a block on the previous depth's output and the next token's embedding."""

    def __init__(self, spec: LayerSpec, dim: int, kernels: Kernels, dropout: float, norm: NormSpec) -> None:
        super().__init__(spec, dim, kernels, dropout)
        self.embedding_norm = Norm(norm, dim, kernels.pointwise)
        self.hidden_norm = Norm(norm, dim, kernels.pointwise)
        self.projection = Linear(2 * dim, dim, kernels.matmul)
        self.output_norm = Norm(norm, dim, kernels.pointwise)

    def compute(  # type: ignore[override]
        self, x: Tensor, inputs: MixerInputs, real: Tensor | None, embedded: Tensor, replay: Replay | None = None
    ) -> Tensor:
        joined = torch.cat([self.embedding_norm(embedded), self.hidden_norm(x)], dim=-1)
        return self.output_norm(super().compute(self.projection(joined), inputs, real, replay))


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


class Decoder(nn.Module):
    """A part that is set to None is skipped, which is all that a pipeline stage needs."""

    def __init__(self, spec: DecoderSpec, kernels: Kernels, dropout: float = 0.0) -> None:
        super().__init__()
        self.spec, self._is_sparse, self._reads_tokens = spec, bool(spec.routers), spec.has_value_embeddings
        self._position_embeddings = [layer.attention.position_embedding for layer in spec.blocks]
        self.tok_embeddings: Embedding | None = Embedding(spec.vocab_size, spec.dim, spec.embedding_scale)
        blocks = [DecoderBlock(layer, spec.dim, kernels, dropout) for layer in spec.layers]
        blocks += [MTPBlock(layer, spec.dim, kernels, dropout, spec.final_norm) for layer in spec.mtp_layers]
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
        cache: GenerationCache | None = None,
        scoring: bool = False,
        at: Tensor | None = None,
        tokens: Tensor | None = None,
        mtp_tokens: Tensor | None = None,
        mtp_labels: Tensor | None = None,
    ) -> Tensor:
        """Tokens, positions and labels are [batch, seq]. `Head` says what is returned, and explains `scoring` and `at`.

        With value embeddings, a stage whose `x` is hidden states needs the `tokens` too.

        The depths of multi-token prediction run only if they get their tokens and labels, both [batch, depth, seq].
        What passes between two stages then has 1 + depth times the rows: the hidden states, and the embeddings of each
        depth's tokens. So the embedding runs once, and the last stage needs no copy of it.
        """
        if positions is None:
            positions = torch.arange(x.size(1), device=x.device)[None]
        positions = positions.contiguous()  # a compiled block would be compiled again for other strides
        labels, real = self._without_padding(labels)
        functions = {int(index): self._position_embeddings[int(index)] for index in self.layers}
        embedded = {each: None if each is None else each(positions) for each in dict.fromkeys(functions.values())}

        def inputs(index: int, tokens: Tensor | None) -> MixerInputs:
            read = tokens.contiguous() if tokens is not None and self._reads_tokens else None
            return MixerInputs(positions, embedded[functions[index]], None if cache is None else cache[index], read)

        if self.tok_embeddings is not None:
            tokens = x
            x = self.tok_embeddings(x if mtp_tokens is None else torch.cat([x, *mtp_tokens.unbind(1)]))
        x, *ahead = (x,) if mtp_tokens is None else x.chunk(1 + mtp_tokens.size(1))
        for index in functions:
            if index < len(self.spec.layers):
                x = self.layers[str(index)](x, inputs(index, tokens), real)
        if self.norm is not None:
            x = self.norm(x)
        if self.output is None:
            return torch.cat([x, *ahead]) if ahead else x
        if mtp_tokens is None or mtp_labels is None:
            return self.output(x, labels, scoring, at)
        states, all_labels = [x], [labels]
        depths = zip(self.spec.mtp_indices, ahead, mtp_tokens.unbind(1), mtp_labels.unbind(1), strict=True)
        for index, embeddings, own_tokens, own_labels in depths:
            own_labels, real = self._without_padding(own_labels)
            states.append(self.layers[str(index)](states[-1], inputs(index, own_tokens), real, embeddings))
            all_labels.append(own_labels)
        return self.output(torch.cat(states), torch.cat(all_labels), with_depths=True)

    def _without_padding(self, labels: Tensor | None) -> tuple[Any, Tensor | None]:
        """Returns the labels as the loss takes them, and for routers a mask that is false at padding."""
        if not self._is_sparse or labels is None:
            return labels, None
        real = (labels != PADDING).contiguous()
        return labels.where(real, IGNORE), real


def meta_decoder(spec: DecoderSpec, kernels: Kernels, dropout: float, seed: int = 0) -> Decoder:
    """Builds the decoder with its parameters on the meta device. `seed` is for a mixer's random buffers."""
    with torch.device("meta"):
        model = Decoder(spec, kernels, dropout)
    blocks = zip(spec.blocks, model.layers.values(), strict=True)
    if with_buffers := [(layer, block) for layer, block in blocks if _has_buffers(block.get_submodule("attention"))]:
        with only_parameters_on_meta(seed):  # a buffer on the meta device has no values
            for layer, block in with_buffers:
                block.attention = layer.attention.module(spec.dim, kernels, dropout)
    return model


def _has_buffers(module: nn.Module) -> bool:
    return next(module.buffers(), None) is not None
