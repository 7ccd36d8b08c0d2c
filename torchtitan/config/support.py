"""No key is silently ignored: what this version cannot do is refused, and what does nothing here is said to."""

from collections.abc import Callable
from typing import Any

from torchtitan.config.keys import KEYS, value_of
from torchtitan.config.schema import Config

# A key, and the values that are refused; none listed means any but the default.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "training.dtype": (),
    "parallelism.context_parallel_load_balancer": ("ptrr",),
    "parallelism.expert_parallel_degree": (),
    "parallelism.expert_tensor_parallel_degree": (),
    "comm.mode": (),
    "debug.moe_force_load_balance": (),
}

_LOADING = tuple(name for name in KEYS if name.startswith(("checkpoint.initial", "checkpoint.excl", "checkpoint.acc")))


def _sources(config: Config) -> list[tuple[str, str]]:
    given = [(source.dataset, source.path) for source in config.data.sources]
    given = given or [(config.training.dataset, config.training.dataset_path)]
    return [((dataset or "").lower(), path or "") for dataset, path in given]


def _has_columns(config: Config) -> bool:
    """As far as names show."""
    held_out = [((config.validation.dataset or "").lower(), config.validation.dataset_path or "")]
    return any(
        name not in ("sample", "synthetic", "wikipedia")
        if name
        else path and not path.lower().endswith((".txt", ".npy"))
        for name, path in _sources(config) + held_out
    )


def _streams(config: Config) -> bool:
    indexed = ("", "sample", "synthetic", "c4_test")
    return config.data.streaming or any(name not in indexed or "://" in path for name, path in _sources(config))


# Prefixes of keys, when they have no effect, and why.
_IDLE: list[tuple[tuple[str, ...], Callable[[Config], bool], str]] = [
    (("job.use_for_integration_test",), lambda c: True, "the integration table chooses its own files"),
    (("training.dataset",), lambda c: bool(c.data.sources), "data.sources names the data"),
    (("training.dataloader.pin",), lambda c: True, "batches for a GPU are always pinned"),
    (("training.dataloader.", "data.shuffle_buffer"), lambda c: not _streams(c), "nothing is streamed"),
    (("training.dataloader.persistent",), lambda c: True, "workers always last for the whole run"),
    (("training.dataloader.prefetch",), lambda c: not c.training.dataloader.num_workers, "there are no workers"),
    (("data.text_field",), lambda c: not _has_columns(c), "the data has no columns to choose from"),
    (("data.streaming",), lambda c: all(name == "synthetic" for name, _ in _sources(c)), "the data is synthetic"),
    (("training.loss_spike_window",), lambda c: not c.training.loss_spike_sigma, "training.loss_spike_sigma is unset"),
    (
        ("model.rope_factor", "model.rope_low", "model.rope_high", "model.rope_original"),
        lambda c: c.model.rope_scaling != "llama3",
        "model.rope_scaling is not llama3",
    ),
    (("metrics.save_",), lambda c: not c.metrics.enable_tensorboard, "TensorBoard is off"),
    (("profiling.save_traces",), lambda c: not c.profiling.enable_profiling, "profiling is off"),
    (("profiling.save_memory",), lambda c: not c.profiling.enable_memory_snapshot, "memory snapshots are off"),
    (
        ("profiling.profile_freq",),
        lambda c: not (c.profiling.enable_profiling or c.profiling.enable_memory_snapshot),
        "profiling is off",
    ),
    (("optimizer.implementation",), lambda c: c.debug.reference_kernels, "debug.reference_kernels is on"),
    (
        ("parallelism.tensor_parallel_", "parallelism.disable_loss_parallel", "parallelism.enable_async"),
        lambda c: c.parallelism.tensor_parallel_degree == 1,
        "the tensor-parallel degree is 1",
    ),
    (
        ("parallelism.context_parallel_",),
        lambda c: c.parallelism.context_parallel_degree == 1,
        "the context-parallel degree is 1",
    ),
    (
        ("parallelism.pipeline_parallel_", "parallelism.module_fqns"),
        lambda c: c.parallelism.pipeline_parallel_degree == 1,
        "the pipeline degree is 1",
    ),
    (
        ("parallelism.pipeline_parallel_first", "parallelism.pipeline_parallel_last"),
        lambda c: bool(c.parallelism.pipeline_parallel_split_points or c.parallelism.module_fqns_per_model_part),
        "the cuts are given by name",
    ),
    (
        tuple(name for name in KEYS if name.startswith("checkpoint.") and name not in _LOADING),
        lambda c: not (c.checkpoint.enable or c.checkpoint.create_seed_checkpoint),
        "checkpoint.enable is off",
    ),
    (_LOADING, lambda c: not (c.checkpoint.enable or c.checkpoint.initial_load_path), "nothing is loaded"),
    (
        ("checkpoint.initial_load_model_only", "checkpoint.initial_load_in_hf"),
        lambda c: not c.checkpoint.initial_load_path,
        "checkpoint.initial_load_path is unset",
    ),
    (
        (
            "checkpoint.interval",
            "checkpoint.async",
            "checkpoint.keep",
            "checkpoint.last_save",
            "checkpoint.enable_first",
        ),
        lambda c: c.checkpoint.load_only,
        "checkpoint.load_only is on",
    ),
    (
        ("checkpoint.export_dtype",),
        lambda c: not (c.checkpoint.last_save_model_only or c.checkpoint.last_save_in_hf),
        "the last save is whole",
    ),
    (
        ("activation_checkpoint.selective",),
        lambda c: c.activation_checkpoint.mode != "selective",
        "the mode is not selective",
    ),
    (
        ("activation_checkpoint.memory_budget",),
        lambda c: c.activation_checkpoint.mode != "memory_budget",
        "the mode is not memory_budget",
    ),
    (("compile.",), lambda c: not c.compile.enable, "compile.enable is off"),
    (("quantize.",), lambda c: not c.model.converters, "float8 is off"),
    (("validation.",), lambda c: not c.validation.enable, "validation.enable is off"),
    (("validation.dataloader.",), lambda c: True, "held-out data is read from token files or the cache"),
    (("memory_estimation.",), lambda c: not c.memory_estimation.enable, "memory_estimation.enable is off"),
    (("debug.deterministic_warn_only",), lambda c: not c.debug.deterministic, "debug.deterministic is off"),
]


def changed_keys(config: Config) -> list[str]:
    return [name for name, field in KEYS.items() if value_of(config, name) != field.default]


def unsupported_keys(config: Config) -> list[str]:
    """Those that turn on something which this version cannot do."""
    return [
        name
        for name in changed_keys(config)
        if name in UNSUPPORTED and (not UNSUPPORTED[name] or value_of(config, name) in UNSUPPORTED[name])
    ]


def idle_notes(config: Config) -> list[str]:
    """One line for each group of keys that differ from their defaults to no effect."""
    changed, notes = changed_keys(config), []
    for prefixes, is_idle, reason in _IDLE:
        if is_idle(config) and (names := [name for name in changed if name.startswith(prefixes)]):
            notes.append(f"{', '.join(names)}: no effect, since {reason}.")
            changed = [name for name in changed if name not in names]
    return notes
