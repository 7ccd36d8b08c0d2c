"""Audits on ranks that no launcher restarts. `tests/launch/test_audits.py` has the recoveries."""

import contextlib
import functools
import os
import re
import signal
from unittest import mock

import pytest
import torch

from tests.helpers import case_id, ranks_of, rows, tiny
from tests.jobs import SAVING, logged, saved
from tests.training.corruption import Fault, injected
from torchtitan.checkpoint.store import CheckpointStore
from torchtitan.launch.ranks import run_ranks
from torchtitan.training import audit
from torchtitan.training.audit_verdict import Mismatch, finding_of_passes, outvoted
from torchtitan.training.step import TrainStep

AUDITED = {"fault_tolerance__audit_interval": 3, "metrics__log_freq": 1}
_TIMED = re.compile("seconds|per_second|mfu|memory|goodput|run_id|audited_step")


def _jobs(world, jobs):
    return [logged(world, config, tamper) for config, tamper in jobs]


def _faulty(fault, world):
    return injected(fault)


def run(case, *jobs):
    """Each job is its changes to the case, with a `fault` or a `tamper`. Returns how they went on rank 0."""
    prepared = []
    for job in map(dict, jobs):
        fault, tamper = job.pop("fault", None), job.pop("tamper", contextlib.nullcontext)
        tamper = functools.partial(_faulty, Fault(*fault)) if fault else tamper
        prepared.append((tiny(**SAVING | AUDITED | case | job), tamper))
    first, *others = run_ranks(ranks_of(case), "cpu", _jobs, prepared)
    assert all([ran[1:] for ran in other] == [ran[1:] for ran in first] for other in others)
    return first


def figures(dump):
    return [{name: value for name, value in row.items() if not _TIMED.search(name)} for row in rows(dump).values()]


def named(ran):
    assert ran.status == 1 and "silent corruption" in ran.error, ran
    return [int(rank) for rank in re.findall(r"rank (\d+) on node", ran.error)], "cannot decide" not in ran.error


def test_a_wrong_rank_is_named_and_a_relaunch_ends_as_an_undisturbed_run(tmp_path):
    dump, calm = tmp_path / "run", tmp_path / "calm"
    case = {"shard": 2, "dropout": 0.1, "steps": 7, "checkpoint__keep_latest_k": 2, "dump": dump}
    case |= {"checkpoint__interval": 1, "local": 3}
    failed, again, resumed, _ = run(
        case,
        {"fault": ("matmuls", 1, 4)},
        {"fault": ("matmuls", 1, 4)},
        {},
        {"dump": calm, "fault_tolerance__audit_interval": 0},
    )
    assert named(failed) == named(again) == ([1], True) and "The audit of step 6 " in failed.error
    assert f"A relaunch resumes from {dump}/checkpoint/step-3," in again.error
    assert resumed.status == 0 and "Step 7 has passed its audit" in resumed.log and "no effect" not in resumed.log
    suspects = ["step-4.suspect", "step-4.suspect-2", "step-5.suspect", "step-5.suspect-2"]
    assert saved(dump) == [".audited", *suspects, "step-6", "step-7"]
    assert figures(dump) == figures(calm)


@pytest.mark.parametrize("keep", [0, 2])
def test_a_failed_audit_spares_what_a_finished_run_has_left(tmp_path, keep):
    case = {"dump": tmp_path, "checkpoint__interval": 1 if keep else 4, "checkpoint__keep_latest_k": keep}
    case |= {"checkpoint__last_save_model_only": True, "lr_scheduler__total_steps": 9}
    finished, extended = run(case, {"steps": 5}, {"steps": 9, "checkpoint__interval": 9, "fault": ("matmuls", 0, 5)})
    assert finished.status == 0 and named(extended) == ([0], True)
    assert f"A relaunch resumes from {tmp_path}/checkpoint/step-4," in extended.error
    assert saved(tmp_path) == [".audited", "step-4", "step-5"]


