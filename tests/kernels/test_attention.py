"""Each back end against a definition written here, in float64."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from tests.kernels.attention_checks import SIZES, TOLERANCES, assert_near, check_whole, defined, documents, inputs
from torchtitan.errors import InputError
from torchtitan.kernels import compat
from torchtitan.kernels.attention import BACKENDS
from torchtitan.kernels.backends import flex, sdpa
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.native.attention import attention, attention_backward

CPU = torch.device("cpu")


def full_blocks(mask):
    rows = zip(mask.full_kv_indices.flatten(0, 2).tolist(), mask.full_kv_num_blocks.flatten().tolist(), strict=True)
    return [indices[:count] for indices, count in rows]


def check_block(name, size, dtype, causal, masked, device="cpu"):
    heads, kv_heads, queries, dim = size
    keys = queries if causal and not masked else queries + 11
    q, k, v, grad = (x.detach() for x in inputs(heads, kv_heads, queries, keys, dim, dtype, device))
    starts = torch.randint(-3, keys + 9, (len(q), queries), device=device) if masked else None
    blocks = BACKENDS[name].blocks
    out, lse = blocks.forward(q, k, v, starts, causal)
    grads = blocks.backward(grad, q, k, v, out, lse, starts, causal)
    assert_near([out, lse, *grads], defined(q, k, v, grad, starts, keys - queries if causal else keys), dtype)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pair
        for pair in itertools.product(["native", "sdpa", "reference"], TOLERANCES)
        if pair != ("native", torch.float64)
    ],
)
def test_forward_and_backward(name, dtype, size, masked):
    check_whole(name, size, dtype, masked)


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["native", "sdpa", "reference"])
def test_blocks_with_queries_that_see_nothing(name, causal, masked):
    for size in SIZES:
        check_block(name, size, torch.float32, causal, masked)


@pytest.mark.cuda
@pytest.mark.parametrize("size", [(4, 2, 131, 16), (8, 2, 512, 64), (2, 2, 301, 128)], ids=str)
def test_cuda_back_ends(size):
    check_whole("cudnn", size, torch.bfloat16, False, "cuda")
    for masked in (False, True):
        check_whole("flex", size, torch.bfloat16, masked, "cuda")
        for dtype in (torch.float32, torch.bfloat16):
            check_whole("sdpa", size, dtype, masked, "cuda")
            for causal in (False, True):
                check_block("sdpa", size, dtype, causal, masked, "cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("name", "masked"), [("cudnn", False), ("flex", False), ("flex", True)])
def test_cuda_blocks(name, masked, causal):
    for size in [(4, 2, 131, 64), (2, 2, 512, 128)]:
        check_block(name, size, torch.bfloat16, causal, masked, "cuda")


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("causal", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_blocks_match_unfused(monkeypatch, causal):
    """PyTorch's own definitions of the two operators stand in for the kernels, which need a GPU."""
    monkeypatch.setattr(compat, "compiled_kernel", lambda function, opaque=False: function)
    check_block("flex", (4, 2, 150, 16), torch.float32, causal, masked=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(5, 16), (128, 256), (300, 311), (512, 512)])
