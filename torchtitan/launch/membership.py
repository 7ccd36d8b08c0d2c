"""The launchers of a job, as torchrun's rendezvous finds them, and what they tell each other through its store."""

import hashlib
import json
import logging
import math
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from pydantic import TypeAdapter
from torch.distributed.elastic.rendezvous import RendezvousInfo
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from torchtitan.checkpoint.snapshots.folder import CompleteSnapshot
from torchtitan.errors import InputError, shown
from torchtitan.launch.assignment import NodeStatus, RankAssignment
from torchtitan.launch.nodes import ElasticNodes
from torchtitan.launch.restarts import AttemptOutcome
from torchtitan.runtime import network
from torchtitan.runtime.machine import check_room_for_store
from torchtitan.watchdog.compat import clone_store, lend_store

_ANY_NUMBER = 2**30  # a spare is a member too, so that it can take a lost node's place at once
_POLLS_PER_SECOND = 500  # of the whole job
_NOBODY = "null"
_HELD = TypeAdapter(list[CompleteSnapshot])


def _listener(nodes: ElasticNodes, host: str, port: int) -> socket.socket | None:
    """Node 0 hosts the store. If the nodes have no numbers, the first to start on the host of that name does."""
    if nodes.index:
        return None
    try:
        return network.listen(host, port)
    except OSError as error:
        if nodes.index == 0 or not nodes.address:
            raise network.cannot_listen(host, port, error) from None
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:16]


def _check_same_job(store: dist.Store, job: Mapping[str, Any], address: str | None) -> None:
    """Anybody who reaches the store can read it, so it gets no names and no text, only digests and numbers."""
    own = {_digest(name): value if isinstance(value, int | float) else _digest(value) for name, value in job.items()}
    first = json.loads(store.compare_set("job", "", json.dumps(own)))
    for name, value in job.items():
        if (theirs := first.get(_digest(name))) != own[_digest(name)]:
            setting = f"{name} = {shown(theirs)}" if isinstance(theirs, int | float) else f"another {name}"
            raise InputError(f"The job that meets at {address} has {setting}, but this launcher has {shown(value)}.")


class Membership:
    def __init__(self, nodes: ElasticNodes, job: Mapping[str, Any], node_timeout: float, start_timeout: float) -> None:
        """`job` has the settings that must be the same on all of its nodes."""
        logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
        host, self.port = network.split_endpoint(nodes.address or f"{network.LOOPBACK}:0")
        self.host, self._node_timeout = network.rendezvous_host(host), node_timeout
        listener = _listener(nodes, self.host, self.port)
        self.hosts = listener is not None
        if listener:
            check_room_for_store(nodes.most * (nodes.ranks_each + 1))
            network.note_if_unreachable(self.host)
            store = network.serve_store(listener, start_timeout)
            self.port = store.port
        else:
            store = network.connect_store(self.host, self.port, start_timeout)

        variables = ("RDZV_ID", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
        self.run = "-".join(["torchtitan", *(os.environ.get(name, "") for name in variables)])
        # A round costs torchrun's rendezvous a write of all nodes' names for each node.
        self._patience = 2 + nodes.most / 50
        beat = math.ceil(node_timeout / 5)
        self._handler = DynamicRendezvousHandler.from_backend(
            self.run,
            store,
            C10dRendezvousBackend(store, self.run),
            min_nodes=1,  # too few nodes still meet, to save
            max_nodes=_ANY_NUMBER if nodes.address else 1,
            local_addr=socket.gethostname(),
            timeout=RendezvousTimeout(timedelta(days=365), timedelta(seconds=self._patience)),
            keep_alive_interval=beat,
            keep_alive_max_attempt=max(3, math.ceil(node_timeout / beat)),
        )
        lend_store(self._handler, store)
        self._shared, self._beats = (dist.PrefixStore(self.run, each) for each in (store, clone_store(store)))
        if self._handler.is_closed():
            raise InputError(f"The job that met at {nodes.address} has ended. Set another RDZV_ID for a new one.")
        _check_same_job(self._shared, job, nodes.address)
        self._round: RendezvousInfo | None = None
        self._turns, self._turn = 0, self._shared

    @property
    def pause(self) -> float:
        """Seconds between two looks at the store."""
        size = self._round.world_size if self._round else 1
        return max(0.05, size / _POLLS_PER_SECOND) if size > 1 else 0.25

    def meet(
        self,
        card: NodeStatus,
        anew: bool,
        decide: Callable[[Sequence[NodeStatus]], tuple[RankAssignment, list[CompleteSnapshot]]],
    ) -> tuple[RankAssignment, list[CompleteSnapshot]]:
        """A round of the rendezvous takes seconds, so it is skipped if all members answer. Place 0 gets the `Held`."""
        while True:
            if anew or not self._round:
                self._round, self._turns = self._handler.next_rendezvous(), 0
            self._turns += 1
            turn = self._turn = dist.PrefixStore(f"turn-{self._turns}", self._round.store)
            turn.set(f"card-{self._round.rank}", card.model_dump_json())
            size, deadline = self._round.world_size, time.monotonic() + self._patience * (2 if anew else 1)
            if turn.add("cards", 1) == size:
                texts = turn.multi_get([f"card-{rank}" for rank in range(size)])
                roster, held = decide([NodeStatus.model_validate_json(text) for text in texts])
                turn.set("held", _HELD.dump_json(held).decode())
                turn.compare_set("roster", "", roster.model_dump_json())
            while not turn.check(["roster"]) and time.monotonic() < deadline:
                time.sleep(self.pause / 5)
            if (text := turn.compare_set("roster", "", _NOBODY)) != _NOBODY.encode():
                roster = RankAssignment.model_validate_json(text)
                return roster, _HELD.validate_json(turn.get("held")) if roster.names[0] == card.name else []
            anew = True

    def post(self, outcome: AttemptOutcome) -> AttemptOutcome:
        """The first that any launcher posts is the attempt's."""
        return AttemptOutcome.model_validate_json(self._turn.compare_set("outcome", "", outcome.model_dump_json()))

    def outcome(self) -> AttemptOutcome | None:
        return AttemptOutcome.model_validate_json(self._turn.get("outcome")) if self._turn.check(["outcome"]) else None

    def is_anybody_waiting(self) -> bool:
        return self._handler.num_nodes_waiting() > 0

    def beat(self, name: str) -> None:
        """On a connection of its own, for another thread."""
        self._beats.add(f"beats/{name}", 1)

    def beats_of(self, name: str) -> int:
        return self._shared.add(f"beats/{name}", 0)

    def close(self) -> None:
        """At the job's end. The store's host stays until the others have heard of it."""
        assert self._round
        deadline = time.monotonic() + self._node_timeout
        newcomers = self.is_anybody_waiting()
        self._handler.shutdown()
        self._turn.add("left", 1)
        while self.hosts and self._turn.add("left", 0) < self._round.world_size and time.monotonic() < deadline:
            time.sleep(self.pause)
        if self.hosts and newcomers:
            time.sleep(self._patience)
