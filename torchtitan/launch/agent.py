"""The launcher's loop: it meets the other nodes, runs its ranks until the attempt is over, and meets them again."""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from types import FrameType
from typing import Any

import psutil
from torch.distributed import DistError
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError

from torchtitan.checkpoint.snapshots.folder import Address, NodeFolder
from torchtitan.checkpoint.snapshots.server import serving
from torchtitan.config.keys import flatten
from torchtitan.config.public import public_config
from torchtitan.errors import RunError
from torchtitan.launch.assignment import Meeting, NodeStatus, RankAssignment, assign_ranks
from torchtitan.launch.attempt import REGROUP, Attempt, SnapshotAttempt
from torchtitan.launch.membership import Membership
from torchtitan.launch.plan import LaunchPlan
from torchtitan.launch.ranks import RankProcesses, wait_for_fork_server
from torchtitan.launch.restarts import AttemptOutcome, RestartHistory
from torchtitan.runtime.attempt_record import AttemptRecord
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.environment import CACHE_FOLDER, LAUNCH_ID, LAUNCHER, RESTART_COUNT, RankInfo
from torchtitan.runtime.network import own_address
from torchtitan.runtime.processes import INTERRUPTED, PRESSES_TO_QUIT, handled_stop_signals, kill_tree
from torchtitan.storage.errors import reported_as
from torchtitan.storage.lease import is_running

_HEARTBEAT_SECONDS = 0.5
_EXIT_GRACE_SECONDS = 30  # for ranks to explain a failure before they are killed, as under torchrun
_SIGNAL_AGAIN_SECONDS = 1
_FROZEN_GRACE_SECONDS = 15  # the watchdog, which can say more about a frozen rank, goes first
_PER_NODE_KEYS = ("job.config_file", "data.cache_dir", "data.download_cache_gb", "fault_tolerance.snapshot_folder")
_NODE_JOINED = AttemptOutcome(kind="regroup", cause="a node joined.", nodes_changed=True)


def run_agent(
    plan: LaunchPlan, run_attempt: Callable[[Any], None], record: AttemptRecord, snapshots: NodeFolder | None
) -> None:
    """Returns if the job has finished, or has stopped on request. `snapshots` is None if the job keeps none."""
    members = _join(plan)
    with serving(snapshots, own_address(members.host)) if snapshots else contextlib.nullcontext() as server:
        agent = _Agent(plan, run_attempt, members, record, snapshots, server)
        try:
            ending = agent.run()
        except RendezvousClosedError:
            _say("The job ended before this node could join it.")
            return
        except (DistError, RendezvousError):
            raise agent.error_for_lost_store() from None
    if ending.status >= 128:  # it stands for a signal, and needs no message
        raise SystemExit(ending.status)
    if ending.status:
        raise ending.error()


def _join(plan: LaunchPlan) -> Membership:
    nodes, config = plan.nodes, plan.config
    settings: dict[str, Any] = {"--nodes": f"{nodes.min_nodes}:{nodes.max_nodes}", "--ranks": nodes.ranks_per_node}
    if plan.keeps_snapshots:  # rank 0, whose settings count, may then move to any node
        settings["--max-restarts"] = nodes.max_restarts
        settings |= {key: value for key, value in flatten(public_config(config)).items() if key not in _PER_NODE_KEYS}
    fixed = not (plan.keeps_snapshots and nodes.address)
    try:
        return Membership(nodes, settings, config.fault_tolerance.node_timeout, config.comm.init_timeout_seconds, fixed)
    except (DistError, RendezvousError) as error:
        raise RunError(f"Cannot meet the other nodes at {nodes.address}: {str(error).splitlines()[0]}") from None


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


