from types import SimpleNamespace

import torch

from torchtitan.config.schema import OptimizerConfig
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.updates import InBackward


def test_an_offloaded_gradient_is_used_only_once_it_has_arrived(monkeypatch):
    """FSDP copies it to pinned memory, and PyTorch 2.11 runs the hook before that copy has ended."""
    weight, used = torch.nn.Parameter(torch.ones(3)), []
    optimizer = ModelOptimizer({"weight": weight}, OptimizerConfig())
    optimizer.observers.append(lambda name, grad: used.append(grad.tolist()))
    InBackward(optimizer, deferred=()).before_last_backward(0.1)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(synchronize=lambda: weight.grad.fill_(2)))
    weight.backward(torch.full((3,), torch.nan))
    assert used == [[2, 2, 2]]
    assert (weight < 1).all()