@contextlib.contextmanager
def _faulty_with_a_read_only_folder(world):
    error = PermissionError(13, "Permission denied")
    with injected(Fault("matmuls", 0, 1)), mock.patch.object(CheckpointStore, "set_aside", side_effect=error):
        yield


def test_the_wrong_rank_is_named_even_if_the_suspects_cannot_be_set_aside(tmp_path):
    (ran,) = run({"dump": tmp_path, "steps": 3}, {"tamper": _faulty_with_a_read_only_folder})
    assert named(ran) == ([0], True)
    assert "Permission denied. Before a relaunch, move the steps after 0 out" in ran.error


def test_a_vote_names_the_odd_one_out_or_all():
    assert outvoted([("a", 1), ("b", 2), ("c", 1)]) == ({"b"}, True)
    assert outvoted([("a", 1), ("b", 1), ("a", 1), ("b", 2)]) == ({"b"}, True)
    assert outvoted([("a", 1), ("b", 2)]) == ({"a", "b"}, False)
    assert outvoted([("a", 1), ("b", 1)]) == (set(), True)


def test_only_a_microbatch_s_first_mismatch_counts():
    found = [Mismatch(0, 2, frozenset({7})), Mismatch(0, 1, frozenset({2, 3})), Mismatch(1, 1, frozenset({3, 4}))]
    assert finding_of_passes(found, "")[:2] == ({3}, True)


SPARSE = {"experts": 4, "training__z_loss_weight": 0.01, "model__moe__aux_loss_weight": 0.01}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"precision": "bfloat16", "recompute": "full", "metrics__layer_stats_freq": 1, "training__ema_decay": 0.9},
        {"replicate": 2, "in_backward": True, "training__max_norm": 0, **SPARSE},
        {"replicate": 2, "tp": 2, "optimizer__name": "Muon", "tied": True, "local": 3},
        {"shard": 2, "cp": 2, "local": 3, "parallelism__fsdp_keep_unsharded": "weights_and_gradients"},
        {"shard": 2, "pp": 2, "schedule": "ZBVZeroBubble", "layers": 4, "tied": True},
        {"replicate": 2, "shard": 2, "ep": 2, **SPARSE},
        {"tp": 3, "whole_logits": True},
        {"shard": 2, "training__bitwise": True, "batch": 5, "local": 1, "precision": "bfloat16", **SPARSE},
    ],
    ids=case_id,
)
def test_audits_change_nothing_and_raise_no_alarm(tmp_path, case):
    calm = {"dump": tmp_path / "calm", "fault_tolerance__audit_interval": 0}
    audited, _ = run({"dropout": 0.1, "steps": 4, **case}, {"dump": tmp_path / "run"}, calm)
    assert audited.status == 0 and audited.log.count("has passed its audit") == 2, audited
    assert figures(tmp_path / "run") == figures(tmp_path / "calm")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "faults"),
    [
        ({}, {("matmuls", 0): [0], ("real pass", 0): [0]}),
        (
            {"replicate": 2},
            {("real pass", 0): [0], ("extra pass", 1): [1], ("attention", 1): [0, 1], ("weight", 1): [0, 1]},
        ),
        (
            {"replicate": 3},
            {
                ("attention", 2): [2],
                ("gradient", 0): [0],
                ("real pass", 1): [1],
                ("extra pass", 1): [1],
                ("weight", 1): [1],
            },
        ),
        ({"shard": 3, "in_backward": True, "training__max_norm": 0}, {("gradient", 1): [1]}),
        ({"shard": 2, "tp": 2}, {("matmuls", 3): [3], ("real pass", 2): [2, 3], ("weight", 1): [0, 1]}),
        (
            {"pp": 2, "shard": 3, "microbatches": 2},
            {("attention", 4): [4], ("attention", 0): [0], ("gradient", 5): [5]},
        ),
        ({"shard": 3, "training__bitwise": True, "batch": 3, "local": 1}, {("gradient", 1): [1]}),
        ({"shard": 2, "ep": 2, "experts": 4}, {("experts", 1): [1]}),
    ],
    ids=lambda value: case_id(value) if all(isinstance(key, str) for key in value) else "",
)
def test_the_wrong_rank_is_named_or_else_the_suspects(tmp_path, case, faults):
    jobs = [{"dump": tmp_path / str(index), "fault": (*fault, 3)} for index, fault in enumerate(faults)]
    ended = run({"steps": 3, "dropout": 0.1, **case}, *jobs)
    assert list(map(named, ended)) == [(ranks, len(ranks) == 1) for ranks in faults.values()]
    assert all("A relaunch starts from the beginning" in ran.error for ran in ended)
    assert saved(tmp_path / "0") == ["step-2.suspect"]


