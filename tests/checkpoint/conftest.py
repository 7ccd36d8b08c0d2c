import shutil

import pytest

from tests.jobs import finish
from tests.storage.s3 import s3  # noqa: F401


@pytest.fixture(scope="package")
def calm(tmp_path_factory):
    """An undisturbed run of six steps on one rank, with steps 2, 4 and 6 saved."""
    dump = tmp_path_factory.mktemp("calm")
    finish(dump)
    return dump


@pytest.fixture
def done(calm, tmp_path):
    """A copy of it to change."""
    return shutil.copytree(calm, tmp_path / "done")


@pytest.fixture
def cut_short(done):
    """That run as if it had been killed after the save of step 4."""
    shutil.rmtree(done / "checkpoint" / "step-6")
    metrics = done / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:5]))
    return done
