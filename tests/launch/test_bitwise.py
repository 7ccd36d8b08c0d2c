"""A bitwise run of 300 steps ends on the same digest, whatever happens to its ranks."""

import signal

import pytest

from tests.helpers import rows, tiny
from tests.launch.recovering import SETTINGS
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.run import train

pytestmark = pytest.mark.slow

RUN = {"training__bitwise": True, "steps": 300, "batch": 5, "layers": 1, "precision": "bfloat16", "dropout": 0.1}
RUN |= {"optimizer__name": "Muon", "tied": True, "checkpoint__interval": 25}


def record(dump):
    by_step = rows(dump)
    return by_step[300]["weights_digest"], [
        (by_step[step]["loss"], by_step[step]["grad_norm"]) for step in range(1, 301)
    ]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    dump = tmp_path_factory.mktemp("undisturbed")
    run_ranks(1, "cpu", train, tiny(**SETTINGS | RUN, dump=dump))
    return record(dump)


def test_a_run_that_is_killed_and_resumed_on_4_3_1_and_5_ranks(trial, undisturbed):
    kills = [["lose node", "step", 0, step] for step in (60, 130, 260)]
    trial.plan(*kills, fault_tolerance__enable=False, fault_tolerance__snapshot_interval=None, **RUN)
    for ranks in (4, 3, 1):
        assert trial.launch(f"--ranks={ranks}", "--max-restarts=1").wait(600) == -signal.SIGKILL, trial.log
    assert trial.launch("--ranks=5").wait(600) == 0, trial.log
    assert trial.log.count("Resuming from") == 3
    assert record(trial.dump) == undisturbed


def test_an_elastic_run_that_loses_and_regains_a_node(trial, undisturbed):
    trial.plan(["lose node", "step", 2, 100], variables={"DAWDLES_ON": "2"}, **RUN)
    for index in range(3):
        trial.node("2:3", index)
    trial.wait_for("step: 102 ")
    trial.node("2:3")
    trial.ends_with(0, 0, -signal.SIGKILL, 0)
    assert [each["ranks"] for each in trial.recoveries[-2:]] == [2, 3]
    assert record(trial.dump) == undisturbed
