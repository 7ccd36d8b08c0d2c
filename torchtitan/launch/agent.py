"""One node's launcher: meets the others, runs its ranks until the attempt is over, and meets them again."""

import contextlib
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

import psutil
from torch.distributed import DistError
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError

from torchtitan.checkpoint.snapshots.folder import CompleteSnapshot, NodeFolder
from torchtitan.checkpoint.snapshots.server import serving
from torchtitan.config.keys import flatten
from torchtitan.config.public import public_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError
from torchtitan.launch.assignment import NodeStatus, RankAssignment, assign_ranks
from torchtitan.launch.attempt import REGROUP, Attempt
from torchtitan.launch.fork_server import Program, Ranks
from torchtitan.launch.membership import Membership
from torchtitan.launch.nodes import ElasticNodes
from torchtitan.launch.restarts import AttemptOutcome, RestartHistory, failure_in, read_mark
from torchtitan.runtime.attempt import end_frozen
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.environment import LAUNCH_ID
from torchtitan.runtime.network import own_address
from torchtitan.runtime.processes import INTERRUPTED, PRESSES_TO_QUIT, handled_stop_signals

_BEAT_SECONDS = 0.5
_OF_A_NODE = ("job.config_file", "data.cache_dir", "data.download_cache_gb", "fault_tolerance.snapshot_folder")
_JOINED = AttemptOutcome(kind="regroup", cause="a node joined.", nodes_changed=True)


@dataclass(frozen=True)
class Work:
    config: Config
    program: Program
    fit: Callable[[int], tuple[int, Config]]  # how many of so many nodes train, and on which layout


def run_agent(nodes: ElasticNodes, work: Work, folder: NodeFolder) -> None:
    """Returns if the job has finished, or has stopped on request."""
    config = work.config
    job = {"--nodes": f"{nodes.least}:{nodes.most}", "--ranks": nodes.ranks_each, "--max-restarts": nodes.max_restarts}
    job |= {name: value for name, value in flatten(public_config(config)).items() if name not in _OF_A_NODE}
    try:
        members = Membership(nodes, job, config.fault_tolerance.node_timeout, config.comm.init_timeout_seconds)
    except (DistError, RendezvousError) as error:
        raise RunError(f"Cannot meet the other nodes at {nodes.address}: {str(error).splitlines()[0]}") from None
    with serving(folder, own_address(members.host)) as address:
        name = f"{socket.gethostname()} (launcher {os.getpid()})"
        card = NodeStatus(name=name, address=address, hosts=members.hosts, place=nodes.index, ledger=RestartHistory())
        try:
            _Agent(nodes, work, folder, members, card).run()
        except RendezvousClosedError:
            _say("The job ended before this node could join it.")
        except (DistError, RendezvousError):
            raise _store_is_lost(nodes) from None


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


def _store_is_lost(nodes: ElasticNodes) -> RunError:
    return RunError(
        f"The rendezvous store at {nodes.address} is lost. Start the job again, to go on from its checkpoint."
    )


