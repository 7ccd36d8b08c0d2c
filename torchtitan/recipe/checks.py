"""Refuses keys that contradict each other."""

import re

from torchtitan.config.schema import MX_KEYS, MX_RECIPES, Config
from torchtitan.data.spec import check_datasets
from torchtitan.errors import InputError, either, shown
from torchtitan.kernels.options import check_attention
from torchtitan.layout.degrees import BatchPlan, Layout
from torchtitan.layout.pipeline import PipelinePlan
from torchtitan.optim.rules.specs import check_rule

FLOAT8 = "quantize.linear.float8"


def check_keys(config: Config) -> None:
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
    if config.model.linear_attention == "fla" and context_parallel:
        raise InputError(
            'model.linear_attention = "fla" multiplies states in bfloat16, and parallelism.context_parallel_degree '
            'needs their transitions in float32. Use "auto".'
        )
    recompute = config.activation_checkpoint
    option = recompute.selective_ac_option
    if option.lower() != "op" and not (option.isdecimal() and len(option) < 10):
        raise InputError(f'activation_checkpoint.selective_ac_option = {shown(option)} should be "op" or a number.')
    if config.training.loss_spike_sigma and config.optimizer.early_step_in_backward:
        raise InputError(
            "training.loss_spike_sigma cannot work with optimizer.early_step_in_backward, which updates the weights "
            "before the step's loss is known. Keep one of them."
        )
    # What `auto` chooses is checked again once the device is known.
    may_compile = config.compile.is_on or (config.compile.enable == "auto" and config.job.device != "cpu")
    parallelism, compiles_model = config.parallelism, may_compile and "model" in config.compile.components
    if parallelism.enable_async_tensor_parallel and parallelism.tensor_parallel_degree > 1 and not compiles_model:
        raise InputError("parallelism.enable_async_tensor_parallel needs a compiled model. Set compile.enable = true.")
    if recompute.mode == "memory_budget" and (not compiles_model or config.compile.backend == "eager"):
        raise InputError(
            'activation_checkpoint.mode = "memory_budget" leaves the choice to the compiler. Set compile.enable = '
            'true, with "model" among its components and a backend other than "eager".'
        )
    if config.compile.is_on and config.compile.enable_compiled_autograd:
        unsupported = {
            "parallelism.tensor_parallel_degree": parallelism.tensor_parallel_degree > 1,
            "parallelism.pipeline_parallel_degree": parallelism.pipeline_parallel_degree > 1,
            "optimizer.early_step_in_backward": config.optimizer.early_step_in_backward,
            "fault_tolerance.audit_interval": config.fault_tolerance.audit_interval > 0,
        }
        if names := [name for name, used in unsupported.items() if used]:
            raise InputError(
                f"compile.enable_compiled_autograd does not support {either(names)}. Set it to "
                "false: each block's backward pass is still compiled."
            )
    check_rule(config.optimizer)
    patterns = [("optimizer.groups: match =", group.match) for group in config.optimizer.groups]
    patterns += [("checkpoint.reinitialize:", pattern) for pattern in config.checkpoint.reinitialize]
    patterns += [("training.freeze:", pattern) for pattern in config.training.freeze]
    for setting, pattern in patterns:
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise InputError(f"{setting} {shown(pattern)} is not a regular expression: {error}.") from None


def check_float8(config: Config, layout: Layout, batch: BatchPlan, pipeline: PipelinePlan | None) -> None:
    """Refuses float8 or MXFP8 settings that contradict each other, or that the batch's sizes do not suit."""
    sequences = pipeline.microbatch_size if pipeline else batch.local_batch_size
    tokens = sequences * config.training.seq_len // layout.cp  # the rows of one matmul
    if config.model.uses_mx:
        _check_mx(config, tokens // layout.tp)  # shared experts and MLPs that are not split compute on a slice
    if not config.model.uses_float8:
        return
    float8 = config.quantize.linear.float8
    for name in ("scaling_type_input", "scaling_type_weight", "scaling_type_grad_output"):
        if getattr(float8, name) == "delayed":
            raise InputError(f'{FLOAT8}.{name} = "delayed" no longer exists in torchao. Use "dynamic".')
    if float8.enable_fsdp_float8_all_gather and float8.recipe_name not in (None, "tensorwise"):
        raise InputError(
            f"{FLOAT8}.enable_fsdp_float8_all_gather needs one scale per weight, which recipe_name = "
            f'{shown(float8.recipe_name)} lacks. Use "tensorwise", or set it to false.'
        )
    if float8.enable_fsdp_float8_all_gather and config.training.enable_cpu_offload:
        raise InputError(
            f"{FLOAT8}.enable_fsdp_float8_all_gather cannot scale weights that training.enable_cpu_offload keeps in "
            "host memory. Keep one of them."
        )
    if tokens % 16 and not float8.emulate:
        raise InputError(
            f"float8 needs a rank to compute on a multiple of 16 tokens at once, but training.seq_len = "
            f"{config.training.seq_len} gives {tokens}. Change it, or remove float8 from model.converters."
        )


def _check_mx(config: Config, tokens: int) -> None:
    mx = config.quantize.linear.mx
    if config.model.uses_float8:
        raise InputError("model.converters asks for both float8 and MXFP8 linears. Keep one of them.")
    if mx.recipe_name not in MX_RECIPES:
        raise InputError(f"{MX_KEYS}.recipe_name = {shown(mx.recipe_name)} is not supported. Use {either(MX_RECIPES)}.")
    if tokens % mx.multiple:
        raise InputError(
            f"MXFP8 needs a rank to hold a multiple of {mx.multiple} tokens at once, but training.seq_len = "
            f"{config.training.seq_len} gives {tokens} with this batch and layout. Change it, or empty "
            f"model.converters.{mx.way_out(tokens)}"
        )
