"""Finds the launchers of a job, and carries what they tell each other through its store.

Fixed nodes know their numbers, and only have to wait for each other. Nodes that may come and go are counted by a
*round* of torchrun's rendezvous. Either way, the members then hold one *meeting* before each attempt.
"""

import hashlib
import json
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist
from pydantic import TypeAdapter
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from torchtitan.checkpoint.snapshots.folder import CompleteSnapshot
from torchtitan.errors import InputError, RunError, shown
from torchtitan.launch.assignment import Meeting, NodeStatus, RankAssignment
from torchtitan.launch.plan import Nodes
from torchtitan.launch.restarts import AttemptOutcome
from torchtitan.runtime import network
from torchtitan.runtime.compat import clone_store, lend_store
from torchtitan.runtime.machine import check_room_for_store

_UNLIMITED_NODES = 2**30  # a spare is a member too, so that it can take a lost node's place at once
_FIXED_NODES_SECONDS = 900  # they wait at least this long for each other, as under torchrun
_POLLS_PER_SECOND = 500  # of the whole job
_SHORTEST_POLL_SECONDS, _POLL_SECONDS_ALONE = 0.05, 0.25
_MEETING_SECONDS, _NODES_PER_SECOND = 2, 50
_CANCELLED = "null"  # stands for the assignment of a meeting that some member has missed
_SNAPSHOT_LIST = TypeAdapter(list[CompleteSnapshot])


class _Round(NamedTuple):
    """The launchers that meet. `member` only tells them apart, and need not be the node's rank."""

    member: int
    size: int
    store: dist.Store


