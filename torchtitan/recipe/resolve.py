"""A configuration resolved for a number of ranks, with every check that needs no device, data or torch."""

import re
from dataclasses import dataclass

from torchtitan.config.keys import KEYS, replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.config.support import absent_default_tokenizer, idle_notes, refusals
from torchtitan.data.names import check_datasets
from torchtitan.errors import InputError, either, shown
from torchtitan.kernels.names import ATTENTION_NAMES, check_attention
from torchtitan.layout.degrees import (
    BatchPlan,
    Layout,
    check_sequence,
    check_tensor_parallel,
    resolve_batch,
    resolve_layout,
)
from torchtitan.layout.pipeline import TABLE, PipelinePlan, resolve_pipeline
from torchtitan.models.flavors import SIZES, resolve_shape
from torchtitan.models.shape import ModelShape
from torchtitan.recipe.peek import expected_model
from torchtitan.runtime.log import logger

_FLOAT8 = "quantize.linear.float8"


@dataclass(frozen=True)
class Recipe:
    config: Config
    shape: ModelShape
    layout: Layout
    batch: BatchPlan
    pipeline: PipelinePlan | None

    @property
    def split_backward(self) -> bool:
        """Whether the weight gradients really wait for the schedule's W actions.

        PyTorch's W pass runs one backward call per weight. Each would recompute or rerun the whole block.
        """
        whole_blocks = self.config.activation_checkpoint.mode != "none" or self.config.compile.enable
        return self.pipeline is not None and self.pipeline.splits_backward and not whole_blocks

    def notes(self) -> list[str]:
        config, parallelism = self.config, self.config.parallelism
        # The scaling may come from a checkpoint.
        notes = idle_notes(replace(config, {"model.rope_scaling": self.shape.rope_scaling}))
        if note := absent_default_tokenizer(config):
            notes.append(note)
        if config.validation.enable and not (config.validation.dataset or config.validation.dataset_path):
            notes.append("validation scores `sample`, Python's documentation. Set validation.dataset_path for yours.")
        if config.optimizer.early_step_in_backward:
            notes.append(
                "optimizer.early_step_in_backward cannot clip gradients: training.max_norm has no effect, and no "
                "gradient norm is reported."
            )
        if self.layout.dp_shard * self.layout.cp == 1 and parallelism.fsdp_reshard_after_forward != "default":
            notes.append("parallelism.fsdp_reshard_after_forward: little effect, since no weight is sharded by FSDP.")
        if parallelism.fsdp_keep_unsharded != "none" and self.batch.passes == 1:
            notes.append("parallelism.fsdp_keep_unsharded: no effect, since a step has one accumulation step.")
        elif parallelism.fsdp_keep_unsharded != "none" and self.layout.dp_shard * self.layout.cp == 1:
            notes.append("parallelism.fsdp_keep_unsharded: little effect, since no weight is sharded by FSDP.")
        if config.model.uses_float8:
            notes += self._float8_notes()
        if self.pipeline and self.pipeline.table and parallelism.pipeline_parallel_schedule not in (TABLE, "1F1B"):
            notes.append("parallelism.pipeline_parallel_schedule: no effect, since the CSV table replaces it.")
        if self.pipeline and self.pipeline.splits_backward and not self.split_backward:
            notes.append(
                f"{self.pipeline.schedule} computes weight gradients together with input gradients here, which leaves "
                'some bubble. Set activation_checkpoint.mode = "none", without compile, to split them.'
            )
        return notes

    def _float8_notes(self) -> list[str]:
        float8, notes = self.config.quantize.linear.float8, []
        if float8.enable_fsdp_float8_all_gather and self.layout.dp_shard * self.layout.cp == 1:
            notes.append(f"{_FLOAT8}.enable_fsdp_float8_all_gather: no effect, since no weight is sharded by FSDP.")
        if float8.precompute_float8_dynamic_scale_for_fsdp and not float8.enable_fsdp_float8_all_gather:
            notes.append(
                f"{_FLOAT8}.precompute_float8_dynamic_scale_for_fsdp: no effect, since no weight is gathered in float8."
            )
        if not float8.emulate and not self.config.compile.enable:
            notes.append("float8 is slower than bfloat16 unless its casts are fused. Set compile.enable = true.")
        return notes

    def unsupported(self) -> list[str]:
        return list(refusals(self.config))


def check_recipe(config: Config, ranks: int, tokenizer_size: int = 0) -> Recipe:
    """Raises if the configuration is wrong. It may still ask for what this version cannot do."""
    if config.checkpoint.create_seed_checkpoint:  # it runs no step, so no layout has to fit
        plain = {name: KEYS[name].default for name in KEYS if name.startswith("parallelism.")}
        config = replace(config, {**plain, "training.global_batch_size": -1})
    try:
        # Only for a name that needs them: a plugin is likely to import torch.
        if config.model.name.lower() not in SIZES or config.model.attention.lower() not in ATTENTION_NAMES:
            import_plugins(config.job.plugins)
        check_keys(config)
        shape = resolve_shape(expected_model(config), tokenizer_size)
        shape.check_length(config.training.seq_len, "training.seq_len")
        if config.validation.enable:
            shape.check_length(config.validation.seq_len or 0, "validation.seq_len")
        layout = resolve_layout(config.parallelism, ranks)
        check_tensor_parallel(config.parallelism, shape)
        check_sequence(config.training.seq_len, config.parallelism)
        batch = resolve_batch(config.training, layout)
        pipeline = resolve_pipeline(config.parallelism, shape, config.training.seq_len, batch.pass_size)
        check_float8(config, layout, batch, pipeline)
    except InputError as error:
        raise _in_file(config, str(error)) from None
    return Recipe(config, shape, layout, batch, pipeline)