def _with_nan(world):
    call = TrainStep.__call__

    def spoiling(step, batch):
        result = call(step, batch)
        for weight in step.update._optimizer.weights.values():
            weight.data.fill_(torch.nan)
        return result

    return mock.patch.object(TrainStep, "__call__", spoiling)


@contextlib.contextmanager
def _stopping_early(fault, world):
    call = TrainStep.__call__

    def stopping(step, batch):
        if step.done == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return call(step, batch)

    with mock.patch.object(TrainStep, "__call__", stopping), injected(fault):
        yield


@contextlib.contextmanager
def _with_more_threads_on_rank_1(world):
    before = torch.get_num_threads()
    torch.set_num_threads(before + world.rank)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _wrong_from_the_start(world):
    kernel_digest = audit.kernel_digest
    return mock.patch.object(audit, "kernel_digest", lambda job: kernel_digest(job) + (world.rank == 2))


@pytest.mark.slow
def test_nan_stops_unlike_ranks_and_a_rank_that_starts_wrong(tmp_path):
    stops = [functools.partial(_stopping_early, Fault("gradient", rank, 1)) for rank in (-1, 1)]
    tampers = _with_nan, *stops, _with_more_threads_on_rank_1, _wrong_from_the_start
    jobs = [{"dump": tmp_path / str(index), "tamper": tamper} for index, tamper in enumerate(tampers)]
    nan, stopped, stopped_wrong, unlike, wrong = run({"shard": 3, "steps": 3}, *jobs)
    assert nan.status == 0 and rows(tmp_path / "0")[3]["loss"] is None
    assert stopped.status == 0 and re.search(
        r"Step ([12]) has passed.*Stopped on request after step \1", stopped.log, re.S
    )
    assert named(stopped_wrong) == ([1], True)
    assert unlike.status == 2 and "OMP_NUM_THREADS" in unlike.error
    assert named(wrong) == ([2], True) and "at start-up" in wrong.error


@pytest.mark.slow
def test_ranks_of_a_bitwise_job_may_have_different_threads(tmp_path):
    case = {"shard": 2, "steps": 3, "seq_len": 512, "batch": 2, "model__dim": 128, "training__bitwise": True, **SPARSE}
    tamper = _with_more_threads_on_rank_1
    jobs = [{"dump": tmp_path / dtype, "precision": dtype, "tamper": tamper} for dtype in ("float32", "bfloat16")]
    assert [ran.error for ran in run(case, *jobs)] == ["", ""]


@contextlib.contextmanager
def _compiling_only_at_start_up(world):
    around_step = audit.Auditor.around_step

    @contextlib.contextmanager
    def strictly(*arguments):
        with torch.compiler.set_stance("fail_on_recompile"), around_step(*arguments):
            yield

    with mock.patch.object(audit.Auditor, "around_step", strictly):
        yield


@pytest.mark.slow
def test_an_audit_compiles_nothing(tmp_path):
    case = {"shard": 2, "steps": 3, "dropout": 0.1, "compile__enable": True, "compile__backend": "aot_eager"}
    (ran,) = run(case, {"dump": tmp_path, "tamper": _compiling_only_at_start_up})
    assert ran.status == 0 and "Step 3 has passed" in ran.log