class Membership:
    def __init__(
        self, nodes: Nodes, settings: Mapping[str, Any], node_timeout: float, start_timeout: float, fixed: bool = False
    ) -> None:
        """Hosts the job's store or connects to it. `settings` must be the same on all of the job's nodes."""
        self._nodes, self._node_timeout = nodes, node_timeout
        if fixed:
            start_timeout = max(start_timeout, _FIXED_NODES_SECONDS)
        host, port = network.split_endpoint(nodes.address or f"{network.LOOPBACK}:0")
        self.host = network.rendezvous_host(host)
        listener = _listener(nodes, self.host, port)
        self.hosts_store = listener is not None
        if listener:
            check_room_for_store(nodes.max_nodes * nodes.ranks_per_node, launchers=nodes.max_nodes)
            network.note_if_unreachable(self.host)
            store = network.serve_store(listener, start_timeout)
        else:
            store = network.connect_store(self.host, port, start_timeout)
        self.port = store.port

        # A store on another machine may outlive a job, and serve several.
        variables = () if fixed else ("RDZV_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
        self.run_id = "-".join(["torchtitan", *(os.environ.get(name, "") for name in variables)])
        self._store = dist.PrefixStore(self.run_id, store)
        self._heartbeat_store = dist.PrefixStore(self.run_id, clone_store(store))
        # A round costs torchrun's rendezvous a write of all nodes' names for each node, so more nodes need longer.
        self._meeting_timeout = start_timeout if fixed else _MEETING_SECONDS + nodes.max_nodes / _NODES_PER_SECOND
        self._rendezvous = None if fixed else self._open_rendezvous(store)
        _check_same_job(self._store, settings, nodes.address)
        self._round = self._take_fixed_place() if fixed else None
        self._meetings = 0  # in this round
        self._meeting_store = self._store

    def _take_fixed_place(self) -> _Round:
        """Refuses a second launcher with this node rank, which the others would take for a node that they lack."""
        node_rank = self._nodes.node_rank or 0
        if self._store.add(f"node/{node_rank}", 1) > 1:
            raise InputError(
                f"A launcher with --node-rank {node_rank} has already joined the job at {self._nodes.address}. Give "
                "each node its own. If that launcher has ended, start the job again on all nodes."
            )
        return _Round(node_rank, self._nodes.max_nodes, self._store)

    def _open_rendezvous(self, store: dist.TCPStore) -> DynamicRendezvousHandler:
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        interval = math.ceil(self._node_timeout / 5)
        rendezvous = DynamicRendezvousHandler.from_backend(
            self.run_id,
            store,
            C10dRendezvousBackend(store, self.run_id),
            min_nodes=1,  # too few nodes still meet, to save
            max_nodes=_UNLIMITED_NODES,
            local_addr=socket.gethostname(),
            timeout=RendezvousTimeout(join=timedelta(days=365), last_call=timedelta(seconds=self._meeting_timeout)),
            keep_alive_interval=interval,
            keep_alive_max_attempt=max(3, math.ceil(self._node_timeout / interval)),
        )
        lend_store(rendezvous, store)
        if rendezvous.is_closed():
            raise InputError(f"The job that met at {self._nodes.address} has ended. Set another RDZV_ID for a new one.")
        return rendezvous

    @property
    def poll_seconds(self) -> float:
        """The time between two looks at the store."""
        size = self._round.size if self._round else 1
        return max(_SHORTEST_POLL_SECONDS, size / _POLLS_PER_SECOND) if size > 1 else _POLL_SECONDS_ALONE

    def meet(
        self, status: NodeStatus, nodes_changed: bool, assign: Callable[[Sequence[NodeStatus]], Meeting]
    ) -> Meeting | AttemptOutcome:
        """Returns the next attempt's assignment, or the job's ending if a fixed node has given up in the meantime.

        A round of the rendezvous takes seconds, so it is skipped if the nodes have not changed and all of them answer.
        """
        while True:
            timeout = self._meeting_timeout
            if self._rendezvous and (nodes_changed or not self._round):
                joined = self._rendezvous.next_rendezvous()
                self._round, self._meetings = _Round(joined.rank, joined.world_size, joined.store), 0
                timeout *= 2  # the members do not all hear at once that the round is complete
            if result := self._hold_meeting(status, assign, timeout):
                return result
            if not self._rendezvous:
                present = self._meeting_store.add("present", 0)
                raise RunError(
                    f"Cannot meet the other nodes at {self._nodes.address}: only {present} of the "
                    f"{self._nodes.max_nodes} have come within {timeout:.0f} s."
                )
            nodes_changed = True

    def _hold_meeting(
        self, status: NodeStatus, assign: Callable[[Sequence[NodeStatus]], Meeting], timeout: float
    ) -> Meeting | AttemptOutcome | None:
        """Returns None if some member does not come in time. The last to come makes the assignment."""
        assert self._round
        self._meetings += 1
        store = self._meeting_store = dist.PrefixStore(f"meeting-{self._meetings}", self._round.store)
        store.set(f"status-{self._round.member}", status.model_dump_json())
        deadline = time.monotonic() + timeout
        if store.add("present", 1) == self._round.size:
            texts = store.multi_get([f"status-{index}" for index in range(self._round.size)])
            meeting = assign([NodeStatus.model_validate_json(text) for text in texts])
            store.set("held", _SNAPSHOT_LIST.dump_json(meeting.complete_snapshots).decode())
            store.compare_set("assignment", "", meeting.assignment.model_dump_json())
        while not store.check(["assignment"]) and time.monotonic() < deadline:
            if not self._rendezvous and (ending := _read_outcome(self._store, "ending")):
                return ending
            time.sleep(self.poll_seconds / 5)
        # The first write wins, so either all members have the assignment or the meeting is cancelled for all.
        text = store.compare_set("assignment", "", _CANCELLED)
        if text == _CANCELLED.encode():
            return None
        assignment = RankAssignment.model_validate_json(text)
        is_first_node = assignment.names[0] == status.name
        return Meeting(assignment, _SNAPSHOT_LIST.validate_json(store.get("held")) if is_first_node else [])

    def post(self, outcome: AttemptOutcome) -> AttemptOutcome:
        """Proposes the attempt's outcome, and returns the one that counts: the first that any launcher has posted."""
        first = self._meeting_store.compare_set("outcome", "", outcome.model_dump_json())
        return AttemptOutcome.model_validate_json(first)

    def outcome(self) -> AttemptOutcome | None:
        return _read_outcome(self._meeting_store, "outcome")

    def is_anybody_waiting(self) -> bool:
        """Whether a new node wants to join."""
        return self._rendezvous is not None and self._rendezvous.num_nodes_waiting() > 0

    def send_heartbeat(self, name: str) -> None:
        """Counts a heartbeat of this launcher. It has a connection of its own, so another thread may call it."""
        self._heartbeat_store.add(f"heartbeats/{name}", 1)

    def heartbeats_of(self, name: str) -> int:
        return self._store.add(f"heartbeats/{name}", 0)

    def close(self, ending: AttemptOutcome) -> None:
        """Announces the job's end. The store's host stays until the others have heard of it."""
        assert self._round
        deadline = time.monotonic() + self._node_timeout
        has_newcomers = self.is_anybody_waiting()
        if self._rendezvous:
            self._rendezvous.shutdown()
        else:
            self._store.compare_set("ending", "", ending.model_dump_json())
        self._round.store.add("left", 1)
        if not self.hosts_store:
            return
        while self._round.store.add("left", 0) < self._round.size and time.monotonic() < deadline:
            time.sleep(self.poll_seconds)
        if has_newcomers:  # so that they see that the rendezvous is closed, and not that the store is lost
            time.sleep(self._meeting_timeout)


def _read_outcome(store: dist.Store, key: str) -> AttemptOutcome | None:
    return AttemptOutcome.model_validate_json(store.get(key)) if store.check([key]) else None


def _listener(nodes: Nodes, host: str, port: int) -> socket.socket | None:
    """Node 0 hosts the store. If the nodes have no numbers, the first to start on the host of that name does."""
    if nodes.node_rank:
        return None
    try:
        return network.listen(host, port)
    except OSError as error:
        if nodes.node_rank == 0 or not nodes.address:
            raise network.cannot_listen(host, port, error) from None
        return None


def _check_same_job(store: dist.Store, settings: Mapping[str, Any], address: str | None) -> None:
    """Refuses settings that differ from the first launcher's.

    Anybody who reaches the store can read it, so it gets no names and no text, only digests and numbers.
    """
    own = {_digest(key): value if isinstance(value, int | float) else _digest(value) for key, value in settings.items()}
    first = json.loads(store.compare_set("job", "", json.dumps(own)))
    for key, value in settings.items():
        if (theirs := first.get(_digest(key))) != own[_digest(key)]:
            setting = f"{key} = {shown(theirs)}" if isinstance(theirs, int | float) else f"another {key}"
            raise InputError(f"The job that meets at {address} has {setting}, but this launcher has {shown(value)}.")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:16]
