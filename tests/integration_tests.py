"""The integration cases of PyTorch's torchtitan and a few more, each checked against one process.

python tests/integration_tests.py OUTPUT_DIR [--config_dir train_configs] [--test NAME] [--ngpu 8]
"""

import argparse
import json
import shutil
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.helpers import ROOT, curve, flags, torchtitan
from tests.jobs import tensors_at
from tests.parity import against_one_process, plain, replaying
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.run import train
from torchtitan.verify.comparison import CURVE_TOLERANCE
from torchtitan.verify.trace import trace

# The debug job, narrow enough for 32 ranks on two cores, with clipping active.
BASE = {
    "job.device": "cpu",
    "model.dim": 64,
    "model.n_heads": 8,
    "model.ffn_hidden_dim": 128,
    "training.seq_len": 64,
    "training.global_batch_size": 16,
    "training.steps": 10,
    "training.max_norm": 0.1,
    "training.mixed_precision_param": "float32",
    "lr_scheduler.total_steps": 20,
    "debug.seed": 0,
}


@dataclass(frozen=True)
class Run:
    config: object
    ranks: int
    dump: Path
    reference: Path  # the dump folder of the same job in one process


def traces_and_events(run):
    assert len(list(run.dump.glob("profile_traces/iteration_10/rank*_trace.json"))) == run.ranks
    assert list(run.dump.glob("tb/*/events.out.tfevents.*"))


def weights_alone(run):
    found, dtype = tensors_at(run.dump, 10), getattr(torch, run.config.checkpoint.export_dtype)
    expected = {name: tensor for name, tensor in tensors_at(run.reference, 10).items() if "optimizer" not in name}
    assert all(torch.equal(tensor, tensor.to(dtype).float()) for tensor in found.values())
    torch.testing.assert_close(found, expected, rtol=torch.finfo(dtype).eps, atol=CURVE_TOLERANCE)


