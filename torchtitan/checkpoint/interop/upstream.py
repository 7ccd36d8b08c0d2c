"""Checkpoints of PyTorch's torchtitan: December 2024, and v0.2.2."""

from collections.abc import Mapping
from typing import Any

import torch

from torchtitan.checkpoint.dcp import DcpSource
from torchtitan.checkpoint.folders import Folder
from torchtitan.checkpoint.state import Progress, State
from torchtitan.checkpoint.tensors import TensorSource
from torchtitan.config.schema import Model
from torchtitan.errors import InputError
from torchtitan.models.resolve import resolve_shape

_STEP, _TOKENS, _DATA_RANKS, _ROPE = (
    "train_state.step",
    "train_state.ntokens_seen",
    "dataloader.world_size",
    "freqs_cis",
)


def open_upstream(folder: Folder, model: Model) -> tuple[State, TensorSource]:
    """`model` supplies what the tensors do not show."""
    source = DcpSource(folder, prefix="model.")
    entries, shapes = source.entries, source.shapes
    if not {"tok_embeddings.weight", "layers.0.attention.wq.weight", "layers.0.feed_forward.w1.weight"} <= set(shapes):
        raise InputError(f"{folder} is a DCP folder, but not a checkpoint of a Llama.")

    if any(".q_norm." in name for name in shapes):
        raise InputError(
            f"{folder} has a QK-norm, as torchtitan's Qwen3 does, and only its Llamas are read. Convert it to Hugging "
            "Face's format with that project's script, and give the result."
        )

    sizes = _sizes(folder, shapes, model)
    if _TOKENS in entries:
        sizes["rope_scaling"] = "llama3"
    elif _ROPE in shapes or _STEP in entries:
        sizes["rope_scaling"] = "none"
    elif model.rope_scaling is None:
        raise InputError(
            f'{folder} holds weights alone, which do not show their RoPE. Set model.rope_scaling to "llama3" if '
            'torchtitan v0.2 wrote it, or to "none" if a version of 2024 did.'
        )

    progress = None
    if _STEP in entries:
        step = source.number(_STEP)
        counted = _TOKENS in entries and _DATA_RANKS in entries  # each rank counted its own
        progress = Progress(step, step, source.number(_TOKENS) * source.number(_DATA_RANKS) if counted else 0)
    source.shapes = {name: shape for name, shape in shapes.items() if name not in (_STEP, _ROPE)}
    return State(sizes, progress=progress), source


def _sizes(folder: Folder, shapes: Mapping[str, torch.Size], model: Model) -> dict[str, Any]:
    vocab_size, dim = shapes["tok_embeddings.weight"]
    flavor = resolve_shape(Model(name=model.name, flavor=model.flavor))
    if _ROPE in shapes:
        n_heads = dim // (2 * shapes[_ROPE][-1])
    elif model.n_heads or flavor.dim == dim:
        n_heads = model.n_heads or flavor.n_heads
    else:
        raise InputError(
            f"{folder} has a width of {dim}, which is not that of model.flavor = {model.flavor!r}, and does not show "
            "its number of heads. Set the right flavor, or model.n_heads."
        )
    return {
        "dim": dim,
        "n_layers": sum(name.startswith("layers.") and name.endswith(".wq.weight") for name in shapes),
        "n_heads": n_heads,
        "n_kv_heads": max(1, n_heads * shapes["layers.0.attention.wk.weight"][0] // dim),
        "ffn_hidden_dim": shapes["layers.0.feed_forward.w1.weight"][0],
        "vocab_size": vocab_size,
    }
