"""Attention through cuDNN, which takes no document mask and no window."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtitan.kernels.backends import reference, sdpa
from torchtitan.kernels.backends.reference import Gradients
from torchtitan.kernels.native.attention import as_heads
from torchtitan.kernels.native.library import unit_stride

aten = torch.ops.aten

_OTHERS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def length_multiple() -> int:
    """Before cuDNN 9.15.1, the backward pass gives NaN at lengths that 128 does not divide."""
    return 128 if (torch.backends.cudnn.version() or 0) < 91501 else 1


def takes_heads(device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> bool:
    """PyTorch's rule depends on its version, cuDNN's and the GPU, and is stricter where gradients are needed."""
    q, v = (torch.empty(1, 1, 128, n, dtype=dtype, device=device, requires_grad=True) for n in (head_dim, value_dim))
    return torch.backends.cuda.can_use_cudnn_attention(torch.backends.cuda.SDPAParams(q, q, v, None, 0.0, True, False))


def _has_kernel(q: Tensor, k: Tensor) -> bool:
    """cuDNN has no kernel for a single token, as in a prompt of one."""
    return q.size(2) > 1 and k.size(2) > 1


def attend(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None) -> Tensor:
    assert sdpa.is_plain(q, k, starts, causal=True)
    if not _has_kernel(q, k):
        return sdpa.attend(q, k, v, None)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return sdpa.attend(q, k, v, None)


def _dense(*tensors: Tensor) -> list[Tensor]:
    """PyTorch finds a built graph by the strides of q, k and v alone, so the output's must follow from those of q."""
    return [as_heads(tensor) for tensor in tensors]


def block(q: Tensor, k: Tensor, v: Tensor, starts: Tensor | None, causal: bool) -> tuple[Tensor, Tensor]:
    assert sdpa.is_plain(q, k, starts, causal)
    if not _has_kernel(q, k):
        return reference.block(q, k, v, None, causal)
    out, lse, *_ = aten._scaled_dot_product_cudnn_attention(*_dense(q), *unit_stride(k, v), None, True, 0.0, causal)
    return out, lse.reshape(q.shape[:-1])


def block_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor | None, causal: bool
) -> Gradients:
    if not _has_kernel(q, k):
        return reference.block_backward(grad, q, k, v, out, lse, None, causal)
    tensors = *_dense(grad, q), *unit_stride(k, v), *_dense(out), lse.contiguous()[..., None]
    no_dropout = q.new_empty((), dtype=torch.int64)
    return aten._scaled_dot_product_cudnn_attention_backward(
        *tensors, no_dropout, no_dropout, None, None, None, q.size(2), k.size(2), 0.0, causal
    )


def without_cudnn(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keeps SDPA from cuDNN where lengths vary, since a graph for each takes far longer to build than to run."""
    return sdpa_kernel(_OTHERS) if device.type == "cuda" else contextlib.nullcontext()
