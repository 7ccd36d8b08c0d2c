"""The divergence inside the chunked loss, against autograd on whole logits."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from torchtitan.kernels import options
from torchtitan.kernels.choice import choose_kernels
from torchtitan.kernels.divergence import Divergence, SoftTargets
from torchtitan.kernels.loss import IGNORE

TOKENS, VOCAB, ROWS, WEIGHT = 70, 50, 16, 0.6


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize("temperature", [1.0, 2.5])
@pytest.mark.parametrize("shared", [VOCAB, VOCAB - 7])
def test_the_loss_and_its_gradients_need_no_whole_logits(dtype, limit, temperature, shared, monkeypatch):
    monkeypatch.setitem(options._WIDENED_ELEMENTS, "cpu", 5 * VOCAB)
    torch.manual_seed(0)
    sizes = [(TOKENS, 8), (VOCAB, 8), (TOKENS, 12), (shared, 12), (shared,)]
    hidden, weight, *theirs = (torch.randn(size).to(dtype) for size in sizes)
    labels = torch.randint(VOCAB, (TOKENS,)).where(torch.rand(TOKENS) < 0.7, IGNORE)
    inputs = hidden.requires_grad_(), weight.requires_grad_()

    logits = hidden.double() @ weight.double().T
    capped = torch.tanh(F.linear(*(each.double() for each in theirs)) / 4) * 4
    log_q, log_p = (F.log_softmax(each[labels != IGNORE, :shared] / temperature, 1) for each in (logits, capped))
    divergence = F.kl_div(log_q, log_p, log_target=True, reduction="sum")
    cross_entropy = F.cross_entropy(logits, labels, reduction="sum")
    expected = torch.autograd.grad((1 - WEIGHT) * cross_entropy + WEIGHT * temperature**2 * divergence, inputs)

    kernel = Divergence(WEIGHT, temperature, torch.zeros(()))
    chunked = choose_kernels(torch.device("cpu")).loss
    chunked = dataclasses.replace(chunked, chunk_rows=ROWS, soft_targets=SoftTargets(kernel, *theirs, softcap=4.0))
    with Largest() as largest:
        loss = chunked(hidden, weight, labels)
    assert largest.size <= ROWS * VOCAB
    assert [loss.item(), kernel.total.item()] == pytest.approx([cross_entropy.item(), divergence.item()], rel=limit)
    for found, wanted in zip(torch.autograd.grad(loss, inputs), expected, strict=True):
        assert (found - wanted).abs().max() <= limit * wanted.abs().max()
