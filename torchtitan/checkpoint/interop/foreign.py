"""What the readers of other projects' Llamas share: the tensors that the sizes imply, and the tokenizer."""

from collections.abc import Mapping
from typing import Any

import torch

from torchtitan.errors import InputError

EMBEDDING, HEAD = "tok_embeddings.weight", "output.weight"
_NAMED = 4


def llama_shapes(sizes: Mapping[str, Any]) -> dict[str, torch.Size]:
    """By canonical name, in the model's order."""
    dim, ffn, table = sizes["dim"], sizes["ffn_hidden_dim"], (sizes["vocab_size"], sizes["dim"])
    queries, keys = sizes["n_heads"] * sizes["head_dim"], sizes["n_kv_heads"] * sizes["head_dim"]
    block = {
        "attention_norm": (dim,),
        "attention.wq": (queries, dim),
        "attention.wk": (keys, dim),
        "attention.wv": (keys, dim),
        "attention.wo": (dim, queries),
        "ffn_norm": (dim,),
        "feed_forward.w1": (ffn, dim),
        "feed_forward.w2": (dim, ffn),
        "feed_forward.w3": (ffn, dim),
    }
    blocks = {f"layers.{n}.{name}.weight": shape for n in range(sizes["n_layers"]) for name, shape in block.items()}
    shapes = {EMBEDDING: table, **blocks, "norm.weight": (dim,), **({} if sizes["tie_embeddings"] else {HEAD: table})}
    return {name: torch.Size(shape) for name, shape in shapes.items()}


def check_tensors(found: Mapping[str, torch.Size], expected: Mapping[str, torch.Size], where: object, by: str) -> None:
    """`by` names what the expectation comes from."""
    faults = {
        "missing": [name for name in expected if name not in found],
        "extra": [name for name in found if name not in expected],
        "of another shape": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if found.get(name, shape) != shape
        ],
    }
    told = [
        f"{len(names)} {fault} ({'; '.join(names[:_NAMED])}{'; ...' * (len(names) > _NAMED)})"
        for fault, names in faults.items()
        if names
    ]
    if told:
        raise InputError(f"The tensors in {where} do not match {by}: {', and '.join(told)}.")


def check_tokenizer_fits(tokens: int, rows: int, where: object) -> None:
    if tokens > rows:
        raise InputError(
            f"The tokenizer in {where} has {tokens:,} tokens, more than the {rows:,} rows of the model's embedding. "
            "Give the model's own as model.tokenizer_path."
        )
