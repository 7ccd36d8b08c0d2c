"""A compiled backward pass takes the routers' choices from the forward pass, whatever else it computes again."""

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as functorch

from tests.helpers import case_id
from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.kernels.wrappable import Wrappable
from torchtitan.models.layers.router import Router
from torchtitan.models.specs.mlp import RouterSpec
from torchtitan.parallel.activation_checkpoint import recompute_blocks


class Block(Wrappable):
    def __init__(self):
        super().__init__()
        self.before, self.router = nn.Linear(8, 8), Router(RouterSpec(n_experts=6, top_k=2), 8)
        nn.Linear.reset_parameters(self.router.gate)

    def compute(self, x):
        weights, choices = self.router(self.before(x).sin(), torch.zeros(6), torch.zeros(6), None)
        return (weights * choices).sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"mode": "none"},
        {"mode": "selective", "selective_ac_option": "op"},
        {"mode": "full"},
        {"mode": "full", "debug": True},
        {"mode": "memory_budget", "memory_budget": 0.01},
    ],
    ids=case_id,
)
def test_backward_does_not_choose_again(settings):
    torch.manual_seed(0)
    torch.compiler.reset()
    block, x, chooses = Block(), torch.randn(2, 5, 8), []
    expected = torch.autograd.grad(block(x), list(block.parameters()))

    def compiler(graph, inputs):
        chooses.append(any("argmax" in str(node.target) for node in graph.graph.nodes))
        return make_boxed_func(graph)

    recompute_blocks({0: block}, ActivationCheckpointConfig(**settings))
    backend = aot_autograd(fw_compiler=compiler, partition_fn=min_cut_rematerialization_partition)
    with functorch.patch(activation_memory_budget=settings.get("memory_budget", 1.0)):
        loss = torch.compile(block, backend=backend, fullgraph=True)(x)
        torch.testing.assert_close(torch.autograd.grad(loss, list(block.parameters())), expected)
    assert chooses == [True, False]
