"""The kernels' calls into PyTorch that are private or depend on its version."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

# Past its limit of shapes the compiler gives up, and FlexAttention would then hold all the scores.
_SHAPES_OF_A_KERNEL = 256


def cpu_has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def float8_parts(weight: Any) -> tuple[Tensor, Tensor] | None:
    """Returns the values and the scale of a weight that FSDP has gathered in float8, or None for another."""
    return (weight._data, weight._scale.reciprocal()) if hasattr(weight, "_scale") else None


def scaled_mm(
    left: Tensor, right: Tensor, left_scale: Tensor, right_scale: Tensor, dtype: torch.dtype, fast_accumulation: bool
) -> Tensor:
    return torch._scaled_mm(left, right, left_scale, right_scale, out_dtype=dtype, use_fast_accum=fast_accumulation)


def mxfp8_linear(emulate: bool, round_up: bool, column_kernel: str) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns x @ weight.T as a function, all in MXFP8. torchao's module would fix the kernel that casts columns."""
    from torchao.prototype.moe_training.mxfp8_linear import mx_mm
    from torchao.prototype.mx_formats import config
    from torchao.quantization.quantize_.common import KernelPreference

    settings = (
        *[torch.float8_e4m3fn] * 3,  # of the input, the weight and the gradient
        32,
        KernelPreference.EMULATED if emulate else KernelPreference.AUTO,
        config.MXFP8Dim0CastKernelChoice.TORCH,  # the compiler fuses this cast with what comes before it
        config.MXFP8Dim1CastKernelChoice(column_kernel),
        config.ScaleCalculationMode.RCEIL if round_up else config.ScaleCalculationMode.FLOOR,
        False,  # the weight's gradient is computed in MXFP8 too
    )
    return lambda x, weight: mx_mm.apply(x, weight, *settings)


def has_mxfp8_cuda_cast() -> bool:
    """torchao declares the operator even if its extension did not load."""
    declared = hasattr(torch.ops.torchao, "mxfp8_quantize")
    return declared and torch._C._dispatch_has_kernel_for_dispatch_key("torchao::mxfp8_quantize", "CUDA")


@functools.cache
def compiled_kernel(function: Callable[..., Any], opaque: bool = False) -> Callable[..., Any]:
    """Op-level activation checkpointing sees a call as one operator. Dynamo does not read an `opaque` function."""
    from torch._dynamo import config

    if opaque:
        torch.compiler.allow_in_graph(function)
    traced = (lambda *args: function(*args)) if opaque else function
    compiled = torch.compile(traced, dynamic=False, options={"wrap_inductor_compiled_regions": True})
    return _with_vmap()(config.patch(recompile_limit=_SHAPES_OF_A_KERNEL)(compiled))


@contextlib.contextmanager
def _with_vmap() -> Iterator[None]:
    """A dispatch mode turns vmap off inside a custom operator, such as CP's attention, and a block mask needs it."""
    with contextlib.ExitStack() as stack:
        for name in ("Batched", "VmapMode", "DynamicLayerFrontMode", "DynamicLayerBackMode"):
            stack.enter_context(
                torch._C._SetExcludeDispatchKeyGuard(getattr(torch.DispatchKey, f"FuncTorch{name}"), False)
            )
        yield


def as_flex_logsumexp(lse: Tensor) -> Tensor:
    """The backward kernel reads it in base 2, and takes no strides for it."""
    return (lse / math.log(2)).contiguous()


def flex_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    block_mask: Any,
    mask_mod: Callable[..., Tensor],
    mask_tensor: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Runs the backward kernel alone, for an output and a logsumexp that no single forward call made.

    `lse` is from `as_flex_logsumexp`. `mask_mod` is the mask's own, with the tensor that it reads as a fifth argument.
    """
    from torch._higher_order_ops.flex_attention import flex_attention_backward as backward
    from torch.nn.attention.flex_attention import _apply_kernel_options

    def score(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score

    def score_gradient(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor, grad: Tensor) -> Any:
        return [grad, None, None, None, None]

    tensors = q, k, v, out, lse, grad, torch.zeros_like(lse)
    mask, scale = (*block_mask.as_tuple()[:-1], mask_mod), q.size(-1) ** -0.5
    options, joint = dict(_apply_kernel_options(q, k, v, False, None)), cast(Any, score_gradient)
    return backward(*tensors, score, joint, mask, scale, options, (), (mask_tensor,))[:3]
