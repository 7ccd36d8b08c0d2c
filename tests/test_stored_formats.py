"""Files as each format version wrote them. They are never regenerated: a new version adds a folder."""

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
    np.testing.assert_allclose(curve("run"), curve(stored / "run"), rtol=0, atol=1e-4)


def test_stored_recoveries_are_read():
    (recovery,) = read_history(str(ROOT / "tests" / "stored" / "v2-recoveries" / "run")).recoveries
    assert "SIGKILL" in recovery["cause"] and recovery["source"] == f"the snapshot of step {recovery['step']}"
