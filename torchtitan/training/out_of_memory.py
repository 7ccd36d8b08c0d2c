"""Turns a failed allocation into a message that names the settings which would help."""

import contextlib
from collections.abc import Iterator

import torch

from torchtitan.config.schema import Config
from torchtitan.errors import RunError

_CPU_ALLOCATOR = ("DefaultCPUAllocator", "std::bad_alloc")


@contextlib.contextmanager
def out_of_memory_explained(config: Config, device: torch.device) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if (cause := failed_allocation(error)) is None:
            raise
        on_gpu = device.type == "cuda" and isinstance(cause, torch.OutOfMemoryError)
        advice = "".join(f"\n  - {line}" for line in remedies(config, on_gpu))
        raise RunError(
            f"The {'GPU' if on_gpu else 'host'} ran out of memory. What would help, the cheapest first:{advice}\n"
            "`torchtitan estimate` shows what a setting saves, and `torchtitan plan` finds layouts that fit."
        ) from None


def failed_allocation(error: BaseException | None) -> BaseException | None:
    """Returns the allocator's own error, if it caused this one. A pipeline stage wraps what its model raised."""
    while error is not None and not is_out_of_memory(error):
        error = error.__cause__
    return error


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in _CPU_ALLOCATOR)


def remedies(config: Config, on_gpu: bool) -> list[str]:
    """Lists the settings that would save memory and that the job has not yet exhausted, the cheapest first."""
    training, parallelism = config.training, config.parallelism
    lines = {
        "debug.reference_kernels = false": config.debug.reference_kernels,
        'model.attention = "auto"': config.model.attention.lower() == "reference",
        'model.linear_attention = "auto"': config.model.linear_attention == "reference",
        "parallelism.disable_loss_parallel = false": parallelism.disable_loss_parallel,
        'parallelism.fsdp_reshard_after_forward = "default"': parallelism.fsdp_reshard_after_forward == "never",
        'on one rank, parallelism.fsdp_reshard_after_forward = "always"': (
            parallelism.fsdp_reshard_after_forward == "default" and training.mixed_precision_param != "float32"
        ),
        f"training.local_batch_size below {training.local_batch_size}; with training.global_batch_size set, the "
        "result stays the same": training.local_batch_size > 1,
        'activation_checkpoint.mode = "full"': config.activation_checkpoint.mode != "full",
        "a higher parallelism.data_parallel_shard_degree, tensor_parallel_degree or pipeline_parallel_degree": True,
        f"a higher parallelism.context_parallel_degree, or training.seq_len below {training.seq_len}": True,
        "offload_state in [[optimizer.groups]], or training.enable_cpu_offload = true": (
            on_gpu and not training.enable_cpu_offload
        ),
    }
    return [line for line, applies in lines.items() if applies]
