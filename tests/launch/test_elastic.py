"""Launchers on one machine, each with one rank, stand for nodes."""

import signal

import psutil
import pytest
import torch.distributed as dist

from benchmarks.kills import stored_tensors
from tests.helpers import rows
from torchtitan.checkpoint.digest import shard_digests, weights_digest
from torchtitan.checkpoint.format.manifest import read_manifest
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.storage.folders import open_folder

KILLED = -signal.SIGKILL
# Until all have come, a job that may start on two nodes must not get far.
ON_THREE = {"variables": {"DAWDLES_ON": "2"}, "steps": 60}


def start_three(trial, nodes="2:3", **changes):
    for index in range(3):
        trial.node(nodes, index, **changes)


def lost(trial):
    return [each for each in trial.recoveries if each["cause"] != "a node joined"]


def test_a_node_is_lost_and_returns(trial):
    trial.plan(["lose node", "step", 2, 5], **ON_THREE)
    start_three(trial)
    trial.wait_for("step:  6 ")
    trial.node("2:3")
    trial.ends_with(0, 0, KILLED, 0)
    shrunk, grown = trial.recoveries[-2:]
    assert (shrunk["source"], shrunk["ranks"], shrunk["steps_redone"]) == ("the snapshot of step 4", 2, 1)
    assert (grown["cause"], grown["ranks"], grown["steps_redone"]) == ("a node joined", 3, 0)
    assert not trial.leftovers()
    trial.assert_as_undisturbed(3, exactly=False)


@pytest.mark.slow
def test_the_survivors_finish_with_the_batch_that_all_nodes_would_have(trial):
    trial.plan(["lose node", "step", 1, 4], steps=8, batch=None, local=4, experts=6, optimizer__name="Muon")
    start_three(trial)
    trial.ends_with(0, KILLED, 0)
    assert [(each["source"], each["ranks"]) for each in lost(trial)] == [("the snapshot of step 3", 2)]
    assert "12 sequences of 36 tokens a step, in 2 accumulation steps" in trial.log
    trial.assert_as_undisturbed(3, exactly=False)


@pytest.mark.slow
def test_a_spare_takes_a_lost_nodes_place_and_the_result_keeps_its_bits(trial):
    trial.plan(["lose node", "step", 1, 4], steps=8, dropout=0.1)
    start_three(trial, "2:2")
    trial.ends_with(0, KILLED, 0)
    assert "This node is a spare" in trial.log and lost(trial)[0]["source"] == "the snapshot of step 3"
    trial.assert_as_undisturbed(2)


@pytest.mark.slow
def test_the_survivors_all_train_though_they_do_not_divide_the_batch(trial):
    trial.plan(["lose node", "step", 1, 4], steps=8, batch=9, local=9)
    start_three(trial, "2:3")
    trial.ends_with(0, KILLED, 0)
    assert "a rank has 4 or 5 of 9 sequences" in trial.log
    assert [(each["source"], each["ranks"]) for each in lost(trial)] == [("the snapshot of step 3", 2)]
    trial.assert_as_undisturbed(3, exactly=False)


@pytest.mark.slow
def test_a_node_that_fits_no_layout_waits_and_still_serves_its_snapshots(trial):
    trial.plan(["lose node", "step", 2, 4], steps=8, tp=2, layers=1)
    for index in range(4):
        trial.node("3:4", index)
    trial.ends_with(0, 0, KILLED, 0)
    assert "a spare: 2 of the 3 nodes train" in trial.log
    assert [(each["source"], each["ranks"]) for each in lost(trial)] == [("the snapshot of step 3", 2)]
    trial.assert_as_undisturbed(4, exactly=False)


@pytest.mark.slow
def test_the_loss_of_a_node_with_its_peer_falls_back_to_the_checkpoint(trial):
    trial.plan(["lose nodes 2 and 1", "step", 1, 7], steps=9, checkpoint__interval=4, variables={"DAWDLES_ON": "2"})
    start_three(trial, "1:3")
    trial.ends_with(0, KILLED, KILLED)
    assert lost(trial)[0]["source"].endswith("step-4") and lost(trial)[0]["steps_redone"] == 3
    trial.assert_as_undisturbed(3, exactly=False)


@pytest.mark.slow
def test_below_the_least_nodes_it_saves_waits_and_fails(trial):
    trial.plan(["lose node", "step", 1, 4], dropout=0.1, experts=4)
    for index in range(2):
        trial.node("2:3", index, fault_tolerance__min_nodes_timeout_seconds=15)
    trial.ends_with(1, KILLED)
    assert "only 1 of the 2 nodes" in trial.log.rpartition("error: ")[2]
    assert [folder.name for folder in (trial.dump / "checkpoint").iterdir()] == ["step-3"]
    rescued = trial.dump / "checkpoint" / "step-3"
    shards = {name: TensorShard.of(tensor) for name, tensor in stored_tensors(rescued).items()}
    assert read_manifest(open_folder(str(rescued))).weights_digest == weights_digest([shard_digests(shards)])
    trial.launch("--ranks=2", fault_tolerance__enable=False, plugins=None)
    trial.ends_with(1, KILLED, 0)
    assert "Resuming from" in trial.log
    trial.assert_as_undisturbed(2)


@pytest.mark.slow
def test_with_the_store_elsewhere_the_first_node_may_freeze_and_wake_again(trial):
    host, port = trial.address.split(":")
    store = dist.TCPStore(host, int(port), is_master=True, wait_for_workers=False)
    trial.plan(["freeze node", "step", 0, 5], **ON_THREE)
    for _ in range(3):
        trial.node("2:3")
    trial.wait_for("step:  7 ")
    (frozen,) = (
        each for each in map(psutil.Process, [each.pid for each in trial.launchers]) if each.status() == "stopped"
    )
    frozen.resume()
    trial.ends_with(0, 0, 0)
    assert [each["ranks"] for each in trial.recoveries[-2:]] == [2, 3] and len(rows(trial.dump)) == 60
    trial.assert_as_undisturbed(3, exactly=False)

    assert trial.node("2:3").wait() == 2 and "Set another RDZV_ID" in trial.log
    del store


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["lose node", "freeze node"])
def test_the_loss_of_the_store_ends_the_job(trial, mishap):
    trial.plan([mishap, "step", 0, 4], comm__train_timeout_seconds=6)
    first, second = (trial.node("2:2", index) for index in range(2))
    assert second.wait(120) == 1 and "The rendezvous store at" in trial.log.rpartition("error: ")[2]
    assert len(list(trial.memory.iterdir())) == 1 and first.poll() != 0


@pytest.mark.slow
def test_torchft_s_replicas_are_nodes_and_a_launcher_of_another_job_is_turned_away(trial):
    replicas = {"fault_tolerance__group_size": 2, "fault_tolerance__min_replica_size": 2, "shard": 1}
    trial.plan(variables={"DAWDLES_ON": "2"}, steps=200)
    for index in range(2):
        trial.launch(f"--rendezvous={trial.address}", fault_tolerance__replica_id=index, **replicas)
    trial.wait_for("layout   dp_replicate 2")
    assert trial.launch(f"--rendezvous={trial.address}", fault_tolerance__replica_id=1, lr=0.5, **replicas).wait() == 2
    assert "has optimizer.lr = 0.003, but this launcher has 0.5" in trial.log
    (trial.struck / "hurry").touch()
    trial.ends_with(0, 0, 2)
    assert not trial.recoveries
