import dataclasses

import pytest
import torch

from tests.helpers import tiny
from tests.parity import against_one_process
from torchtitan.errors import InputError
from torchtitan.kernels import choice
from torchtitan.kernels.attention import register_attention
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.native import library
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.verify.trace import trace

CPU, GPU = torch.device("cpu"), torch.device("cuda")
PLUGIN = """
import torch.nn.functional as F
from torchtitan.kernels.attention import register_attention

def attention(scale):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True, scale=scale)

register_attention("Usual", attention(None))
register_attention("sharp", attention(50.0))
"""


def test_reference_kernels_turn_every_fast_path_off():
    kernels = choose_kernels(CPU, reference=True)
    assert (kernels.attention.name, kernels.matmul, kernels.loss) == ("reference", Matmul(), None)
    assert not kernels.pointwise.use_native


@pytest.mark.parametrize(
    ("target", "amd", "amx", "work", "expected"),
    [
        ("AVX512", True, False, Workload(), "native attention, native matmuls"),
        ("AVX2", True, False, Workload(torch.bfloat16, 128), "native attention, native matmuls"),
        ("AVX512", True, False, Workload(split_backward=True), "native attention, default matmuls"),
        ("AVX512", False, True, Workload(torch.bfloat16, 16), "native attention, default matmuls"),
        ("AVX512", False, True, Workload(torch.bfloat16, 128), "sdpa attention, default matmuls"),
        ("portable", False, False, Workload(), "sdpa attention, default matmuls"),
    ],
)
def test_auto_goes_by_processor_and_shape(monkeypatch, target, amd, amx, work, expected):
    monkeypatch.setattr(library, "obstacle", lambda: None)
    monkeypatch.setattr(library, "target", lambda: target)
    monkeypatch.setattr(choice, "is_amd", lambda: amd)
    monkeypatch.setattr(choice.compat, "cpu_has_amx", lambda: amx)
    assert str(choose_kernels(CPU, work=work)).startswith(expected)


@pytest.mark.parametrize(
    ("capability", "work", "expected"),
    [
        ((9, 0), Workload(torch.bfloat16), "cudnn"),
        ((8, 0), Workload(torch.bfloat16), "sdpa"),
        ((9, 0), Workload(torch.float32), "sdpa"),
        ((9, 0), Workload(torch.bfloat16, document_masking=True), "flex"),
        ((9, 0), Workload(torch.bfloat16, 8, document_masking=True), "sdpa"),
        ((9, 0), Workload(torch.bfloat16, context_parallel=True), "cudnn"),
        ((8, 0), Workload(torch.bfloat16, context_parallel=True), "sdpa"),
        ((9, 0), Workload(torch.bfloat16, document_masking=True, context_parallel=True), "flex"),
        ((9, 0), Workload(torch.bfloat16, varying_length=True), "sdpa"),
    ],
)
def test_auto_goes_by_gpu_and_shape(monkeypatch, capability, work, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(choice.cudnn, "takes_heads", lambda *heads: True)
    assert choose_kernels(GPU, work=work).attention.name == expected
    windowed = choose_kernels(GPU, work=dataclasses.replace(work, sliding_window=True)).attention
    assert windowed.for_length(512, None)[0].name == windowed.for_length(512, 512)[0].name == expected
    assert windowed.for_length(512, 511)[0].name == ("sdpa" if work.head_dim == 8 or work.varying_length else "flex")


@pytest.mark.parametrize(
    ("device", "name", "work", "reason"),
    [
        (CPU, "cudnn", Workload(), "needs CUDA"),
        (CPU, "Flex", Workload(), "needs CUDA"),
        (CPU, "native", Workload(torch.float64), "no float64"),
        (GPU, "native", Workload(), "CPU kernel"),
        (GPU, "cudnn", Workload(), "bfloat16"),
        (GPU, "cudnn", Workload(document_masking=True), "data.document_masking"),
        (GPU, "flex", Workload(head_dim=8), "not 8"),
        (CPU, "flash", Workload(), "unknown"),
    ],
)
def test_a_named_back_end_never_falls_back(device, name, work, reason):
    with pytest.raises(InputError, match=f"model.attention = '{name}'.*{reason}"):
        choose_kernels(device, name, work=work)


def traces(world, configs):
    return [trace(world, config) for config in configs]


def test_a_plugin_adds_a_back_end(tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(PLUGIN)
    configs = [tiny(plugins=plugin, model__attention=name) for name in ("usual", "sharp")]
    usual, sharp = run_ranks(1, "cpu", traces, configs)[0]
    assert against_one_process(configs[0], [usual]).ok
    assert not against_one_process(configs[1], [sharp]).ok

    for ranks, case, reason in [
        (2, {"model__attention": "usual", "cp": 2}, "context_parallel_degree"),
        (1, {"model__attention": "usual", "data__document_masking": True}, "document_masking"),
        (1, {"model__attention": "usual", "model__sliding_window": 4}, "sliding_window"),
        (1, {"model__attention": "unusual"}, "unknown.*usual"),
    ]:
        with pytest.raises(InputError, match=reason):
            runnable_recipe(tiny(plugins=plugin, **case), ranks)


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(ValueError, match="built-in"):
        register_attention("SDPA", lambda q, k, v: q)
