"""Decides from what each launcher says of itself which nodes train, as which ranks, and from which snapshot."""

import collections
import itertools
import secrets
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from torchtitan.checkpoint.snapshots.folder import Address, CompleteSnapshot, Snapshot
from torchtitan.launch.restarts import AttemptOutcome, LastProgress, RestartHistory


class NodeStatus(BaseModel):
    name: str
    address: Address  # of its snapshots
    hosts: bool  # the rendezvous store
    place: int | None  # among the nodes, in its last attempt
    ledger: RestartHistory
    outcome: AttemptOutcome | None = None  # of its last attempt
    mark: LastProgress | None = None
    snapshots: list[tuple[Snapshot, list[int]]] = []


class RankAssignment(BaseModel):
    attempt: str
    names: list[str]  # by place
    training: int  # how many of the first of them; 0 if there are too few
    ledger: RestartHistory
    has_snapshot: bool


def assign_ranks(
    cards: Sequence[NodeStatus], training: Callable[[int], int]
) -> tuple[RankAssignment, list[CompleteSnapshot]]:
    """`training` says how many of so many nodes can train. The snapshots come newest first."""
    newest = max(cards, key=_recency)
    same_job = [card for card in cards if card.ledger.job == newest.ledger.job]
    present = sorted((card for card in same_job if card.ledger.attempts == newest.ledger.attempts), key=_seniority)
    mark = max(filter(None, (card.mark for card in present)), key=lambda mark: mark.step, default=None)
    count, held = training(len(cards)), _whole_snapshots(same_job)
    ledger = newest.ledger.after(newest.outcome, mark)
    names = [card.name for card in _placed(cards, count or len(cards), newest.ledger.job)]
    return RankAssignment(
        attempt=secrets.token_hex(4), names=names, training=count, ledger=ledger, has_snapshot=bool(held)
    ), held


def _recency(card: NodeStatus) -> tuple[float, int]:
    """A node that was cut off, or has just come, knows less than the others."""
    return (card.ledger.mark.at if card.ledger.mark else float(bool(card.mark)), card.ledger.attempts)


def _seniority(card: NodeStatus) -> tuple[bool, int]:
    return card.place is None, card.place or 0


def _placed(cards: Sequence[NodeStatus], count: int, job: str) -> list[NodeStatus]:
    """A node keeps its place if it can, since its own snapshot is then the one that it needs.

    The store's host comes first: the job cannot outlive it anyway, so rank 0 has to move least often there.
    """
    kept: dict[int, NodeStatus] = {}
    others = []
    for card in sorted(cards, key=lambda c: (not c.hosts, c.ledger.job != job, -c.ledger.attempts, *_seniority(c))):
        place = 0 if card.hosts else card.place
        if place is not None and place < count and place not in kept:
            kept[place] = card
        else:
            others.append(card)
    rest = iter(others)
    return [*(kept.get(place) or next(rest) for place in range(count)), *rest]


def _whole_snapshots(cards: Sequence[NodeStatus]) -> list[CompleteSnapshot]:
    holders: dict[Snapshot, dict[int, Address]] = collections.defaultdict(dict)
    for card in cards:
        for snapshot, ranks in card.snapshots:
            holders[snapshot].update(zip(ranks, itertools.repeat(card.address)))
    whole = (snapshot for snapshot in sorted(holders, reverse=True) if len(holders[snapshot]) == snapshot.ranks)
    return [
        CompleteSnapshot(snapshot, [holders[snapshot][rank] for rank in range(snapshot.ranks)]) for snapshot in whole
    ]
