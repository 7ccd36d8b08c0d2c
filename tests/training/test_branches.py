"""Cool-downs, extensions and pauses, and how the report draws a branch."""

import json
import shutil

import pytest
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import curve, tiny
from tests.jobs import assert_identical, finish, refusal, saved, tensors_at
from torchtitan.checkpoint.state import Progress, State
from torchtitan.commands.main import run
from torchtitan.config.keys import flatten
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.observe.report.branches import with_parents
from torchtitan.observe.report.charts import chart
from torchtitan.observe.report.history import read_history
from torchtitan.optim.schedule import lr_factor
from torchtitan.recipe.resolve import check_recipe
from torchtitan.training.rewarmup import rewarmup_on_resume

JOB = {"metrics__log_freq": 1, "optimizer__lr": 0.01, "lr_scheduler__warmup_steps": 3, "lr_scheduler__min_lr_factor": 0}
JOB |= {"lr_scheduler__decay_steps": 8, "steps": 12, "layers": 1, "checkpoint__interval": 4}
EXTENDED = JOB | {"steps": 30}


def rates(dump):
    return [lr / JOB["optimizer__lr"] for (lr,) in curve(dump, "lr")]


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("runs") / "parent", **JOB)
    return dump


def branching(parent, step):
    path = parent / "checkpoint" / f"step-{step}"
    return {"checkpoint__initial_load_path": path, "checkpoint__initial_load_model_only": False}


def test_a_pause_changes_nothing(parent, tmp_path):
    paused = JOB | {"training__stop_at_step": 7}
    assert "Stopped at training.stop_at_step = 7" in finish(tmp_path, **paused)
    assert saved(tmp_path) == ["step-4", "step-7"]
    assert "Unset training.stop_at_step" in finish(tmp_path, **paused)
    assert "warms up again" not in finish(tmp_path, **JOB)
    assert curve(tmp_path, "step", "lr", "loss") == curve(parent, "step", "lr", "loss")
    assert_identical(tensors_at(tmp_path, 12), tensors_at(parent, 12))


def test_a_branch_that_keeps_its_parents_pause_is_refused(parent, tmp_path):
    cooled = JOB | branching(parent, 4) | {"steps": 8, "lr_scheduler__decay_steps": 4}
    assert "--training.stop_at_step=None" in refusal(tmp_path, **cooled, training__stop_at_step=4)
    finish(tmp_path, **cooled, training__stop_at_step="None")
    assert saved(tmp_path) == ["step-8"]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("next_lr", "expected"), [(0.0, [1 / 4, 2 / 4]), (0.003, [0.3, 2 / 4]), (0.006, [1, 1])])
def test_an_extension_of_a_run_of_pytorchs_torchtitan_warms_up_again(tmp_path, next_lr, expected):
    job = JOB | {"model__dim": 48, "model__rope_scaling": "llama3", "lr_scheduler__decay_steps": 0}
    finish(tmp_path / "ours", **job | {"steps": 4})
    scheduler = {"base_lrs": [0.01], "_last_lr": [next_lr]}
    state = {"train_state": {"step": 4, "ntokens_seen": 432}, "lr_scheduler": scheduler}
    dcp.save(tensors_at(tmp_path / "ours", 4) | state, checkpoint_id=tmp_path / "theirs/checkpoint/step-4")
    finish(tmp_path / "longer", **job | branching(tmp_path / "theirs", 4) | {"steps": 6})
    assert rates(tmp_path / "longer") == pytest.approx(expected)


def test_an_extension_warms_up_again_and_a_restart_goes_on_with_that(parent, tmp_path):
    whole, parts = (shutil.copytree(parent, tmp_path / name) for name in ("whole", "parts"))
    assert "warms up again over 3 steps" in finish(whole, **EXTENDED, training__stop_at_step=18)
    assert rates(whole)[11:] == pytest.approx([1 / 8, 1 / 4, 2 / 4, 3 / 4, 1, 1, 1])
    finish(parts, **EXTENDED, training__stop_at_step=13)
    log = finish(parts, **EXTENDED, training__stop_at_step=18)
    assert "warms up again" not in log and "schedule has changed" not in log
    assert_identical(tensors_at(parts, 18), tensors_at(whole, 18))
    assert run(["replay", f"--checkpoint={whole}/checkpoint/step-8", "--steps=9"]) == 0


