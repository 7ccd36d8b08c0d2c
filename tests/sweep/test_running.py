"""Sweeps that train: against plain jobs, and when they are grown, killed, split or made to fail."""

import json
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.helpers import curve, rows, run, started
from tests.sweep.sweeps import swept, write_sweep
from torchtitan.api.jobs import make_config, run_job
from torchtitan.commands.main import run as run_command
from torchtitan.observe.record import records_in
from torchtitan.observe.sweep_record import read_sweep

SWEEP = [sys.executable, "-m", "torchtitan", "sweep"]
# Each trial notes its launch. The one with that rate then waits in a step, for as long as the file `hold` exists.
WAITING = """
import os, time
from pathlib import Path
from torchtitan.training.supervisor import Supervisor

here, agree = Path(__file__).parent, Supervisor.agree

def waiting(self, step):
    lr = self.job.recipe.config.optimizer.lr
    with (here / "steps").open("a") as file:
        print(lr, step, file=file)
    while (lr, step) == (2e-3, 3) and (here / "hold").exists() and not self.stop.received:
        time.sleep(0.02)
    if lr == 2e-3 and (here / "crash").exists():
        raise OSError("planted")
    return agree(self, step)

if "RANK" in os.environ:  # and not in the test's own process, which checks the trials
    Supervisor.agree = waiting
"""
THREE = {"optimizer.lr": [1e-3, 2e-3, 4e-3]}


def losses(folder):
    return [(trial.info.name, trial.loss) for trial in read_sweep(folder / "out")]


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def steps_in(folder):
    return (folder / "steps").read_text().splitlines() if (folder / "steps").exists() else []


def held_sweep(folder, **changes):
    file = write_sweep(folder, THREE, job__plugins=[str(folder / "plugin.py")], **changes)
    (folder / "plugin.py").write_text(WAITING)
    (folder / "hold").touch()
    return file


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    file = held_sweep(folder := tmp_path_factory.mktemp("undisturbed"))
    (folder / "hold").unlink()
    assert run_command(["sweep", file]) == 0
    return losses(folder)


def test_a_sweep_gives_a_plain_jobs_results_and_runs_only_what_is_new(tmp_path, capsys):
    changes = {"training__max_skipped_steps": 2, "training__steps": None, "training__tokens_per_parameter": 0.005}
    first = swept(capsys, write_sweep(tmp_path, {"optimizer.lr": [1e-2, 1e30]}, **changes))
    good, bad = first["trials"]
    assert (bad["loss"], bad["diverged"], first["best"]["settings"]) == (None, True, {"optimizer.lr": 1e-2})
    assert 0 <= good["tokens"] - 0.005 * good["parameters"] < 16
    assert not list((tmp_path / "out").rglob("step-*"))

    settings = {"debug.seed": 0, "job.dump_folder": str(tmp_path / "plain"), "checkpoint.enable": False}
    plain = run_job(make_config(settings, file=first["best_file"]))
    assert curve(good["folder"]) == curve(tmp_path / "plain") and good["loss"] == plain[-1]["val_loss"]

    before = Path(good["folder"], "metrics.jsonl").read_text()
    grown = swept(capsys, write_sweep(tmp_path, {"debug.seed": [1, 0], "optimizer.lr": [1e-2]}, **changes))
    other, again = grown["trials"]
    assert again["folder"] == good["folder"] and Path(good["folder"], "metrics.jsonl").read_text() == before
    assert other["held_out"] == good["held_out"] and other["loss"] != good["loss"]
    assert grown["best"]["loss"] == pytest.approx((other["loss"] + good["loss"]) / 2)
    assert Path(bad["folder"], "result.json").exists()

    assert run_command(["report", str(tmp_path / "out"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["best"] == grown["best"]
    for ran, trial in zip(report["runs"], grown["trials"], strict=True):
        assert ran["settings"].items() >= trial["settings"].items()
        assert (ran["parameters"], ran["tokens"], ran["flops"]) == (
            trial["parameters"],
            trial["tokens"],
            trial["flops"],
        )


@pytest.mark.slow
@pytest.mark.parametrize(("number", "saves"), [(signal.SIGKILL, None), (signal.SIGKILL, True), (signal.SIGTERM, True)])
def test_a_killed_sweep_goes_on_to_the_same_results(tmp_path, undisturbed, number, saves):
    file = held_sweep(tmp_path, checkpoint__enable=saves, checkpoint__interval=saves and 2)
    with started([*SWEEP, file]) as process:
        wait_until(lambda: "0.002 3" in steps_in(tmp_path))
        process.send_signal(number)
        process.communicate(timeout=100)  # its ranks hold the pipe too
    assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert [loss is None for _, loss in losses(tmp_path)] == [False, True, True]
    (tmp_path / "hold").unlink()
    assert run_command(["sweep", file]) == 0
    assert losses(tmp_path) == undisturbed
    steps = steps_in(tmp_path)
    assert steps.count("0.001 1") == 1 and steps.count("0.002 1") == (1 if saves else 2)
    assert steps.count("0.002 3") == (2 if number == signal.SIGKILL else 1)


@pytest.mark.slow
def test_two_processes_share_a_sweep_and_run_each_trial_once(tmp_path, undisturbed):
    file = held_sweep(tmp_path)
    with started([*SWEEP, file, "--trial=1"]) as first:
        wait_until(lambda: "0.002 3" in steps_in(tmp_path))
        with started([*SWEEP, file]) as second, started([*SWEEP, file]) as third:
            for process in (second, third):
                assert any("is awaited" in line for line in process.stdout)
            (tmp_path / "hold").unlink()
            outputs = [process.communicate(timeout=200)[0] for process in (first, second, third)]
    assert [process.returncode for process in (first, second, third)] == [0, 0, 0], outputs
    assert losses(tmp_path) == undisturbed and "unfinished" not in "".join(outputs)
    assert len(steps_in(tmp_path)) == len(set(steps_in(tmp_path))) == 18


@pytest.mark.slow
def test_a_crash_is_no_result_and_the_other_trials_still_run(tmp_path, undisturbed, capsys):
    file = held_sweep(tmp_path)
    (tmp_path / "hold").rename(tmp_path / "crash")
    failed = swept(capsys, file, status=1)
    assert "planted" in failed["failures"]["1"]
    assert [trial["status"] for trial in failed["trials"]] == ["finished", "unfinished", "finished"]
    assert not (tmp_path / "out" / "best.toml").exists()
    (tmp_path / "crash").unlink()
    assert run_command(["sweep", file, "--trial=1"]) == 0
    assert losses(tmp_path) == undisturbed and (tmp_path / "out" / "best.toml").exists()


@pytest.mark.slow
def test_a_trial_that_was_killed_after_its_last_save_takes_its_loss_from_there(tmp_path, capsys):
    file = write_sweep(tmp_path, {"optimizer.lr": [1e-3]}, checkpoint__enable=True)
    (trial,) = swept(capsys, file)["trials"]
    metrics = Path(trial["folder"], "metrics.jsonl")
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:-1]))
    Path(trial["folder"], "result.json").unlink()
    assert swept(capsys, file)["trials"] == [trial]


