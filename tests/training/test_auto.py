"""Whole jobs under `auto`: the ranks' agreement, resumes, and starting again."""

import contextlib
import functools
import sys
from unittest import mock

import pytest
import torch

from tests.helpers import curve, flags, run, tiny, torchtitan
from tests.jobs import assert_identical, attempt, finish, tensors_at
from torchtitan.formula.device import DeviceMemory, HostMemory
from torchtitan.launch.ranks import run_ranks
from torchtitan.parallel.compile import toolchain_fault
from torchtitan.training.run import train

SHORT = {"plugins": "tests.training.short_of_memory", "recompute": "auto", "layers": 2, "steps": 3}
AGAIN = 'The job starts again with activation_checkpoint.mode = "full".'


def last_rank_is_small(world):
    memory = HostMemory(memory_gib=0.001 if world.rank == world.size - 1 else 100.0, overhead_gib=0.0)
    return mock.patch("torchtitan.training.auto.local_memory", return_value=memory)


def test_the_smallest_rank_decides_and_a_resume_on_the_same_layout_keeps_that(tmp_path):
    job = {"recompute": "auto", "shard": 2, "steps": 4}
    log = finish(tmp_path / "whole", last_rank_is_small, **job)
    assert 'activation_checkpoint.mode = "auto" chose "full"' in log and 'compile.enable = "auto" chose false' in log
    expected = tensors_at(tmp_path / "whole", 4)

    log = finish(tmp_path / "whole", **job, checkpoint__load_step=2)
    assert 'chose "full", since the checkpoint' in log and "Changed since the checkpoint: activation" not in log
    assert_identical(tensors_at(tmp_path / "whole", 4), expected)

    log = finish(tmp_path / "whole", **job | {"shard": 1, "steps": 5})
    assert 'chose "none"' in log and "activation_checkpoint.mode = 'none', was 'full'" in log


def broken_backend(graph, inputs, is_broken):
    if is_broken(graph):
        raise RuntimeError("this back end is broken")
    return graph.forward


@contextlib.contextmanager
def as_on_a_gpu(world, fault):
    """`auto` compiles, with a back end that fails on the last rank's `probe`, or on every rank's `model`."""
    tests = {
        "probe": lambda graph: world.rank == world.size - 1,
        "model": lambda graph: len(graph.graph.nodes) > 10,
    }
    torch._dynamo.register_backend(functools.partial(broken_backend, is_broken=tests[fault]), "broken")
    with mock.patch("torchtitan.training.auto.local_memory", return_value=DeviceMemory(memory_gib=80.0)):
        yield


def test_if_one_rank_cannot_compile_all_run_eagerly_but_true_is_refused(tmp_path):
    tamper, job = functools.partial(as_on_a_gpu, fault="probe"), {"compile__backend": "broken", "steps": 1}
    log = finish(tmp_path / "auto", tamper, **job, shard=2)
    assert "chose false, since the compiler does not work here" in log and "this back end is broken" in log
    ran = attempt(tmp_path / "true", tamper, **job, compile__enable=True)
    assert ran.status == 2 and "this back end is broken" in ran.error


def test_a_model_that_cannot_be_compiled_asks_to_start_again_eagerly(tmp_path):
    ran = attempt(tmp_path, functools.partial(as_on_a_gpu, fault="model"), compile__backend="broken")
    assert "this back end is broken" in ran.error and ran.error.endswith("Set compile.enable = false.")


def test_a_compiler_that_works_has_no_fault():
    assert toolchain_fault(tiny(compile__backend="aot_eager").compile, torch.device("cpu")) is None


RUN_JOB = """
import sys
from torchtitan import run_job
from torchtitan.config.loading import load_config

if __name__ == "__main__":
    run_job(load_config(sys.argv[2:]), int(sys.argv[1]))
"""
TORCHRUN = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
LAUNCHERS = {
    "two ranks": (2, ["-m", "torchtitan", "train", "--ranks=2"]),
    "one rank": (1, ["-m", "torchtitan", "train"]),
    "a pipeline": (2, ["-m", "torchtitan", "train", "--ranks=2", "--parallelism.pipeline_parallel_degree=2"]),
    "recovering": (2, ["-m", "torchtitan", "train", "--ranks=2", "--fault_tolerance.enable"]),
    "torchrun": (2, [*TORCHRUN, "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "torchtitan.train"]),
    "run_job": (1, ["SCRIPT", "1"]),
    "run_job on two ranks": (2, ["SCRIPT", "2"]),
}


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_first_step_that_runs_out_of_memory_starts_again(tmp_path, launcher):
    (script := tmp_path / "script.py").write_text(RUN_JOB)
    ranks, words = LAUNCHERS[launcher]
    job = flags(**SHORT, dump=tmp_path / "short")
    command = [sys.executable, *(script if word == "SCRIPT" else word for word in words), *job]
    result = run(command, SHORT_OF_MEMORY="unless_full")
    output = result.stdout + result.stderr
    assert result.returncode == 0 and output.count(AGAIN) == 1 and "Traceback" not in output, output
    assert 'mode = "full"' in (tmp_path / "short" / "config.toml").read_text()

    plain = SHORT | {"plugins": None, "recompute": "full", "pp": 2 if launcher == "a pipeline" else 1}
    run_ranks(ranks, "cpu", train, tiny(**plain, dump=tmp_path / "plain"))
    assert curve(tmp_path / "short") == curve(tmp_path / "plain")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "mode", "restarts"), [("always", "auto", 1), ("always", "none", 0), ("later", "auto", 0)]
)
def test_it_starts_again_only_once_only_under_auto_and_only_in_the_first_step(tmp_path, when, mode, restarts):
    result = torchtitan("train", *flags(**SHORT | {"recompute": mode}, dump=tmp_path), SHORT_OF_MEMORY=when)
    assert result.returncode == 1 and "The host ran out of memory" in result.stderr, result.stdout + result.stderr
    assert result.stdout.count(AGAIN) == restarts
