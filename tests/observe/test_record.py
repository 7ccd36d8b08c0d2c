import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.helpers import ROOT
from tests.observe.records import SAVES, contents, curves, launch, run_info
from torchtitan.api.jobs import run_job
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError, RunError
from torchtitan.observe.profiling import pareto
from torchtitan.observe.report.history import read_history
from torchtitan.optim.updates import AfterBackward
from torchtitan.training.feed import Feed

LOGS = {"metrics__enable_tensorboard": True, "profiling__enable_profiling": True, "profiling__profile_freq": 4}
HELD_OUT = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    dump = tmp_path_factory.mktemp("first")
    return dump, launch(dump, **SAVES, **LOGS, job__save_config_file="job.json")


@pytest.fixture
def dump(first, tmp_path):
    return shutil.copytree(first[0], tmp_path / "dump")


def test_the_log_and_the_runs_information(first):
    dump, rows = first
    info, log = run_info(dump), (dump / "log.txt").read_text()
    matrices = 40 * (2 * 48 + 2 * 24 + 3 * 48) + 101 * 40
    assert info["parameters"] == info["active_parameters"] == matrices + 101 * 40 + 3 * 40
    assert info["flops_per_token"] == 6 * matrices + 12 * 48 * 8
    assert info["format_version"] == 1 and torch.__version__.startswith(info["versions"]["torch"])
    assert {row["run_id"] for row in rows} == {info["run_id"]}
    assert f"{info['parameters']:,} parameters" in log and f"step:  4  loss: {rows[3]['loss']:8.5f}" in log


def test_the_log_has_every_launch_and_its_error_whatever_rank_prints(dump, monkeypatch, capsys):
    before = (dump / "log.txt").read_text()
    monkeypatch.setenv("LOG_RANK", "1")
    with mock.patch.object(Feed, "next", side_effect=RunError("The disk is gone.")), pytest.raises(RunError):
        launch(dump, **SAVES, steps=6)
    log = (dump / "log.txt").read_text()
    assert log.startswith(before) and "Resuming from" in log and log.endswith(" error: The disk is gone.\n")
    assert not capsys.readouterr().out


@pytest.mark.parametrize("holder", ["process 1 on a node that has died", ""], ids=["killed", "older release"])
def test_a_finished_job_writes_nothing_and_returns_no_rows_for_other_settings(dump, first, holder):
    (dump / ".lock").write_text(holder)
    before = contents(dump)
    assert launch(dump, **SAVES) == first[1]
    assert launch(dump, **SAVES, **LOGS, lr=0.05, seed=9) == []
    assert launch(dump, **SAVES, lr=0.05, checkpoint__load_only=True) == []
    assert contents(dump) == before


REFUSED = {
    "data": {"dataset": None, "data": "absent.jsonl"},
    "tensorboard": {"metrics__save_tb_folder": "file/folder"},
    "profiles": {"profiling__save_traces_folder": "file/folder"},
    "copy": {"job__save_config_file": "run.json"},
    "first batch": {},
}


