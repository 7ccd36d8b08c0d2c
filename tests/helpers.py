"""What many tests share: a tiny job, and ways to run it."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchtitan.config.loading import load_config

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the files in ../shared/data")

# Every size suits degrees of 2 and 3, except the vocabulary and, for FSDP, the width. Clipping is always active.
TINY = {
    "job.device": "cpu",
    "model.dim": 40,
    "model.n_layers": 4,
    "model.n_heads": 12,
    "model.n_kv_heads": 6,
    "model.head_dim": 4,
    "model.ffn_hidden_dim": 48,
    "model.vocab_size": 101,
    "training.dataset": "synthetic",
    "training.seq_len": 36,
    "training.local_batch_size": 12,
    "training.global_batch_size": 12,
    "training.steps": 6,
    "training.max_norm": 0.1,
    "training.mixed_precision_param": "float32",
    "optimizer.lr": 3e-3,
    "debug.seed": 7,
}

SHORT_NAMES = {
    "pp": "parallelism.pipeline_parallel_degree",
    "replicate": "parallelism.data_parallel_replicate_degree",
    "shard": "parallelism.data_parallel_shard_degree",
    "cp": "parallelism.context_parallel_degree",
    "tp": "parallelism.tensor_parallel_degree",
    "ep": "parallelism.expert_parallel_degree",
    "experts": "model.moe.n_experts",
    "schedule": "parallelism.pipeline_parallel_schedule",
    "csv": "parallelism.pipeline_parallel_schedule_csv",
    "microbatches": "parallelism.pipeline_parallel_microbatches",
    "cuts": "parallelism.pipeline_parallel_split_points",
    "rotate": "parallelism.context_parallel_rotate_method",
    "balancer": "parallelism.context_parallel_load_balancer",
    "split_attention": "parallelism.tensor_parallel_attention_layers",
    "split_mlp": "parallelism.tensor_parallel_mlp_layers",
    "whole_logits": "parallelism.disable_loss_parallel",
    "reshard": "parallelism.fsdp_reshard_after_forward",
    "recompute": "activation_checkpoint.mode",
    "selective": "activation_checkpoint.selective_ac_option",
    "local": "training.local_batch_size",
    "batch": "training.global_batch_size",
    "seq_len": "training.seq_len",
    "steps": "training.steps",
    "precision": "training.mixed_precision_param",
    "dataset": "training.dataset",
    "data": "training.dataset_path",
    "layers": "model.n_layers",
    "tied": "model.tie_embeddings",
    "dropout": "model.dropout",
    "in_backward": "optimizer.early_step_in_backward",
    "lr": "optimizer.lr",
    "reference": "debug.reference_kernels",
    "seed": "debug.seed",
    "plugins": "job.plugins",
    "dump": "job.dump_folder",
}


def flags(base=TINY, /, **changes):
    """A change is a short name or `section__key`; None removes the flag."""
    values = base | {SHORT_NAMES.get(name, name.replace("__", ".")): value for name, value in changes.items()}
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def tiny(**changes):
    return load_config(flags(**changes))


def ranks_of(case):
    return case.get("pp", 1) * case.get("replicate", 1) * case.get("shard", 1) * case.get("cp", 1) * case.get("tp", 1)


def case_id(case):
    return "-".join(f"{name}={getattr(value, 'name', value)}" for name, value in case.items()) or "default"


def environment(**extra):
    """Returns the variables that an activated virtual environment would give a command."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), **extra}


def run(command, cwd=ROOT, timeout=300, **variables):
    words = [str(word) for word in command]
    return subprocess.run(words, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=timeout)


@contextlib.contextmanager
def started(command, **variables):
    words, pipes = [str(word) for word in command], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, env=environment(**variables), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def torchtitan(*words, **options):
    return run([sys.executable, "-m", "torchtitan", *words], **options)


def assert_refused(result, *phrases):
    output = result.stdout + result.stderr
    assert result.returncode == 2, output
    assert "Traceback" not in output
    assert output.count("error:") == 1, output
    for phrase in phrases:
        assert phrase in result.stderr


def rows(dump):
    """Returns a run's rows by step. A later row replaces an earlier one."""
    lines = (Path(dump) / "metrics.jsonl").read_text().splitlines()
    return {row["step"]: row for row in map(json.loads, lines)}


def curve(dump, *names):
    return [
        [row[name] for name in names or ("step", "loss", "grad_norm", "lr", "tokens")] for row in rows(dump).values()
    ]
