"""Adapts a job so that it can be estimated anywhere: with no data, tokenizer, compiler, GPU or optional package."""

from collections.abc import Sequence

from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config, named_device
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.config.support import unsupported_keys
from torchtitan.errors import InputError, either, shown
from torchtitan.formula.device import Device
from torchtitan.formula.work import recompute_interval
from torchtitan.models.families import describe
from torchtitan.models.resolve import resolve_shape
from torchtitan.planning.devices import find_device, local_device
from torchtitan.recipe.from_checkpoint import with_expected_model
from torchtitan.recipe.teacher import has_sparse_teacher
from torchtitan.runtime.machine import detect_device
from torchtitan.storage.locations import user_path

_USUAL_VOCABULARY = {"llama2": 32_000, "llama3": 128_256}
EVEN_LOAD = (
    "Every expert is assumed to get as many tokens, as with debug.moe_force_load_balance. Under expert parallelism, "
    "an uneven load takes more memory and time on the ranks of the busiest experts."
)


def load_config_and_device(flags: Sequence[str], ranks: int, asked: str | None) -> tuple[Config, Device]:
    """Loads the job as the file's rules make it for `--device`, or with none, for what would train here."""
    if asked is None:
        config = load_config(flags, ranks, detect_device)
        return config, local_device(config.job.device, ranks)
    device = find_device(asked, ranks)
    config = load_config(flags, ranks, named_device(device.name))
    if config.model.attention.lower() in (("cudnn", "flex") if device.is_cpu else ("native",)):
        raise InputError(f'model.attention = {shown(config.model.attention)} cannot run on {device.name}. Use "auto".')
    if config.model.linear_attention == "fla" and device.is_cpu:
        raise InputError(f'model.linear_attention = "fla" cannot run on {device.name}. Use "auto".')
    return config, device


def with_vocabulary(config: Config) -> tuple[Config, list[str]]:
    """Sets `model.vocab_size`, with a note if it had to be assumed."""
    from torchtitan.tokenizer.loading import load_tokenizer

    # What no model supports comes first, since it may be why the model cannot be resolved.
    _refuse([key for key in unsupported_keys(config) if key in unsupported_keys(config, sparse=True)])
    import_plugins(config.job.plugins)
    config = with_expected_model(config)
    shape = resolve_shape(config.model)
    _refuse(unsupported_keys(config, describe(shape).cost.is_sparse or has_sparse_teacher(config)))
    model = config.model
    if model.vocab_size:
        return config, []
    notes = []
    if model.tokenizer_path is None or user_path(model.tokenizer_path).exists():
        size = load_tokenizer(model.tokenizer_path).vocab_size
    elif model.flavor.lower() != "debugmodel" and shape.vocab_size:
        size = shape.vocab_size
    else:
        is_toy = model.flavor.lower() == "debugmodel"
        size = load_tokenizer(None).vocab_size if is_toy else _USUAL_VOCABULARY.get(model.name.lower(), 128_256)
        notes.append(f"{model.tokenizer_path} is not here, so {size:,} tokens are assumed. Set model.vocab_size.")
    return replace(config, {"model.vocab_size": resolve_shape(model, size).vocab_size}), notes


def _refuse(keys: list[str]) -> None:
    if keys:
        raise InputError(f"This version does not support the value of {either(keys)}, so it cannot estimate it.")


def with_even_load(config: Config) -> tuple[Config, list[str]]:
    """Routes a mixture of experts evenly, since tensors with no data have no scores to route by."""
    notes = [EVEN_LOAD]
    if config.debug.reference_kernels:
        notes.append("debug.reference_kernels: grouped matmuls stand in for the plain loop over the experts.")
    return replace(config, {"debug.moe_force_load_balance": True}), notes


def in_eager_mode(config: Config) -> tuple[Config, list[str]]:
    """Removes what a dry run cannot execute, with a note on what each omission does to the figure."""
    changes: dict[str, object] = {}
    notes = []
    if config.checkpoint.create_seed_checkpoint:
        changes["checkpoint.create_seed_checkpoint"] = False
        notes.append("checkpoint.create_seed_checkpoint has no effect here: this is the job that would train from it.")
    if config.compile.is_on:
        # `enable` stays, since it also decides whether a pipeline splits its backward pass.
        changes |= {"compile.components": [], "compile.backend": "eager", "compile.enable_compiled_autograd": False}
        notes.append("No compiler runs: fused operators stand in for its kernels, and its own memory is not counted.")
    if config.model.converters:
        changes["model.converters"] = []
        notes.append("8-bit linears are counted as bfloat16. Their gathered weights and traffic can be smaller.")
    if config.parallelism.enable_async_tensor_parallel:
        changes["parallelism.enable_async_tensor_parallel"] = False
        notes.append("Async tensor parallelism is counted as the plain kind, without its workspace.")
    if config.activation_checkpoint.mode == "memory_budget":
        every = recompute_interval(config)
        changes["activation_checkpoint.mode"] = "selective" if every else "none"
        changes["activation_checkpoint.selective_ac_option"] = str(every)
        share = f"one block in {every}" if every else "no block"
        notes.append(f"memory_budget needs the compiler, so it is counted as recomputing {share}.")
    return replace(config, changes), notes