@pytest.mark.parametrize("resumes", [False, True], ids=["new", "resume"])
@pytest.mark.parametrize("stage", REFUSED)
def test_a_refusal_at_any_stage_changes_nothing(dump, stage, resumes):
    (dump / "file").touch()
    with (dump / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    before, job = contents(dump), LOGS | (SAVES if resumes else {}) | {"steps": 6, "lr": 0.05} | REFUSED[stage]
    with mock.patch.object(Feed, "next", side_effect=InputError("A bad id.")), pytest.raises(InputError) as refusal:
        launch(dump, **job)
    assert (str(refusal.value) == "A bad id.") == (stage == "first batch")
    assert contents(dump) == before


@pytest.mark.parametrize("part", [(Feed, "next"), (AfterBackward, "finish")], ids=["first batch", "first update"])
def test_a_rewind_that_is_refused_in_its_first_step_moves_no_checkpoint(dump, part):
    before = contents(dump)
    with mock.patch.object(*part, side_effect=InputError("A bad id.")), pytest.raises(InputError, match="A bad id"):
        launch(dump, **SAVES, checkpoint__load_step=2)
    assert contents(dump) == before


def test_a_refused_job_makes_no_folder(tmp_path):
    with mock.patch.object(Feed, "next", side_effect=InputError("A bad id.")), pytest.raises(InputError):
        launch(tmp_path / "new" / "dump", **LOGS, checkpoint__enable=False)
    assert contents(tmp_path) == {}


def test_a_new_run_keeps_the_whole_earlier_record(dump, first):
    (dump / "recoveries.jsonl").write_text('{"step": 2, "cause": "a kill"}\n')
    before = contents(dump)
    launch(dump, **LOGS, lr=0.05, job__save_config_file="job.json", checkpoint__enable=False)
    after = contents(dump)
    for name in ("config.toml", "metrics.jsonl", "recoveries.jsonl", "log.txt", "run.json", "job.json"):
        assert after[name.replace(".", ".1.")] == before[name] != after.get(name)
    trace = "iteration_4/rank0_trace.json"
    assert after[f"profile_traces/earlier.1/{trace}"] == before[f"profile_traces/{trace}"]
    (old,), (new,) = (run_info(dump, name)["tensorboard"] for name in ("run.1.json", "run.json"))
    assert old != new and contents(dump / old) == contents(first[0] / old) and contents(dump / new)
    history = read_history(str(dump / "metrics.1.jsonl"))
    assert history.settings["optimizer.lr"] == 0.003 and len(history.recoveries) == 1
    assert history.info.run_id == history.last_row["run_id"] == first[1][0]["run_id"]


def test_the_compilers_plots_are_part_of_the_record(tmp_path):
    name = "memory_budget_pareto_rank_0_forward.svg"

    def drawing(text, **job):
        @contextlib.contextmanager
        def plotting(folder):
            yield
            Path(folder, name).write_text(text)

        job |= {"recompute": "memory_budget", "activation_checkpoint__visualize_memory_budget_pareto": True}
        job |= {"compile__enable": True, "compile__components": "model", "compile__backend": "aot_eager"}
        with mock.patch.object(pareto, "plotting_memory_budgets", plotting), mock.patch("torch.compile", unchanged):
            launch(tmp_path, **job, steps=1, checkpoint__enable=False)

    def unchanged(function, **options):
        return function

    drawing("first")
    before = contents(tmp_path)
    with pytest.raises(InputError):
        drawing("refused", job__save_config_file="run.json")
    assert contents(tmp_path) == before
    drawing("second", lr=0.05)
    plots = contents(tmp_path / "memory_budget_pareto")
    assert plots == {name: b"second", "earlier.1": None, f"earlier.1/{name}": b"first"}


def test_the_users_own_files_are_kept(tmp_path):
    own = {name: f"my {name}".encode() for name in ("config.toml", "log.txt", "run.json")}
    for name, content in own.items():
        (tmp_path / name).write_bytes(content)
    launch(tmp_path, steps=1, checkpoint__enable=False)
    assert all((tmp_path / name.replace(".", ".1.")).read_bytes() == content for name, content in own.items())


def test_a_resume_after_another_run_joins_its_own_rows(dump, first):
    other = launch(dump, lr=0.05, checkpoint__enable=False)
    rows = launch(dump, **SAVES, steps=6)
    assert rows[:4] == first[1] and {row["run_id"] for row in rows} == {rows[0]["run_id"]} and len(rows) == 6
    assert curves(dump) == [(0.003, first[1]), (0.05, other), (0.003, rows)]


def test_a_rewind_keeps_the_curve_that_it_leaves(dump, first):
    rows = launch(dump, **SAVES, steps=3, lr=0.05, checkpoint__load_step=2)
    assert rows[:2] == first[1][:2] and [row["step"] for row in rows] == [1, 2, 3]
    assert curves(dump) == [(0.003, first[1]), (0.05, rows)]
    changed = run_info(dump)["launches"][-1]
    assert changed["first_step"] == 3 and changed["previous_settings"]["optimizer.lr"] == 0.003

    shutil.rmtree(dump / "checkpoint" / "step-3")  # as if it had died before its first save
    again = launch(dump, **SAVES, steps=3, lr=0.05, checkpoint__load_step=2)
    assert curves(dump) == [(0.003, first[1]), (0.05, again)]

    (dump / "checkpoint" / "step-4.rewound").rename(dump / "checkpoint" / "step-4")
    assert launch(dump, **SAVES, steps=5)[:4] == first[1]


def test_load_only_leaves_the_earlier_curve_with_its_own_settings(dump, first):
    rows = launch(dump, **SAVES, steps=6, lr=0.05, checkpoint__load_only=True)
    assert [row["step"] for row in rows] == [5, 6] and curves(dump) == [(0.003, first[1]), (0.05, rows)]
    assert launch(dump, **SAVES) == first[1]


def test_a_job_that_died_before_its_first_save_keeps_its_record_only_with_the_same_seed(tmp_path):
    for seed, records in ((7, 1), (7, 1), (None, 2), (None, 3)):
        launch(tmp_path, **SAVES, steps=1, seed=seed)
        shutil.rmtree(tmp_path / "checkpoint")
        assert len(curves(tmp_path)) == records


@pytest.mark.parametrize("lost_row", [False, True])
def test_a_checkpoint_with_no_id_finds_its_own_rows(tmp_path, monkeypatch, lost_row):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "v2", tmp_path / "copy"))
    dump = tmp_path / "copy" / "run"
    config, ((_, stored),) = load_config(["--job.config_file=run/config.toml"]), curves(dump)
    if lost_row:
        (dump / "metrics.jsonl").write_text(json.dumps(stored[0]) + "\n")
    other = launch(dump, lr=0.05, checkpoint__enable=False)
    rows = run_job(config)
    assert rows[0] == stored[0] and rows[1]["step_seconds"] == stored[1]["step_seconds"] and len(rows) == 4
    assert curves(dump)[1] == (0.05, other)


