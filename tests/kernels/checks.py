"""Comparisons of the pointwise steps, the loss and the matmul with their references, in float64."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.kernels.loss import IGNORE, cross_entropy
from torchtitan.kernels.native.matmul import add_matmul, matmul
from torchtitan.kernels.options import Activation
from torchtitan.kernels.pointwise import Pointwise


def rotation(batch, length, dim):
    angles = 6 * torch.rand(batch, length, 1, dim // 2)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def run(kernels, name, tensors, rest, grad):
    is_activation = name in ("silu", "gelu_tanh")
    out = kernels.activate(Activation(name), *tensors) if is_activation else getattr(kernels, name)(*tensors, *rest)
    return out, *torch.autograd.grad(out, tensors, grad.to(out.dtype))


def steps(dim):
    x = 3 * torch.randn(3, 50, 2, dim)
    return [
        ("rms_norm", [x, torch.randn(dim)], [1e-2]),
        ("silu", [x * 10, torch.randn(3, 50, 2, 2 * dim)[..., ::2]], []),
        ("gelu_tanh", [x * 10, torch.randn(3, 50, 2, dim)], []),
        ("gelu_tanh", [x, torch.randn(3, 50, 2, dim)], []),
        ("rotate", [x], [rotation(3, 50, dim)]),
        ("rotate", [x.transpose(1, 2).contiguous().transpose(1, 2)], [rotation(1, 50, dim)]),
    ]


def check_native_steps(dtype, tolerance, dim):
    for name, tensors, rest in steps(dim):
        tensors, grad = [x.to(dtype).requires_grad_() for x in tensors], torch.randn(tensors[0].shape).to(dtype)
        found = run(Pointwise(use_native=True), name, tensors, rest, grad)
        expected = run(Pointwise(), name, [x.double() for x in tensors], rest, grad)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.dtype == dtype
            assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max(), name


def check_loss(loss, vocab, dtype, tolerance, spread=1.0, device="cpu"):
    hidden = (spread * torch.randn(3, 21, 12, device=device)).to(dtype).requires_grad_()
    weight = torch.randn(vocab, 12, device=device).to(dtype).requires_grad_()
    labels = torch.randint(vocab, (3, 21), device=device)
    labels[0, :9], labels[1, 0], labels[2, 0] = IGNORE, 0, vocab - 1
    totals = loss(hidden, weight, labels), cross_entropy(hidden.double() @ weight.double().T, labels)
    found, expected = ([total, *torch.autograd.grad(0.3 * total, (hidden, weight))] for total in totals)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()
    assert not found[1][0, :9].any()
    with torch.no_grad():
        assert loss(hidden, weight, labels) == found[0]


LAYOUTS = {
    "rows": lambda m, n: torch.randn(m, n),
    "columns": lambda m, n: torch.randn(n, m).T,
    "padded": lambda m, n: torch.randn(m, n + 3)[:, 1:-2],
    "spread": lambda m, n: torch.randn(m, 2 * n)[:, ::2],
    "broadcast": lambda m, n: torch.randn(1, n).expand(m, n),
}
sizes = st.integers(0, 70) | st.sampled_from([96, 255, 256, 257, 530])
layouts = st.sampled_from(list(LAYOUTS))


@given(sizes, sizes, sizes, layouts, layouts)
def check_native_matmul(m, k, n, left_layout, right_layout):
    left, right, start = LAYOUTS[left_layout](m, k), LAYOUTS[right_layout](k, n), torch.randn(m, n)
    expected = left.double() @ right.double()
    torch.testing.assert_close(matmul([left], [right]).double(), expected, rtol=0, atol=2e-4)
    total = start.clone()
    add_matmul(total, left, right)
    torch.testing.assert_close(total.double(), start + expected, rtol=0, atol=2e-4)