def test_flex_lists_the_blocks_of_another_ranks_keys(queries, keys, causal):
    starts = (documents(3, queries) + torch.tensor([[0], [keys // 2], [keys]])).clamp(max=keys)
    offset = keys - queries if causal else keys
    ours = flex.block_mask(starts, keys, causal)
    theirs = create_block_mask(
        lambda b, h, q, k: (k <= q + offset) & (k >= starts[b, q]), 3, None, queries, keys, "cpu"
    )
    assert ours.shape == theirs.shape
    assert (ours.to_dense() >= theirs.to_dense()).all()  # a short last block may be visited for nothing
    assert keys % flex.BLOCK or torch.equal(ours.to_dense(), theirs.to_dense())
    assert full_blocks(ours) == full_blocks(theirs)


@pytest.mark.parametrize("window", [None, 200])
@pytest.mark.parametrize("length", [5, 128, 300, 1000])
def test_flex_lists_the_blocks_that_pytorch_would(length, window):
    starts = documents(3, length).maximum(torch.arange(length) - (window or length) + 1)
    ours = flex.block_mask(starts)
    theirs = create_block_mask(lambda b, h, q, k: (k <= q) & (k >= starts[b, q]), 3, None, length, length, "cpu")
    assert ours.shape == theirs.shape
    assert torch.equal(ours.to_dense(), theirs.to_dense())
    assert full_blocks(ours) == full_blocks(theirs)
    assert torch.equal(ours.kv_num_blocks, theirs.kv_num_blocks)


@pytest.mark.slow
def test_flex_traces_as_one_graph_and_its_forward_pass_matches():
    q, k, v, grad = (x.detach() for x in inputs(4, 2, 150, 150, 16, torch.float32))
    starts = documents(2, 150)
    out = torch.compile(flex.attend, backend="aot_eager", fullgraph=True)(q, k, v, starts)
    assert_near([out], defined(q, k, v, grad, starts, 0)[:1], torch.float32)


@pytest.mark.parametrize("window", [None, 7, 100])
def test_the_kernel_with_more_keys_than_it_keeps(window):
    q, k, v, grad = inputs(2, 1, 150, 1300, 5, torch.float32)
    starts = window and (torch.arange(1150, 1300) - window + 1).expand(2, -1)
    out, lse = attention(q, k, v, starts, 1150)
    grads = torch.autograd.grad(out, (q, k, v), grad)
    assert_near([out, lse, *grads], defined(q, k, v, grad, starts, 1150), torch.float32)


@given(st.integers(1, 140), st.integers(1, 140), st.integers(1, 35), st.integers(-150, 150), st.booleans())
def test_the_kernel_takes_any_lengths_and_offset(queries, keys, dim, offset, masked):
    q, k, v, grad = inputs(2, 1, queries, keys, dim, torch.float32)
    starts = torch.randint(-2, keys + 2, (2, queries)) if masked else None
    out, lse = attention(q, k, v, starts, offset)
    grads = torch.autograd.grad(out, (q, k, v), grad)
    assert_near([out, lse, *grads], defined(q, k, v, grad, starts, offset), torch.float32)


@pytest.mark.parametrize("name", ["native", "sdpa"])
def test_channels_need_not_be_adjacent(name):
    q, k, v, grad = (x.detach()[..., ::2] for x in inputs(2, 2, 20, 20, 16, torch.float32))
    out, lse = BACKENDS[name].blocks.forward(q, k, v, None, True)
    grads = BACKENDS[name].blocks.backward(grad, q, k, v, out, lse, None, True)
    assert_near([out, lse, *grads], defined(q, k, v, grad, None, 0), torch.float32)


def test_the_kernel_keeps_nan_and_survives_huge_scores():
    q, k, v, _ = (x.detach() for x in inputs(1, 1, 70, 70, 8, torch.float32))
    assert attention(q * 1e6, k, v, None, 0)[0].isfinite().all()
    k[0, 0, 66, 0] = torch.nan
    assert attention(q, k, v, None, 0)[0][0, 0].isnan().any(-1).tolist() == [False] * 66 + [True] * 4


def test_the_kernel_gives_the_same_bits_on_any_threads(threads):
    q, k, v, grad = inputs(4, 1, 500, 500, 24, torch.float32, batch=1)
    starts, results = documents(1, 500), []
    for count in (1, 2, 5):  # with one key-value head, several threads take two passes in backward
        threads(count)
        out, lse = attention(q, k, v, starts, 0)
        results.append([out, lse, *torch.autograd.grad(out, (q, k, v), grad)])
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


def test_the_kernel_is_a_well_formed_operator():
    q, k, v, _ = inputs(4, 2, 9, 9, 8, torch.float32)
    torch.library.opcheck(attention, (q, k, v, documents(2, 9), 0))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, v: (q.double(), k.double(), v.double(), None),
        lambda q, k, v: (q, k.bfloat16(), v, None),
        lambda q, k, v: (q, k, v[:, :, 1:], None),
        lambda q, k, v: (q, k[..., 1:], v[..., 1:], None),
        lambda q, k, v: (q, k[1:], v[1:], None),
        lambda q, k, v: (q[:, 1:], k, v, None),
        lambda q, k, v: (q[0], k[0], v[0], None),
        lambda q, k, v: (q, k[:, :0], v[:, :0], None),
        lambda q, k, v: (q, k, v, torch.zeros(2, 8, dtype=torch.int64)),
        lambda q, k, v: (q, k, v, torch.zeros(2, 9, dtype=torch.int32)),
    ],
)
def test_the_kernel_checks_its_arguments(spoil):
    with pytest.raises(ValueError, match="torchtitan::attention needs"):
        attention(*spoil(*inputs(4, 2, 9, 9, 8, torch.float32)[:3]), 0)


def test_backward_checks_its_arguments():
    q, k, v, grad = (x.detach() for x in inputs(4, 2, 9, 9, 8, torch.float32))
    out, lse = attention(q, k, v, None, 0)
    for spoilt in ((grad[:, :, 1:], q, k, v, out, lse), (grad, q, k, v, out, lse.bfloat16())):
        with pytest.raises(ValueError, match="attention_backward needs"):
            attention_backward(*spoilt, None, 0)


@pytest.mark.parametrize("name", ["native", "sdpa"])
def test_masked_attention_allocates_nothing_square(name, monkeypatch):
    monkeypatch.setattr(sdpa, "SLAB_QUERIES", 32)

    def largest(length):
        q, k, v, grad = inputs(1, 1, length, length, 4, torch.float32, batch=1)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
            BACKENDS[name].function(q, k, v, documents(1, length)).backward(grad)
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert 0 < largest(1024) <= 4.5 * largest(256)


def test_masking_refuses_a_model_that_passes_no_positions():
    backend = choose_kernels(CPU, work=Workload(document_masking=True)).attention
    with pytest.raises(InputError, match="passes no positions"):
        backend.attend(*inputs(2, 2, 4, 4, 4, torch.float32)[:3])