def test_the_report_marks_losses_on_different_held_out_sets(tmp_path, capsys):
    def labels(*names):
        capsys.readouterr()
        assert run(["report", *(str(tmp_path / name) for name in names), "--json"]) == 0
        marked = "not on the same held-out set" in (tmp_path / names[0] / "report.html").read_text()
        return [each["held_out"] for each in json.loads(capsys.readouterr().out)["runs"]], marked

    for name, changes in {"a": {}, "b": {"lr": 0.05}, "c": {"validation__steps": 2}}.items():
        launch(tmp_path / name, **SAVES, **HELD_OUT | changes, steps=2)
    launch(tmp_path / "b", **SAVES, **HELD_OUT, validation__seq_len=4, steps=3)
    assert labels("a") == ([["A"]], False)
    assert labels("a", "b", "c") == ([["A"], ["A", "B"], ["C"]], True)
    (tmp_path / "a" / "run.json").unlink()
    assert labels("a", "c", "a") == ([["A"], ["B"], ["A"]], True)


def test_a_newer_run_json_is_refused_by_name(dump):
    (dump / "run.json").write_text(json.dumps(run_info(dump) | {"format_version": 2}))
    with pytest.raises(InputError, match=r"newer torchtitan wrote .*run\.json"):
        launch(dump, **SAVES, steps=6)


def test_a_stored_run_json_is_read():
    history = read_history(str(ROOT / "tests" / "stored" / "v4-record" / "run"))
    assert history.info.run_id == history.last_row["run_id"] and history.info.parameters == 8664
    assert history.info.launches[0].held_out["synthetic"].tokens == 68
