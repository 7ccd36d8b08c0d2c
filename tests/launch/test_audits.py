"""What launchers do once an audit has failed."""

import json

import pytest

from tests.helpers import rows, tiny
from tests.jobs import saved
from tests.launch.recovering import SETTINGS
from torchtitan.launch.assignment import NodeStatus, assign_ranks
from torchtitan.launch.plan import Nodes
from torchtitan.launch.ranks import run_ranks
from torchtitan.launch.restarts import AttemptOutcome, RestartHistory
from torchtitan.runtime.attempt_record import Corruption
from torchtitan.training.run import train

AUDITED = {"fault_tolerance__audit_interval": 3, "steps": 8, "dropout": 0.1}
NO_SNAPSHOTS = {f"fault_tolerance__{key}": None for key in ("enable", "snapshot_interval", "snapshot_folder")}


def plan(trial, fault, *mishaps, **settings):
    trial.plan(*mishaps, variables={"FAULT": json.dumps(fault)}, **AUDITED | settings)
    return {"plugins": "tests.launch.mishaps,tests.training.corruption"}


def found_in(*ranks, decided=True):
    return Corruption(cause="Wrong.", ranks=ranks, decided=decided, passed=3, relaunch="")


def test_a_node_is_excluded_only_if_it_is_known_and_can_be_spared():
    history = RestartHistory()
    nodes = [
        NodeStatus(name=name, hosts_store=name == "a", node_rank=at, history=history) for at, name in enumerate("abc")
    ]
    assignment = assign_ranks(nodes, lambda present: present).assignment
    elastic, fixed, with_spare = Nodes(2, 2, 3), Nodes(2, 3, 3), Nodes(2, 2, 2)
    assert assignment.nodes_to_exclude(found_in(0, 1, decided=False), elastic) == ["a"]
    assert assignment.nodes_to_exclude(found_in(1, 2, decided=False), elastic) == []
    assert assignment.nodes_to_exclude(found_in(3), fixed) == []
    assert assignment.nodes_to_exclude(found_in(3), with_spare) == ["b"]
    for node in nodes:
        node.outcome = AttemptOutcome(kind="failure", corruption=found_in(0), excluded=["a"])
    after = assign_ranks(nodes, lambda present: present).assignment
    assert (after.names, after.training_nodes) == (["c", "b", "a"], 2)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 2])
def test_an_elastic_job_drops_the_node_and_ends_on_the_undisturbed_digest(trial, rank):
    settings = {"training__bitwise": True, "batch": 6, "local": 1}
    plugins = plan(trial, ["matmuls", rank, 4, 2, 3], **settings)  # the third node may join a second attempt
    trial._variables["DAWDLES_ON"] = "2"
    for index in range(3):
        trial.node("2:3", index, **plugins)
    trial.ends_with(0, 0, 0)
    last = trial.recoveries[-1]
    assert (last["source"], last["ranks"], last["steps_redone"]) == ("the snapshot of step 3", 2, 3)
    assert f"The audit of step 6 found silent corruption in rank {rank} on node" in last["cause"]
    assert "This node has failed an audit" in (trial.folder / f"log-{rank}").read_text()
    calm = tiny(**SETTINGS | AUDITED | settings | {"dump": trial.folder / "calm", "fault_tolerance__audit_interval": 0})
    run_ranks(1, "cpu", train, calm)
    assert rows(trial.dump)[8]["weights_digest"] == rows(trial.folder / "calm")[8]["weights_digest"]
    assert not trial.leftovers()


@pytest.mark.slow
def test_the_snapshot_that_has_passed_outlives_a_crash_and_a_second_failure_ends_the_job(trial):
    plugins = plan(trial, ["matmuls", 1, 5, 9], ["die", "step", 0, 5], checkpoint__interval=4)
    trial.launch("--ranks=2", **plugins)
    trial.ends_with(1)
    assert [each["source"] for each in trial.recoveries] == ["the snapshot of step 4", "the snapshot of step 3"]
    error = trial.log.rpartition("error: ")[2]
    assert "again, so the job ends" in error and "in rank 1 on node" in error
    assert f"A relaunch resumes from {trial.dump}/checkpoint/step-3," in error
    assert saved(trial.dump) == [".audited", "step-3", "step-4.suspect", "step-4.suspect-2"]


@pytest.mark.slow
def test_a_job_without_snapshots_goes_back_to_a_checkpoint_and_tries_again(trial):
    plugins = plan(trial, ["matmuls", 0, 4], checkpoint__interval=2)
    trial.launch("--ranks=2", "--max-restarts=1", **plugins, **NO_SNAPSHOTS)
    trial.ends_with(0)
    (recovery,) = trial.recoveries
    assert recovery["source"].endswith("step-2") and recovery["steps_redone"] == 4
    assert "in rank 0 on node" in recovery["cause"] and "step-4.suspect" in saved(trial.dump)
    trial.assert_as_undisturbed(2)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_fault_that_outlasts_the_restart_ends_the_job_with_no_rank_to_outvote_it(trial, ranks):
    plugins = plan(trial, ["matmuls", ranks - 1, 4], checkpoint__interval=2)
    trial._variables["LASTING_FAULT"] = str(ranks - 1)
    trial.launch(f"--ranks={ranks}", "--max-restarts=2", **plugins, **NO_SNAPSHOTS)
    trial.ends_with(1)
    error = trial.log.rpartition("error: ")[2]
    assert f"again, so the job ends. The audit at start-up found silent corruption in rank {ranks - 1} on" in error
    assert saved(trial.dump) == [".audited", "step-2", "step-4.suspect"]