def printed(*words):
    result = torchtitan(*words, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def estimate_is_near(run):
    job = ["--job.config_file", run.dump / "config.toml"]
    peak = printed("estimate", "--ranks", run.ranks, "--device", "cpu", *job)["peak_memory_bytes"]
    # At this size the interpreter is most of both; benchmarks/ compares large jobs.
    assert 0.5 < peak / curve(run.dump, "peak_memory_bytes")[-1][0] < 2


def generates_alike(run):
    job = ["generate", "--prompt", "The function", "--temperature", 0, "--max-new-tokens", 8, "--checkpoint"]
    ours, expected = (printed(*job, dump / "checkpoint" / "step-10") for dump in (run.dump, run.reference))
    assert ours["token_ids"] == expected["token_ids"] != []


def has_the_same_bits(run):
    """The layout passes `verify --bitwise`, and the fewest ranks repeat its run, bit for bit."""
    job = ["--job.config_file", run.dump / "config.toml"]
    assert printed("verify", "--bitwise", "--ranks", run.ranks, *job)["ok"]
    replayed = printed("replay", "--checkpoint", run.dump / "checkpoint" / "step-5", "--steps", 5)
    assert (replayed["ok"], replayed["compared"], replayed["checkpoints"]) == (True, "bits", [10])


@dataclass(frozen=True)
class Case:
    name: str
    ranks: int
    changes: dict = field(default_factory=dict)
    resume: bool = False  # a second launch goes on to step 20
    also: Callable | None = None


SAVE, COMPILE = {"checkpoint__enable_checkpoint": True}, {"training__compile": True}
WEIGHTS_ONLY = {**SAVE, "checkpoint__model_weights_only": True}
OBSERVED = {"profiling__enable_profiling": True, "metrics__enable_tensorboard": True}
CSV = {"schedule": "PipelineScheduleMulti", "csv": Path(__file__).parent / "parallel" / "eight_microbatches.csv"}
SPARSE = {"experts": 8, "layers": 4, "model__ffn_hidden_dim": 32, "model__moe__bias_update_rate": 0.001}
BITWISE = {"training__bitwise": True, **SAVE, "checkpoint__interval": 5}
CASES = [
    Case("default", 4, OBSERVED, also=traces_and_events),
    Case("1d_compile", 4, COMPILE),
    Case("1d_compile_sac_op", 4, {**COMPILE, "recompute": "selective", "selective": "op"}),
    Case("2d_eager", 4, {"tp": 2}),
    Case("2d_compile", 4, {"tp": 2, **COMPILE}),
    Case("2d_eager_fused_rmsnorm", 4, {"tp": 2, "model__norm_type": "fused_rmsnorm"}),
    Case("full_checkpoint", 4, SAVE, resume=True),
    Case("model_weights_only_fp32", 4, WEIGHTS_ONLY, also=weights_alone),
    Case("model_weights_only_bf16", 4, {**WEIGHTS_ONLY, "checkpoint__export_dtype": "bfloat16"}, also=weights_alone),
    Case("pp_looped_zero_bubble", 4, {"pp": 4, "schedule": "InterleavedZeroBubble"}),
    Case("pp_looped_1f1b", 4, {"pp": 4, "schedule": "Interleaved1F1B"}),
    Case("pp_1f1b", 2, {"pp": 2, "shard": 1, "schedule": "1F1B"}),
    Case("pp_gpipe", 2, {"pp": 2, "shard": 1, "schedule": "GPipe"}),
    Case("pp_dp_1f1b", 4, {"pp": 2, "shard": 2, "schedule": "1F1B"}),
    Case("pp_dp_gpipe", 4, {"pp": 2, "shard": 2, "schedule": "GPipe"}),
    Case("pp_tp", 4, {"pp": 2, "tp": 2}),
    Case("pp_dp_tp", 8, {"pp": 2, "shard": 2, "tp": 2, **SAVE}, resume=True),
    Case("3d_compile", 8, {"pp": 2, "shard": 2, "tp": 2, **COMPILE}),
    Case("pp_custom_csv", 2, {"pp": 2, **CSV, "microbatches": 8}),
    Case("fused_adam", 4, {"optimizer__name": "Adam", "optimizer__fused": True}),
    Case("ddp", 4, {"shard": 1, "replicate": 4}),
    Case("hsdp", 4, {"shard": 2, "replicate": 2}),
    Case("cp_allgather", 4, {"cp": 4, "rotate": "allgather"}),
    Case("cp_alltoall", 4, {"cp": 4, "rotate": "alltoall"}),
    Case("fsdp+cp", 4, {"shard": 2, "cp": 2}),
    Case("hsdp+tp", 8, {"shard": 2, "replicate": 2, "tp": 2}),
    Case("hsdp+cp", 8, {"shard": 2, "replicate": 2, "cp": 2}),
    Case("fsdp+tp+cp", 8, {"shard": 2, "tp": 2, "cp": 2}),
    Case("enable_cpu_offload+PP", 4, {**SAVE, "pp": 2, "training__enable_cpu_offload": True, "in_backward": True}),
    Case("fsdp2_memory_estimation", 2, also=estimate_is_near),
    Case("test_generate", 2, SAVE, also=generates_alike),
    Case("all_five", 32, {"pp": 2, "replicate": 2, "shard": 2, "cp": 2, "tp": 2, "microbatches": 2, "steps": 6}),
    Case("moe_fsdp+ep", 4, {**SPARSE, "ep": 2, **SAVE}, resume=True),
    Case("moe_tp", 4, {**SPARSE, "tp": 2}),
    Case("moe_ep_compile", 4, {**SPARSE, "ep": 4, **COMPILE, "recompute": "selective", "selective": "op"}),
    Case("moe_hsdp+tp+ep", 8, {**SPARSE, "replicate": 2, "tp": 2, "ep": 4}),
    Case("moe_pp+cp+ep", 8, {**SPARSE, "pp": 2, "cp": 2, "ep": 4, "schedule": "Interleaved1F1B"}),
    Case("bitwise_pp+hsdp", 8, {**BITWISE, "pp": 2, "replicate": 2, "tied": True}, also=has_the_same_bits),
    Case("bitwise_fsdp+tp+cp", 8, {**BITWISE, "tp": 2, "cp": 2, "recompute": "full"}, also=has_the_same_bits),
    Case("bitwise_moe_fsdp+ep", 4, {**BITWISE, **SPARSE, "ep": 2}, also=has_the_same_bits),
]


def trace_then_train(world, config, options):
    found = trace(world, replace(config, {"training.steps": 1}), **options)
    train(world, config)
    return found


def run_case(case, output, config_dir):
    """Every gradient of the first step, and the loss and gradient norm that each step logged."""
    folder = output / case.name
    dump, reference = folder / "layout", folder / "one_process"
    for earlier in (dump, reference):
        shutil.rmtree(earlier, ignore_errors=True)
    config = load_config(flags(BASE, job__config_file=config_dir / "debug_model.toml", dump=dump, **case.changes))
    one_step = replace(config, {"training.steps": 1, "job.dump_folder": "unused"})
    traces = run_ranks(case.ranks, "cpu", trace_then_train, config, replaying(one_step))
    result = against_one_process(one_step, traces)
    assert result.ok, f"{result.first_mismatch} differs by {result.max_grad_error}"
    if case.resume:
        config = replace(config, {"training.steps": 20})
        run_ranks(case.ranks, "cpu", train, config)

    alone = {"job.dump_folder": str(reference), "checkpoint.last_save_model_only": False}
    run_ranks(1, "cpu", train, replace(plain(config), alone))
    names = ["step", "loss"] + ["grad_norm"] * (not config.optimizer.early_step_in_backward)
    np.testing.assert_allclose(curve(dump, *names), curve(reference, *names), rtol=0, atol=CURVE_TOLERANCE)
    if case.also:
        case.also(Run(config, case.ranks, dump, reference))
    return result.max_grad_error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--config_dir", type=Path, default=ROOT / "train_configs", help="holds debug_model.toml")
    parser.add_argument("--test", nargs="+", choices=["all", *(case.name for case in CASES)], default=["all"])
    parser.add_argument("--ngpu", type=int, default=8, help="cases of more ranks are skipped; they run on the CPU")
    arguments, failed = parser.parse_args(), []
    for case in CASES:
        if not {"all", case.name} & set(arguments.test):
            continue
        start, verdict = time.monotonic(), f"skipped: it needs --ngpu {case.ranks}"
        if case.ranks <= arguments.ngpu:
            try:
                verdict = f"ok, gradients to {run_case(case, arguments.output_dir, arguments.config_dir):.1e}"
            except Exception:
                verdict = f"FAILED\n{traceback.format_exc()}"
                failed.append(case.name)
        print(f"{case.name:<26}{time.monotonic() - start:4.0f} s  {verdict}", flush=True)
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
