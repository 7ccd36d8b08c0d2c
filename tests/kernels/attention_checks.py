"""Attention as it is defined, in float64, and the comparison of a back end with it."""

import torch

from torchtitan.kernels.attention import BACKENDS

GATE_AND_SINKS = {"model__attention_gate": True, "model__attention_sinks": True}
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 3e-2}
# Heads, key-value heads, length and head size: under, at and over the sizes of tiles, slabs and vectors.
SIZES = [(2, 2, 1, 2), (4, 2, 37, 6), (3, 1, 64, 16), (2, 2, 97, 40), (4, 1, 130, 64), (1, 1, 301, 128)]


def inputs(heads, kv_heads, queries, keys, dim, dtype, device="cpu", batch=2):
    """q, k, v and the output's gradient. The scores are sharp, so that a wrong key shows."""
    sizes = [(queries, heads), (keys, kv_heads), (keys, kv_heads), (queries, heads)]
    q, k, v, grad = (torch.randn(batch, *size, dim, device=device).transpose(1, 2) for size in sizes)
    return *(x.to(dtype).requires_grad_() for x in (2 * q, k, v)), grad.to(dtype)


def documents(batch, length, device="cpu"):
    opens = torch.rand(batch, length, device=device) < 4 / max(length, 8)
    return (torch.arange(length, device=device) * opens).cummax(1).values


def defined(q, k, v, grad, starts, offset):
    """Output, logsumexp and gradients."""
    q, k, v = (x.detach().double().requires_grad_() for x in (q, k, v))
    queries, keys = (torch.arange(x.size(2), device=q.device) for x in (q, k))
    seen = (keys <= queries[:, None] + offset).expand(len(q), 1, -1, -1)
    if starts is not None:
        seen = seen & (keys >= starts[:, None, :, None])
    head = torch.arange(q.size(1)) // (q.size(1) // k.size(1))
    powers = (q @ k[:, head].mT / q.size(3) ** 0.5).exp() * seen
    total = powers.sum(-1, keepdim=True)
    out = powers / (total + (total == 0)) @ v[:, head]
    return out, total[..., 0].log(), *torch.autograd.grad(out, (q, k, v), grad.double())


def assert_near(found, expected, dtype):
    for x, y in zip(found, expected, strict=True):
        scale = max(1.0, y.detach().nan_to_num(0, 0, 0).abs().max().item())
        torch.testing.assert_close(x.double(), y, rtol=0, atol=TOLERANCES[dtype] * scale)


def check_whole(name, size, dtype, masked, device="cpu"):
    heads, kv_heads, length, dim = size
    q, k, v, grad = inputs(heads, kv_heads, length, length, dim, dtype, device)
    starts = documents(len(q), length, device) if masked else None
    out = BACKENDS[name].function(q, k, v, starts)
    expected, _, *grads = defined(q, k, v, grad, starts, 0)
    assert out.dtype == dtype
    assert_near([out, *torch.autograd.grad(out, (q, k, v), grad)], [expected, *grads], dtype)


def unequal(head_dim, value_dim, dtype=torch.float32, device="cpu", length=37):
    q, k, *_ = inputs(2, 2, length, length, head_dim, dtype, device)
    *_, v, grad = inputs(2, 2, length, length, value_dim, dtype, device)
    return q, k, v, grad
