"""Files as each format version wrote them. They are never regenerated: a new version adds a folder."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.kills import stored_tensors
from tests.checkpoint.disturbances import contents, flip
from tests.helpers import ROOT, curve, rows
from tests.jobs import assert_close, logged, tensors_at
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.observe.report.history import read_history
from torchtitan.training.preview import preview_step

STORED = ROOT / "tests" / "stored"
STREAMS_OF_VERSION_1 = {"c4e945e-stream": ["12"], "v1-streams": ["10", "4"]}  # the documents that each source repeats
WITH_EXPERTS = ["7648c65-conversations-experts", "7648c65-stream-experts"]
WITH_CUT_ANSWERS = "v2-conversations"
WITH_TOOLS = "7648c65-tools-skips"
NAMED = {*STREAMS_OF_VERSION_1, *WITH_EXPERTS, WITH_CUT_ANSWERS, WITH_TOOLS, "v1-sweep"}  # a sweep is no run
OTHERS = sorted({path.name for path in STORED.iterdir() if path.is_dir()} - NAMED)


def resume(name, tmp_path, monkeypatch):
    """Trains a copy of a stored run to its end, from inside that copy, and returns the log."""
    monkeypatch.chdir(shutil.copytree(STORED / name, tmp_path / "copy"))
    (checkpoint,) = Path("run/checkpoint").glob("step-*")
    before = contents(checkpoint)
    assert run(["checkpoint", "verify", "run"]) == run(["report", "run", "--output", "page.html"]) == 0
    (ran,) = run_ranks(1, "cpu", logged, load_config(["--job.config_file", "run/config.toml"]))
    assert ran.status == 0, ran.error
    assert f"Resuming from {checkpoint}" in ran.log and "step:  4" in ran.log
    assert contents(checkpoint) == before
    return ran.log


@pytest.mark.parametrize("name", OTHERS)
def test_a_stored_run_resumes_onto_its_own_curve(name, tmp_path, monkeypatch):
    resume(name, tmp_path, monkeypatch)
    found, expected = curve("run"), curve(STORED / name / "run")
    if name == "v2-recipe":  # at the new length of its last step, its release repeated tokens; see test_epochs.py
        assert found[-1][3:] == pytest.approx(expected[-1][3:])
        found, expected = found[:-1], expected[:-1]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def test_a_stored_run_that_cut_its_answers_goes_on_without_them(tmp_path, monkeypatch):
    """Its release trained on them, so the losses differ. tests/data/indexed/test_epochs.py checks the samples."""
    assert "the loss leaves out an answer that they cut" in resume(WITH_CUT_ANSWERS, tmp_path, monkeypatch)
    columns = ("step", "lr", "tokens")
    np.testing.assert_allclose(curve("run", *columns), curve(STORED / WITH_CUT_ANSWERS / "run", *columns))
    assert rows("run")[3]["loss"] != pytest.approx(rows(STORED / WITH_CUT_ANSWERS / "run")[3]["loss"], abs=1e-3)


@pytest.mark.slow
def test_a_stored_run_with_tools_a_missed_file_and_a_skip_ahead_resumes_by_itself(tmp_path, monkeypatch):
    """It goes on in another order, so with other losses. tests/data/test_migrate_skips.py checks the samples."""
    said = ("None is missed, and none comes again", "that those steps had in that order", "began without 1 file")
    log = resume(WITH_TOOLS, tmp_path, monkeypatch)
    assert [log.count(each) for each in said] == [1, 2, 1]
    (ran,) = run_ranks(1, "cpu", logged, load_config(["--job.config_file=run/config.toml", "--training.steps=9"]))
    assert ran.status == 0 and "step-4" in ran.log and not any(each in ran.log for each in said[:2])
    assert [rows("run")[step]["data/text/unread_files"] for step in (3, 9)] == [1, 0]


@pytest.mark.slow
def test_a_run_falls_back_to_its_releases_checkpoint_if_the_first_migrated_one_is_damaged(tmp_path, monkeypatch):
    resume(WITH_TOOLS, tmp_path, monkeypatch)
    expected = curve("run")
    flip(max(Path("run/checkpoint/step-4").glob("*.distcp")), position=0.1)
    (ran,) = run_ranks(1, "cpu", logged, load_config(["--job.config_file=run/config.toml"]))
    assert ran.status == 0 and "Resuming from run/checkpoint/step-2" in ran.log, ran.error
    np.testing.assert_allclose(curve("run"), expected)


def test_stored_experts_reach_the_state_that_their_release_reached(tmp_path, monkeypatch):
    stored = STORED / "7648c65-stream-experts"
    resume(stored.name, tmp_path, monkeypatch)
    columns = ("step", "loss", "grad_norm", "lr", "tokens", "aux_loss", "moe/max_load")
    np.testing.assert_allclose(curve("run", *columns), curve(stored / "run", *columns), rtol=0, atol=1e-4)
    found, expected = tensors_at(tmp_path / "copy" / "run", 4), stored_tensors(stored / "step-4")
    assert expected["layers.0.moe.expert_bias"].any() and expected["layers.0.moe.expert_counts"].any()
    assert_close(found, expected, share=1e-3)


def test_stored_experts_go_on_with_the_same_conversations(tmp_path, monkeypatch):
    """That release counted padding in the balancing, so only the first loss, before any update, is the same."""
    stored = STORED / "7648c65-conversations-experts"
    resume(stored.name, tmp_path, monkeypatch)
    assert rows("run")[3]["loss"] == pytest.approx(rows(stored / "run")[3]["loss"], abs=1e-5)
    columns = ("step", "lr", "tokens")
    np.testing.assert_allclose(curve("run", *columns), curve(stored / "run", *columns))


@pytest.mark.parametrize(("name", "repeats"), STREAMS_OF_VERSION_1.items())
def test_a_stream_of_version_1_is_migrated_once_and_says_what_comes_again(name, repeats, tmp_path, monkeypatch):
    """It goes on in today's order, so with other losses. tests/data/stream/test_migrate.py checks the documents."""
    log = resume(name, tmp_path, monkeypatch)
    assert re.findall(r"(\d+) documents from its shuffle buffers come again", log) == repeats
    columns = ("step", "lr", "tokens")
    np.testing.assert_allclose(curve("run", *columns), curve(STORED / name / "run", *columns))
    (ran,) = run_ranks(1, "cpu", logged, load_config(["--job.config_file=run/config.toml", "--training.steps=5"]))
    assert ran.status == 0 and "Resuming from run/checkpoint/step-4" in ran.log and "come again" not in ran.log


def test_a_past_step_with_cut_answers_is_not_shown_as_today_packs_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / WITH_CUT_ANSWERS, tmp_path / "copy"))
    config = load_config(["--job.config_file=run/config.toml", "--data.max_lost_fraction=1"])
    with pytest.raises(InputError, match="cut long conversations otherwise"):
        preview_step(config, 1, 2)
    assert preview_step(config, 1, 3).samples


def test_a_past_step_of_a_stream_of_version_1_is_not_shown_in_todays_order(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "c4e945e-stream", tmp_path / "copy"))
    config = load_config(["--job.config_file=run/config.toml"])
    with pytest.raises(InputError, match="in the order of version 1"):
        preview_step(config, 1, 2)
    assert len(preview_step(config, 1, 3).samples) == 4


def test_stored_recoveries_are_read():
    (recovery,) = read_history(str(STORED / "v2-recoveries" / "run")).recoveries
    assert "SIGKILL" in recovery["cause"] and recovery["source"] == f"the snapshot of step {recovery['step']}"
