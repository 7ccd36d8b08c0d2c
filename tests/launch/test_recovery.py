"""A job on one node that loses ranks."""

import json
import shutil
import signal
import sys

import pytest

from tests.helpers import assert_refused, flags, rows, run, torchtitan
from tests.launch.recovering import RECOVERS, SETTINGS
from tests.models.gated_delta_checks import HYBRID
from torchtitan.observe.report.history import read_history

IMPATIENT = {"comm__train_timeout_seconds": 3}


def where_from(trial):
    return [(each["source"].rpartition("/")[2], each["steps_redone"]) for each in trial.recoveries]


def test_deaths_at_any_moment_and_damage_leave_the_result_as_it_was(trial):
    trial.plan(
        ["die", "step", 1, 3],
        ["die", "snapshot", 0, 5],  # rank 1 has that step, and rank 0 has not
        ["raise", "step", 0, 8],
        ["die", "recovery", 1, 7],
        ["damage", "step", 1, 10],
        ["cut", "step", 0, 13],
        ["damage both", "step", 1, 19],
        steps=20,
        dropout=0.1,
        checkpoint__interval=15,
        training__ema_decay=0.9,
    )
    trial.launch("--ranks=2")
    trial.ends_with(0)
    snapshots = [f"the snapshot of step {step}" for step in (2, 4, 7, 8, 11)]
    assert [source for source, _ in where_from(trial)] == [*snapshots, "step-15"]
    assert max(redone for _, redone in where_from(trial)[:3]) <= 2
    assert "ZeroDivisionError: division by zero; then rank 1" in trial.recoveries[2]["cause"]
    assert trial.log.count("Recovered from") == 6 and trial.log.count("is damaged") == 4
    assert not trial.leftovers()
    trial.assert_as_undisturbed(2)

    seconds, lost = rows(trial.dump)[20]["seconds"], sum(each["seconds_lost"] for each in trial.recoveries)
    first = rows(trial.dump)[1]["seconds"]["startup"]
    assert seconds["redone"] > 0 and lost == pytest.approx(seconds["startup"] + seconds["redone"] - first, abs=0.5)
    assert len(read_history(str(trial.dump)).recoveries) == 6
    assert torchtitan("report", trial.dump, "--output", trial.folder / "page.html").returncode == 0
    assert "<td>the snapshot of step 11</td>" in (trial.folder / "page.html").read_text()


@pytest.mark.parametrize("in_backward", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_next_update_waits_for_a_slow_copy(trial, in_backward):
    trial.plan(["die", "snapshot", 0, 4], variables={"LATE_COPIES": "1"}, in_backward=in_backward)
    trial.launch()
    trial.ends_with(0)
    assert trial.recoveries[0]["step"] == 3
    trial.assert_as_undisturbed(1)


@pytest.mark.slow
def test_a_snapshot_restores_the_depths_of_multi_token_prediction(trial):
    trial.plan(["die", "step", 1, 4], model__mtp__depth=2, pp=2, experts=4, model__moe__bias_update_rate=0.01)
    trial.launch("--ranks=2")
    trial.ends_with(0)
    assert "snapshot" in trial.recoveries[0]["source"] and "mtp_loss" in rows(trial.dump)[6]
    trial.assert_as_undisturbed(2)


@pytest.mark.slow
def test_a_hybrid_with_gated_deltanet_recovers_from_a_snapshot(trial):
    trial.plan(["die", "step", 1, 3], **HYBRID, cp=2, data__document_masking=True, optimizer__name="Muon")
    trial.launch("--ranks=2")
    trial.ends_with(0)
    assert "snapshot" in trial.recoveries[0]["source"]
    trial.assert_as_undisturbed(2)


@pytest.mark.slow
def test_a_frozen_and_a_hung_rank_are_recovered_from_with_no_checkpoint(trial):
    trial.plan(["freeze", "step", 1, 3], ["hang", "step", 0, 5], **IMPATIENT)
    trial.launch("--ranks=2", checkpoint__enable=False, fault_tolerance__snapshot_interval=None)
    trial.ends_with(0)
    frozen, hung = (each["cause"] for each in trial.recoveries)
    assert "rank 1 stopped responding" in frozen and "kept the others waiting" in hung
    assert sorted(rows(trial.dump)) == [1, 2, 3, 4, 5, 6] and not trial.leftovers()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mishaps", "options", "settings", "phrases"),
    [
        ([["raise", "step", 1, 3]] * 9, [], {}, ["ZeroDivisionError", "failed 3 times at step 3"]),
        ([["die", "step", 1, 3]] + [["die", "recovery", 0, 2]] * 9, [], {}, ["SIGKILL", "5 times in start-up"]),
        ([["die", "step", 1, 2], ["die", "step", 1, 4]], ["--max-restarts=1"], {}, ["used up its 1 restarts"]),
        ([], [], {"lr": 1e30, "steps": 50, "training__max_skipped_steps": 2}, ["2 steps in a row were skipped"]),
    ],
)
def test_a_failure_that_recurs_ends_the_job_with_its_cause(trial, mishaps, options, settings, phrases):
    trial.plan(*mishaps, **settings)
    trial.launch("--ranks=2", *options)
    trial.ends_with(1)
    message = trial.log.rpartition("error: ")[2]
    assert all(phrase in message for phrase in phrases), trial.log
    assert len(trial.recoveries) <= 2 and not trial.leftovers()
    assert list((trial.dump / "checkpoint").glob("step-*"))


