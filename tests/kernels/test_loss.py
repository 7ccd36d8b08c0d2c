import pytest
import torch
import torch.distributed as dist

from tests.kernels.checks import check_loss
from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.loss import (
    IGNORE,
    NATIVE_SOFTMAX,
    ChunkedLoss,
    Softmax,
    VocabShard,
    ZLoss,
    cross_entropy,
    soft_capped,
)
from torchtitan.launch.ranks import run_ranks

KERNELS = {"plain": (Matmul(), Softmax()), "native": (Matmul(use_native=True), NATIVE_SOFTMAX)}
if torch.backends.mkldnn.is_available():
    KERNELS["onednn"] = (Matmul(use_onednn=True), Softmax())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)])
@pytest.mark.parametrize(("vocab", "rows"), [(5, 1), (101, 10), (4099, None)])
@pytest.mark.parametrize("name", KERNELS)
def test_matches_whole_logits(name, vocab, rows, dtype, tolerance):
    matmul, softmax = KERNELS[name]
    check_loss(ChunkedLoss(matmul, chunk_rows=rows, softmax=softmax), vocab, dtype, tolerance)


@pytest.mark.parametrize("name", KERNELS)
def test_logits_that_would_overflow(name):
    matmul, softmax = KERNELS[name]
    check_loss(ChunkedLoss(matmul, softmax=softmax), 4099, torch.float32, 1e-4, spread=40.0)


@pytest.mark.parametrize("name", KERNELS)
def test_a_nan_reaches_the_loss(name):
    matmul, softmax = KERNELS[name]
    weight = torch.randn(50, 4)
    weight[49, 0] = torch.nan
    assert ChunkedLoss(matmul, softmax=softmax)(torch.randn(2, 3, 4), weight, torch.zeros(2, 3).long()).isnan()


def sharded_error(world):
    """Left to itself, the rank with 4,097 rows would make chunks of 448 tokens, and the one with 4,096 of 512."""
    torch.manual_seed(0)
    hidden, weight = torch.randn(1, 1000, 8, requires_grad=True), torch.randn(8193, 8, requires_grad=True)
    labels, start = torch.randint(8193, (1, 1000)), 4097 * world.rank
    loss = ChunkedLoss(Matmul(), VocabShard(start, dist.group.WORLD))
    totals = loss(hidden, weight[start : start + 4097], labels), cross_entropy(hidden @ weight.T, labels)
    found, expected = ([total.detach(), *torch.autograd.grad(total, (hidden, weight))] for total in totals)
    for term in found[1:]:
        dist.all_reduce(term)
    return max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(found, expected, strict=True))


def test_uneven_shards_of_the_vocabulary_over_several_chunks():
    assert max(run_ranks(2, "cpu", sharded_error)) < 1e-5


@pytest.mark.slow
def test_the_compiled_passes_match():
    steps = (torch.compile(step, backend="aot_eager") for step in (Softmax().log_total, Softmax().to_gradient))
    check_loss(ChunkedLoss(Matmul(), softmax=Softmax(*steps)), 101, torch.float32, 1e-5)


def test_holds_one_chunk_of_logits():
    hidden, weight = torch.randn(1, 512, 4, requires_grad=True), torch.randn(1000, 4, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        ChunkedLoss(Matmul(), chunk_rows=32)(hidden, weight, torch.zeros(1, 512).long()).backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) == 32 * 1000 * 4


@pytest.mark.cuda
def test_on_cuda():
    check_loss(ChunkedLoss(Matmul(), chunk_rows=16), 4099, torch.float32, 1e-5, device="cuda")
    check_loss(ChunkedLoss(Matmul(), chunk_rows=16), 4099, torch.bfloat16, 3e-2, device="cuda")


@pytest.mark.parametrize("shift", [0.0, -4.0], ids=["usual", "negative factors"])
@pytest.mark.parametrize("name", [*KERNELS, "reference"])
def test_the_z_loss_joins_the_gradients_but_not_the_value(name, shift):
    torch.manual_seed(0)
    hidden, weight = torch.randn(3, 21, 12), 0.3 * torch.randn(101, 12)
    hidden[..., 0], weight[:, 0] = 2, shift
    inputs, labels = (hidden.requires_grad_(), weight.requires_grad_()), torch.randint(101, (3, 21))
    labels[0, :9] = IGNORE
    z_loss = ZLoss(0.3, torch.zeros(()))
    if name == "reference":
        found = z_loss.cross_entropy(soft_capped(hidden @ weight.T, 30.0), labels)
    else:
        matmul, softmax = KERNELS[name]
        found = ChunkedLoss(matmul, None, 10, softmax, 30.0, z_loss)(hidden, weight, labels)
    logits = 30 * torch.tanh(hidden.double() @ weight.double().T / 30)
    plain, term = cross_entropy(logits, labels), 0.3 * logits.logsumexp(-1)[labels != IGNORE].square().sum()
    assert (found.item(), z_loss.total.item()) == pytest.approx((plain.item(), term.item()), rel=1e-5)
    for ours, theirs in zip(*(torch.autograd.grad(total, inputs) for total in (found, plain + term)), strict=True):
        assert (ours - theirs).abs().max() <= 1e-5 * theirs.abs().max()


def test_no_gradient_is_computed_below_a_head_that_trains_alone():
    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(21, 12), torch.randn(50, 12, requires_grad=True), torch.randint(50, (21,))
    totals = ChunkedLoss(Matmul(), chunk_rows=8)(hidden, weight, labels), cross_entropy(hidden @ weight.T, labels)
    assert totals[0].grad_fn.saved_tensors[0] is None
    torch.testing.assert_close(*(torch.autograd.grad(total, weight) for total in totals))


def test_no_gradient_is_computed_for_a_frozen_head(monkeypatch):
    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(21, 12, requires_grad=True), torch.randn(50, 12), torch.randint(50, (21,))
    monkeypatch.setattr(Matmul, "add_mm", lambda *_: pytest.fail("The weight's gradient was computed."))
    totals = ChunkedLoss(Matmul(), chunk_rows=8)(hidden, weight, labels), cross_entropy(hidden @ weight.T, labels)
    assert totals[0].grad_fn.saved_tensors[1] is None
    torch.testing.assert_close(*(torch.autograd.grad(total, hidden) for total in totals))
