"""Which nodes train, from which snapshot, and when a job gives up."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import flags
from torchtitan.checkpoint.snapshots.folder import Snapshot
from torchtitan.launch.assignment import NodeStatus, assign_ranks
from torchtitan.launch.restarts import AttemptOutcome, LastProgress, RestartHistory
from torchtitan.recipe.elastic import Elastic

FAILURE = AttemptOutcome(kind="failure", cause="it broke.")


def mark(step):
    return LastProgress(step=step, at=1000.0 + step, seconds={})


def veteran(place, snapshots=(), job="job"):
    ledger, address = RestartHistory(job=job, attempts=1), (f"node{place}", 1)
    known = {"outcome": FAILURE, "mark": mark(9), "snapshots": snapshots}
    return NodeStatus(name=address[0], address=address, hosts=place == 0, place=place, ledger=ledger, **known)


def newcomer(name, snapshots=()):
    return NodeStatus(
        name=name, address=(name, 1), hosts=False, place=None, ledger=RestartHistory(), snapshots=snapshots
    )


@given(st.integers(2, 9), st.data())
def test_a_snapshot_is_whole_unless_a_node_is_lost_with_its_peer_and_survivors_keep_their_places(nodes, data):
    lost, snapshot = data.draw(st.sets(st.integers(1, nodes - 1))), Snapshot(8, "a", nodes)
    cards = [veteran(node, [(snapshot, [node, (node - 1) % nodes])]) for node in range(nodes) if node not in lost]
    cards += [newcomer(f"spare{number}") for number in range(data.draw(st.integers(0, 3)))]
    roster, held = assign_ranks(data.draw(st.permutations(cards)), lambda present: min(present, nodes))
    assert bool(held) == all(node + 1 not in lost for node in lost)
    for each in held:
        assert all(int(host[4:]) in {rank, (rank + 1) % nodes} - lost for rank, (host, _) in enumerate(each.holders))
    assert sorted(roster.names) == sorted(card.name for card in cards)
    assert all(roster.names[node] == f"node{node}" for node in range(roster.training) if node not in lost)
    assert (roster.ledger.job, roster.ledger.failures) == ("job", 1)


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
    ledger = RestartHistory()
    for step in steps:
        assert ledger.reason_to_give_up(None) is None
        ledger = ledger.after(FAILURE, step and mark(step))
    reason = ledger.reason_to_give_up(None)
    assert reason is None if phrase is None else phrase in reason and "it broke." in reason


@pytest.mark.parametrize(
    ("changes", "nodes", "expected"),
    [
        ({}, 5, (4, 1, 8)),
        ({"batch": None, "local": 2}, 5, (4, 1, 8)),
        ({"tp": 2}, 5, (4, 1, 4)),
        ({"replicate": 3}, 4, (4, 2, 4)),
        ({"replicate": 3, "shard": 4}, 5, (4, 2, 4)),
        ({"experts": 12, "ep": 4}, 3, (2, 1, 4)),
    ],
)
def test_fewer_nodes_keep_the_batch(changes, nodes, expected):
    elastic = Elastic(flags(**{"local": 1, "batch": 24} | changes), ranks_each=2, most=6)
    fit = elastic.fit(nodes)
    assert (fit.nodes, fit.recipe.layout.dp_replicate, fit.recipe.layout.dp_shard) == expected
    assert fit.recipe.batch.global_size == elastic.largest.recipe.batch.global_size == 24
    assert elastic.fit(7).nodes == 6
