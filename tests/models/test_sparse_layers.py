"""The sparse layers of gpt-oss and Qwen3.5, against those of `transformers`."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

from tests.helpers import tiny
from tests.parallel.cases import GATED, POOLED
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.options import Activation
from torchtitan.kernels.pointwise import Pointwise
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.layers.mlp import MoE
from torchtitan.models.specs.mlp import MLPSpec, MoESpec, RouterSpec
from torchtitan.recipe.resolve import check_recipe
from torchtitan.training.job import build_job

DIM, WIDTH, SHARED, EXPERTS, TOP_K, LIMIT = 40, 24, 56, 6, 2, 7.0
CLAMPED = Activation(alpha=1.702, limit=LIMIT, up_offset=1.0)
GPT_OSS = MoESpec(RouterSpec(EXPERTS, TOP_K, logit_bias=True), MLPSpec(WIDTH, CLAMPED, bias=True))
QWEN = MoESpec(RouterSpec(EXPERTS, TOP_K), MLPSpec(WIDTH), 1, SHARED, shared_gate=True)
SIZES = {"hidden_size": DIM, "num_experts_per_tok": TOP_K, "experts_implementation": "eager"}


def gpt_oss_layer():
    return gpt_oss.GptOssMLP(gpt_oss.GptOssConfig(**SIZES, intermediate_size=WIDTH, num_local_experts=EXPERTS))


def from_gpt_oss(theirs):
    matrices, biases = theirs["experts.gate_up_proj"].mT, theirs["experts.gate_up_proj_bias"]
    return {
        "router.gate.weight": theirs["router.weight"],
        "router.gate.bias": theirs["router.bias"],
        "experts.w1": matrices[:, ::2],
        "experts.w3": matrices[:, 1::2],
        "experts.w2": theirs["experts.down_proj"].mT,
        "experts.w1_bias": biases[:, ::2],
        "experts.w3_bias": biases[:, 1::2],
        "output_bias": theirs["experts.down_proj_bias"],
    }


def qwen_layer():
    widths = {"moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": SHARED}
    return qwen.Qwen3_5MoeSparseMoeBlock(qwen.Qwen3_5MoeTextConfig(**SIZES, **widths, num_experts=EXPERTS))


def from_qwen(theirs):
    linears = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    return {
        "router.gate.weight": theirs["gate.weight"],
        "experts.w1": theirs["experts.gate_up_proj"][:, :WIDTH],
        "experts.w3": theirs["experts.gate_up_proj"][:, WIDTH:],
        "experts.w2": theirs["experts.down_proj"],
        "shared_expert_gate.weight": theirs["shared_expert_gate.weight"],
        **{f"shared_experts.{ours}.weight": theirs[f"shared_expert.{name}.weight"] for ours, name in linears.items()},
    }


def kernels_of(path):
    work = Workload(separate_projections=path == "recomputed")
    kernels = choose_kernels(torch.device("cpu"), reference=path == "reference", work=work)
    return replace(kernels, native_experts=False, pointwise=Pointwise()) if path == "as on CUDA" else kernels


@pytest.mark.parametrize("path", ["fast", "recomputed", "as on CUDA", "reference"])
@pytest.mark.parametrize(
    ("spec", "build", "convert"),
    [(GPT_OSS, gpt_oss_layer, from_gpt_oss), (QWEN, qwen_layer, from_qwen)],
    ids=["gpt-oss", "qwen"],
)
def test_the_output_and_every_gradient_are_those_of_transformers(spec, build, convert, path):
    torch.manual_seed(0)
    theirs, ours = build(), MoE(spec, DIM, kernels_of(path), dropout=0.0)
    for name, weight in theirs.named_parameters():
        torch.nn.init.normal_(weight, std=1.0 if "proj" in name or "bias" in name else 0.2)
    ours.load_state_dict(convert(theirs.state_dict()) | dict(ours.named_buffers()))
    x, grad = torch.randn(2, 30, DIM, requires_grad=True), torch.randn(2, 30, DIM)
    assert 0.2 < ((x @ ours.experts.w3[0].T).abs() > LIMIT).float().mean() < 0.4

    def results(layer):
        out = layer(x)
        out, weights = out[0] if isinstance(out, tuple) else out, dict(layer.named_parameters())
        grad_x, *grads = torch.autograd.grad(out, [x, *weights.values()], grad)
        return {"output": out, "x": grad_x}, dict(zip(weights, grads, strict=True))

    (found, grads), (expected, their_grads) = results(ours), results(theirs)
    for name, other in (expected | convert(their_grads)).items():
        assert ((found | grads)[name] - other).abs().max() <= 1e-5 * other.abs().max(), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("path", ["fast", "as on CUDA"])
def test_the_gradient_passes_at_the_limit_and_stops_one_step_beyond(path, dtype):
    """In bfloat16, many values are exactly the limit."""
    limit = torch.tensor(LIMIT, dtype=dtype)
    beyond = limit.nextafter(2 * limit)
    edges, ones = torch.stack([limit, beyond, -limit, -beyond])[None], torch.ones(1, 4, dtype=dtype)
    backward = kernels_of(path).pointwise.weighted_activation_backward
    _, (of_gate, _), _ = backward(CLAMPED, ones.clone(), [edges, ones], torch.ones(1, 1))
    _, (_, of_up), _ = backward(CLAMPED, ones.clone(), [ones, edges], torch.ones(1, 1))
    assert of_gate[0].bool().tolist() == [True, False, True, True]
    assert of_up[0].bool().tolist() == [True, False, True, False]


@pytest.mark.parametrize("limit", [0.0, -1.0, float("inf"), float("nan")])
def test_a_wrong_limit_is_refused(limit):
    with pytest.raises(ValueError, match="limit should be above 0 and finite"):
        Activation(limit=limit)


def test_muon_takes_neither_a_stack_of_biases_nor_the_gate():
    params = replace(GPT_OSS, n_shared_experts=1, shared_gate=True).tensors(DIM, output_std=0.02)
    linears = [f"experts.w{index}" for index in "123"] + [f"shared_experts.w{index}.weight" for index in "123"]
    assert {name for name, param in params.items() if param.is_matrix} == set(linears)
    assert {(param.role, param.decay_scale) for name, param in params.items() if "bias" in name} == {("bias", 1)}


def test_the_flops_count_the_shared_experts_width_and_gate():
    plain, gated = (check_recipe(tiny(experts=4, layers=1, **case), 1).cost for case in ({}, GATED))
    assert gated.parameters - plain.parameters == (3 * 20 + 1) * 40
    assert gated.flops_per_token(36) - plain.flops_per_token(36) == 6 * (3 * 20 + 1) * 40


def test_the_biases_of_other_experts_are_not_active():
    cost = check_recipe(tiny(experts=4, layers=1), 1).cost
    biased = replace(cost, layers=(GPT_OSS.cost(DIM, cost.layers[0]),))
    assert cost.parameters - biased.active_parameters == (EXPERTS - TOP_K) * (3 * DIM * WIDTH + 2 * WIDTH + DIM)


def one_batch_twice(world, config):
    """Returns the second step's auxiliary loss, and that of `transformers` on the same routers' logits."""
    job, logits = build_job(config, world), []
    batch = job.feed.next()
    job.step(copy.deepcopy(batch))
    for block in job.model.stages[0].layers.values():
        block.moe.router.register_forward_hook(
            lambda router, args, _: logits.append(router.gate(args[0]).flatten(0, 1))
        )
    found = job.step(batch).figures()["aux_loss"]
    return found, gpt_oss.load_balancing_loss_func(tuple(logits), EXPERTS, TOP_K).item()


def test_the_pooled_loss_is_that_of_transformers_while_the_counts_stay():
    """Its coefficient is 1 there. Here the shares sum to 1, and the layers' losses add up."""
    case = {"experts": EXPERTS, "layers": 3, "model__moe__aux_loss_weight": TOP_K / 3, "lr": 1e-12, **POOLED}
    ((found, expected),) = run_ranks(1, "cpu", one_batch_twice, tiny(**case))
    assert found == pytest.approx(expected, rel=1e-6) != TOP_K
