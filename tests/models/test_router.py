"""Routing and the balancing losses, against their definitions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import flags
from torchtitan.config.loading import load_config
from torchtitan.models.layers.router import Balancer, Router, top_k
from torchtitan.models.specs.mlp import Balancing, RouterSpec
from torchtitan.recipe.resolve import check_recipe

EXPERTS, TOP_K, DIM = 6, 2, 8


@settings(deadline=None, derandomize=True)
@given(st.lists(st.integers(-2, 2), min_size=1, max_size=70), st.integers(1, 8))
def test_a_tie_goes_to_the_lower_index(scores, count):
    count = min(count, len(scores))
    expected = sorted(range(len(scores)), key=lambda index: (-scores[index], index))[:count]
    assert top_k(torch.tensor([scores], dtype=torch.float32), count).tolist() == [expected]


def router_and_input(**options):
    torch.manual_seed(0)
    router = Router(RouterSpec(EXPERTS, TOP_K, **options), DIM)
    torch.nn.Linear.reset_parameters(router.gate)
    return router, 3 * torch.randn(3, 10, DIM)


def route(router, x, bias=None, earlier=None):
    bias = torch.zeros(EXPERTS) if bias is None else bias
    return router(x, bias, torch.zeros(EXPERTS, dtype=torch.int64) if earlier is None else earlier, None)


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
def test_a_bfloat16_model_routes_in_float32(score):
    router, x = router_and_input(score=score)
    router, x = router.bfloat16(), x.bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        weights, choices = route(router, x)
    expected = route(router.float(), x.float())
    assert torch.equal(weights, expected[0]) and torch.equal(choices, expected[1])


def test_the_bias_chooses_and_does_not_weight():
    router, x = router_and_input(score="sigmoid", normalize=False, scale=2.0)
    weights, choices = route(router, x, bias=torch.tensor([0, 0, 0, 0, 3, 6.0]))
    assert (choices == torch.tensor([5, 4])).all()
    torch.testing.assert_close(weights, 2 * router.gate(x).sigmoid()[..., [5, 4]])


@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    "earlier", [None, [0] * EXPERTS, [9, 1, 0, 30, 5, 15]], ids=["sequence", "first step", "global"]
)
def test_the_losses_and_their_gradients_follow_their_definitions(score, earlier):
    router, x = router_and_input(score=score)
    tally = torch.zeros(EXPERTS + 2, dtype=torch.float64, requires_grad=True)
    balancing = Balancing(0.3, "sequence" if earlier is None else "global", 0.05)
    router.balancer = Balancer(balancing, torch.tensor(1 / 30), tally, lambda counts: counts)
    weights, choices = route(router, x, earlier=earlier and torch.tensor(earlier))
    (0 * weights).sum().backward()

    logits = router.gate(x)
    scores = logits.exp() if score == "softmax" else logits.sigmoid()
    means = (scores / scores.sum(-1, keepdim=True)).mean(1)
    counts = torch.stack([row.flatten().bincount(minlength=EXPERTS) for row in choices])
    loads = counts if earlier is None else torch.tensor([earlier if any(earlier) else [1] * EXPERTS] * 3)
    aux_loss = sum(0.3 * EXPERTS * (load / load.sum()) @ mean for load, mean in zip(loads, means, strict=True)) / 3
    z_loss = 0.05 * logits.logsumexp(-1).square().mean()
    assert tally.grad.tolist() == pytest.approx([*counts.sum(0).tolist(), aux_loss.item(), z_loss.item()], rel=1e-5)
    torch.testing.assert_close(router.gate.weight.grad, *torch.autograd.grad(aux_loss + z_loss, router.gate.weight))


def notes(**changes):
    return " ".join(check_recipe(load_config(flags(**changes)), 1).notes())


def test_a_key_that_does_nothing_says_so():
    assert "model.moe.top_k: no effect" in notes(model__moe__top_k=3)
    assert "n_groups: no effect" in notes(experts=4, model__moe__n_groups=2)
    assert "scope: no effect" in notes(experts=4, model__moe__aux_loss_scope="global", model__moe__aux_loss_weight=0)
    assert "only balancing trains the router" in notes(experts=4, model__moe__top_k=1)
    assert "ffn_hidden_dim: no effect" in notes(experts=4, model__moe__hidden_dim=8)
    assert not notes(experts=4, model__moe__top_k=3)
