"""What the speed formula charges for transfers, for the host and for the experts' kernels."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.helpers import flags
from torchtitan.config.loading import load_config
from torchtitan.formula.compute_time import BIAS_SWEEPS, CLAMP_SWEEPS, HIDDEN_SWEEPS, ROW_SWEEPS
from torchtitan.formula.device import ACCELERATORS
from torchtitan.formula.links import Links
from torchtitan.formula.time_model import step_time
from torchtitan.kernels.experts import GroupedExperts, Routed
from torchtitan.kernels.options import Activation
from torchtitan.recipe.resolve import check_recipe

H100, B200, GB200 = (ACCELERATORS[name] for name in ("h100", "b200", "gb200"))
LLAMA = {"model.flavor": "8B", "model.vocab_size": 1024, "training.seq_len": 4096, "training.local_batch_size": 1}
LLAMA |= {"compile.enable": True, "activation_checkpoint.mode": "none"}
QWEN3 = LLAMA | {"model.name": "qwen3", "model.flavor": "30B-A3B"}


def timed(base, ranks, device=H100, **case):
    return step_time(check_recipe(load_config(flags(base, **case)), ranks), device)


def test_moving_every_expert_costs_time_even_where_compute_hides_it():
    time = timed(QWEN3, 64, local=4)
    sent = 8 * 30e9  # two gathers in bfloat16 and a reduction in float32
    assert sent / (0.8 * 400e9) < time.compute / 2
    assert time.communication > 2 * sent / 3350e9 and time.communication / time.total > 0.08


def test_the_forward_pass_hides_no_part_of_a_reduction():
    # With the weights kept, each later accumulation step has only a reduction, in float32.
    def step(batch, device):
        return timed(LLAMA, 16, device, batch=16 * batch, parallelism__fsdp_keep_unsharded="weights")

    compute = step(3, H100).compute - step(2, H100).compute
    network = 4 * 7e9 * 15 / 16 / compute / (0.8 * 8e9)  # so that a reduction takes as long as both passes
    slow = H100.model_copy(update={"between_hosts_gb_per_second": network})
    assert compute / 3 < step(3, slow).communication - step(2, slow).communication < compute * 2 / 3


def test_the_experts_reduction_hides_only_behind_their_own_backward_pass():
    # Dense blocks have compute to spare, which is of no use to the sparse blocks' transfers.
    def waited(layers, dense):
        case = {"layers": layers, "model__moe__first_dense_layers": dense, "model__ffn_hidden_dim": 8192}
        return timed(QWEN3, 64, local=1, **case).communication

    assert waited(48, 40) > waited(8, 0) > 0.05


def test_a_pipelines_other_stages_hide_only_as_much_as_they_compute():
    slow = H100.model_copy(update={"between_hosts_gb_per_second": 0.1})
    one, two = (timed(LLAMA, 32, slow, pp=2, local=2, schedule=name) for name in ("1F1B", "Interleaved1F1B"))
    assert two.communication > 0.95 * one.communication


def test_a_sparse_layer_with_few_tokens_waits_for_the_host():
    def each_layer(compiled):
        case = {"experts": 8, "model__moe__hidden_dim": 64, "seq_len": 64, "batch": 32, "compile__enable": compiled}
        few, many = (timed(QWEN3, 1, layers=layers, **case) for layers in (4, 8))
        assert many.host > many.compute
        return (many.total - few.total) / (4 * 32)

    assert each_layer(False) == pytest.approx(8e-3, rel=0.1) and each_layer(True) == pytest.approx(5e-3, rel=0.1)


def test_only_expert_parallelism_keeps_the_host_from_running_ahead():
    assert timed(QWEN3, 8, local=8).host == 0 < timed(QWEN3, 8, local=8, ep=8).host


class Sweeps(TorchDispatchMode):
    """Counts the tensors of each shape that operators other than matmuls read or write."""

    def __init__(self, *shapes):
        super().__init__()
        self.counts = dict.fromkeys(shapes, 0)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view and function.namespace == "aten":
            for tensor in tree_leaves((args, result)):
                if isinstance(tensor, torch.Tensor) and tensor.shape in self.counts:
                    self.counts[tensor.shape] += 1
        return result


def sweeps_of(activation, has_biases=False):
    """Returns those of the rows and those of the hidden channels, each forward and backward."""
    torch.manual_seed(0)
    tokens, top_k, dim, hidden, experts = 10, 2, 16, 24, 4
    x, choices = torch.randn(tokens, dim), torch.rand(tokens, experts).topk(top_k).indices
    routed, shapes = Routed(x, torch.rand(tokens, top_k), choices), [(tokens * top_k, each) for each in (dim, hidden)]
    matrices = [torch.randn(experts, *shape) for shape in ((hidden, dim), (dim, hidden), (hidden, dim))]
    matrices += [torch.randn(experts, hidden)] * 2 if has_biases else []
    with Sweeps(*shapes) as forward:
        _, kept = GroupedExperts(activation).forward(routed, matrices)
    with Sweeps(*shapes) as backward:
        list(GroupedExperts(activation).backward(x, routed, matrices, kept))
    return [(forward.counts[shape], backward.counts[shape]) for shape in shapes]


def test_the_experts_sweeps_are_those_of_their_kernels():
    rows, channels = sweeps_of(Activation())
    assert channels == HIDDEN_SWEEPS
    clamped = Activation(alpha=1.702, limit=7.0, up_offset=1.0)
    for (_, found), more in ((sweeps_of(Activation(), True), BIAS_SWEEPS), (sweeps_of(clamped), CLAMP_SWEEPS)):
        assert (found[0] - channels[0], found[1] - channels[1]) == more
    # A gather also reads as much as it writes, and the grouped matmul adds the results of its two pairs.
    assert (rows[0] + 1, rows[1] + 2 + 3) == ROW_SWEEPS


def test_compiling_does_not_speed_up_the_experts():
    def of_experts(compiled):
        few, many = (timed(QWEN3, 1, local=8, model__moe__top_k=k, compile__enable=compiled).compute for k in (4, 8))
        return many - few

    assert of_experts(True) == pytest.approx(of_experts(False))


def test_a_rack_of_gb200s_keeps_an_all_to_all_on_nvlink():
    size = 1e9
    for ranks in (64, 512):
        assert Links(GB200, ranks).all_to_all(size, 64).seconds == pytest.approx(size / (0.8 * 900e9), rel=0.25)
    assert Links(GB200, 512).all_to_all(size, 128).seconds > size / 2 / (0.8 * 50e9)
    assert Links(B200, 64).all_to_all(size, 64).seconds > size * 7 / 8 / (0.8 * 50e9)


@given(nodes=st.integers(1, 4096))
def test_a_job_fills_its_racks_evenly_with_whole_nodes(nodes):
    domain = GB200.domain(4 * nodes)
    assert domain % 4 == 0 and domain <= 72 and 4 * nodes % domain == 0
    assert nodes > 18 or domain == 4 * nodes
    assert GB200.ranks_each(4 * nodes) == 4 and H100.domain(8 * nodes) == 8


def test_mxfp8_is_faster_only_on_a_card_that_has_it():
    def gain(device):
        recipe = check_recipe(load_config(flags(LLAMA)), 1)
        model = recipe.config.model.model_copy(update={"converters": ["quantize.linear.mx"]})
        converted = dataclasses.replace(recipe, config=recipe.config.model_copy(update={"model": model}))
        return step_time(recipe, device).total / step_time(converted, device).total

    assert gain(H100) == 1 and gain(B200) > 1.15
