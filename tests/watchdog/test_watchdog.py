import contextlib
import dataclasses
import os
import re
import signal
import socket
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.helpers import curve, flags, started, torchtitan
from tests.jobs import saved
from torchtitan.config.schema import CommConfig
from torchtitan.errors import RunError
from torchtitan.runtime.world import join_world
from torchtitan.watchdog.heartbeat import Heartbeat, ProbeTimes
from torchtitan.watchdog.stragglers import Stragglers
from torchtitan.watchdog.verdict import blame_laggards

FAULTS = Path(__file__).with_name("faults.py")
SAVING = {"checkpoint__enable": True, "checkpoint__interval": 2, "dropout": 0.1}


def job(dump, **changes):
    return flags(dump=dump, **{"comm__train_timeout_seconds": 3, "metrics__log_freq": 1, "plugins": FAULTS, **changes})


def marked(mark):
    return [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("MARK") == mark]


def train(dump, fault, *options, ranks=2, **changes):
    """Also checks that no process is left behind."""
    mark = uuid.uuid4().hex
    result = torchtitan("train", "--ranks", ranks, *options, *job(dump, **changes), FAULT=fault, MARK=mark)
    assert not psutil.wait_procs(marked(mark), timeout=2)[1]
    return result


@contextlib.contextmanager
def two_nodes(dump, fault, *options, **changes):
    """Two launchers with one rank each, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        nodes = ["--ranks=1", "--nodes=2", f"--rendezvous=127.0.0.1:{free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torchtitan", "train", *nodes, *options, *job(dump, **changes)]
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(started([*command, f"--node-rank={index}"], FAULT=fault)) for index in (0, 1)]


def stacks(dump):
    return {path.name: path.read_text() for path in dump.glob("stacks/*/*")}


def test_a_frozen_rank_is_named_and_the_job_ends(tmp_path):
    result = train(tmp_path, "freeze,2,3", ranks=3)
    assert result.returncode == 1, result.stderr
    named = rf"rank 2 stopped responding on node {socket.gethostname()} \(process \d+\), at step 3, in phase steps"
    assert len(re.findall(named, result.stdout)) == result.stdout.count("stopped responding") == 1, result.stdout
    assert re.search(named, result.stderr) and "Traceback" not in result.stderr
    assert stacks(tmp_path).keys() == {"rank_0.txt", "rank_1.txt"}
    assert all("in train" in text for text in stacks(tmp_path).values())


@pytest.mark.slow
def test_a_rank_that_hangs_is_told_from_the_one_that_waits_for_it(tmp_path):
    result = train(tmp_path, "hang,1,3")
    assert result.returncode == 1, result.stderr
    assert re.search(r"rank 1 stopped responding .* at step 3, .* it is alive", result.stdout), result.stdout
    assert "rank 0 stopped" not in result.stdout
    assert "in faulty_step" in stacks(tmp_path)["rank_1.txt"]


@pytest.mark.slow
def test_ranks_that_all_hang_in_a_read_end_the_job(tmp_path):
    result = train(tmp_path, "hang in data,all,3")
    assert result.returncode == 1, result.stderr
    assert re.search(r"All ranks have been stuck .* at step 3, in phase data", result.stderr), result.stderr


@pytest.mark.slow
def test_a_rank_that_raises_is_named_with_its_phase(tmp_path):
    result = train(tmp_path, "raise in data,1,3")
    assert result.returncode == 1
    assert re.search(r"rank 1 failed .* at step 3, in phase data: ZeroDivisionError", result.stdout), result.stdout


@pytest.mark.slow
def test_a_frozen_checkpoint_writer_ends_the_job(tmp_path):
    result = train(tmp_path, "freeze writer,1,3", **SAVING, checkpoint__async_mode="async_with_pinned_mem")
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    assert re.search(r"rank 1 stopped responding on node \S+ \(its helper, process", result.stderr), result.stderr


@pytest.mark.slow
def test_the_launcher_allows_the_first_step_its_own_timeout(tmp_path):
    result = train(tmp_path, "freeze,1,1", comm__train_timeout_seconds=1, comm__init_timeout_seconds=20)
    assert re.search(r"rank 1 stopped responding .* at step 1, in phase steps\.", result.stderr), result.stderr


def test_ranks_that_never_join_are_named(monkeypatch):
    monkeypatch.setattr(os, "environ", {"RANK": "0", "WORLD_SIZE": "3", "LOCAL_WORLD_SIZE": "3"})
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    with (
        pytest.raises(RunError, match="rank 1, 2 did not join"),
        join_world("cpu", CommConfig(init_timeout_seconds=1), dist.HashStore()),
    ):
        pass


@pytest.mark.slow
def test_wrong_input_is_not_retried(tmp_path):
    result = train(tmp_path, "refuse,1,2", "--max-restarts", 2)
    assert result.returncode == 2
    assert result.stderr.strip() == "error: the data is wrong."
    assert result.stdout.count("step:  1") == 1 and "Restart 1" not in result.stdout


@pytest.mark.slow
@pytest.mark.server
def test_wrong_input_on_one_node_is_retried_on_none(tmp_path):
    with two_nodes(tmp_path, "refuse,1,2", "--max-restarts=2", layers=1) as nodes:
        outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [2, 2], outputs
    assert all("the data is wrong" in output and "Restart 1" not in output for output in outputs), outputs


@pytest.mark.slow
def test_a_failure_after_a_request_to_stop_is_not_retried(tmp_path):
    result = train(tmp_path, "stop then fail,1,2", "--max-restarts", 2)
    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stdout.count("step:  1") == 1 and "Restart 1" not in result.stdout


@pytest.mark.slow
def test_a_long_compile_first_step_validation_save_or_upload_is_no_alarm(tmp_path):
    """Rank 0 takes longer over each than comm.train_timeout_seconds, and over two of them longer than any."""
    compiled = {"compile__enable": True, "compile__backend": "eager", "comm__init_timeout_seconds": 20, "layers": 1}
    validated = {"validation__enable": True, "validation__freq": 3, "validation__steps": 1}
    result = train(tmp_path, "slow,0,26", **SAVING, **compiled, **validated, validation__dataset="synthetic")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"delaying (\w+)", result.stdout) == ["_compile_now", "save", "run", "close"]
    assert "straggler" not in result.stdout and not stacks(tmp_path)


VALIDATED = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}
STUCK = {
    "validation": ("validation", VALIDATED),
    "connecting": (r"startup \(connecting the ranks\)", {"pp": 2}),
    "compiling": (r"startup \(compiling\)", {"compile__enable": True, "compile__backend": "eager"}),
    "saves": ("saves", SAVING),
}


@pytest.mark.slow
@pytest.mark.parametrize("place", STUCK)
def test_a_rank_that_is_stuck_outside_a_step_is_named_with_its_phase(tmp_path, place):
    phase, changes = STUCK[place]
    result = train(tmp_path, f"stuck in {place},1,0", comm__init_timeout_seconds=10, layers=2, **changes)
    assert result.returncode == 1, result.stdout + result.stderr
    assert re.search(rf"rank 1 stopped responding .* in phase {phase}: it is alive", result.stderr), result.stderr
    assert "rank 0 stopped" not in result.stderr and "in poll_for_ever" in stacks(tmp_path)["rank_1.txt"]


@pytest.mark.slow
def test_a_job_of_one_rank_that_is_stuck_ends_too(tmp_path):
    result = train(tmp_path, "stuck in saves,all,0", ranks=1, comm__init_timeout_seconds=3, **SAVING)
    assert result.returncode == 1, result.stderr
    assert re.search(r"rank 0 has been stuck .* in phase saves", result.stdout), result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "ranks", "status", "message"),
    [
        ("refuse", 2, 2, "the data is wrong"),
        ("raise", 2, 1, "ZeroDivisionError"),
        ("hang", 2, 1, "rank 1 stopped responding on node"),
        ("hang", 1, 1, "in phase data"),
    ],
)
def test_a_job_whose_next_read_fails_saves_first(tmp_path, fault, ranks, status, message):
    result = train(tmp_path, f"{fault} in a read,{'all' if ranks == 1 else 1},4", ranks=ranks, **SAVING)
    assert result.returncode == status and message in result.stderr, result.stdout + result.stderr
    assert saved(tmp_path) == ["step-2", "step-3"]


def read_until(process, phrase):
    assert any(phrase in line for line in process.stdout), f"it ended without {phrase}"


@pytest.mark.slow
def test_a_hang_up_saves_and_stops(tmp_path):
    words = job(tmp_path, checkpoint__enable=True, checkpoint__interval=10**6, steps=10**6, layers=1)
    with started([sys.executable, "-m", "torchtitan", "train", "--ranks=2", *words], FAULT="none,0,0") as launcher:
        read_until(launcher, "step:  2")
        launcher.send_signal(signal.SIGHUP)
        output, _ = launcher.communicate(timeout=100)
    assert launcher.returncode == 0 and "Stopped on request" in output, output
    assert saved(tmp_path) == [f"step-{len(curve(tmp_path))}"]


@pytest.mark.slow
def test_under_nohup_a_hang_up_changes_nothing(tmp_path):
    command = ["nohup", sys.executable, "-m", "torchtitan", "train", "--ranks=2", *job(tmp_path, steps=12, layers=1)]
    with started(command, FAULT="lag,all,0") as launcher:
        read_until(launcher, "step:  2")
        launcher.send_signal(signal.SIGHUP)
        output, _ = launcher.communicate(timeout=100)
    assert launcher.returncode == 0 and len(curve(tmp_path)) == 12, output


@pytest.mark.slow
def test_a_job_that_is_stuck_in_a_save_answers_ctrl_c_and_quits_at_the_third(tmp_path):
    """Rank 0, which logs, waits inside a collective, where Python runs no handler."""
    command = [sys.executable, "-m", "torchtitan", "train", "--ranks=2", *job(tmp_path, **SAVING)]
    with started(command, FAULT="stuck in saves,1,0") as launcher:
        read_until(launcher, "delaying save")
        time.sleep(1)
        for answer in ("in phase saves. To quit without saving, press Ctrl-C twice more", "once more"):
            launcher.send_signal(signal.SIGINT)
            read_until(launcher, answer)
        launcher.send_signal(signal.SIGINT)
        output, _ = launcher.communicate(timeout=100)
    assert launcher.returncode == 128 + signal.SIGINT and "Traceback" not in output, output


@pytest.mark.slow
def test_a_stream_that_waits_for_its_server_is_no_alarm(tmp_path):
    stream = {"dataset": "poems", "model__vocab_size": None, "data__shuffle_buffer": 1, "batch": 2, "layers": 1}
    result = train(tmp_path, "outage,0,0", **stream, seq_len=1024, steps=10, training__dataloader__num_workers=1)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.index("step:  2") < result.stdout.index("Trying again") < result.stdout.index("step: 10")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    dump = tmp_path_factory.mktemp("undisturbed")
    assert train(dump, "none,0,0", **SAVING).returncode == 0
    return dump


def assert_same_run(dump, undisturbed):
    assert curve(dump) == curve(undisturbed)
    shards = [sorted(folder.glob("checkpoint/step-6/*.distcp")) for folder in (dump, undisturbed)]
    assert shards[0] and [path.read_bytes() for path in shards[0]] == [path.read_bytes() for path in shards[1]]


@pytest.mark.slow
def test_a_killed_rank_costs_only_the_steps_since_the_last_save(tmp_path, undisturbed):
    result = train(tmp_path, "die,1,4", "--max-restarts", 1, **SAVING)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"rank 1 stopped responding .* at step 4, in phase steps: its process died", result.stdout)
    assert re.findall(r"step: +(\d)  loss", result.stdout) == list("1233456")
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.slow
@pytest.mark.server
def test_all_nodes_restart_when_one_loses_a_rank(tmp_path, undisturbed):
    with two_nodes(tmp_path, "die,1,4", "--max-restarts=1", **SAVING) as nodes:
        outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert re.search(r"rank 1 stopped responding .* at step 4", outputs[0]), outputs
    assert_same_run(tmp_path, undisturbed)


@pytest.mark.slow
@pytest.mark.server
def test_the_other_nodes_end_when_the_first_is_lost(tmp_path):
    with two_nodes(tmp_path, "freeze node,0,3") as (_, second):
        output, _ = second.communicate(timeout=100)
    assert second.returncode == 1 and "Traceback" not in output, output
    assert "The first node, 127.0.0.1, stopped responding; rank 1 is" in output
    assert stacks(tmp_path).keys() == {"rank_1.txt"}


@pytest.mark.slow
def test_a_straggler_is_reported_and_the_job_goes_on(tmp_path):
    result = train(tmp_path, "lag,1,0", steps=30, layers=1)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"rank (\d) on node \S+ is a straggler", result.stdout) == ["1"], result.stdout


def beat(rank, **changes):
    return dataclasses.replace(Heartbeat(rank, "host", 1, 1, 9, "steps", 50, True, 60.0, 0.0, 0.0, None), **changes)


def reports(windows, stages=1, probes=(None,) * 4):
    """Each window is the share of its time for which each rank was busy."""
    stragglers, busy, found = Stragglers(stages), [0.0] * 4, []
    for index, shares in enumerate([[0] * 4, *windows]):
        busy = [total + share for total, share in zip(busy, shares, strict=True)]
        found += stragglers.judge([beat(rank, elapsed=index, busy=busy[rank], probe=probes[rank]) for rank in range(4)])
    return [int(report.split()[1]) for report in found]


def test_only_a_persistent_straggler_is_reported_and_not_in_every_window():
    even, slow = [0.8] * 4, [0.4, 0.4, 0.9, 0.4]
    assert reports([slow, slow, even] * 4) == []
    assert reports([slow] * 29) == [2]
    assert reports([slow] * 30) == [2, 2]


def test_a_heavier_pipeline_stage_is_no_straggler():
    assert reports([[0.4, 0.4, 0.9, 0.9]] * 5, stages=2) == []
    assert reports([[0.9, 0.4, 0.9, 0.9]] * 5, stages=2) == [0]


def test_a_slow_gpu_is_a_straggler():
    assert reports([[0] * 4] * 3, probes=(1.0, 1.4, 1.0, 1.05)) == [1]


def test_a_noisy_probe_makes_no_gpu_slow():
    times, seen = ProbeTimes(), []
    for milliseconds in [9, 1, 1, 1, 1, 9, 9, 1, *[2] * 5]:
        times.add(milliseconds)
        seen.append(times.milliseconds)
    assert seen == [*[None] * 4, *[1] * 8, 2]


def test_where_no_rank_is_seen_to_wait_the_one_with_the_fewest_collectives_is_blamed():
    beats = [beat(0, waiting=False), beat(1, waiting=False, collectives=49), beat(2, waiting=False)]
    assert re.findall(r"rank (\d)", blame_laggards(beats, 100).message) == ["1"]
    assert blame_laggards([beat(0), beat(1)], 100).message.startswith("All ranks")
