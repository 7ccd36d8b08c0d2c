import pytest
import torch

from torchtitan.config.schema import OptimizerConfig, OptimizerGroupConfig
from torchtitan.errors import InputError
from torchtitan.optim.groups import check_groups
from torchtitan.optim.optimizer import ModelOptimizer

SHAPES = {"embedding.weight": (9, 4), "layers.0.norm.weight": (4,), "layers.0.wq.weight": (4, 4), "norm.weight": (4,)}
GROUPS = [
    OptimizerGroupConfig(match=r"norm\.weight$", weight_decay=0.0, offload_state=True),
    OptimizerGroupConfig(match="^layers", lr_scale=0.25),
]
IN_GROUPS = [{}, {"weight_decay": 0.0}, {"lr": 0.025}, {"weight_decay": 0.0}]
IMPLEMENTATIONS = ["fused", "foreach", "for-loop"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def parameters(device="cpu"):
    return {name: torch.randn(shape, device=device, requires_grad=True) for name, shape in SHAPES.items()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_matches_pytorch(name, implementation, grouped, device):
    ours = parameters(device)
    theirs = [weight.detach().clone().requires_grad_() for weight in ours.values()]
    settings = OptimizerConfig(name=name, implementation=implementation, eps=1e-3, groups=GROUPS if grouped else [])
    groups = [{"params": [weight], **(own if grouped else {})} for weight, own in zip(theirs, IN_GROUPS, strict=True)]
    optimizer = ModelOptimizer(ours, settings)
    expected = getattr(torch.optim, name)(groups, lr=0.1, betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)
    state = dict(optimizer.state)
    for divisor in (1.0, 3.0, 1.0, 7.0):
        for weight, reference in zip(ours.values(), theirs, strict=True):
            weight.grad = torch.randn_like(weight)
            reference.grad = weight.grad / divisor
        optimizer.update(list(ours), 0.1, torch.tensor(False, device=device), torch.tensor(divisor, device=device))
        expected.step()
    for (key, weight), reference in zip(ours.items(), theirs, strict=True):
        assert weight.grad is None
        torch.testing.assert_close(weight, reference)
        torch.testing.assert_close(state[key], expected.state[reference], check_device=False)
        assert state[key]["exp_avg"].is_cpu == (device == "cpu" or (grouped and "norm" in key))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_skipped_step_changes_nothing(implementation, device):
    weights = parameters(device)
    before = {name: weight.detach().clone() for name, weight in weights.items()}
    optimizer = ModelOptimizer(weights, OptimizerConfig(implementation=implementation, groups=GROUPS))
    for weight in weights.values():
        weight.grad = torch.full_like(weight, torch.nan)
    optimizer.update(list(weights), 0.1, torch.tensor(True, device=device), torch.tensor(torch.nan, device=device))
    torch.testing.assert_close(weights, before, rtol=0, atol=0)
    assert not any(tensor.any() for state in optimizer.state.values() for tensor in state.values())


def test_a_group_that_applies_to_nothing_is_refused():
    check_groups(GROUPS, SHAPES)
    with pytest.raises(InputError, match=r"'bias' matches no parameter.*embedding\.weight"):
        check_groups([OptimizerGroupConfig(match="bias")], SHAPES)
    with pytest.raises(InputError, match="'wq' matches only what earlier groups take"):
        check_groups([*GROUPS, OptimizerGroupConfig(match="wq")], SHAPES)