@pytest.mark.slow
def test_a_save_that_keeps_failing_in_the_background_ends_the_job(trial):
    trial.plan(variables={"FULL_DISK": "1"}, steps=200, checkpoint__interval=3, checkpoint__async_mode="async")
    trial.launch()
    trial.ends_with(1)
    assert "No space left" in (message := trial.log.rpartition("error: ")[2]) and "to save 3 times in a row" in message
    assert len(trial.recoveries) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("mishap", "status", "step"), [("refuse", 2, 3), ("stop and freeze", 0, None)])
def test_a_job_that_ends_early_leaves_a_checkpoint(trial, mishap, status, step):
    trial.plan([mishap, "step", 1, 4], steps=500, **IMPATIENT)
    trial.launch("--ranks=2")
    trial.ends_with(status)
    (saved,) = (trial.dump / "checkpoint").iterdir()
    assert saved.name == f"step-{step or max(rows(trial.dump))}" != "step-500" and not trial.leftovers()


@pytest.mark.slow
def test_no_older_snapshot_is_saved_above_the_last_save_of_a_job_that_fails(trial):
    trial.plan(steps=50, lr=1e30, checkpoint__enable=None, training__max_skipped_steps=3)
    trial.launch("--ranks=1")
    trial.ends_with(1)
    saves = [path.relative_to(trial.dump).as_posix() for path in trial.dump.glob("checkpoint/last-*/*")]
    assert saves == [f"checkpoint/last-1/step-{max(rows(trial.dump))}"]


@pytest.mark.slow
def test_the_file_is_read_only_at_the_launch_and_sigquit_leaves_nothing(trial):
    (file := trial.folder / "job.toml").write_text("[optimizer]\nweight_decay = 0.3\n")
    trial.plan(["die", "step", 0, 3], variables={"DAWDLES_ON": "1"}, steps=500)
    launcher = trial.launch(f"--job.config_file={file}")
    trial.wait_for("step:  1 ")
    file.unlink()
    trial.wait_for("step:  4 ")
    launcher.send_signal(signal.SIGQUIT)
    trial.ends_with(128 + signal.SIGQUIT)
    assert len(trial.recoveries) == 1 and "Changed since" not in trial.log and not trial.leftovers()


