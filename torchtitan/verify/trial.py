"""Makes a job small enough for one process to check, without changing how its layout divides it."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchtitan.config.keys import KEYS, flatten, replace
from torchtitan.config.schema import Config
from torchtitan.config.support import unsupported_keys
from torchtitan.errors import InputError, shown
from torchtitan.formula.auto import COMPILE, MODE, OPTION, resolve_auto
from torchtitan.formula.device import local_memory
from torchtitan.layout.degrees import divisors, sequence_multiple
from torchtitan.models.base_sizes import KEYED_WIDTHS
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import describe
from torchtitan.models.families.deepseek_v3 import DeepSeekV3
from torchtitan.models.shape import key_of
from torchtitan.recipe.resolve import Recipe, check_recipe, runnable_recipe
from torchtitan.recipe.schedule import WITHOUT_TIMELINE

STEPS = 6
_MAX_PARAMETERS, _MAX_TOKENS, _SMALL_VOCAB = 20_000_000, 4096, 512
_FLOAT8, _FLOAT8_MULTIPLE = "quantize.linear.float8", 16
_MAX_LR = 1e-4  # above it, a deep model magnifies the rounding of low precision from step to step
_TILE = 128  # of a GPU's attention kernels
_BESIDE_THE_STEP = ("checkpoint.", "validation.", "data.streaming", "data.sources", "memory_estimation.")


class _SmallSizes(NamedTuple):
    dim: int
    head_dim: int
    ffn_hidden_dim: int
    seq_len: int


@dataclass(frozen=True)
class VerifyTrial:
    layout: Config
    reference: Config
    changes: list[str]
    teacher: Config | None = None  # of the model that stands in for a job's teacher


def one_process(config: Config) -> Config:
    """Returns the same training run with no parallelism, activation checkpointing, offload or compilation."""
    plain = {name: KEYS[name].default for name in KEYS if name.startswith(("parallelism.", "compile."))}
    return replace(config, {**plain, COMPILE: False, MODE: "none", "training.enable_cpu_offload": False})


def smallest_layout(config: Config) -> Config:
    """Returns the same training run with only the parallelism and the compiler that decide its bits."""
    rounding = ("parallelism.tensor_", "parallelism.context_", "parallelism.disable_loss_parallel", "compile.")
    return replace(one_process(config), {key: x for key, x in flatten(config).items() if key.startswith(rounding)})


def with_full_size_choices(config: Config, ranks: int, tokenizer_size: int, on_cpu: bool) -> Config:
    """Fixes what `auto` chooses for the job as it is. For a smaller model it would recompute nothing."""
    chosen = resolve_auto(check_recipe(config, ranks, tokenizer_size), local_memory(on_cpu, ranks)).config
    recompute = chosen.activation_checkpoint
    changes: dict[str, Any] = {MODE: recompute.mode, OPTION: recompute.selective_ac_option}
    # Otherwise it may stay `auto`, since only the ranks find out whether the compiler works.
    return replace(config, changes if chosen.compile.is_on else changes | {COMPILE: False})


def plan_trial(
    config: Config, ranks: int, tokenizer_size: int, on_cpu: bool, as_configured: bool = False, keep_sizes: bool = False
) -> VerifyTrial:
    """Plans the comparison. `as_configured` keeps the layout's precision and kernels, against a float32 reference.

    With `keep_sizes`, the model, the sequence and the batch are not shrunk.
    """
    recipe = check_recipe(config, ranks, tokenizer_size)
    phased = bool(config.phases)
    recipe = recipe.largest_phase
    small = _SmallSizes(dim=64, head_dim=8, ffn_hidden_dim=128, seq_len=128)
    if as_configured:  # The heads' size chooses the attention kernel, and each context-parallel chunk fills a tile.
        tiles = max(4, 2 * recipe.layout.cp)
        small = _SmallSizes(dim=256, head_dim=recipe.shape.head_dim, ffn_hidden_dim=512, seq_len=_TILE * tiles)

    def plan(dim: int) -> VerifyTrial:
        return _trial(recipe, ranks, small._replace(dim=dim), phased, on_cpu, as_configured, keep_sizes)

    # A family may derive sizes of its own from the width, which the layout must divide as well.
    *narrower, widest = small.dim, *(dim for dim in divisors(recipe.shape.dim) if dim > small.dim)
    for dim in narrower:
        with contextlib.suppress(InputError):
            return plan(dim)
    return plan(widest)


def _trial(
    recipe: Recipe, ranks: int, small: _SmallSizes, phased: bool, on_cpu: bool, as_configured: bool, keep_sizes: bool
) -> VerifyTrial:
    """Raises `InputError` if the job cannot run at these sizes."""
    config = replace(recipe.config, WITHOUT_TIMELINE)  # with the model that an initial checkpoint implies
    float8 = as_configured and bool(config.model.converters)
    if keep_sizes:
        small = small._replace(seq_len=config.training.seq_len)
    seq_len = config.training.seq_len
    if seq_len > small.seq_len or float8:
        multiple = math.lcm(sequence_multiple(config.parallelism), _token_multiple(recipe) if float8 else 1)
        seq_len = max(multiple, min(seq_len, small.seq_len) // multiple * multiple)
    changes: dict[str, Any] = {
        **({} if _has_comparable_dropout(recipe) else {"model.dropout": 0.0}),
        **({"debug.moe_force_load_balance": False} if recipe.has_experts else {}),  # it depends on the layout
        **({"optimizer.lr": min(config.optimizer.lr, _MAX_LR)} if as_configured else _in_float32(config)),
        "training.seq_len": seq_len,
        # Early in a long warm-up, an update is smaller than a weight's rounding.
        "lr_scheduler.warmup_steps": min(config.lr_scheduler.warmup_steps, STEPS),
        **({} if keep_sizes else _smaller_model(recipe, small, float8)),
        **({} if keep_sizes else _whole_pairs(recipe, small)),
        **_smaller_window(recipe, seq_len),
        **({} if keep_sizes else _smaller_batch(recipe, seq_len)),
        **(_same_float8_linears(recipe) if float8 else {}),
        **{name: KEYS[name].default for name in unsupported_keys(config) if name.startswith(_BESIDE_THE_STEP)},
    }
    changes |= _smaller_base(recipe, changes)
    if on_cpu:
        changes["parallelism.enable_async_tensor_parallel"] = False
    if on_cpu and float8 and config.model.uses_mx:
        changes["quantize.linear.mx.emulate"] = True
        if config.compile.is_on and config.compile.backend == "inductor":  # its CPU code lacks the scales' dtype
            changes["compile.backend"] = "aot_eager"
    elif on_cpu and float8:
        changes[f"{_FLOAT8}.emulate"] = True
    before = {**flatten(config), **{f"model.{key_of(name)}": size for name, size in recipe.shape.sizes().items()}}
    before["training.global_batch_size"] = recipe.batch.global_size
    told = [f"{name}: {shown(before[name])} to {shown(new)}" for name, new in changes.items() if before[name] != new]
    if phased:
        told.append("phases: the batch and length of the largest, throughout")
    fixed: dict[str, Any] = {
        "model.tokenizer_path": None,
        "data.special_tokens": None,
        "data.fim_rate": 0.0,
        "model.vocab_size": recipe.shape.vocab_size,
        "training.dataset": "synthetic",
        "training.dataset_path": None,
        "data.chat_template": None,
        "data.sources": [],
        "data.streaming": False,
        "validation.enable": False,
        "validation.split": 0.0,
        "training.global_batch_size": recipe.batch.global_size,
        "training.steps": STEPS,
        "lr_scheduler.total_steps": config.lr_scheduler.total_steps or config.training.steps,
        "debug.seed": config.debug.seed or 0,
    }
    layout = replace(config, fixed | changes)
    # A smaller model would be balanced differently.
    layout = replace(layout, {f"parallelism.{name}": value for name, value in recipe.split_points.items()})
    runnable_recipe(layout, ranks, read_checkpoint=False)
    reference = one_process(layout)
    if as_configured:
        independent = {"model.attention": "auto", "model.linear_attention": "auto", "debug.reference_kernels": True}
        reference = replace(reference, _in_float32(config) | independent)
    if recipe.teacher is None:
        return VerifyTrial(layout, reference, told)
    teacher = _small_teacher(recipe, layout, small, keep_sizes)
    told.append(f"distillation.teacher: random weights, of width {teacher.model.dim}")
    return VerifyTrial(layout, reference, told, teacher)


def _small_teacher(recipe: Recipe, student: Config, small: _SmallSizes, keep_sizes: bool) -> Config:
    """Shrinks the teacher as the student is. Its vocabulary stays the larger or the smaller of the two."""
    theirs, vocab_size = recipe.teacher, student.model.vocab_size
    assert theirs is not None and vocab_size
    changes: dict[str, Any] = {**_smaller_window(theirs, student.training.seq_len)}
    if not keep_sizes:
        changes |= _smaller_model(theirs, small, float8=False) | _whole_pairs(theirs, small)
    padding, most = theirs.shape.vocab_size - recipe.shape.vocab_size, vocab_size // 8
    changes |= {"model.vocab_size": vocab_size + max(-most, min(padding, most))}
    changes["debug.seed"] = (student.debug.seed or 0) ^ 1  # so that it differs from a student of the same sizes
    return replace(Config(job=student.job, model=theirs.config.model), changes)


def _has_comparable_dropout(recipe: Recipe) -> bool:
    """Returns whether the layout has the masks of one process. A plugin may drop channels that TP divides."""
    if not recipe.config.model.dropout or recipe.description.is_built_in:
        return True
    if recipe.layout.tp > 1:
        return False
    import torch

    from torchtitan.parallel.module_probe import ModuleProbe

    probe = ModuleProbe(recipe.shape, torch.device("cpu"), dropout=recipe.config.model.dropout)
    return not probe.random_draws().has_others


def _size_multiple(config: Config) -> int:
    return config.quantize.linear.mx.multiple if config.model.uses_mx else _FLOAT8_MULTIPLE


def _token_multiple(recipe: Recipe) -> int:
    slices = recipe.layout.tp if recipe.config.model.uses_mx else 1
    return _size_multiple(recipe.config) * recipe.layout.cp * slices


def _in_float32(config: Config) -> dict[str, Any]:
    # float8 scales by the largest value that a rank sees, so it depends on the layout.
    changes: dict[str, Any] = {"model.converters": [], "training.mixed_precision_param": "float32"}
    if config.optimizer.muon.precision == "bfloat16":  # it would magnify float32's rounding to its own
        changes["optimizer.muon.precision"] = "float32"
    if config.model.attention.lower() in ("cudnn", "flex"):  # neither runs every small float32 model
        changes["model.attention"] = "auto"
    if config.model.linear_attention == "fla":
        changes["model.linear_attention"] = "auto"
    return changes


def _smaller_model(recipe: Recipe, small: _SmallSizes, float8: bool) -> dict[str, int]:
    """Keeps the layers, so that split points and layer lists hold, and the vocabulary's remainder under TP."""
    shape, tp = recipe.shape, recipe.layout.tp
    if recipe.cost.parameters <= _MAX_PARAMETERS:
        return {}
    # What float8 needs to divide the rows of each weight on a rank.
    rows = math.lcm(_size_multiple(recipe.config), recipe.layout.dp_shard * recipe.layout.cp) if float8 else 1
    kv_heads = max(2, math.gcd(shape.n_kv_heads, tp * rows // math.gcd(rows, shape.head_dim)))
    step = max(_SMALL_VOCAB, tp * tp) // tp * tp
    return {
        "model.dim": _shrunk(shape.dim, small.dim, rows),
        "model.n_heads": kv_heads * min(2, shape.n_heads // shape.n_kv_heads),
        "model.n_kv_heads": kv_heads,
        "model.head_dim": min(shape.head_dim, small.head_dim),
        "model.ffn_hidden_dim": _shrunk(shape.ffn_hidden_dim, small.ffn_hidden_dim, tp * rows),
        "model.vocab_size": min(shape.vocab_size, step + shape.vocab_size % tp),
        **_smaller_latents(recipe, small, rows),
        **_smaller_states(recipe, small, rows),
        **_smaller_experts(recipe, small, tp * rows),
    }


def _smaller_base(recipe: Recipe, changes: dict[str, Any]) -> dict[str, int]:
    """Halves the shrunk widths that differ from CompleteP's base. The real base would scale the small model up."""
    shape, keys = recipe.shape, {}
    for name, size in shape.parametrization.widths if shape.parametrization else ():
        if name in KEYED_WIDTHS and (small := changes.get(f"model.{key_of(name)}")):
            has_grown = size != (getattr(shape, name) or shape.ffn_hidden_dim)
            keys[f"model.base_{name}"] = max(1, small // 2) if has_grown else small
    return keys


def _whole_pairs(recipe: Recipe, small: _SmallSizes) -> dict[str, float]:
    """Rounds the share of partial RoPE up to whole pairs of a smaller head's channels."""
    fraction, pairs = getattr(recipe.shape, "rope_fraction", 1), small.head_dim // 2
    if fraction == 1 or recipe.cost.parameters <= _MAX_PARAMETERS or recipe.shape.head_dim <= small.head_dim:
        return {}
    return {"model.rope_fraction": math.ceil(fraction * pairs) / pairs}


def _smaller_latents(recipe: Recipe, small: _SmallSizes, multiple: int) -> dict[str, int]:
    if not isinstance(recipe.shape, DeepSeekV3):
        return {}
    sizes = recipe.shape.sizes()
    ranks = {
        name: _shrunk(sizes[name], small.dim // 2, multiple) for name in ("q_lora_rank", "kv_lora_rank") if sizes[name]
    }
    if small.head_dim < recipe.shape.head_dim:
        ranks |= {"qk_rope_head_dim": small.head_dim // 2, "v_head_dim": small.head_dim - 2}
    return {f"model.{name}": size for name, size in ranks.items()}


def _smaller_states(recipe: Recipe, small: _SmallSizes, rows: int) -> dict[str, int]:
    """Shrinks Gated DeltaNet's heads as attention's are. Where those keep their size, so do these."""
    if not (layers := recipe.description.gated_deltas):
        return {}
    spec, keeps_size = layers[0], small.head_dim >= recipe.shape.head_dim
    key_heads = min(spec.n_key_heads, max(2, math.gcd(spec.n_key_heads, recipe.layout.tp * rows)))
    return {
        "model.linear_key_heads": key_heads,
        "model.linear_value_heads": _shrunk(spec.n_value_heads // spec.n_key_heads, 2, rows) * key_heads,
        "model.linear_key_dim": spec.key_dim if keeps_size else min(spec.key_dim, small.head_dim),
        "model.linear_value_dim": spec.value_dim if keeps_size else min(spec.value_dim, small.head_dim),
    }


def _smaller_experts(recipe: Recipe, small: _SmallSizes, multiple: int) -> dict[str, int]:
    """Keeps the top-k and the groups, and enough experts for both to leave a choice."""
    shape = recipe.shape
    if not (recipe.cost.is_sparse and isinstance(shape, DecoderShape)):
        return {}
    groups = shape.moe_n_groups
    fewest = max(2 * groups, 2 * shape.moe_top_k * groups // (shape.moe_top_groups or groups))
    return {
        "model.moe.n_experts": _shrunk(shape.moe_n_experts, fewest, math.lcm(recipe.layout.ep, groups)),
        "model.moe.hidden_dim": _shrunk(
            shape.moe_hidden_dim or shape.ffn_hidden_dim, small.ffn_hidden_dim // 8, multiple
        ),
    }


def _smaller_window(recipe: Recipe, seq_len: int) -> dict[str, int]:
    """Shrinks a window so that, if it hides keys in the job, it hides some here too and ends inside a tile."""
    window, length = getattr(recipe.shape, "sliding_window", 0), recipe.config.training.seq_len
    if not (recipe.cost.has_windows and seq_len // 2 < window < length and seq_len < length):
        return {}
    return {"model.sliding_window": seq_len // 3 + 1}


def _shrunk(size: int, least: int, multiple: int) -> int:
    """Returns a size of at least `least`, which as much of `multiple` divides as divides `size`."""
    step = math.gcd(size, multiple)
    return min(size, math.ceil(least / step) * step)


def _same_float8_linears(recipe: Recipe) -> dict[str, Any]:
    """A filter by size would reject all of a smaller model's linears, so those that it leaves out are named."""
    from torchtitan.models.build import build_module
    from torchtitan.parallel.quantization import LARGE_ONLY, small_linears

    settings = recipe.config.quantize.linear.float8
    if LARGE_ONLY not in settings.filter_fqns:
        return {}
    small = small_linears(build_module(recipe.shape), describe(recipe.shape), settings)
    return {f"{_FLOAT8}.filter_fqns": [part for part in settings.filter_fqns if part != LARGE_ONLY] + small}


def _smaller_batch(recipe: Recipe, seq_len: int) -> dict[str, int]:
    """Two accumulation steps test as much as many do. A pipeline keeps its microbatches, and so its schedule."""
    batch = recipe.batch
    if batch.global_size * seq_len <= _MAX_TOKENS:
        return {}
    local_batch_size = batch.local_batch_size
    if not (recipe.pipeline or recipe.config.training.bitwise):
        local_batch_size = 1 if batch.is_even and local_batch_size % 2 else min(2, local_batch_size)
    size = local_batch_size * min(2, batch.accumulation_steps) * recipe.layout.dp
    return {
        "training.local_batch_size": local_batch_size,
        "training.global_batch_size": size if batch.is_even else size - batch.unit,  # one share stays short
    }
