"""Activation checkpointing's options change what backward does again, and never a gradient."""

import collections

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointError

from tests.helpers import case_id
from tests.jobs import finish
from tests.parity import Table
from torchtitan.config.schema import ActivationCheckpointConfig
from torchtitan.kernels.linear import Linear, Matmul
from torchtitan.parallel.activation_checkpoint import recompute_blocks

FORCED = "per_op_sac_force_recompute_mm_shapes_by_fqns"
BY_OP = {"recompute": "selective", "selective": "op", f"activation_checkpoint__{FORCED}": "wq,w2"}
THOROUGH = {"activation_checkpoint__early_stop": False, "activation_checkpoint__determinism_check": "none"}
LAYOUTS = Table(
    [
        {"tp": 2, **BY_OP, **THOROUGH},
        {"cp": 2, "recompute": "full", "activation_checkpoint__debug": True, **THOROUGH},
        {"tp": 2, **BY_OP, "compile__enable": True, "compile__backend": "aot_eager"},
    ]
)


class Block(nn.Module):
    def __init__(self, matmul):
        super().__init__()
        self.up, self.down = Linear(8, 24, matmul), Linear(24, 8, matmul)
        for weight in self.parameters():
            nn.init.normal_(weight)
        self.finished, self.shrinks = 0, False

    def forward(self, x):
        x = x[: len(x) - self.finished] if self.shrinks else x
        out = self.down(self.up(x).tanh()).sin()
        self.finished += 1
        return out


class Widths(TorchDispatchMode):
    """Counts the tensors that are computed, by operator and width."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        out = operator(*args, **(kwargs or {}))
        if any(word in operator.name() for word in ("mm", "matmul", "linear")) and len(out) == 40:
            self.counts[out.size(1)] += 1
        return out


def backward(matmul=None, shrinks=False, **settings):
    torch.manual_seed(0)
    block, x = Block(matmul or Matmul()), torch.randn(40, 8, requires_grad=True)
    block.shrinks = shrinks
    recompute_blocks({3: block}, ActivationCheckpointConfig(**settings))
    loss = block(x).sum()
    with Widths() as widths:
        loss.backward()
    return block, widths.counts, [x.grad, *(weight.grad for weight in block.parameters())]


@pytest.mark.parametrize(("early_stop", "finished"), [(True, 1), (False, 2)])
def test_early_stop(early_stop, finished):
    block, _, gradients = backward(mode="full", early_stop=early_stop)
    assert block.finished == finished
    torch.testing.assert_close(gradients, backward(mode="none")[2], rtol=0, atol=0)


def test_a_recomputation_that_differs_is_caught_unless_the_check_is_off_and_debug_lists_its_operators():
    with pytest.raises(CheckpointError, match="different metadata") as plain:
        backward(shrinks=True, mode="full")
    with pytest.raises(CheckpointError, match=r"aten\.tanh") as listed:
        backward(shrinks=True, mode="full", debug=True)
    with pytest.raises(RuntimeError) as unchecked:
        backward(shrinks=True, mode="full", determinism_check="none")
    assert "aten.tanh" not in str(plain.value) and listed.value and not isinstance(unchecked.value, CheckpointError)


@pytest.mark.parametrize("matmul", [Matmul(), Matmul(use_onednn=True), Matmul(use_native=True)], ids=str)
@pytest.mark.parametrize(
    ("names", "again"), [([], {8: 1}), (["layers.3.up"], {24: 1}), (["up", "down"], {24: 1, 8: 1}), (["2.up"], {8: 1})]
)
def test_the_matmuls_of_named_linears_are_always_recomputed(matmul, names, again):
    _, without, expected = backward(matmul, mode="none")
    _, counts, gradients = backward(matmul, selective_ac_option="op", **{FORCED: names})
    assert counts - without == again
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def test_a_name_that_matches_no_linear_gets_a_note(tmp_path):
    forced = {f"activation_checkpoint__{FORCED}": "wq,wz,moe.router.gate"}
    log = finish(tmp_path, recompute="selective", selective="op", steps=1, checkpoint__enable=False, **forced)
    assert [line.split()[1] for line in log.splitlines() if "matches no linear" in line] == ["'wz'"]


@pytest.mark.slow
@pytest.mark.parametrize("case", LAYOUTS.cases, ids=case_id)
def test_matches_one_process(case):
    LAYOUTS.assert_matches(case)


@pytest.mark.slow
def test_the_eager_options_do_not_trouble_the_compiler(tmp_path):
    job = {"compile__enable": True, "compile__backend": "aot_eager", "activation_checkpoint__debug": True, **THOROUGH}
    assert "the compiler plans what is recomputed" in finish(tmp_path, recompute="full", steps=1, **job)