@pytest.mark.slow
def test_a_snapshot_folder_that_fills_ends_the_job_with_the_cause_and_a_checkpoint(trial):
    trial.memory.mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=16m none "$0" && exec "$@"', trial.memory]
    if not shutil.which("unshare") or run([*mounted, "true"]).returncode:
        pytest.skip("needs the right to mount a small file system in a namespace of its own")
    own = {"dump": trial.dump, "plugins": "tests.launch.mishaps", "fault_tolerance__snapshot_folder": trial.memory}
    command = [*mounted, sys.executable, "-m", "torchtitan", "train", "--ranks=2", *flags(**SETTINGS | RECOVERS | own)]
    result = run(command, MISHAPS=json.dumps([["fill", "step", 0, 2]]), STRUCK=str(trial.struck))
    assert result.returncode == 1 and "Traceback" not in result.stdout + result.stderr, result.stdout + result.stderr
    assert "No space left" in result.stderr and "set another fault_tolerance.snapshot_folder" in result.stderr
    assert (trial.dump / "checkpoint" / "step-1").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("option", ["--fault_tolerance.enable", "--max-restarts=1"])
def test_a_temporary_folder_may_be_too_long_for_the_fork_server_s_socket(tmp_path, option):
    (long := tmp_path / ("x" * 100)).mkdir()
    result = torchtitan("train", option, *flags(dump=tmp_path / "run", layers=1, steps=2), TMPDIR=str(long))
    assert result.returncode == 0 and sorted(rows(tmp_path / "run"))[-1] == 2, result.stdout + result.stderr


@pytest.mark.slow
def test_a_request_to_stop_during_a_recovery_still_saves(trial):
    trial.plan(["die", "step", 1, 4], ["stop", "recovery", 0, 3], steps=500)
    trial.launch("--ranks=2")
    trial.ends_with(0)
    assert [folder.name for folder in (trial.dump / "checkpoint").iterdir()] == [f"step-{max(rows(trial.dump))}"]
    assert 3 < max(rows(trial.dump)) < 500


@pytest.mark.slow
def test_a_save_that_a_failure_has_cut_off_is_made_up_for(trial):
    trial.plan(["die", "step", 0, 6], steps=7, checkpoint__interval=4, variables={"DAWDLES_ON": "1"})
    trial.launch()
    trial.wait_for("Saved")
    (trial.dump / "checkpoint" / "step-4").rename(trial.dump / "checkpoint" / ".step-4.partial")
    trial.ends_with(0)
    assert sorted(folder.name for folder in (trial.dump / "checkpoint").iterdir()) == ["step-6", "step-7"]


@pytest.mark.slow
def test_the_next_start_clears_what_a_killed_launcher_left_and_takes_none_of_it(trial):
    trial.plan(["lose node", "step", 0, 4])
    assert trial.launch("--ranks=2").wait() == -signal.SIGKILL
    (left,) = trial.leftovers()
    assert list(left.glob("*.snapshot"))
    assert not any(path.stat().st_mode & 0o077 for path in [left, left / "key", *left.glob("*.snapshot")])
    trial.launch("--ranks=2")
    trial.ends_with(-signal.SIGKILL, 0)
    assert not trial.leftovers() and not trial.recoveries and trial.log.count("step:  1 ") == 2


def test_too_little_host_memory_is_refused_with_the_amount(tmp_path):
    job = ["--model.flavor=405B", "--model.vocab_size=128256", "--training.dataset=synthetic"]
    result = torchtitan("train", *job, "--fault_tolerance.enable", f"--fault_tolerance.snapshot_folder={tmp_path}")
    assert_refused(result, f"Snapshots need {2 * 12 * 405_853_388_800 // 2**20:,}.")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--nodes=3:2"], "MIN no more than MAX"),
        (["--nodes=2:"], "whole number"),
        (["--nodes=2:3"], "--rendezvous"),
        (["--nodes=1:4", "--rendezvous=localhost:1", "--parallelism.tensor_parallel_degree=2"], "Use 2:4"),
        (["--fault_tolerance.semi_sync_method=diloco"], "depend on the layout"),
        (["--fault_tolerance.process_group=nccl"], "over gloo"),
        (["--fault_tolerance.group_size=2", "--fault_tolerance.replica_id=2"], "above replica_id"),
        (["--fault_tolerance.group_size=2", "--nodes=4"], "stands for --nodes 1:2"),
        (["--fault_tolerance.snapshot_folder=/dev/null/x"], "snapshot_folder"),
    ],
)
def test_wrong_input_is_refused(words, phrase):
    assert_refused(torchtitan("train", *flags(), "--fault_tolerance.enable", *words), phrase)
