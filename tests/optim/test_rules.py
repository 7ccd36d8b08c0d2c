"""What reads an update rule: plugins, checkpoints, and a resume under another one."""

import shutil

import pytest
import torch

from tests.helpers import ROOT, curve, tiny
from tests.jobs import assert_close, assert_identical, finish, refusal, tensors_at
from tests.optim.plain_muon import as_matrices
from torchtitan import ElementwiseRule, MatrixRule, register_update_rule
from torchtitan.config.schema import OptimizerConfig
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.rules.registry import RULES
from torchtitan.optim.rules.specs import SPECS
from torchtitan.recipe.resolve import check_recipe

MUON = {"optimizer__name": "Muon"}
LION = {"plugins": ROOT / "examples" / "lion.py", "optimizer__name": "lion"}
WQ, NORM = "optimizer.state.layers.0.attention.wq.weight", "optimizer.state.norm.weight"


@pytest.fixture
def registry():
    before = dict(RULES), dict(SPECS)
    yield
    for table, entries in zip((RULES, SPECS), before, strict=True):
        table.clear()
        table.update(entries)


def update(optimizer, grads, skip=False):
    for weight, grad in zip(optimizer.weights.values(), grads, strict=True):
        weight.grad = grad.clone()
    optimizer.update(list(optimizer.weights), 0.5, torch.tensor(skip), torch.tensor(2.0))


def test_a_plugins_rule_is_clipped_and_skipped_without_knowing(registry):
    class Averaged(ElementwiseRule):
        def update(self, weight, grad, state, lr, weight_decay):
            weight -= lr * state["total"].add_(grad) / state["count"].add_(1) + weight_decay

    register_update_rule("Averaged", Averaged, slots=["total"], counters=["count"])
    weight = torch.zeros(2, requires_grad=True)
    optimizer = ModelOptimizer({"weight": weight}, OptimizerConfig(name="averaged", weight_decay=0.25))
    for grad in (4.0, torch.nan, 12.0):
        update(optimizer, [torch.full([2], grad)], skip=grad != grad)
    assert weight.tolist() == [-(1 + 0.25 + 2 + 0.25)] * 2
    assert_identical(optimizer.state["weight"], {"total": torch.full([2], 8.0), "count": torch.tensor(2.0)})


def test_a_plugins_rule_may_need_whole_matrices(registry):
    class Normalised(MatrixRule):
        def direction(self, grad, state):
            return grad

        def transform(self, matrices):
            return matrices / matrices.sum((1, 2), keepdim=True)

    register_update_rule("Normalised", Normalised)
    weights = {"matrix": torch.zeros(2, 2, requires_grad=True), "norm": torch.zeros(2, requires_grad=True)}
    optimizer = ModelOptimizer(weights, OptimizerConfig(name="Normalised"), params=as_matrices(weights, ["matrix"]))
    update(optimizer, [torch.full([2, 2], 3.0), torch.ones(2)])
    assert weights["matrix"].tolist() == [[-0.125] * 2] * 2
    assert not optimizer.state["matrix"] and optimizer.state["norm"]["step"] == 1


@pytest.mark.parametrize(
    ("name", "rule", "options", "message"),
    [
        ("adamw", ElementwiseRule, {}, "built-in"),
        ("Mine", torch.optim.SGD, {}, "subclass of ElementwiseRule or MatrixRule"),
        ("Mine", ElementwiseRule, {"slots": "moment"}, "lists of distinct identifiers"),
        ("Mine", ElementwiseRule, {"slots": ["a"], "counters": ["a"]}, "lists of distinct identifiers"),
        ("Mine", ElementwiseRule, {"matrix_flops": max}, "is for a MatrixRule"),
    ],
)
def test_a_wrong_registration_is_refused(name, rule, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register_update_rule(name, rule, **options)


@pytest.mark.slow
def test_the_example_plugin_trains_in_backward_and_resumes(tmp_path):
    job = LION | {"in_backward": True, "shard": 2, "local": 6}
    assert not check_recipe(tiny(**job), 2).unsupported()
    finish(tmp_path, **job)
    expected, losses = tensors_at(tmp_path, 6), curve(tmp_path, "loss")
    assert [name for name in expected if name.startswith(WQ)] == [f"{WQ}.momentum"] and losses[-1] < losses[0]
    shutil.rmtree(tmp_path / "checkpoint" / "step-6")
    finish(tmp_path, **job)
    assert_identical(tensors_at(tmp_path, 6), expected)


@pytest.fixture(scope="module")
def muon_run(tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("muon"), **MUON)
    return dump


@pytest.fixture
def at_step_4(muon_run, tmp_path):
    shutil.copytree(muon_run, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoint" / "step-6")
    return tmp_path


@pytest.mark.slow
def test_muon_resumes_on_another_layout(muon_run, at_step_4):
    assert "Resuming from" in finish(at_step_4, **MUON, shard=2, tp=2, local=6)
    expected = tensors_at(muon_run, 6)
    assert [name for name in expected if name.startswith(WQ)] == [f"{WQ}.momentum_buffer"]
    assert_close(tensors_at(at_step_4, 6), expected, 1e-3)


def test_another_optimizer_is_refused_unless_accepted_and_then_keeps_what_fits(at_step_4):
    message = refusal(at_step_4)
    assert "optimizer.name is 'AdamW', not 'Muon'" in message and 'accept_changes = ["optimizer"]' in message
    finish(at_step_4, checkpoint__accept_changes="optimizer")
    found = tensors_at(at_step_4, 6)
    assert (found[f"{WQ}.step"], found[f"{NORM}.step"]) == (2, 6)


@pytest.mark.slow
def test_leaving_the_state_out_allows_any_optimizer_and_adam_goes_on_from_adamw(at_step_4):
    finish(at_step_4, checkpoint__exclude_from_loading="optimizer")
    assert tensors_at(at_step_4, 6)[f"{NORM}.step"] == 2
    finish(at_step_4, optimizer__name="Adam", steps=7)
    assert tensors_at(at_step_4, 7)[f"{WQ}.step"] == 3
    assert "optimizer.name is 'Muon', not 'Adam'" in refusal(at_step_4, **MUON, steps=8)
    finish(at_step_4, **MUON, steps=8, checkpoint__accept_changes="optimizer")
    assert tensors_at(at_step_4, 8)[f"{NORM}.step"] == 4
