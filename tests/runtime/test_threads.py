import pytest
import torch
import torch.nn.functional as F

from tests.helpers import case_id, curve, tiny
from tests.jobs import assert_identical, logged, tensors_at
from tests.parallel.bits import bits_of, differing
from torchtitan.kernels import choice, compat
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.native import library
from torchtitan.kernels.score import score_in_chunks
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime import threads
from torchtitan.runtime.seeds import set_determinism

CPU, COUNTS = torch.device("cpu"), (2, 3, 7, 16, 64)
DTYPES = [torch.float32, torch.bfloat16]


@pytest.fixture
def bitwise():
    before = torch.get_num_threads()
    set_determinism(tiny(training__bitwise=True), CPU)
    yield
    set_determinism(tiny(), CPU)
    torch.set_num_threads(before)


def rotated(x):
    pointwise = choose_kernels(CPU, reference=True, work=Workload(bitwise=True)).pointwise
    return pointwise.rotate(x, torch.linspace(-1, 1, x.numel()).view(*x.shape[:-1], -1, 2))


def scored(x, weight):
    labels, matmul = torch.arange(len(x)) % len(weight), choose_kernels(CPU, work=Workload(bitwise=True)).matmul
    return score_in_chunks(x.detach(), weight.detach(), labels, matmul, softcap=5.0)


def merged(first, second):
    """As context parallelism merges two blocks of attention."""
    return torch.logaddexp(first, second).lerp(second, torch.sigmoid(first - second))


def with_sinks(q, k, v, sinks):
    return choose_kernels(CPU, work=Workload(bitwise=True)).attention.attend(q, k, v, None, 3, sinks)


ODD, EVEN = (1021, 263), (1024, 448)
OPERATORS = {
    "silu": (F.silu, ODD),
    "silu on whole vectors": (F.silu, EVEN),
    "silu on part of each row": (lambda x: F.silu(x[:, :200]), EVEN),
    "gelu": (lambda x: F.gelu(x, approximate="tanh"), ODD),
    "sigmoid": (torch.sigmoid, ODD),
    "softcap": (lambda x: torch.tanh(x / 3) * 3, ODD),
    "rotation": (rotated, (1, 1021, 3, 46)),
    "merge": (merged, ODD, ODD),
    "sum": (torch.sum, ODD),
    "norm": (torch.linalg.vector_norm, ODD),
    "bias": (torch.add, (4099, 41), (41,)),
    "rows": (lambda x: x.softmax(-1) * x.logsumexp(-1, keepdim=True), ODD),
    "layer norm": (lambda x, weight: F.layer_norm(x, weight.shape, weight), ODD, ODD[1:]),
    "rms norm": (lambda x, weight: F.rms_norm(x, weight.shape, weight), ODD, ODD[1:]),
    "long matmul": (F.linear, (4096, 128), (256, 128)),
    "deep matmul": (F.linear, (24, 8191), (40, 8191)),
    "lookup": (lambda x: x[torch.arange(4099) % len(x)], (7, 41)),
    "scores": (scored, (300, 40), (1021, 40)),
    "sdpa": (lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), *[(1, 1, 521, 64)] * 3),
    "sinks": (with_sinks, *[(3, 23, 1021, 2)] * 3, (23,)),
}