class _Agent:
    def __init__(
        self,
        plan: LaunchPlan,
        run_attempt: Callable[[Any], None],
        members: Membership,
        record: AttemptRecord,
        snapshots: NodeFolder | None,
        snapshot_server: Address | None,
    ) -> None:
        self._plan, self._run_attempt, self._members = plan, run_attempt, members
        self._record, self._snapshots = record, snapshots
        self._comm, self._fault_tolerance = plan.config.comm, plan.config.fault_tolerance
        self._status = NodeStatus(
            # Containers may share both a host name and a process id.
            name=f"{socket.gethostname()} (launcher {os.getpid()}, id {secrets.token_hex(4)})",
            hosts_store=members.hosts_store,
            snapshot_server=snapshot_server,
            node_rank=plan.nodes.node_rank,
            history=RestartHistory(),
        )
        self._ranks = RankProcesses()
        self._stop_signals: list[int] = []  # all that this launcher has received
        self._too_few_since: float | None = None  # when the job began to lack nodes, if it does

    def run(self) -> AttemptOutcome:
        """Makes attempts until the job ends, and returns how it ends."""
        wait_for_fork_server()  # so that a node which joins holds the others up no longer than it must
        for number in handled_stop_signals():
            signal.signal(number, self._on_stop_signal)
        for watch in (self._kill_frozen_processes, self._send_heartbeats):
            threading.Thread(target=watch, daemon=True).start()
        outcome = _NODE_JOINED  # this forces the first round of the rendezvous
        while outcome.kind != "end":
            if not self._snapshots:
                self._forget_last_attempt()
            meeting = self._members.meet(
                self._status, outcome.nodes_changed, lambda nodes: assign_ranks(nodes, self._plan.training_nodes)
            )
            if isinstance(meeting, AttemptOutcome):  # another node has ended the job
                outcome = meeting
                break
            outcome = self._attempt(meeting)
        with contextlib.suppress(DistError, RendezvousError):
            self._members.close(outcome)
        return outcome

    def _attempt(self, meeting: Meeting) -> AttemptOutcome:
        self._accept(meeting.assignment)
        ending = meeting.assignment.history.final_outcome(self._plan.nodes.max_restarts)
        trains = meeting.assignment.training_nodes > 0 and not ending
        try:
            self._start_ranks(meeting, trains)
            if ending:
                self._wait_for_snapshot_save()
                return ending
            outcome = self._watch(meeting.assignment) if trains else self._wait_for_nodes(meeting.assignment)
            self._let_ranks_exit(outcome)
            if outcome.kind == "end" and not outcome.status:
                outcome = self._check_clean_exit(outcome)
        finally:
            killed = self._ranks.kill(self._comm.train_timeout_seconds)
        if not killed:  # an elastic job goes on without this node
            raise RunError(f"A rank on node {self._status.name} cannot be killed, so the node leaves the job.")
        self._status.progress = self._record.progress()
        if not self._snapshots:
            return self._apply_restart_policy_locally(outcome)
        if outcome.corruption:
            self._snapshots.remove_after(outcome.corruption.passed)
        self._status.outcome, self._status.snapshots = outcome, list(self._snapshots.snapshots().items())
        return outcome

    # The start of an attempt.

    def _forget_last_attempt(self) -> None:
        """Clears the record of a job without snapshots. It has nothing to save now, so a signal ends the launcher."""
        with reported_as(RunError, f"Cannot write to {self._record.folder}", "Set another TMPDIR.", catching=OSError):
            self._record.clear()
        if self._stop_signals:
            raise SystemExit(128 + self._stop_signals[-1])

    def _accept(self, assignment: RankAssignment) -> None:
        history, before = assignment.history, self._status.history
        if self._snapshots:
            self._snapshots.tidy()
            if history.job != before.job:  # what this node holds belongs to another job
                self._snapshots.keep_only(None)
                self._snapshots.key.unlink(missing_ok=True)
        elif history.failures > before.failures and not history.final_outcome(self._plan.nodes.max_restarts):
            restarts = f"{history.failures} of {self._plan.nodes.max_restarts}"
            print(f"Restart {restarts}, after: {history.causes[-1]}", flush=True)
        self._status.history, self._status.progress = history, None
        self._status.node_rank = assignment.names.index(self._status.name)

    def _start_ranks(self, meeting: Meeting, trains: bool) -> None:
        """Forks this node's ranks. If the job cannot train but has a snapshot, one rank on each node saves that."""
        assignment, history = meeting.assignment, meeting.assignment.history
        node_rank, present = assignment.names.index(self._status.name), len(assignment.names)
        if trains:
            nodes, ranks_per_node = assignment.training_nodes, self._plan.nodes.ranks_per_node
        else:
            can_save = assignment.has_snapshot and self._plan.config.checkpoint.saves
            nodes = present if can_save else 0
            ranks_per_node = 1
        self._ranks = RankProcesses()
        if node_rank >= nodes:
            if self._status.name in history.excluded:
                # If it exited, the job might lose its store, and a scheduler might start the launcher again.
                _say("This node has failed an audit, so it trains no more in this job. Have it checked.")
            elif trains:
                _say(f"This node is a spare: {nodes} of the {present} nodes train.")
            return
        # A count above 0 makes the ranks resume from the job's newest state, and not from `checkpoint.load_step`. A job
        # that has trained must do so even if all that has happened is that a node joined.
        restarts = max(history.failures, 1) if self._snapshots and history.progress else history.failures
        variables = {
            "GROUP_RANK": str(node_rank),
            "MASTER_ADDR": self._members.host,
            "MASTER_PORT": str(self._members.port),
            LAUNCH_ID: history.job,
            RESTART_COUNT: str(restarts),
            LAUNCHER: str(self._record.folder),  # the fork server may have been started for an earlier job
        }
        if self._snapshots:
            variables[CACHE_FOLDER] = str(self._snapshots.cache)
        attempt = self._describe_attempt(meeting, trains)
        for local_rank in range(ranks_per_node):
            place = RankInfo(
                node_rank * ranks_per_node + local_rank, nodes * ranks_per_node, local_rank, ranks_per_node
            )
            self._ranks.fork(place.rank, variables | place.to_environment(), self._run_attempt, attempt)

    def _describe_attempt(self, meeting: Meeting, trains: bool) -> Attempt:
        assignment, plan = meeting.assignment, self._plan
        store = self._members.host, self._members.port
        if not self._snapshots:
            return Attempt(name=assignment.attempt, flags=plan.flags, store_address=store, history=assignment.history)
        return SnapshotAttempt(
            name=assignment.attempt,
            store_address=store,
            history=assignment.history,
            config=plan.configs[assignment.training_nodes] if trains else plan.configs[max(plan.configs)],
            folder=self._snapshots,
            launched=psutil.Process().create_time(),
            complete_snapshots=meeting.complete_snapshots,
            saves_only=not trains,
        )

    # While the ranks run.

    @property
    def _has_stepped(self) -> bool:
        """Whether this node's ranks have begun a step in this attempt."""
        return bool(self._record.read("progress"))

    def _watch(self, assignment: RankAssignment) -> AttemptOutcome:
        """Waits until this launcher or another finds that the attempt is over."""
        members, self._too_few_since = self._members, None
        neighbour = _NeighbourWatch(members, assignment, self._status.name)
        forwarded = 0
        while True:
            self._ranks.wait(members.poll_seconds)
            if outcome := self._outcome_of_exits():
                if outcome.corruption:
                    outcome.excluded = assignment.nodes_to_exclude(outcome.corruption, self._plan.nodes)
                return members.post(outcome)
            if outcome := members.outcome():
                return outcome
            if not self._snapshots:  # no node can be replaced or join, and the watchdog names one that is lost
                continue
            if neighbour.silent_seconds() > self._fault_tolerance.node_timeout:
                cause = f"node {neighbour.name} is lost."
                return members.post(AttemptOutcome(kind="failure", cause=cause, nodes_changed=True))
            if self._stop_signals and not self._ranks:  # a spare just leaves
                raise SystemExit(0)
            has_stepped = self._has_stepped
            if has_stepped and len(self._stop_signals) > forwarded:  # any earlier, and the snapshot would die unsaved
                self._ranks.send(self._stop_signals[forwarded])
                forwarded += 1
            if self._status.node_rank == 0 and members.is_anybody_waiting():
                if not has_stepped:
                    return members.post(_NODE_JOINED)
                self._record.write("regroup")

    def _outcome_of_exits(self) -> AttemptOutcome | None:
        """Returns None while this node's ranks give no reason to end the attempt."""
        statuses = self._ranks.statuses
        clean = (0, REGROUP) if self._snapshots else (0,)
        failed = {rank: status for rank, status in statuses.items() if status not in clean}
        if not failed:
            if not (statuses and self._ranks.have_ended):
                return None
            return _NODE_JOINED if REGROUP in statuses.values() else AttemptOutcome(kind="end")
        # A negative status is a signal, which is likelier to be the cause than another rank's error.
        rank, status = min(failed.items(), key=lambda item: item[1])
        if status == INTERRUPTED:  # the user would not wait for the save
            return AttemptOutcome(kind="end", status=INTERRUPTED)
        if not self._snapshots and -status in self._stop_signals:  # the rank was not yet listening, or no longer
            return AttemptOutcome(kind="end", status=128 - status)
        how = signal.Signals(-status).name if -status in set(signal.Signals) else f"status {status}"
        return AttemptOutcome.from_record(self._record, f"rank {rank} on node {socket.gethostname()} ended with {how}.")

    def _wait_for_snapshot_save(self) -> None:
        """Waits for the rank that saves this node's share of the snapshot, if there is one."""
        self._ranks.wait_for_all()
        if error := self._record.error():
            _say(f"warning: the snapshot was not saved: {error}")

    def _wait_for_nodes(self, assignment: RankAssignment) -> AttemptOutcome:
        members, limit = self._members, self._fault_tolerance.min_nodes_timeout_seconds
        count = f"{assignment.usable_nodes} of the {self._plan.nodes.min_nodes} nodes that it needs"
        self._too_few_since = self._too_few_since or time.monotonic()
        deadline = self._too_few_since + limit
        _say(f"The job has {count}. It waits {deadline - time.monotonic():.0f} s for more.")
        self._wait_for_snapshot_save()
        while not (outcome := members.outcome()):
            if self._stop_signals and self._status.name in assignment.history.excluded:
                raise SystemExit(0)
            if self._stop_signals:
                return members.post(AttemptOutcome(kind="end"))
            if members.is_anybody_waiting():
                return members.post(_NODE_JOINED)
            if time.monotonic() > deadline:
                cause = f"The job has had only {count} for fault_tolerance.min_nodes_timeout_seconds = {limit}."
                return members.post(AttemptOutcome(kind="end", cause=cause, status=RunError.status))
            time.sleep(members.poll_seconds)
        return outcome

    # The end of an attempt.

    def _let_ranks_exit(self, outcome: AttemptOutcome) -> None:
        """Gives the ranks the time that they need before they are killed."""
        has_failed = outcome.kind == "failure" or outcome.status != 0
        if self._snapshots and (has_failed or not self._has_stepped):
            return
        if has_failed:
            # SIGTERM kills a rank that is starting. A rank that trains only notes it, and its watchdog ends it. A rank
            # that has only just been forked still ignores it, so it is sent twice.
            for seconds in (_SIGNAL_AGAIN_SECONDS, _EXIT_GRACE_SECONDS):
                self._ranks.send(signal.SIGTERM)
                self._ranks.wait_for_all(seconds)
        elif outcome.kind == "end":  # another node was quicker, and an exit handler here may be uploading its files
            self._ranks.wait_for_all(max(self._comm.init_timeout_seconds, _EXIT_GRACE_SECONDS))
        else:  # the last rank to make way is still closing its files
            self._ranks.wait_for_all(self._fault_tolerance.node_timeout if self._snapshots else _EXIT_GRACE_SECONDS)

    def _check_clean_exit(self, finished: AttemptOutcome) -> AttemptOutcome:
        """Reports a rank of this node that has failed, or is still running, after the job has finished elsewhere."""
        if self._snapshots and not self._has_stepped:  # its ranks have been given no time
            return finished
        own = self._outcome_of_exits()
        if own and own.kind == "failure":
            cause = own.cause
        elif not self._ranks.have_ended:
            cause = f"rank {min(self._ranks.pids)} did not exit within comm.init_timeout_seconds, and was killed."
        else:
            return finished
        if self._snapshots:  # such a job outlives the failure of a rank
            _say(f"warning: the job has finished, but {cause}")
            return finished
        return AttemptOutcome(kind="end", cause=f"The job has finished, but {cause}", status=RunError.status)

    def _apply_restart_policy_locally(self, outcome: AttemptOutcome) -> AttemptOutcome:
        """Applies the restart policy at once. With no snapshot to save, a job that ends need not meet again first.

        That meeting would wait for a node that may be lost.
        """
        if outcome.kind == "failure" and not outcome.status:
            # By now the watchdog has said more than the first exit did.
            explained = AttemptOutcome.from_record(self._record, outcome.cause)
            outcome = explained.model_copy(update={"cannot_save": outcome.cannot_save or explained.cannot_save})
            if self._stop_signals:  # a job that was asked to stop is not started again
                outcome.status = outcome.status or RunError.status
        self._status.outcome = outcome
        history = self._status.history.after(outcome, self._status.progress)
        return history.final_outcome(self._plan.nodes.max_restarts) or outcome

    def error_for_lost_store(self) -> RunError:
        if not self._snapshots and (error := self._record.error()):
            return error
        address = self._plan.nodes.address or f"{self._members.host}:{self._members.port}"
        advice = ", to go on from its checkpoint" if self._plan.config.checkpoint.saves else ""
        return RunError(f"The rendezvous store at {address} is lost. Start the job again{advice}.")

    # The signal handler, and the two threads.

    def _on_stop_signal(self, number: int, frame: FrameType | None) -> None:
        """Quits at once if the job has nothing to save. Otherwise the ranks finish their step, save and exit."""
        self._stop_signals.append(number)
        if not self._snapshots:
            if not self._has_stepped:
                raise SystemExit(128 + number)
            self._ranks.send(number)
            return
        # `_watch` passes the signal on, once there are ranks that can save.
        has_trained = self._status.history.progress or self._status.progress or self._has_stepped
        is_spare = not self._ranks and self._status.history.attempts > 0 and self._too_few_since is None
        if not (has_trained or is_spare) or self._stop_signals.count(signal.SIGINT) >= PRESSES_TO_QUIT:
            raise SystemExit(128 + number)

    def _send_heartbeats(self) -> None:
        """Sends heartbeats, and ends the launcher if the store freezes, since the main thread may wait for it."""
        sender = BackgroundThread("heartbeats")
        while True:
            heartbeat = sender.submit(lambda: self._members.send_heartbeat(self._status.name))
            while not wait([heartbeat], self._comm.train_timeout_seconds).done:
                # Without snapshots the watchdog goes first, as after any failure.
                waits_for_watchdog = not self._snapshots and any(map(is_running, self._ranks.pids.values()))
                if not (waits_for_watchdog or self._members.hosts_store):
                    print(f"error: {self.error_for_lost_store()}", file=sys.stderr, flush=True)
                    self._ranks.send(signal.SIGKILL)
                    shutil.rmtree(self._record.folder, ignore_errors=True)
                    os._exit(RunError.status)
            if heartbeat.exception():  # the store has closed its connections, which the main thread notices too
                return
            time.sleep(_HEARTBEAT_SECONDS)

    def _kill_frozen_processes(self) -> None:
        """Kills what no watchdog would: a stopped rank that is alone on its node, and a rank's stopped child."""
        seconds_stopped: Counter[int] = Counter()
        while True:
            time.sleep(1)
            timeout = self._comm.train_timeout_seconds
            if not self._record.read("first step done"):
                timeout = max(timeout, self._comm.init_timeout_seconds)
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    is_stopped = process.status() == psutil.STATUS_STOPPED
                    seconds_stopped[process.pid] = seconds_stopped[process.pid] + 1 if is_stopped else 0
                    if seconds_stopped[process.pid] > timeout + _FROZEN_GRACE_SECONDS:
                        self._kill_frozen(process)

    def _kill_frozen(self, process: psutil.Process) -> None:
        ranks = {pid: rank for rank, pid in self._ranks.pids.items()}
        rank = next((ranks[each.pid] for each in (process, *process.parents()) if each.pid in ranks), "none")
        which = "process" if process.pid in ranks else "its helper, process"
        message = f"rank {rank} stopped responding on node {socket.gethostname()} ({which} {process.pid})."
        with contextlib.suppress(OSError):
            self._record.write_error(RunError(message))
        kill_tree(process.pid)


class _NeighbourWatch:
    """Watches the next training node's launcher. Each node watches one, so the cost does not grow with the job."""

    def __init__(self, members: Membership, assignment: RankAssignment, own_name: str) -> None:
        following = assignment.names.index(own_name) + 1
        self.name = assignment.names[following if following < assignment.training_nodes else 0]
        self._members, self._is_alone = members, self.name == own_name
        self._heartbeats, self._silent_polls = -1, 0

    def silent_seconds(self) -> float:
        """Call it once in each poll. It counts polls, so the time for which the whole job is suspended is left out."""
        if self._is_alone:
            return 0.0
        heartbeats = self._members.heartbeats_of(self.name)
        self._silent_polls = self._silent_polls + 1 if heartbeats == self._heartbeats else 0
        self._heartbeats = heartbeats
        return self._silent_polls * self._members.poll_seconds
