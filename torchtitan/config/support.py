"""No key is silently ignored: an unsupported setting is refused, and one with no effect gets a note."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from torchtitan.config.keys import KEYS, value_of
from torchtitan.config.schema import Config
from torchtitan.config.upstream import DEFAULT_TOKENIZERS
from torchtitan.errors import shown
from torchtitan.storage.locations import is_url


@dataclass(frozen=True)
class Unsupported:
    key: str
    reason: str
    values: tuple[str, ...] = ()  # none listed means any but the default
    sparse: bool | None = None  # whether it concerns only mixtures of experts, or only dense models
    given: str | None = None  # a key without which this one has no effect

    def applies(self, config: Config, sparse: bool) -> bool:
        value = value_of(config, self.key)
        if self.sparse not in (None, sparse) or (self.given and not value_of(config, self.given)):
            return False
        if value == KEYS[self.key].default:
            return False
        return not self.values or any(item in self.values for item in (value if isinstance(value, list) else [value]))


_NO_EXPERTS = "the model is not a mixture of experts"
_RECOVERS = "fault_tolerance.enable"
_AUDITS = "fault_tolerance.audit_interval"  # the one key of its section that needs no other
NO_OWN_KEYS = "a module in job.plugins can add a family with its [model] keys, a dataset or an attention back end"
UNSUPPORTED = (
    Unsupported("job.custom_config_module", NO_OWN_KEYS),
    Unsupported(
        "model.converters",
        "routed experts compute only in bfloat16 or float32",
        ("quantize.grouped_mm.float8", "quantize.grouped_mm.mx"),
    ),
    Unsupported(
        "training.dtype", "weights are always stored in float32. training.mixed_precision_param computes in bfloat16"
    ),
    Unsupported(
        "parallelism.context_parallel_load_balancer",
        'sequences are split by position, not by their mask. "headtail" balances causal attention',
        ("ptrr",),
    ),
    Unsupported("parallelism.expert_parallel_degree", _NO_EXPERTS, sparse=False),
    Unsupported(
        "parallelism.expert_tensor_parallel_degree",
        "expert parallelism keeps each expert whole. Without it, tensor_parallel_degree splits the experts",
    ),
    Unsupported("parallelism.expert_parallel_comm_backend", "tokens travel only by PyTorch's all-to-all", sparse=True),
    Unsupported(
        "comm.mode",
        "a run's collectives are always real. `torchtitan estimate` tries a job on fake ranks, and `torchtitan "
        "verify` runs its layout on a CPU",
    ),
    Unsupported("fault_tolerance.process_group", "snapshots travel between hosts over gloo", given=_RECOVERS),
    *(
        Unsupported(
            f"fault_tolerance.{leaf}",
            "every step sums all replicas' gradients, since LocalSGD and DiLoCo make the result depend on the layout",
            given=_RECOVERS,
        )
        for leaf in (
            "semi_sync_method",
            "sync_steps",
            "should_quantize",
            "fragment_sync_delay",
            "fragment_update_alpha",
        )
    ),
    Unsupported("debug.moe_force_load_balance", _NO_EXPERTS, sparse=False),
)

_OF_COMPILE = ("compile.components", "compile.backend", "compile.enable_compiled_autograd")
_EAGER_AC_KEYS = tuple(f"activation_checkpoint.{leaf}" for leaf in ("early_stop", "determinism", "debug"))
_OF_EXPERTS = (
    *(name for name in KEYS if name.startswith("model.moe.") and name != "model.moe.n_experts"),
    *("parallelism.expert_parallel_comm", "parallelism.pipeline_parallel_expert", "quantize.grouped_mm."),
)
# The split decides what is trained on, even while nothing is scored.
_OF_VALIDATION = tuple(name for name in KEYS if name.startswith("validation.") and name != "validation.split")
_OF_CHECKPOINT = tuple(name for name in KEYS if name.startswith("checkpoint.") and name != "checkpoint.enable")
_LOADING = tuple(
    name for name in _OF_CHECKPOINT if name.split(".")[1].startswith(("initial", "excl", "acc", "reinit", "grow"))
)
_OF_LAST_SAVE = ("checkpoint.folder", "checkpoint.last_save", "checkpoint.export_dtype", "checkpoint.load_only")


def _sources(config: Config) -> list[tuple[str, str]]:
    given = [(source.dataset, source.path) for source in config.data.sources]
    given = given or [(config.training.dataset, config.training.dataset_path)]
    return [((dataset or "").lower(), path or "") for dataset, path in given]


def _held_out(config: Config) -> list[tuple[str, str]]:
    settings = config.validation
    given = [(settings.dataset, settings.dataset_path), *((each.dataset, each.path) for each in settings.sources)]
    return [((dataset or "").lower(), path or "") for dataset, path in given]


def _has_columns(config: Config) -> bool:
    """Whether any source may have columns, judged by its name alone."""
    for name, path in _sources(config) + _held_out(config):
        if name and name not in ("sample", "synthetic", "wikipedia"):
            return True
        if not name and path and not path.lower().endswith((".txt", ".npy")):
            return True
    return False


def _is_remote(dataset: str | None, path: str | None) -> bool:
    """Whether the source is remote, judged by its name alone."""
    return (dataset or "").lower() not in ("", "sample", "synthetic", "c4_test") or is_url(path or "")


def is_stream(config: Config, dataset: str | None, path: str | None) -> bool:
    return config.data.streaming or _is_remote(dataset, path)


def _streams(config: Config) -> bool:
    return any(is_stream(config, *source) for source in _sources(config))


def _downloads(config: Config) -> bool:
    held_out = _held_out(config) if config.validation.enable else []
    return any(_is_remote(*source) for source in [*_sources(config), *held_out])


def _scores_microbatches(config: Config) -> bool:
    return config.training.bitwise and not config.validation.tasks


# Each entry has prefixes of keys, the condition under which those keys have no effect, and the reason.
_IDLE: list[tuple[tuple[str, ...], Callable[[Config], bool], str]] = [
    (("job.use_for_integration_test",), lambda c: True, "the integration table chooses its own files"),
    (("parallelism.pipeline_parallel_expert",), lambda c: True, "no schedule overlaps the experts' all-to-all"),
    (("model.base_",), lambda c: c.model.parametrization == "standard", 'model.parametrization is "standard"'),
    (("quantize.grouped_mm.",), lambda c: True, "no experts are quantized"),
    (("quantize.linear.mx.",), lambda c: not c.model.uses_mx, "no linear is in MXFP8"),
    (("quantize.linear.mx.mxfp8_dim1",), lambda c: c.quantize.linear.mx.is_emulated, "MXFP8 is emulated"),
    (("quantize.linear.float8.force_recompute",), lambda c: True, "torchao no longer has that choice"),
    (
        ("fault_tolerance.", "checkpoint.enable_ft_"),
        lambda c: not c.fault_tolerance.enable,
        "fault_tolerance.enable is off",
    ),
    (("checkpoint.enable_ft_",), lambda c: True, "the job has one place in the data, which is always saved"),
    (
        ("fault_tolerance.replica_id", "fault_tolerance.min_replica_size"),
        lambda c: c.fault_tolerance.group_size < 2,
        "fault_tolerance.group_size is below 2",
    ),
    (
        ("fault_tolerance.process_group_timeout",),
        lambda c: c.fault_tolerance.node_timeout_seconds is not None,
        "fault_tolerance.node_timeout_seconds replaces it",
    ),
    (("lora.alpha", "lora.targets"), lambda c: not c.lora.rank, "lora.rank is 0"),
    (("training.gc_freq",), lambda c: c.training.gc_debug, "training.gc_debug collects after every step"),
    (("comm.save_traces",), lambda c: not c.comm.trace_buf_size, "comm.trace_buf_size is 0"),
    (("training.dataset",), lambda c: bool(c.data.sources), "data.sources names the data"),
    (("training.dataloader.pin",), lambda c: True, "batches for a GPU are always pinned"),
    (
        ("training.dataloader.", "data.shuffle_buffer", "data.stream_readers"),
        lambda c: not _streams(c),
        "nothing is streamed",
    ),
    (("training.dataloader.persistent",), lambda c: True, "workers always last for the whole run"),
    (("data.download_cache_gb",), lambda c: not _downloads(c), "no data is remote"),
    (("data.text_field",), lambda c: not _has_columns(c), "the data has no columns to choose from"),
    (("data.streaming",), lambda c: all(name == "synthetic" for name, _ in _sources(c)), "the data is synthetic"),
    (("training.loss_spike_window",), lambda c: not c.training.loss_spike_sigma, "training.loss_spike_sigma is unset"),
    (("training.ema_start", "validation.score_ema"), lambda c: not c.training.ema_decay, "training.ema_decay is unset"),
    (
        ("model.rope_low", "model.rope_high"),
        lambda c: c.model.rope_scaling != "llama3",
        "model.rope_scaling is not llama3",
    ),
    (
        ("model.rope_beta", "model.rope_truncate", "model.rope_attention"),
        lambda c: c.model.rope_scaling != "yarn",
        "model.rope_scaling is not yarn",
    ),
    (
        ("model.rope_factor", "model.rope_original", "model.rope_mscale"),
        lambda c: c.model.rope_scaling in (None, "none"),
        "RoPE is not scaled",
    ),
    (("model.rope_original",), lambda c: c.model.rope_scaling == "linear", "model.rope_scaling is linear"),
    (("distillation.",), lambda c: not c.distillation.teacher, "distillation.teacher is unset"),
    (("metrics.save_",), lambda c: not c.metrics.enable_tensorboard, "TensorBoard is off"),
    (("profiling.save_traces", "profiling.profiler_"), lambda c: not c.profiling.enable_profiling, "profiling is off"),
    (("profiling.save_memory",), lambda c: not c.profiling.enable_memory_snapshot, "memory snapshots are off"),
    (
        ("profiling.profile_freq",),
        lambda c: not (c.profiling.enable_profiling or c.profiling.enable_memory_snapshot),
        "profiling is off",
    ),
    (("optimizer.muon.",), lambda c: c.optimizer.name in ("AdamW", "Adam"), "optimizer.name is not Muon"),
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
        "the split points are given by name",
    ),
    (
        tuple(name for name in _OF_CHECKPOINT if not name.startswith(_LOADING + _OF_LAST_SAVE)),
        lambda c: not (c.checkpoint.enable or c.checkpoint.create_seed_checkpoint),
        "checkpoint.enable is not true",
    ),
    (
        _OF_LAST_SAVE,
        lambda c: c.checkpoint.enable is False and not c.checkpoint.create_seed_checkpoint,
        "checkpoint.enable is false",
    ),
    (
        tuple(name for name in _LOADING if name != "checkpoint.accept_changes"),
        lambda c: not (c.checkpoint.enable or c.checkpoint.initial_load_path),
        "nothing is loaded",
    ),
    (
        ("checkpoint.accept_changes",),
        # Token files may be of another tokenizer too.
        lambda c: (
            not (c.checkpoint.enable or c.checkpoint.initial_load_path or "tokenizer" in c.checkpoint.accept_changes)
        ),
        "nothing is loaded",
    ),
    (
        ("data.keep_duplicate_files",),
        lambda c: not any(path for _, path in _sources(c) + _held_out(c)),
        "no path names files",
    ),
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
        ("activation_checkpoint.memory_budget", "activation_checkpoint.visualize"),
        lambda c: c.activation_checkpoint.mode != "memory_budget",
        "the mode is not memory_budget",
    ),
    (
        ("activation_checkpoint.per_op",),
        lambda c: c.activation_checkpoint.mode != "auto" and not c.activation_checkpoint.by_operator,
        "activation checkpointing is not by operator",
    ),
    (_EAGER_AC_KEYS, lambda c: c.activation_checkpoint.mode == "none", "nothing is recomputed"),
    (_EAGER_AC_KEYS, lambda c: c.compile.covers_blocks, "the compiler plans what is recomputed"),
    (
        ("activation_checkpoint.debug",),
        lambda c: c.activation_checkpoint.by_operator,
        "PyTorch cannot list operators while it chooses among them",
    ),
    (_OF_COMPILE, lambda c: c.compile.enable is False, "compile.enable is off"),
    (("quantize.linear.float8.",), lambda c: not c.model.uses_float8, "float8 is off"),
    (_OF_VALIDATION, lambda c: not c.validation.enable, "validation.enable is off"),
    (("validation.task_",), lambda c: not c.validation.tasks, "validation.tasks is empty"),
    (("validation.dataloader.",), lambda c: True, "held-out data is read from token files or the cache"),
    (("memory_estimation.",), lambda c: not c.memory_estimation.enable, "memory_estimation.enable is off"),
    (("training.bitwise_microbatch_size",), lambda c: not c.training.bitwise, "training.bitwise is off"),
    (("validation.local_batch_size",), _scores_microbatches, "training.bitwise scores its own microbatches"),
    (("debug.deterministic_warn_only",), lambda c: not c.debug.deterministic, "debug.deterministic is off"),
]


def changed_keys(config: Config) -> list[str]:
    return [name for name, field in KEYS.items() if value_of(config, name) != field.default]


def unsupported_keys(config: Config, sparse: bool = False) -> list[str]:
    """Names the keys that turn on something that this version cannot do. `sparse` says that the model has experts."""
    return list(dict.fromkeys(entry.key for entry in UNSUPPORTED if entry.applies(config, sparse)))


def refusals(config: Config, sparse: bool = False) -> dict[str, str]:
    """Returns the reason for each unsupported setting, keyed by `key = value`."""
    return {
        f"{name} = {shown(value_of(config, name))}": "; ".join(
            entry.reason for entry in UNSUPPORTED if entry.key == name and entry.applies(config, sparse)
        )
        for name in unsupported_keys(config, sparse)
    }


def absent_default_tokenizer(config: Config) -> str | None:
    """Returns a note if a debug model names the tokenizer of torchtitan's checkout, and that file is missing.

    A real model must never get a toy's vocabulary, so for one the path stays an error.
    """
    path = config.model.tokenizer_path or ""
    is_default = os.path.normpath(path) in DEFAULT_TOKENIZERS and config.model.flavor.lower().startswith("debugmodel")
    if is_default and not os.path.lexists(path):
        return f"model.tokenizer_path = {shown(path)} is torchtitan's default and is not here, so it counts as unset."
    return None


def idle_notes(config: Config, sparse: bool = False) -> list[str]:
    """Returns a note for each group of keys that differ from their defaults to no effect."""
    refused, notes = unsupported_keys(config, sparse), []
    changed = [name for name in changed_keys(config) if name not in refused and name != _AUDITS]
    for prefixes, is_idle, reason in [(_OF_EXPERTS, lambda c: not sparse, _NO_EXPERTS), *_IDLE]:
        if is_idle(config) and (names := [name for name in changed if name.startswith(prefixes)]):
            notes.append(f"{', '.join(names)}: no effect, since {reason}.")
            changed = [name for name in changed if name not in names]
    return notes