@pytest.mark.slow
def test_ranks_of_torchrun_and_forked_ones_give_the_same_results(tmp_path, capsys):
    grid, changes = {"optimizer.lr": [1e-2, 1e30]}, {"training__local_batch_size": 1, "training__max_skipped_steps": 2}
    forked = swept(capsys, write_sweep(tmp_path / "forked", grid, **changes), "--ranks=2")["trials"]
    assert forked[1]["diverged"]
    file = write_sweep(tmp_path / "torchrun", grid, **changes)
    launcher = [sys.executable, "-m", "torchtitan.torchrun", "--nproc-per-node=2"]
    done = run([*launcher, "-m", "torchtitan", "sweep", file, "--trial=0", "--json"])
    assert done.returncode == 0, done.stderr
    (trial,) = json.loads(done.stdout)["trials"]
    assert trial["loss"] == forked[0]["loss"] and rows(trial["folder"]).keys() == rows(forked[0]["folder"]).keys()


@pytest.mark.slow
def test_trials_on_text_share_the_token_cache_and_write_no_secret(tmp_path, capsys):
    (tmp_path / "text.jsonl").write_text("".join(f'{{"text": "Document {number}."}}\n' for number in range(400)))
    text = {
        "training__dataset": None,
        "training__dataset_path": str(tmp_path / "text.jsonl"),
        "model__vocab_size": None,
    }
    text |= {"validation__dataset": None, "validation__split": 0.2, "data__cache_dir": str(tmp_path / "cache")}
    grid = {"debug.seed": [0, 1], "job.description": ["https://user:hunter2@example.invalid/a?token=hunter2"]}
    results = swept(capsys, write_sweep(tmp_path, grid, **text))
    assert len({trial["held_out"] for trial in results["trials"]}) == 1
    assert len(list((tmp_path / "cache").rglob("tokens.manifest"))) == 2
    assert all(len(records_in(Path(trial["folder"]))) == 1 for trial in results["trials"])
    assert run_command(["report", str(tmp_path / "out")]) == 0
    written = [f"{file}{file.read_text()}" for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert "hunter2" not in json.dumps(results) + "".join(written)


@pytest.mark.slow
def test_trials_start_from_a_checkpoint_or_distil_from_it_and_follow_its_weights(tmp_path, capsys):
    def trained(seed):
        relative = {"training__steps": None, "training__tokens_per_parameter": 0.005}
        file = write_sweep(tmp_path / "base", {"debug.seed": [seed]}, checkpoint__enable=True, **relative)
        (trial,) = swept(capsys, file)["trials"]
        shutil.rmtree(tmp_path / "weights", ignore_errors=True)
        shutil.copytree(Path(trial["folder"], "checkpoint", f"step-{trial['steps']}"), tmp_path / "weights")
        return trial

    base, weights = trained(0), str(tmp_path / "weights")
    variants = [
        {"checkpoint.initial_load_path": weights},
        {"checkpoint.initial_load_path": weights, "lora.rank": 2},
        {"distillation.teacher": weights},
    ]
    file = write_sweep(tmp_path, None, variants)
    first = swept(capsys, file)["trials"]
    assert {trial["status"] for trial in first} == {"finished"} and swept(capsys, file)["trials"] == first
    assert {trial["parameters"] for trial in first} == {base["parameters"]}
    trained(1)
    assert {trial["status"] for trial in swept(capsys, file, "--check")["trials"]} == {"unfinished"}