def runnable_recipe(config: Config, ranks: int, tokenizer_size: int = 0) -> Recipe:
    recipe = check_recipe(config, ranks, tokenizer_size)
    if refused := refusals(recipe.config):
        sentences = [f"This version does not support {setting}: {reason}." for setting, reason in refused.items()]
        raise _in_file(config, f"{' '.join(sentences)} Leave that out to run.")
    return recipe


def with_tokenizer_at_hand(config: Config) -> Config:
    """For whoever is about to open the job's tokenizer."""
    if note := absent_default_tokenizer(config):
        logger.warning(f"note: {note}")
        return replace(config, {"model.tokenizer_path": None})
    return config


def _in_file(config: Config, message: str) -> InputError:
    return InputError(f"{config.job.config_file}: {message}" if config.job.config_file else message)


def check_keys(config: Config) -> None:
    if "://" in config.job.dump_folder:
        raise InputError(
            f"job.dump_folder = {shown(config.job.dump_folder)} must be on a disk. A URL goes in checkpoint.folder."
        )
    check_datasets(config)
    profiling = config.profiling
    if profiling.enable_profiling and profiling.profiler_warmup + profiling.profiler_active > profiling.profile_freq:
        raise InputError(
            f"profiling.profiler_warmup = {profiling.profiler_warmup} and profiler_active = "
            f"{profiling.profiler_active} do not fit into profile_freq = {profiling.profile_freq} steps. Raise it to "
            f"{profiling.profiler_warmup + profiling.profiler_active}, or lower them."
        )
    context_parallel = config.parallelism.context_parallel_degree > 1
    check_attention(config.model.attention, config.data.document_masking, context_parallel)
    recompute = config.activation_checkpoint
    option = recompute.selective_ac_option
    if option.lower() != "op" and not (option.isdecimal() and len(option) < 10):
        raise InputError(f'activation_checkpoint.selective_ac_option = {shown(option)} should be "op" or a number.')
    if config.model.dropout and recompute.mode != "none" and not recompute.preserve_rng_state:
        raise InputError(
            "activation_checkpoint.preserve_rng_state = false would recompute other dropout masks than the forward "
            "pass used, and give wrong gradients. Set it to true."
        )
    if config.training.loss_spike_sigma and config.optimizer.early_step_in_backward:
        raise InputError(
            "training.loss_spike_sigma cannot work with optimizer.early_step_in_backward, which updates the weights "
            "before the step's loss is known. Keep one of them."
        )
    parallelism, compiles_model = config.parallelism, config.compile.covers_blocks
    if parallelism.enable_async_tensor_parallel and parallelism.tensor_parallel_degree > 1 and not compiles_model:
        raise InputError("parallelism.enable_async_tensor_parallel needs a compiled model. Set compile.enable = true.")
    if recompute.mode == "memory_budget" and (not compiles_model or config.compile.backend == "eager"):
        raise InputError(
            'activation_checkpoint.mode = "memory_budget" leaves the choice to the compiler. Set compile.enable = '
            'true, with "model" among its components and a backend other than "eager".'
        )
    if config.compile.enable and config.compile.enable_compiled_autograd:
        unsupported = {
            "parallelism.tensor_parallel_degree": parallelism.tensor_parallel_degree > 1,
            "parallelism.pipeline_parallel_degree": parallelism.pipeline_parallel_degree > 1,
            "optimizer.early_step_in_backward": config.optimizer.early_step_in_backward,
        }
        if names := [name for name, used in unsupported.items() if used]:
            raise InputError(
                f"compile.enable_compiled_autograd does not support {either(names)}. Set it to "
                "false: each block's backward pass is still compiled."
            )
    for group in config.optimizer.groups:
        try:
            re.compile(group.match)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(
                f"optimizer.groups: match = {shown(group.match)} is not a regular expression: {error}."
            ) from None


def check_float8(config: Config, layout: Layout, batch: BatchPlan, pipeline: PipelinePlan | None) -> None:
    if not config.model.uses_float8:
        return
    sequences = batch.pass_size // (pipeline.microbatches if pipeline else 1)
    tokens = sequences * config.training.seq_len // layout.cp  # the rows of one product
    float8 = config.quantize.linear.float8
    for name in ("scaling_type_input", "scaling_type_weight", "scaling_type_grad_output"):
        if getattr(float8, name) == "delayed":
            raise InputError(f'{_FLOAT8}.{name} = "delayed" no longer exists in torchao. Use "dynamic".')
    if float8.enable_fsdp_float8_all_gather and float8.recipe_name not in (None, "tensorwise"):
        raise InputError(
            f"{_FLOAT8}.enable_fsdp_float8_all_gather needs one scale per weight, which recipe_name = "
            f'{shown(float8.recipe_name)} has not. Use "tensorwise", or set it to false.'
        )
    if float8.enable_fsdp_float8_all_gather and config.training.enable_cpu_offload:
        raise InputError(
            f"{_FLOAT8}.enable_fsdp_float8_all_gather cannot scale weights that training.enable_cpu_offload keeps on "
            "the host. Keep one of them."
        )
    if tokens % 16 and not float8.emulate:
        raise InputError(
            f"float8 needs a rank to compute on a multiple of 16 tokens at once, but training.seq_len = "
            f"{config.training.seq_len} gives {tokens}. Change it, or remove float8 from model.converters."
        )
