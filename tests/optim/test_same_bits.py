"""With `training.bitwise`, an update does not depend on the shards, the threads, offload or the other matrices."""

import pytest
import torch

from tests.jobs import assert_identical
from tests.optim.plain_muon import as_matrices
from torchtitan.config.schema import OptimizerConfig
from torchtitan.optim import optimizer as optimizers
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.rules.base import Compute, ElementwiseRule, MatrixRule
from torchtitan.optim.rules.muon import MuonRule
from torchtitan.optim.rules.specs import SPECS, RuleSpec
from torchtitan.runtime.threads import as_if_alone, limited_threads, set_thread_invariance
from torchtitan.training.ema import WeightEMA

NO, DIVISOR = torch.tensor(False), torch.tensor(1.7)


class Smooth(ElementwiseRule):
    """A sigmoid's scalar code rounds otherwise than its vectors on every processor."""

    def update(self, weight, grad, state, lr, weight_decay):
        weight.sub_(state["mean"].add_(grad.sigmoid()) / state["count"].add_(1))


class Mixed(MatrixRule):
    def direction(self, grad, state):
        return state["mean"].add_(grad.sigmoid())

    def transform(self, matrices):
        return matrices


@pytest.fixture(autouse=True)
def bitwise_with_plugins(monkeypatch):
    for rule, spec in {Smooth: RuleSpec(("mean",), ("count",)), Mixed: RuleSpec(("mean",), (), lambda *_: 1)}.items():
        monkeypatch.setitem(optimizers.RULES, rule.__name__, rule)
        monkeypatch.setitem(SPECS, rule.__name__, spec)
    set_thread_invariance(True)
    yield
    set_thread_invariance(False)


def updated(settings, shape, parts=1, threads=1, bitwise=True):
    """Returns the weight, its average and its state after two steps, in which it is cut into so many parameters."""
    start, *grads = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    weights = {str(index): part.clone().requires_grad_() for index, part in enumerate(start.tensor_split(parts))}
    matrices = as_matrices(weights, weights if len(shape) == 3 else [])
    optimizer = ModelOptimizer(weights, OptimizerConfig(**settings), Compute(bitwise=bitwise), matrices)
    ema = WeightEMA(weights, 0.9, 0, start.device, bitwise)
    with limited_threads(threads):
        for step, grad in enumerate(grads):
            for weight, part in zip(weights.values(), grad.tensor_split(parts), strict=True):
                weight.grad = part.clone()
            optimizer.update(list(weights), 0.1, NO, DIVISOR)
            ema.update(step, NO)
    spec, states = optimizer.specs["0"], optimizer.state.values()
    assert all(state[counter] == 2 for state in states for counter in spec.counters)
    slots = [[state[slot] for state in states] for slot in spec.slots]
    return [torch.cat(list(each)).detach() for each in (weights.values(), ema.values.values(), *slots)]


ELEMENTWISE = [{"implementation": name} for name in ("fused", "foreach", "for-loop")]
ELEMENTWISE += [{"name": "Adam"}, {"name": "Smooth"}]
CASES = [(each, (1021, 131)) for each in ELEMENTWISE] + [({"name": name}, (7, 23, 41)) for name in ("Muon", "Mixed")]


@pytest.mark.parametrize(("settings", "shape"), CASES, ids=str)
def test_shards_threads_and_offload_leave_an_update_as_it_is(settings, shape, monkeypatch):
    expected = updated(settings, shape)
    torch.testing.assert_close(expected, updated(settings, shape, bitwise=False), rtol=1e-4, atol=1e-5)
    for parts, threads in [(7, 1), (1, 3), (1, 7), (2, 2)]:
        assert_identical(updated(settings, shape, parts, threads), expected)
    assert_identical(updated(settings | {"groups": [{"match": ".", "offload_state": True}]}, shape), expected)
    monkeypatch.setattr(optimizers, "offloaded_from", lambda weights: torch.device("cpu"))
    assert_identical(updated(settings, shape, 3), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("on_cpu", [True, False])
def test_muon_gives_a_matrix_the_same_bits_in_any_batch_and_on_any_threads(dtype, on_cpu):
    rule = MuonRule(OptimizerConfig(), Compute(dtype, on_cpu=on_cpu, bitwise=True))
    for shape in [(5, 3, 7), (5, 41, 23), (3, 131, 257), (2, 385, 387)]:
        matrices = torch.randn(shape, dtype=dtype)
        with limited_threads(1):
            expected = torch.cat([rule.transform(matrix.clone()) for matrix in matrices.split(1)])
        with limited_threads(3):
            assert_identical(rule.transform(matrices.clone()), expected)


def test_a_matmul_whose_order_follows_its_batch_takes_one_matrix_at_a_time():
    def matmul(left, right):
        left, right = (left.flip(2), right.flip(1)) if len(left) > 1 else (left, right)
        return left @ right

    left, right = torch.randn(2, 3, 40, 40)
    expected = torch.cat([matmul(*pair) for pair in zip(left.split(1), right.split(1), strict=True)])
    assert not torch.equal(matmul(left, right), expected)
    assert_identical(as_if_alone(matmul, left, right), expected)