def after_resume(done, before, after, steps=5):
    """Returns the learning rates from the checkpoint's step on."""
    old, new = tiny(**JOB | before), tiny(**JOB | after)
    again = rewarmup_on_resume(new, State({}, settings=flatten(old)), Progress(done, done, 0))
    following = (lr_factor(done + k, new.lr_scheduler, new.training.steps, again) for k in range(1, steps))
    last = old.optimizer.lr * lr_factor(done, old.lr_scheduler, old.training.steps)
    return [last, *(new.optimizer.lr * factor for factor in following)], again


@pytest.mark.parametrize(
    ("done", "changes", "expected"),
    [
        (12, {"steps": 30, "lr_scheduler__rewarmup_steps": 15}, [1 / 8, 1 / 8, 1 / 8, 3 / 16, 4 / 16]),
        (12, {"steps": 30, "lr_scheduler__rewarmup_steps": 0}, [1 / 8, 1, 1, 1, 1]),
        (12, {"steps": 30, "optimizer__lr": 0.002}, [1 / 8, 0.2, 0.2, 0.2, 0.2]),
        (12, {"steps": 30, "optimizer__lr": 0.02}, [1 / 8, 0.5, 1, 1.5, 2]),
        (4, {"steps": 30, "optimizer__lr": 0.1}, [1, 10, 10, 10, 10]),
        (4, {"steps": 30, "lr_scheduler__rewarmup_steps": 1}, [1, 0.5, 1, 1, 1]),
        (4, {"steps": 8, "lr_scheduler__decay_steps": 4}, [1, 1, 0.75, 0.5, 0.25]),
        (8, {"steps": 30}, [5 / 8, 1, 1, 1, 1]),
    ],
)
def test_the_rates_after_a_resume(done, changes, expected):
    assert after_resume(done, {}, changes)[0] == pytest.approx([0.01 * share for share in expected])


@given(
    st.integers(1, 11), st.integers(0, 14), st.sampled_from(["linear", "sqrt", "cosine"]), st.sampled_from([None, 2])
)
def test_an_unchanged_job_never_warms_up_again(done, warmup, decay, rewarmup):
    job = {"lr_scheduler__warmup_steps": warmup, "lr_scheduler__decay_type": decay}
    job["lr_scheduler__rewarmup_steps"] = str(rewarmup)
    assert after_resume(done, job, job)[1] is None


def test_the_stronger_length_of_a_decay_wins_and_two_equal_ones_are_refused(tmp_path):
    (file := tmp_path / "job.toml").write_text("[lr_scheduler]\ndecay_ratio = 0.5\n")
    settings = load_config([f"--job.config_file={file}", "--lr_scheduler.decay_steps=7"]).lr_scheduler
    assert (settings.decay_ratio, settings.decay_steps) == (None, 7)
    with pytest.raises(InputError, match="both give the length of the decay"):
        check_recipe(tiny(**JOB, lr_scheduler__decay_ratio=0.5), 1)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"training__stop_at_step": 13}, "stop_at_step: no effect"),
        ({"lr_scheduler__decay_steps": 10}, "decay_steps = 10 asks for 10 steps"),
        ({"lr_scheduler__total_steps": 100}, "counts back from lr_scheduler.total_steps"),
    ],
)
def test_a_key_that_cannot_do_what_it_says_has_a_note(changes, note):
    assert note in " ".join(check_recipe(tiny(**JOB | changes), 1).notes())


def test_the_report_draws_a_branch_from_its_parent(parent, tmp_path, capsys):
    cooled = JOB | branching(parent, 4) | {"steps": 8, "lr_scheduler__decay_steps": 4}
    finish(branch := tmp_path / "cooled", **cooled, training__stop_at_step=6)
    finish(branch, **cooled)
    assert rates(branch) == pytest.approx([1, 0.75, 0.5, 0.25])
    assert run(["report", str(branch), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["parent"]["step"] == 4
    assert "parent after step 4." in (branch / "report.html").read_text()

    runs = with_parents([read_history(str(branch))])
    assert [run.folder for run in runs] == [branch, parent]
    assert len(with_parents([read_history(str(each)) for each in (parent, branch)])) == 2
    joined, runs[0].parent = chart(runs, "loss"), None
    assert joined.count("<path") > chart(runs, "loss").count("<path")
