"""The `params.json` beside Meta's weights, as our sizes. No torch here."""

from pathlib import Path
from typing import Any

from torchtitan.checkpoint.interop.hf_config import checked_sizes, read_json
from torchtitan.errors import InputError
from torchtitan.models.family import llama_ffn_width

PARAMS = "params.json"
_LENGTH_BY_THETA = {10_000: 4096, 1_000_000: 16_384, 500_000: 8192}  # Llama 2, Code Llama and Llama 3
_LLAMA_3_1_LENGTH = 131_072
# `use_scaled_rope` gives no factor. It is 8, except in Llama 3.2 1B and 3B, which are known by width and heads.
_USUAL_FACTOR, _FACTOR_BY_SIZE = 8.0, {(2048, 32): 32.0, (3072, 24): 32.0}
_OF_THE_SCALING = {
    "rope_scale_factor": "rope_factor",
    "rope_scaling_factor": "rope_factor",
    "rope_high_freq_factor": "rope_high_freq_factor",
}
_NOT_IMPLEMENTED = (
    *("moe", "moe_args", "sliding_window", "quantization_args", "lora_args", "vision_args"),
    *("use_qk_norm", "nope_layer_interval", "attention_chunk_size", "attn_temperature_tuning"),
)


def read_params(path: Path) -> dict[str, Any]:
    """`vocab_size` is 0 where only the tensors show it."""
    params = {name: value for name, value in read_json(path).items() if value is not None}
    if missing := [name for name in ("dim", "n_layers", "n_heads") if name not in params]:
        raise InputError(f"{path} lacks {', '.join(missing)}.")
    if other := [name for name in _NOT_IMPLEMENTED if params.get(name, False) is not False]:
        raise InputError(f"{path}: a model with {other[0]} is not implemented.")
    kept = ("dim", "n_layers", "n_heads", "n_kv_heads", "head_dim", "norm_eps", "rope_theta", "vocab_size")
    sizes = {"rope_theta": 10_000.0, **{name: params[name] for name in kept if params.get(name, -1) != -1}}
    sizes = checked_sizes(sizes, {}, path)
    if params.get("use_scaled_rope"):
        factor = _FACTOR_BY_SIZE.get((sizes["dim"], sizes["n_heads"]), _USUAL_FACTOR)
        names = {ours: theirs for theirs, ours in _OF_THE_SCALING.items() if theirs in params}
        scaling = {"rope_scaling": "llama3", "rope_factor": factor}
        sizes = checked_sizes(sizes | scaling | {ours: params[theirs] for ours, theirs in names.items()}, names, path)
    try:
        multiplier, multiple = float(params.get("ffn_dim_multiplier", 1)), int(params.get("multiple_of", 256))
        return sizes | {"ffn_hidden_dim": llama_ffn_width(sizes["dim"], multiplier, multiple)}
    except (ValueError, TypeError, ArithmeticError):
        raise InputError(f"{path}: ffn_dim_multiplier and multiple_of should be positive numbers.") from None


def context_length(path: Path) -> int:
    """The file seldom gives it, but each of Meta's releases has a RoPE of its own."""
    params = read_json(path)
    if type(length := params.get("max_seq_len")) is int and length > 0:
        return length
    if params.get("use_scaled_rope"):
        return _LLAMA_3_1_LENGTH
    return _LENGTH_BY_THETA.get(params.get("rope_theta") or 10_000, _LENGTH_BY_THETA[500_000])
