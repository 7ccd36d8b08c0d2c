"""A GPT-2-style family from outside the package: learned positions, LayerNorm, GELU, biases and dropout.

    torchtitan train --job.config_file examples/gpt2.toml
    torchtitan verify --ranks 8 --job.config_file examples/gpt2.toml \\
        --parallelism.tensor_parallel_degree 2 --parallelism.pipeline_parallel_degree 2
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan import Flavor, Head, Init, Kernels, ModelShape, ShardingPlan, Sublayer, register_model

MAX_POSITIONS = 1024


class Shape(ModelShape):
    """Limits the sequence to the learned positions, and counts the parameters and FLOPs of this model."""

    max_positions = MAX_POSITIONS

    @property
    def block_matrix_size(self) -> int:
        return self.dim * (2 * (self.n_heads + self.n_kv_heads) * self.head_dim + 2 * self.ffn_hidden_dim)

    @property
    def parameter_count(self) -> int:
        biases = (self.n_heads + 2 * self.n_kv_heads) * self.head_dim + self.ffn_hidden_dim + 4 * self.dim
        return super().parameter_count + self.n_layers * biases + (MAX_POSITIONS + 1) * self.dim


class Attention(nn.Module):
    def __init__(self, shape: ModelShape, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.head_dim = shape.head_dim
        self.query = nn.Linear(shape.dim, shape.n_heads * shape.head_dim)
        self.key = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.value = nn.Linear(shape.dim, shape.n_kv_heads * shape.head_dim)
        self.project = nn.Linear(shape.n_heads * shape.head_dim, shape.dim)
        self.dropout = nn.Dropout(dropout)
        self.attend = kernels.attention.attend  # context parallelism and the KV cache replace it

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        # Heads are counted from the width, which tensor parallelism divides.
        q, k, v = (f(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for f in (self.query, self.key, self.value))
        return self.dropout(self.project(self.attend(q, k, v, positions).transpose(1, 2).flatten(2)))


class MLP(nn.Module):
    def __init__(self, shape: ModelShape, dropout: float) -> None:
        super().__init__()
        self.expand = nn.Linear(shape.dim, shape.ffn_hidden_dim)
        self.project = nn.Linear(shape.ffn_hidden_dim, shape.dim)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.project(F.gelu(self.expand(x), approximate="tanh")))


class Block(nn.Module):
    def __init__(self, shape: ModelShape, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(shape.dim, shape.norm_eps), nn.LayerNorm(shape.dim, shape.norm_eps)
        self.attn: Any = Attention(shape, kernels, dropout)
        self.mlp: Any = MLP(shape, dropout)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        if self.attn is not None:
            x = x + self.attn(self.ln_1(x), positions)
        return x if self.mlp is None else x + self.mlp(self.ln_2(x))


class GPT2(nn.Module):
    """A pipeline stage sets to None the parts that other stages hold."""

    def __init__(self, shape: ModelShape, kernels: Kernels, dropout: float) -> None:
        super().__init__()
        self.wte: Any = nn.Embedding(shape.vocab_size, shape.dim)
        self.wpe = nn.Embedding(MAX_POSITIONS, shape.dim)
        self.h = nn.ModuleDict({str(layer): Block(shape, kernels, dropout) for layer in range(shape.n_layers)})
        self.ln_f: Any = nn.LayerNorm(shape.dim, shape.norm_eps)
        self.lm_head: Any = Head(shape.dim, shape.vocab_size, kernels)
        if shape.tie_embeddings:
            self.lm_head.weight = self.wte.weight

    def forward(self, x: Tensor, positions: Tensor | None = None, labels: Tensor | None = None) -> Tensor:
        if positions is None:
            positions = torch.arange(x.size(1), device=x.device)[None]
        if self.wte is not None:
            x = self.wte(x) + self.wpe(positions)
        for block in self.h.values():
            x = block(x, positions)
        if self.ln_f is not None:
            x = self.ln_f(x)
        return x if self.lm_head is None else self.lm_head(x, labels)


def init(name: str, shape: ModelShape, depth_init: bool) -> Init:
    *_, module, kind = name.split(".")
    if kind == "bias":
        return Init()
    if module.startswith("ln_"):
        return Init(mean=1.0)
    return Init(std=0.02 / (2 * shape.n_layers) ** 0.5 if module == "project" else 0.02)


PLAN = ShardingPlan(
    embedding="wte",
    positions="wpe",
    blocks="h",
    attention=Sublayer("attn", norm="ln_1", columns=("query", "key", "value"), rows=("project",)),
    mlp=Sublayer("mlp", norm="ln_2", columns=("expand",), rows=("project",)),
    final_norm="ln_f",
    head="lm_head",
)
register_model(
    "gpt2",
    GPT2,
    # The multiplier applies to Llama's 8/3, so 1.5 gives an MLP of four times the width.
    flavors={"debugmodel": Flavor(128, 4, 4, ffn_multiplier=1.5), "124M": Flavor(768, 12, 12, ffn_multiplier=1.5)},
    init=init,
    plan=PLAN,
    shape_type=Shape,
    unused_keys=("norm_type", "rope_theta", "rope_scaling", "depth_init"),
)
