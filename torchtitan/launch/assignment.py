"""Decides, from what each launcher says of its node, which nodes train, in which order, and from which snapshot."""

import collections
import secrets
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from torchtitan.checkpoint.snapshots.folder import Address, CompleteSnapshot, Snapshot
from torchtitan.launch.plan import Nodes
from torchtitan.launch.restarts import AttemptOutcome, RestartHistory
from torchtitan.runtime.attempt_record import Corruption, LastProgress


class NodeStatus(BaseModel):
    """What a launcher brings to a meeting."""

    name: str
    hosts_store: bool
    snapshot_server: Address | None = None
    # The rest describes its last attempt.
    node_rank: int | None
    history: RestartHistory  # as it was when that attempt began
    outcome: AttemptOutcome | None = None
    progress: LastProgress | None = None
    snapshots: list[tuple[Snapshot, list[int]]] = []  # each with the ranks whose files are on this node


class RankAssignment(BaseModel):
    """What all launchers learn at a meeting."""

    attempt: str
    names: list[str]  # of the nodes, by node rank
    training_nodes: int  # this many of the first nodes train, and the rest are spares; 0 if they are too few
    history: RestartHistory
    has_snapshot: bool

    @property
    def usable_nodes(self) -> int:
        """The number of nodes that no audit has excluded. They come first."""
        return len(set(self.names) - set(self.history.excluded))

    def nodes_to_exclude(self, found: Corruption, nodes: Nodes) -> list[str]:
        """Names the nodes that have failed an audit, if it is known which they are and the job can do without them."""
        names = sorted({self.names[rank // nodes.ranks_per_node] for rank in found.ranks})
        left = self.usable_nodes - len(names)
        is_elastic = nodes.min_nodes < nodes.max_nodes  # with too few left, such a job saves and waits for more
        can_go_on = left >= (1 if is_elastic else nodes.min_nodes)
        return names if can_go_on and (found.decided or len(names) == 1) else []


class Meeting(NamedTuple):
    assignment: RankAssignment
    # They are newest first. The list grows with the ranks, so only node 0 fetches it.
    complete_snapshots: list[CompleteSnapshot]


def assign_ranks(nodes: Sequence[NodeStatus], training_nodes: Callable[[int], int]) -> Meeting:
    """Plans the next attempt. `training_nodes` says how many of a given number of nodes can train."""
    best_informed = max(nodes, key=_history_recency)
    known = best_informed.history
    same_job = [node for node in nodes if node.history.job == known.job]
    in_last_attempt = sorted((node for node in same_job if node.history.attempts == known.attempts), key=_by_node_rank)
    reported = [node.progress for node in in_last_attempt if node.progress]
    progress = max(reported, key=lambda each: each.step, default=None)
    history = known.after(best_informed.outcome, progress)
    usable = [node for node in nodes if node.name not in history.excluded]
    excluded = [node for node in nodes if node.name in history.excluded]
    count, snapshots = training_nodes(len(usable)), _complete_snapshots(same_job)
    assignment = RankAssignment(
        attempt=secrets.token_hex(4),
        names=[node.name for node in (*_in_order(usable, count or len(usable), known.job), *excluded)],
        training_nodes=count,
        history=history,
        has_snapshot=bool(snapshots),
    )
    return Meeting(assignment, snapshots)


def _history_recency(node: NodeStatus) -> tuple[float, bool, int]:
    """Orders nodes by how recent their history is. One that was cut off, or has just come, knows less.

    The key is the time of the last step that it knows of, whether it has begun a step, and its number of attempts.
    """
    if node.history.progress:
        return node.history.progress.at, True, node.history.attempts
    return 0.0, node.progress is not None, node.history.attempts


def _by_node_rank(node: NodeStatus) -> tuple[bool, int]:
    """Orders nodes by their last node rank, and those with none last."""
    return node.node_rank is None, node.node_rank or 0


def _in_order(nodes: Sequence[NodeStatus], count: int, job: str) -> list[NodeStatus]:
    """Fills the first `count` node ranks. A node keeps its own if it can, since it then has the snapshot that it needs.

    The store's host comes first: the job cannot outlive it anyway, so rank 0 has to move least often there.
    """

    def precedence(node: NodeStatus) -> tuple[object, ...]:
        return not node.hosts_store, node.history.job != job, -node.history.attempts, _by_node_rank(node)

    kept: dict[int, NodeStatus] = {}
    others = []
    for node in sorted(nodes, key=precedence):
        wanted = 0 if node.hosts_store else node.node_rank
        if wanted is not None and wanted < count and wanted not in kept:
            kept[wanted] = node
        else:
            others.append(node)
    for node_rank in range(count):
        if node_rank not in kept:
            kept[node_rank] = others.pop(0)
    return [kept[node_rank] for node_rank in range(count)] + others


def _complete_snapshots(nodes: Sequence[NodeStatus]) -> list[CompleteSnapshot]:
    """Returns the snapshots of which every rank's file is on some node, newest first."""
    holders: dict[Snapshot, dict[int, Address]] = collections.defaultdict(dict)
    for node in nodes:
        for snapshot, ranks in node.snapshots:
            assert node.snapshot_server
            holders[snapshot] |= dict.fromkeys(ranks, node.snapshot_server)
    complete = (snapshot for snapshot in sorted(holders, reverse=True) if len(holders[snapshot]) == snapshot.ranks)
    return [
        CompleteSnapshot(snapshot, [holders[snapshot][rank] for rank in range(snapshot.ranks)]) for snapshot in complete
    ]