def result_and_gradients(function, inputs):
    result = function(*inputs)
    if not result.requires_grad:
        return [result]
    grad = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(0))
    return [result, *torch.autograd.grad(result, inputs, grad)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_and_its_gradients_are_the_same_bits_on_any_threads(bitwise, name, dtype):
    function, *shapes = OPERATORS[name]
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    torch.set_num_threads(1)
    expected = result_and_gradients(function, inputs)
    for count in (2, 3, 7, 16):
        torch.set_num_threads(count)
        assert_identical(result_and_gradients(function, inputs), expected)
        assert torch.get_num_threads() == count


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_matmul_keeps_the_most_threads_that_sum_in_the_order_of_one(bitwise, dtype):
    def kernel(left, right):
        """From five threads on it adds two halves, and so differs only in the last bits of its float32 sums."""
        halves = zip(left.float().chunk(2, 1), right.float().chunk(2), strict=True)
        many = torch.get_num_threads() > 4
        with threads.limited_threads(1):
            return (sum(a @ b for a, b in halves) if many else left.float() @ right.float()).to(dtype)

    operands = torch.empty(128, 101, dtype=dtype), torch.empty(101, 128, dtype=dtype)
    assert [threads._for_matmul(most, kernel, operands, {}) for most in (3, 7, 16)] == [3, 3, 4]


def test_a_matmul_in_place_is_not_compared_with_itself(bitwise):
    def kernel(total, left, right):
        return total.add_(torch.get_num_threads() > 4)

    operands = torch.zeros(128, 128), torch.zeros(128, 128), torch.zeros(128, 128)
    assert threads._for_matmul(16, kernel, operands, {}) == 4


def test_without_the_mode_pytorchs_own_kernels_are_back(bitwise, monkeypatch):
    limits = []
    monkeypatch.setattr(threads.compat, "set_own_threads", limits.append)
    torch.set_num_threads(3)
    torch.ones(9).sum()
    set_determinism(tiny(), CPU)
    torch.ones(9).sum()
    assert limits == [1, 3]


def test_on_a_gpu_the_mode_takes_deterministic_algorithms_and_fills_no_memory():
    try:
        set_determinism(tiny(training__bitwise=True), torch.device("cuda"))
        assert torch.are_deterministic_algorithms_enabled()
        assert not torch.utils.deterministic.fill_uninitialized_memory
    finally:
        set_determinism(tiny(), CPU)
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.utils.deterministic.fill_uninitialized_memory


def test_on_intel_the_mode_takes_the_native_kernels(monkeypatch):
    if library.target() == "portable" or library.obstacle():
        pytest.skip("needs the native kernels")
    monkeypatch.setattr(choice, "is_amd", lambda: False)
    monkeypatch.setattr(compat, "cpu_has_amx", lambda: True)
    for wanted in (False, True):
        kernels = choose_kernels(CPU, work=Workload(torch.bfloat16, bitwise=wanted))
        assert [kernels.attention.name == "native", kernels.matmul.use_native, kernels.native_experts] == [wanted] * 3
    assert "on one thread" in str(choose_kernels(CPU, "sdpa", work=Workload(bitwise=True)))


def sequences(count, length):
    return {"seq_len": length, "local": count, "batch": count, "training__bitwise_microbatch_size": count}


WIDE = {"model__dim": 134, "model__n_heads": 2, "model__n_kv_heads": 1, "model__head_dim": 22, "layers": 1}
WIDE |= {"model__ffn_hidden_dim": 263, "model__vocab_size": 521, "training__z_loss_weight": 0.01, **sequences(3, 701)}
WIDE |= {"training__bitwise": True, "training__ema_decay": 0.9, "steps": 2, "metrics__log_freq": 1}
WIDE |= {"checkpoint__enable": True, "checkpoint__last_save_model_only": False}
SPARSE = {"experts": 36, "model__moe__hidden_dim": 37, "model__moe__z_loss_weight": 0.01}
SPARSE |= {"model__moe__aux_loss_weight": 0.01}
LATENT = {"model__name": "deepseek_v3", "model__n_kv_heads": None, "model__moe__first_dense_layers": 0}
LATENT |= {"model__qk_rope_head_dim": 6, "model__v_head_dim": 18, "model__kv_lora_rank": 51, "model__q_lora_rank": 39}
MUON = {"optimizer__name": "Muon"}
JOBS = [
    {"model__norm_type": "layernorm", "model__dim": 256, **MUON, **sequences(8, 512)},
    {"model__norm_type": "np_layernorm", "optimizer__implementation": "foreach", "dropout": 0.1},
    {"model__name": "gemma3", "model__logit_softcap": 5, "model__attention_bias": True},
    {"model__name": "olmo2", "model__attention": "sdpa", "data__document_masking": True},
    {"model__name": "qwen2", "model__dim": 423, "model__ffn_hidden_dim": 421, **MUON, **sequences(1, 701)},
    {"model__name": "qwen3", **SPARSE, **MUON},
    {"model__name": "olmoe", "model__clip_qkv": 1, "model__moe__score": "sigmoid", **SPARSE},
    {**LATENT, **SPARSE},
    {"reference": True, **SPARSE, **MUON, "experts": 4, **sequences(3, 301)},
    {"compiler": False, **SPARSE, **MUON, "experts": 4},
]


def train_on_each_count(world, dump, case):
    if not case.pop("compiler", True):
        library.obstacle = lambda: "no compiler"
    for count in (1, *COUNTS):
        torch.set_num_threads(count)
        ran = logged(world, tiny(**case, dump=dump / str(count)))
        assert ran.status == 0 and f"threads per rank: {count}" in ran.log, ran


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", JOBS, ids=case_id)
def test_a_job_is_the_same_bits_on_any_threads(tmp_path, case, precision):
    run_ranks(1, "cpu", train_on_each_count, tmp_path, WIDE | case | {"precision": precision})
    for count in COUNTS:
        assert_identical(tensors_at(tmp_path / str(count), 2), tensors_at(tmp_path / "1", 2))
        assert curve(tmp_path / str(count)) == curve(tmp_path / "1")


@pytest.mark.slow
def test_a_compiled_job_is_the_same_bits_on_any_threads_recomputation_and_cut():
    job = {"compile__enable": True, "precision": "bfloat16", "steps": 2, "seq_len": 600, "batch": 2, "local": 2}
    job |= {"model__dim": 70, "model__norm_type": "layernorm", "model__attention_bias": True}
    layouts = [{"threads": 3}, {"recompute": "full"}, {"recompute": "selective", "selective": "op"}]
    layouts += [{"shard": 2, "local": 1}, {"pp": 2, "cuts": "layers.0.feed_forward"}]
    expected, *found = bits_of(job, *(job | layout for layout in layouts))
    assert [differing(each, expected) for each in found] == [[]] * len(layouts)
