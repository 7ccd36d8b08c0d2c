"""`model.linear_attention = "fla"`. Without a GPU, a stand-in has the signature and the rule of its kernels."""

import dataclasses
import sys
import types

import pytest
import torch

from tests.models.gated_delta_checks import CPU, DIM, assert_close, drawn, layer_of, packed, positions_of, results
from torchtitan.errors import InputError
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.delta_rule import fla
from torchtitan.models.specs.gated_delta import GatedDeltaSpec

SPEC, ROWS = GatedDeltaSpec(2, 4, 32, 32, negative_eigenvalues=True), [[37, 1, 1, 41], [80]]


def stand_in(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False):
    """As the kernels do, it takes each decay from the difference of two running sums."""
    q, k = (x.repeat_interleave(v.size(2) // x.size(2), 2) for x in (q, k))
    decays, state, outputs = g.cumsum(1).diff(dim=1, prepend=torch.zeros_like(g[:, :1])).exp(), initial_state, []
    for at in range(q.size(1)):
        state = state * decays[:, at, :, None, None]
        write = beta[:, at, :, None] * (v[:, at] - torch.einsum("bhk,bhkv->bhv", k[:, at], state))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, at], write)
        outputs.append(scale * torch.einsum("bhk,bhkv->bhv", q[:, at], state))
    return torch.stack(outputs, 1), state if output_final_state else None


def test_the_call_computes_the_rule_on_packed_documents(monkeypatch):
    module = types.SimpleNamespace(chunk_gated_delta_rule=stand_in)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    layer, tensors = layer_of(SPEC, "reference"), drawn(2, 80, DIM)
    expected = results(packed(layer, positions_of(ROWS)), layer, *tensors)
    layer.backend = "fla"
    assert_close(results(packed(layer, positions_of(ROWS)), layer, *tensors), expected, 1e-11)


@pytest.mark.cuda
def test_the_kernels_agree_with_the_recurrence():
    if obstacle := fla.obstacle(torch.device("cuda"), torch.bfloat16):
        pytest.skip(obstacle)
    layer = layer_of(SPEC, "reference", torch.bfloat16).cuda()
    function, tensors = packed(layer, positions_of(ROWS).cuda()), drawn(2, 80, DIM, dtype=torch.bfloat16).cuda()
    expected = results(function, layer, *tensors)
    layer.backend = "fla"
    assert_close(results(function, layer, *tensors), expected, 0.05)


def test_a_cpu_is_refused():
    with pytest.raises(InputError, match=r'"fla" cannot run here: it needs CUDA\. Use "auto"'):
        choose_kernels(CPU, work=Workload(linear_attention="fla"))


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"fla-core": None}, "needs the package fla-core"),
        ({"fla-core": "0.4.1"}, "0.6.2 or later"),
        ({"dtype": torch.float32}, "bfloat16"),
        ({"triton": "3.7.0+git12"}, "its gradients are wrong"),
        ({"triton": "3.7.0", "capability": (8, 0)}, None),
    ],
)
def test_a_gpu_is_refused_where_the_kernels_would_be_wrong(changes, reason, monkeypatch):
    machine = {"fla-core": "0.6.2", "triton": "3.7.1", "capability": (9, 0), "dtype": torch.bfloat16} | changes

    def version(package):
        if machine[package] is None:
            raise fla.metadata.PackageNotFoundError(package)
        return machine[package]

    monkeypatch.setattr(fla.metadata, "version", version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: machine["capability"])
    found = fla.obstacle(torch.device("cuda"), machine["dtype"])
    assert reason in found if reason else found is None


def test_keys_that_the_kernels_cannot_take_are_refused():
    kernels = dataclasses.replace(choose_kernels(CPU), linear_attention="fla")
    with pytest.raises(InputError, match="at most 256 channels"):
        dataclasses.replace(SPEC, key_dim=320).module(DIM, kernels, 0.0)
