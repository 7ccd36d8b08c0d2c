"""Llama 2 and Llama 3, for one device."""

import torch
from torch import Tensor, nn

from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.linear import Linear
from torchtitan.kernels.pointwise import RMSNorm
from torchtitan.models.init import Init
from torchtitan.models.layers.head import Head
from torchtitan.models.layers.rope import rotations
from torchtitan.models.plan import ShardingPlan, Sublayer
from torchtitan.models.shape import ModelShape


def _norm(shape: ModelShape, kernels: Kernels) -> nn.Module:
    if shape.norm_type == "rmsnorm":
        return RMSNorm(shape.dim, shape.norm_eps, kernels.pointwise)
    return nn.LayerNorm(shape.dim, shape.norm_eps, elementwise_affine=shape.norm_type == "layernorm", bias=False)


class Attention(nn.Module):
    def __init__(self, shape: ModelShape, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.head_dim, self.kernels = shape.head_dim, kernels
        self.wq = Linear(shape.dim, shape.n_heads * shape.head_dim, kernels.matmul)
        self.wk = Linear(shape.dim, shape.n_kv_heads * shape.head_dim, kernels.matmul)
        self.wv = Linear(shape.dim, shape.n_kv_heads * shape.head_dim, kernels.matmul)
        self.wo = Linear(shape.n_heads * shape.head_dim, shape.dim, kernels.matmul)
        self.dropout = nn.Dropout(dropout)
        self.project, self.attend = kernels.matmul.project, kernels.attention.attend

    def forward(self, x: Tensor, rotation: Tensor, positions: Tensor) -> Tensor:
        projected = self.project(x, self.wq, self.wk, self.wv)
        q, k, v = (channels.unflatten(-1, (-1, self.head_dim)) for channels in projected)
        q, k = self.kernels.pointwise.rotate(q, rotation), self.kernels.pointwise.rotate(k, rotation)
        heads = self.attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), positions)
        return self.dropout(self.wo(heads.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    def __init__(self, shape: ModelShape, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.kernels, self.project = kernels, kernels.matmul.project
        self.w1 = Linear(shape.dim, shape.ffn_hidden_dim, kernels.matmul)
        self.w2 = Linear(shape.ffn_hidden_dim, shape.dim, kernels.matmul)
        self.w3 = Linear(shape.dim, shape.ffn_hidden_dim, kernels.matmul)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.project(x, self.w1, self.w3)
        return self.dropout(self.w2(self.kernels.pointwise.swiglu(gate, up)))


class Block(nn.Module):
    def __init__(self, shape: ModelShape, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.attention_norm = _norm(shape, kernels)
        self.attention: Attention | None = Attention(shape, kernels, dropout)
        self.ffn_norm = _norm(shape, kernels)
        self.feed_forward: FeedForward | None = FeedForward(shape, kernels, dropout)

    def forward(self, x: Tensor, rotation: Tensor, positions: Tensor) -> Tensor:
        if self.attention is not None:
            x = x + self.attention(self.attention_norm(x), rotation, positions)
        if self.feed_forward is not None:
            x = x + self.feed_forward(self.ffn_norm(x))
        return x


class Llama(nn.Module):
    """A part that is set to None is skipped, which is all that a pipeline stage needs."""

    plan = ShardingPlan(
        embedding="tok_embeddings",
        blocks="layers",
        attention=Sublayer(
            "attention", norm="attention_norm", columns=("wq", "wk", "wv"), rows=("wo",), project="project"
        ),
        mlp=Sublayer("feed_forward", norm="ffn_norm", columns=("w1", "w3"), rows=("w2",), project="project"),
        final_norm="norm",
        head="output",
    )

    def __init__(self, shape: ModelShape, kernels: Kernels, dropout: float = 0.0) -> None:
        super().__init__()
        self.shape = shape
        table = torch.empty(shape.vocab_size, shape.dim)
        self.tok_embeddings: nn.Embedding | None = nn.Embedding.from_pretrained(table, freeze=False)
        self.layers = nn.ModuleDict({str(layer): Block(shape, kernels, dropout) for layer in range(shape.n_layers)})
        self.norm: nn.Module | None = _norm(shape, kernels)
        self.output: Head | None = Head(shape.dim, shape.vocab_size, kernels)
        if shape.tie_embeddings:
            self.output.weight = self.tok_embeddings.weight

    def forward(self, x: Tensor, positions: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        """Tokens, positions and labels [batch, seq]: logits [batch, seq, vocab], or with labels the summed loss."""
        if positions is None:
            positions = torch.arange(x.size(1), device=x.device)[None]
        positions = positions.contiguous()  # a compiled block would be compiled again for other strides
        rotation = rotations(positions, self.shape)
        if self.tok_embeddings is not None:
            x = self.tok_embeddings(x)
        for block in self.layers.values():
            x = block(x, rotation, positions)
        if self.norm is not None:
            x = self.norm(x)
        return x if self.output is None else self.output(x, labels)


def initializer(name: str, shape: ModelShape, depth_init: bool = True) -> Init:
    *path, module, _ = name.split(".")
    if module.endswith("norm"):
        return Init(mean=1.0)
    # A tied table is drawn as an output: with the embedding's spread, the first loss would be about 95.
    if module == "output" or (module == "tok_embeddings" and shape.tie_embeddings):
        return Init(std=shape.dim**-0.5, limit=3 * shape.dim**-0.5)
    if module == "tok_embeddings":
        return Init(std=1.0)
    if module in ("wo", "w2", "w3"):
        depth = int(path[1]) + 1 if depth_init else shape.n_layers
        return Init(std=0.02 / (2 * depth) ** 0.5, limit=2.0)
    return Init(std=0.02, limit=2.0)
