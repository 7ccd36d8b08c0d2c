"""Whole jobs on one GPU, under NCCL."""

import functools

import pytest
import torch.distributed as dist

from tests.helpers import case_id, curve, flags, tiny, torchtitan
from tests.parity import each, plain
from torchtitan.config.keys import replace
from torchtitan.launch.ranks import run_ranks
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace

pytestmark = pytest.mark.cuda

ON_GPU = {"job__device": "cuda", "layers": 2, "seq_len": 160, "steps": 3}
ON_GPU |= {"model__dim": 128, "model__n_heads": 4, "model__n_kv_heads": 2, "model__head_dim": 64}
BFLOAT16 = {"precision": "bfloat16"}
BY_OP = {"recompute": "selective", "selective": "op"}
FLOAT8 = BFLOAT16 | {"model__converters": "float8"}
MASKED = {"data__document_masking": True, "dataset": "sample", "model__vocab_size": None}
# A case, and the gradient error that its dtype allows.
CASES = [
    ({}, 1e-5),
    (BY_OP | {"tied": True, "local": 4}, 1e-5),
    ({"recompute": "full"}, 1e-5),
    ({"training__enable_cpu_offload": True, "local": 4}, 1e-5),
    ({"optimizer__groups": "[{match='layers', offload_state=true}]"}, 1e-5),
    ({"training__enable_cpu_offload": True, "in_backward": True}, 1e-5),
    (MASKED | {"model__attention": "sdpa"}, 1e-5),
    *((BFLOAT16 | {"model__attention": name}, 0.03) for name in ("sdpa", "cudnn")),
    (BFLOAT16 | BY_OP | {"model__attention": "cudnn"}, 0.03),
    (BFLOAT16 | MASKED | {"model__attention": "flex"}, 0.03),
    (BFLOAT16 | {"compile__enable": True, "recompute": "none"}, 0.03),
    (FLOAT8 | {"compile__enable": True, "recompute": "none"}, 0.2),
    (FLOAT8 | {"quantize__linear__float8__recipe_name": "rowwise"}, 0.2),
]


def trace_with_nccl(world, config):
    assert dist.get_backend() == "nccl"
    return trace(world, config)


@functools.cache
def references():
    """On the CPU, in float32."""
    exact = {"job.device": "cpu", "training.mixed_precision_param": "float32", "model.converters": []}
    return run_ranks(1, "cpu", each, trace, [replace(plain(tiny(**ON_GPU | case)), exact) for case, _ in CASES])[0]


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case_id(case) for case, _ in CASES])
def test_matches_the_cpu(index):
    case, tolerance = CASES[index]
    result = compare(references()[index], run_ranks(1, "cuda", trace_with_nccl, tiny(**ON_GPU | case)))
    assert result.max_grad_error <= tolerance
    assert result.max_loss_error <= max(1e-4, tolerance)


@pytest.mark.parametrize("mode", ["disabled", "async", "async_with_pinned_mem"])
def test_each_save_mode_resumes(mode, tmp_path):
    saving = {"checkpoint__enable": True, "checkpoint__interval": 1, "checkpoint__async_mode": mode}
    words = flags(**ON_GPU | BFLOAT16 | saving, dump=tmp_path, debug__deterministic=True, metrics__log_freq=1)
    curves = []
    for more in ([], ["--checkpoint.load_step=1"]):
        result = torchtitan("train", *words, *more)
        assert result.returncode == 0, result.stdout + result.stderr
        curves.append(curve(tmp_path))
    assert "step-1" in result.stdout
    assert len(curves[0]) == 3 and curves[0] == curves[1]
