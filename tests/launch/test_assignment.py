"""Which nodes train, from which snapshot, and when a job gives up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import flags
from torchtitan.checkpoint.snapshots.folder import Snapshot
from torchtitan.launch.assignment import NodeStatus, assign_ranks
from torchtitan.launch.elastic import ElasticLayouts
from torchtitan.launch.restarts import AttemptOutcome, RestartHistory
from torchtitan.runtime.attempt_record import LastProgress

FAILURE = AttemptOutcome(kind="failure", cause="it broke.")


def progress_at(step):
    return LastProgress(step=step, at=1000.0 + step, seconds={})


def veteran(place, snapshots=(), job="job"):
    history, address = RestartHistory(job=job, attempts=1), (f"node{place}", 1)
    known = {"outcome": FAILURE, "progress": progress_at(9), "snapshots": snapshots}
    return NodeStatus(
        name=address[0], snapshot_server=address, hosts_store=place == 0, node_rank=place, history=history, **known
    )


def newcomer(name, snapshots=()):
    return NodeStatus(
        name=name,
        snapshot_server=(name, 1),
        hosts_store=False,
        node_rank=None,
        history=RestartHistory(),
        snapshots=snapshots,
    )


@given(st.integers(2, 9), st.data())
def test_a_snapshot_is_whole_unless_a_node_is_lost_with_its_peer_and_survivors_keep_their_places(nodes, data):
    lost, snapshot = data.draw(st.sets(st.integers(1, nodes - 1))), Snapshot(8, "a", nodes)
    statuses = [veteran(node, [(snapshot, [node, (node - 1) % nodes])]) for node in range(nodes) if node not in lost]
    statuses += [newcomer(f"spare{number}") for number in range(data.draw(st.integers(0, 3)))]
    assignment, held = assign_ranks(data.draw(st.permutations(statuses)), lambda present: min(present, nodes))
    assert bool(held) == all(node + 1 not in lost for node in lost)
    for each in held:
        assert all(int(host[4:]) in {rank, (rank + 1) % nodes} - lost for rank, (host, _) in enumerate(each.holders))
    assert sorted(assignment.names) == sorted(status.name for status in statuses)
    assert all(assignment.names[node] == f"node{node}" for node in range(assignment.training_nodes) if node not in lost)
    assert (assignment.history.job, assignment.history.failures) == ("job", 1)


def test_files_of_other_steps_attempts_and_jobs_do_not_make_a_snapshot_whole():
    old, new = Snapshot(7, "a", 2), Snapshot(8, "a", 2)
    first = veteran(0, [(old, [0]), (new, [0])])
    second = veteran(1, [(old, [1]), (new._replace(attempt="b"), [1]), (new._replace(step=9), [1])])
    _, held = assign_ranks([first, second, newcomer("stranger", [(new, [0, 1])])], lambda _: 2)
    assert [each.snapshot for each in held] == [old]


@pytest.mark.parametrize(
    ("steps", "phrase"),
    [
        ([5, 5], None),
        ([5, 5, 5], "3 times at step 5"),
        ([5, 4, 5, 4, 5], "3 times at step 5"),
        ([5, 5, 6, 6, 7, 7], None),
        ([5, None, None, None, None, 5], None),
        ([5, None, None, None, None, None], "5 times in start-up"),
    ],
)
def test_only_a_failure_that_recurs_ends_the_job(steps, phrase):
    history = RestartHistory()
    for step in steps:
        assert history.reason_to_give_up(None) is None
        history = history.after(FAILURE, progress_at(step) if step else None)
    reason = history.reason_to_give_up(None)
    assert reason is None if phrase is None else phrase in reason and "it broke." in reason


@pytest.mark.parametrize(
    ("changes", "nodes", "expected"),
    [
        ({}, 5, (5, 1, 10)),
        ({"batch": None, "local": 2}, 5, (5, 1, 10)),
        ({"tp": 2}, 5, (5, 1, 5)),
        ({"replicate": 3}, 4, (4, 2, 4)),
        ({"replicate": 3, "shard": 4}, 5, (5, 2, 5)),
        ({"pp": 2, "local": 2}, 5, (5, 1, 5)),
        ({"experts": 12, "ep": 4}, 3, (2, 1, 4)),
    ],
)
def test_fewer_nodes_keep_the_batch(changes, nodes, expected):
    elastic = ElasticLayouts(flags(**{"local": 1, "batch": 24} | changes), ranks_per_node=2, max_nodes=6)
    fit = elastic.fit(nodes)
    assert (fit.nodes, fit.recipe.layout.dp_replicate, fit.recipe.layout.dp_shard) == expected
    assert fit.recipe.batch.global_size == elastic.largest.recipe.batch.global_size == 24
    assert elastic.fit(7).nodes == 6


def test_no_more_replicas_train_than_there_are_microbatches():
    job = flags(batch=14, local=2, training__bitwise=True, training__bitwise_microbatch_size=2)
    elastic = ElasticLayouts(job, ranks_per_node=2, max_nodes=6)
    assert [elastic.fit(nodes).nodes for nodes in (6, 4, 3, 2)] == [3, 3, 3, 2]
