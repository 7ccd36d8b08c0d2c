"""What the parallel code needs to know about a model, as data: the names of its parts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sublayer:
    """One of a block's two residual branches. The block skips it once its attribute is None."""

    name: str
    norm: str
    columns: tuple[str, ...]  # linears whose outputs tensor parallelism splits; these and the rows may have biases
    rows: tuple[str, ...]  # linears whose inputs it splits
    # Its attribute `(x, *columns) -> outputs`, if it reads its input through that alone, and treats each position
    # alone after the rows. Async tensor parallelism replaces it, and can then overlap all the sublayer's collectives.
    project: str | None = None
    post_norm: str | None = None  # a second norm, of the branch's output


@dataclass(frozen=True)
class ShardingPlan:
    embedding: str
    blocks: str  # a ModuleDict keyed by layer index, so that names survive a pipeline's split
    # In a plugin's module, it calls its attribute `attend(q, k, v, positions)`, which CP and the KV cache replace.
    attention: Sublayer
    mlp: Sublayer
    final_norm: str
    head: str
    positions: str | None = None  # an embedding of learned positions, which goes wherever `embedding` goes
    moe: str | None = None  # a sparse block's `MoE`, which takes the place of its MLP, between the same norms


PLAN = ShardingPlan(
    embedding="tok_embeddings",
    blocks="layers",
    attention=Sublayer("attention", "attention_norm", ("wq", "wk", "wv"), ("wo",), "project", "attention_post_norm"),
    mlp=Sublayer("feed_forward", "ffn_norm", ("w1", "w3"), ("w2",), "project", "ffn_post_norm"),
    final_norm="norm",
    head="output",
    moe="moe",
)