class _Agent:
    def __init__(
        self, nodes: ElasticNodes, work: Work, folder: NodeFolder, members: Membership, card: NodeStatus
    ) -> None:
        self._nodes, self._work, self._folder, self._members, self._card = nodes, work, folder, members, card
        self._settings, self._comm = work.config.fault_tolerance, work.config.comm
        self._ranks = Ranks(work.program, {}, None)
        self._signals: list[int] = []
        self._short_since: float | None = None

    def run(self) -> None:
        self._work.program.wait_until_warm()  # so that a node which joins holds the others up no longer than it must
        for number in handled_stop_signals():
            signal.signal(number, self._note_signal)
        limits = self._comm.train_timeout_seconds, self._comm.init_timeout_seconds
        frozen = self._folder.record, *limits, lambda pid: self._ranks.rank_of(pid)
        threading.Thread(target=end_frozen, args=frozen, daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()
        outcome = _JOINED
        while outcome.kind != "end":
            roster, held = self._members.meet(
                self._card, outcome.nodes_changed, lambda cards: assign_ranks(cards, self._training)
            )
            outcome = self._attempt(roster, held)
        with contextlib.suppress(DistError, RendezvousError):
            self._members.close()
        if outcome.status > InputError.status:
            raise SystemExit(outcome.status)
        if outcome.status:
            raise outcome.error()

    @property
    def _has_stepped(self) -> bool:
        """Whether this node's ranks have begun a step in this attempt."""
        return bool(self._folder.record.read("progress"))

    def _training(self, present: int) -> int:
        return self._work.fit(present)[0] if present >= self._nodes.least else 0

    def _attempt(self, roster: RankAssignment, held: list[CompleteSnapshot]) -> AttemptOutcome:
        folder, place = self._folder, roster.names.index(self._card.name)
        folder.tidy()
        if roster.ledger.job != self._card.ledger.job:
            folder.keep_only(None)
            folder.key.unlink(missing_ok=True)
        self._card = self._card.model_copy(update={"ledger": roster.ledger, "place": place, "mark": None})
        if ending := roster.ledger.ending(self._nodes.max_restarts):
            roster = roster.model_copy(update={"training": 0})  # the snapshot would end with the job
        try:
            self._ranks = self._start_ranks(roster, held, place)
            if ending:
                self._wait_for_rescue()
                return ending
            outcome = self._watch(roster, place) if roster.training else self._wait_for_nodes(roster)
            # The last rank to end is still closing its files, on this node or another.
            deadline = time.monotonic() + self._settings.node_timeout * (
                outcome.kind != "failure" and not outcome.status
            )
            while len(self._ranks.wait(0.01)) < len(self._ranks) and time.monotonic() < deadline and self._has_stepped:
                pass
        finally:
            killed = self._ranks.kill(self._comm.train_timeout_seconds)
        if not killed:  # the others go on without this node
            raise RunError(f"A rank on node {self._card.name} cannot be killed, so the node leaves the job.")
        found = {"outcome": outcome, "mark": read_mark(folder.record), "snapshots": list(folder.snapshots().items())}
        self._card = self._card.model_copy(update=found)
        return outcome

    def _start_ranks(self, roster: RankAssignment, held: list[CompleteSnapshot], place: int) -> Ranks:
        saving = self._work.config.checkpoint
        if roster.training:
            nodes, each = roster.training, self._nodes.ranks_each
            if place >= nodes:
                _say(f"This node is a spare: {nodes} of the {len(roster.names)} nodes train.")
        else:
            nodes, each = len(roster.names) if roster.has_snapshot and saving.saves else 0, 1
        _, config = self._work.fit(roster.training or self._nodes.most)
        store, launched = (self._members.host, self._members.port), psutil.Process().create_time()
        attempt = Attempt(
            roster.attempt, config, self._folder, store, roster.ledger, held, launched, not roster.training
        )
        shared = {"WORLD_SIZE": nodes * each, "LOCAL_WORLD_SIZE": each, "GROUP_RANK": place, "MASTER_ADDR": store[0]}
        shared["TORCHELASTIC_RESTART_COUNT"] = roster.ledger.failures or int(bool(roster.ledger.mark))
        shared[LAUNCH_ID] = roster.ledger.job
        ranks = range(place * each, (place + 1) * each) if place < nodes else ()
        variables = {rank: shared | {"RANK": rank, "LOCAL_RANK": rank % each} for rank in ranks}
        as_text = {rank: {name: str(value) for name, value in own.items()} for rank, own in variables.items()}
        return Ranks(self._work.program, as_text, attempt)

    def _watch(self, roster: RankAssignment, place: int) -> AttemptOutcome:
        """Each node watches the next one's launcher, so the cost does not grow with the job."""
        members, self._short_since = self._members, None
        watched = roster.names[place + 1 if place + 1 < roster.training else 0]
        beats, silence, forwarded = -1, 0.0, 0
        while True:
            ended = self._ranks.wait(members.pause)
            if outcome := self._judge(ended):
                return members.post(outcome)
            if outcome := members.outcome():
                return outcome
            if watched != self._card.name:
                # Counted in polls, so that the time for which the whole job is suspended does not count.
                silence = silence + members.pause if beats == (beats := members.beats_of(watched)) else 0.0
                if silence > self._settings.node_timeout:
                    return members.post(
                        AttemptOutcome(kind="failure", cause=f"node {watched} is lost.", nodes_changed=True)
                    )
            is_under_way = self._has_stepped
            if self._signals and not self._ranks:
                raise SystemExit(0)
            if is_under_way and len(self._signals) > forwarded:  # any earlier, and the snapshot would die unsaved
                self._ranks.send(self._signals[forwarded])
                forwarded += 1
            if place == 0 and members.is_anybody_waiting():
                if not is_under_way:
                    return members.post(_JOINED)
                with self._folder.needing_room("a request to regroup"):
                    self._folder.regroup.touch()

    def _judge(self, ended: dict[int, int]) -> AttemptOutcome | None:
        failed = {rank: status for rank, status in ended.items() if status not in (0, REGROUP)}
        if not failed:
            if not ended or len(ended) < len(self._ranks):
                return None
            return _JOINED if REGROUP in ended.values() else AttemptOutcome(kind="end")
        rank, status = min(failed.items(), key=lambda item: item[1])  # a signal is the cause, and the rest follow
        if status == INTERRUPTED:
            return AttemptOutcome(kind="end", status=INTERRUPTED)
        how = signal.Signals(-status).name if -status in set(signal.Signals) else f"status {status}"
        return failure_in(self._folder.record, f"rank {rank} on node {socket.gethostname()} ended with {how}.")

    def _wait_for_rescue(self) -> None:
        """For the one rank that saves this node's share of the snapshot, if there is one to save."""
        while len(self._ranks.wait(self._members.pause)) < len(self._ranks):
            pass
        if error := self._folder.record.error():
            _say(f"warning: the snapshot was not saved: {error}")

    def _wait_for_nodes(self, roster: RankAssignment) -> AttemptOutcome:
        members, limit = self._members, self._settings.min_nodes_timeout_seconds
        count = f"{len(roster.names)} of the {self._nodes.least} nodes that it needs"
        self._short_since = self._short_since or time.monotonic()
        _say(f"The job has {count}. It waits {self._short_since + limit - time.monotonic():.0f} s for more.")
        self._wait_for_rescue()
        while not (outcome := members.outcome()):
            if self._signals:
                return members.post(AttemptOutcome(kind="end"))
            if members.is_anybody_waiting():
                return members.post(_JOINED)
            if time.monotonic() > self._short_since + limit:
                cause = f"The job has had only {count} for fault_tolerance.min_nodes_timeout_seconds = {limit}."
                return members.post(AttemptOutcome(kind="end", cause=cause, status=RunError.status))
            time.sleep(members.pause)
        return outcome

    def _note_signal(self, number: int, frame: FrameType | None) -> None:
        self._signals.append(number)
        has_trained = self._card.ledger.mark or self._card.mark or self._has_stepped
        is_spare = not self._ranks and self._card.ledger.attempts and self._short_since is None
        if not (has_trained or is_spare) or self._signals.count(signal.SIGINT) >= PRESSES_TO_QUIT:
            raise SystemExit(128 + number)

    def _beat(self) -> None:
        """A store whose node has frozen answers no call, and fails none. The main thread may be stuck in one."""
        thread = BackgroundThread("beats")
        while True:
            try:
                thread.submit(lambda: self._members.beat(self._card.name)).result(self._comm.train_timeout_seconds)
            except DistError:
                return
            except TimeoutError:
                print(f"error: {_store_is_lost(self._nodes)}", file=sys.stderr, flush=True)
                self._ranks.send(signal.SIGKILL)
                shutil.rmtree(self._folder.path, ignore_errors=True)
                os._exit(RunError.status)
            time.sleep(_BEAT_SECONDS)
