"""Files as each format version wrote them. They are never regenerated: a new version adds a folder."""

import re
import shutil

import numpy as np
import pytest

from tests.helpers import ROOT, curve
from tests.jobs import logged
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.observe.report.history import read_history


@pytest.mark.parametrize("stored", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_resumes_onto_its_own_curve(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "copy"))
    assert run(["checkpoint", "verify", "run"]) == run(["report", "run", "--output", "page.html"]) == 0
    (ran,) = run_ranks(1, "cpu", logged, load_config(["--job.config_file", "run/config.toml"]))
    assert ran.status == 0 and "Resuming from run/checkpoint/step-2" in ran.log and "step:  4" in ran.log
    if stored.name == "v1-streams":
        check_migrated_streams(stored, ran.log)
        return
    np.testing.assert_allclose(curve("run"), curve(stored / "run"), rtol=0, atol=1e-4)


def check_migrated_streams(stored, log):
    """They go on in today's order, so with other losses. tests/data/stream/test_migrate.py checks their documents."""
    for column in ("step", "lr", "tokens"):
        np.testing.assert_allclose(curve("run", column), curve(stored / "run", column))
    assert re.findall(r"(\d+) documents from its shuffle buffers come again", log) == ["10", "4"]
    (ran,) = run_ranks(1, "cpu", logged, load_config(["--job.config_file=run/config.toml", "--training.steps=5"]))
    assert ran.status == 0 and "Resuming from run/checkpoint/step-4" in ran.log and "come again" not in ran.log


def test_stored_recoveries_are_read():
    (recovery,) = read_history(str(ROOT / "tests" / "stored" / "v2-recoveries" / "run")).recoveries
    assert "SIGKILL" in recovery["cause"] and recovery["source"] == f"the snapshot of step {recovery['step']}"
