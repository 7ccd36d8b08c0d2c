"""What lets the files and flags of PyTorch's torchtitan work here: its names for our keys, and its own defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# Values that its files spell out to say nothing. They give way to another name of the same key.
PLACEHOLDERS: Mapping[str, object] = {
    "model.hf_assets_path": "./tests/assets/tokenizer",
    "experimental.custom_import": [],
    "experimental.custom_args_module": "",
    "job.custom_config_module": "",
}
DEFAULT_TOKENIZERS = ("tests/assets/tokenizer", "torchtitan/datasets/tokenizer/tokenizer.model")


@dataclass(frozen=True)
class Alias:
    key: str
    # For an older switch whose main key is not the same switch: the main key's value when off, and when on.
    switch: tuple[Any, Any] | None = None


def _moved(old: str, new: str, *names: str) -> dict[str, Alias]:
    return {f"{old}.{name}": Alias(f"{new}.{name}") for name in names}


ALIASES: Mapping[str, Alias] = {
    "job.print_args": Alias("job.print_config"),
    "experimental.custom_import": Alias("job.plugins"),
    "experimental.custom_args_module": Alias("job.custom_config_module"),
    "metrics.rank_0_only": Alias("metrics.save_for_all_ranks", switch=(True, False)),
    "model.hf_assets_path": Alias("model.tokenizer_path"),
    "optimizer.fused": Alias("optimizer.implementation", switch=("foreach", "fused")),
    "lr_scheduler.lr_min": Alias("lr_scheduler.min_lr_factor"),
    "training.debug_moe_force_load_balance": Alias("debug.moe_force_load_balance"),
    "training.batch_size": Alias("training.local_batch_size"),
    "training.compile": Alias("compile.enable"),
    "training.data_parallel_degree": Alias("parallelism.data_parallel_shard_degree"),
    "training.enable_optimizer_in_backward": Alias("optimizer.early_step_in_backward"),
    "checkpoint.enable_checkpoint": Alias("checkpoint.enable"),
    "checkpoint.model_weights_only": Alias("checkpoint.last_save_model_only"),
    "checkpoint.last_save_model_weights_only": Alias("checkpoint.last_save_model_only"),
    "checkpoint.initial_load_model_weights_only": Alias("checkpoint.initial_load_model_only"),
    "mx.use_fp8_dim1_cast_triton_kernel": Alias(
        "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice", switch=("torch", "triton")
    ),
    "float8.enable_float8_linear": Alias("model.converters", switch=([], ["quantize.linear.float8"])),
    "memory_estimation.enabled": Alias("memory_estimation.enable"),
    **_moved("training", "lr_scheduler", "warmup_steps"),
    **_moved("training", "debug", "seed", "deterministic"),
    **_moved(
        "training",
        "parallelism",
        "data_parallel_replicate_degree",
        "data_parallel_shard_degree",
        "tensor_parallel_degree",
        "disable_loss_parallel",
    ),
    **_moved("experimental", "compile", "enable_compiled_autograd"),
    **_moved("parallelism", "compile", "enable_compiled_autograd"),
    **_moved("mx", "quantize.linear.mx", "recipe_name", "filter_fqns"),
    **_moved(
        "experimental",
        "parallelism",
        "enable_async_tensor_parallel",
        "pipeline_parallel_degree",
        "pipeline_parallel_split_points",
        "pipeline_parallel_schedule",
        "pipeline_parallel_schedule_csv",
        "pipeline_parallel_microbatches",
        "context_parallel_degree",
        "context_parallel_rotate_method",
    ),
    **_moved(
        "float8",
        "quantize.linear.float8",
        "recipe_name",
        "filter_fqns",
        "emulate",
        "force_recompute_fp8_weight_in_bwd",
        "enable_fsdp_float8_all_gather",
        "precompute_float8_dynamic_scale_for_fsdp",
        "scaling_type_input",
        "scaling_type_weight",
        "scaling_type_grad_output",
    ),
}
