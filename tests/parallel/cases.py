"""Settings and ways to run a job that the tests of several layouts share."""

import importlib.util
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from torchtitan.parallel import async_tp
from torchtitan.parallel.apply import Parallelizer
from torchtitan.parallel.compile import apply_compile
from torchtitan.verify.trace import trace

needs_torchao = pytest.mark.skipif(not importlib.util.find_spec("torchao"), reason="needs the float8 extra")

CUSTOM = {"plugins": Path(__file__).with_name("custom_family.py"), "model__name": "custom", "layers": 2}
SPARSE = {
    "layers": 2,
    "experts": 12,
    "model__moe__top_k": 3,
    "model__moe__hidden_dim": 12,
    "model__moe__route_scale": 100,  # so that the experts count in the loss and the gradient norm from the start
    "model__moe__aux_loss_weight": 0.1,
    "model__moe__z_loss_weight": 0.01,
    "model__moe__bias_update_rate": 0.002,
}
LIKE_DEEPSEEK = {
    "model__moe__score": "sigmoid",
    "model__moe__n_groups": 4,
    "model__moe__top_groups": 2,
    "model__moe__n_shared_experts": 2,
    "model__moe__first_dense_layers": 1,
    "layers": 3,
}
NEW_LAYERS = {"plugins": Path(__file__).parents[1] / "models" / "new_layers.py", "model__name": "new_layers"}
# As in gpt-oss, with biases on the router and the experts. The limit is low enough to clamp many channels.
CLAMPED = NEW_LAYERS | {"model__mlp_kind": "clamped"}
# As in Qwen3.5.
GATED = {"model__moe__n_shared_experts": 1, "model__moe__shared_hidden_dim": 20, "model__moe__shared_expert_gate": True}
POOLED = {"model__moe__aux_loss_scope": "pooled"}
GLOBAL = {"model__moe__aux_loss_scope": "global"}
# A plugin that breaks tensor parallelism's gradients, and leaves its loss right.
UNSUMMED_NORMS = """
from torchtitan.parallel import tensor
tensor.gradient_placement = lambda weight: weight.placements[0]
"""
ASYNC = {"layers": 2, "steps": 2, "recompute": "none"}
ASYNC |= {"tp": 2, "parallelism__enable_async_tensor_parallel": True}
ASYNC |= {"compile__enable": True, "compile__backend": "aot_eager", "compile__components": "model"}
MX_SMALL = {"layers": 2, "steps": 2, "recompute": "none", "seq_len": 128, "batch": 4, "local": 2, "model__dim": 64}
MX_SMALL |= {"model__n_heads": 4, "model__n_kv_heads": 2, "model__head_dim": 32, "model__ffn_hidden_dim": 128}


def mx(**keys):
    settings = {f"quantize__linear__mx__{name}": value for name, value in {"emulate": True, **keys}.items()}
    return MX_SMALL | {"model__converters": "mx", **settings}


def gather_bytes(group, x, gather=async_tp._TensorParallelGroup.gather):
    """gloo has no float8."""
    return gather(group, x.view(torch.uint8)).view(x.dtype) if x.dtype.itemsize == 1 else gather(group, x)


def trace_overlapped(world, config):
    """Without Inductor's pass, which needs CUDA, the collectives run where they stand.

    To save time, only the cases with activation checkpointing are compiled.
    """
    if compiles := config.activation_checkpoint.mode != "none":
        torch.compiler.reset()
    with (
        mock.patch("torchtitan.parallel.apply.apply_compile", apply_compile if compiles else mock.Mock()),
        mock.patch.object(async_tp._TensorParallelGroup, "gather", gather_bytes),
        mock.patch.object(Parallelizer, "_overlap_tensor_parallel"),
        mock.patch("torchtitan.parallel.tensor.overlap_sublayer", wraps=async_tp.overlap_sublayer) as rewritten,
    ):
        record = trace(world, config)
    assert rewritten.called == config.parallelism.enable_async_tensor_parallel
    return record


@pytest.fixture(autouse=True)
def custom_family():
    """Registers the family of `CUSTOM`, and returns its module's names."""
    return runpy.run_path(str(CUSTOM["plugins"]))
