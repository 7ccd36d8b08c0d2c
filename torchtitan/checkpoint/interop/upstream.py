"""Checkpoints of PyTorch's torchtitan: its Llamas of December 2024, and its Llamas, Qwen3s and DeepSeeks of v0.2.2."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch

from torchtitan.checkpoint.format.dcp import DcpSource
from torchtitan.checkpoint.interop.foreign import check_weights
from torchtitan.checkpoint.interop.rope_order import read_rows, rotated_tensors, their_rows
from torchtitan.checkpoint.state import NEXT_LR, Progress, State
from torchtitan.checkpoint.tensors import OPTIMIZER, TensorShards, TensorSource, moment_name, read_box, weight_shapes
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError, either
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import FAMILIES
from torchtitan.models.resolve import resolve_shape
from torchtitan.models.specs.decoder import EMBEDDING, HEAD
from torchtitan.models.specs.params import RopeRows
from torchtitan.storage.folders import Folder

_STEP, _TOKENS, _DATA_RANKS, _ROPE = (
    "train_state.step",
    "train_state.ntokens_seen",
    "dataloader.world_size",
    "freqs_cis",
)
_RATES = {"optimizer.lr": "lr_scheduler.base_lrs", NEXT_LR: "lr_scheduler._last_lr"}
_TELLING_MODULES = {"deepseek_v3": "wkv_a", "qwen3": "k_norm"}  # of attention, which no other family there has
_LLAMA_2_VOCABULARY, _LLAMA_2_THETA = 32_000, 10_000.0  # for a checkpoint that has no rotations
_MOMENTS = ("exp_avg", "exp_avg_sq")


def open_upstream(folder: Folder, model: ModelConfig) -> tuple[State, TensorSource]:
    """`model` supplies what the tensors do not show."""
    source = DcpSource(folder, prefix="model.")
    entries, shapes = source.entries, source.shapes
    progress = None
    if _STEP in entries:
        step = source.number(_STEP)
        counted = _TOKENS in entries and _DATA_RANKS in entries  # each rank counted its own
        progress = Progress(step, step, source.number(_TOKENS) * source.number(_DATA_RANKS) if counted else 0)
    rates = _learning_rates(source)
    theta = _rope_theta(source) if _ROPE in shapes else None
    source.shapes = {name: shape for name, shape in shapes.items() if name not in (_STEP, _ROPE)}

    for family, module in _TELLING_MODULES.items():
        if {EMBEDDING, f"layers.0.attention.{module}.weight"} <= set(shapes):
            shape = _named_shape(folder, source, model, family)
            rotated = rotated_tensors(shape.spec)
            rotated |= {moment_name(name, moment): rotated[name] for name in rotated for moment in _MOMENTS}
            return State(shape.sizes(), settings=rates, progress=progress), _Reordered(source, rotated)
    if not {EMBEDDING, "layers.0.attention.wq.weight", "layers.0.feed_forward.w1.weight"} <= set(shapes):
        raise InputError(f"{folder} is a DCP folder, but not a checkpoint of a Llama, a Qwen3 or a DeepSeek-V3.")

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
    if theta:
        sizes["rope_theta"] = theta
    elif sizes["vocab_size"] == _LLAMA_2_VOCABULARY and "name" not in model.model_fields_set:
        sizes["rope_theta"] = _LLAMA_2_THETA
    return State(sizes, settings=rates, progress=progress), source


def _learning_rates(source: DcpSource) -> dict[str, float]:
    """Returns the peak rate and that of the next step, if they are stored. It has them for each group of weights."""
    if not source.entries.keys() >= set(_RATES.values()):
        return {}
    return {key: source.entry(name, lambda groups: float(groups[0])) for key, name in _RATES.items()}


def _rope_theta(source: DcpSource) -> float | None:
    """Infers the base from the rotations [positions, pairs]: position 1 turns pair i by base ** (-i / pairs)."""
    size = source.shapes[_ROPE]
    if not source.dtypes[_ROPE].is_complex or len(size) != 2 or min(size) < 2:
        return None
    angle = read_box(source, _ROPE, (range(1, 2), range(size[1]))).angle()[0, -1].item()
    if not 0 < angle < 1:
        return None
    return float(f"{angle ** (-size[1] / (size[1] - 1)):.6g}")  # float32 holds no more digits


def _named_shape(folder: Folder, source: DcpSource, model: ModelConfig, family: str) -> DecoderShape:
    """Returns the job's model, since no tensor shows how a router chooses. It drops a tied head from the source."""
    flavors = f"model.flavor to {either(FAMILIES[family].flavors)}"
    if model.name.lower() != family:
        raise InputError(
            f'{folder} is a {family} of PyTorch\'s torchtitan. Set model.name to "{family}", and {flavors}.'
        )
    shape = resolve_shape(model)
    assert isinstance(shape, DecoderShape)
    # It saves a tied matrix under both names, and does not tie one that a pipeline has split.
    is_tied = shape.tie_embeddings and (HEAD not in source.shapes or _begin_alike(source, EMBEDDING, HEAD))
    if is_tied:
        head = (HEAD, OPTIMIZER + HEAD)
        source.shapes = {name: size for name, size in source.shapes.items() if not name.startswith(head)}
    found: dict[str, Any] = {"vocab_size": source.shapes[EMBEDDING][0], "tie_embeddings": is_tied}
    if hasattr(shape, "latent_norm_eps"):  # it has one eps for all norms
        found["latent_norm_eps"] = shape.norm_eps
    shape = dataclasses.replace(shape, **found)
    check_weights(weight_shapes(source), shape, folder, f"this job's {family}, of model.flavor = {model.flavor!r}")
    return shape


def _begin_alike(source: DcpSource, *names: str) -> bool:
    return torch.equal(*(read_box(source, name, (range(1), range(source.shapes[name][1]))) for name in names))


class _Reordered:
    """A source whose `rotated` tensors pair halves, as Qwen3's RoPE does there."""

    def __init__(self, source: DcpSource, rotated: Mapping[str, RopeRows]) -> None:
        self._source, self._rotated = source, rotated
        self.shapes, self.dtypes = source.shapes, source.dtypes

    def read(self, parts: TensorShards) -> None:
        self._source.read({name: part for name, part in parts.items() if name not in self._rotated})
        for name, part in parts.items():
            if name in self._rotated and part.values.numel():
                read = functools.partial(read_box, self._source, name)
                part.values.copy_(read_rows(read, their_rows(part.box[0], self._rotated[name]), part.box[1:]))


def _sizes(folder: Folder, shapes: Mapping[str, torch.Size], model: ModelConfig) -> dict[str, Any]:
    vocab_size, dim = shapes["tok_embeddings.weight"]
    flavor = resolve_shape(ModelConfig(name=model.name, flavor=model.flavor))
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
