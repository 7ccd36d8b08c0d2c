"""The whole table runs hourly. This keeps it able to run."""

import sys

import pytest

from tests.helpers import ROOT, flags, run
from tests.integration_tests import BASE, CASES
from torchtitan.config.loading import load_config
from torchtitan.recipe.resolve import runnable_recipe


def test_every_case_is_a_valid_job():
    assert len({case.name for case in CASES}) == 31 + 1 + 5 + 3
    for case in CASES:
        assert runnable_recipe(load_config(flags(BASE, **case.changes)), case.ranks).layout.ranks == case.ranks


@pytest.mark.slow
def test_the_runner(tmp_path):
    script = ROOT / "tests" / "integration_tests.py"
    result = run([sys.executable, script, tmp_path, "--test", "test_generate", "hsdp", "--ngpu", 2], cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped: it needs --ngpu 4" in result.stdout and result.stdout.count(" ok, ") == 1
