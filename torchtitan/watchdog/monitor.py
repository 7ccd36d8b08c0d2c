"""Names the rank that has frozen, died or fallen behind, and ends the job.

Each rank writes a heartbeat to the launcher's store and reads its neighbour's, so the cost does not grow with the job.
A rank that advances also moves a shared counter, which tells those that wait for it that the job is not stuck.
A rank that suspects trouble investigates: it reads all heartbeats, and posts a verdict. Every rank that reads the
verdict dumps its stacks, and exits. A rank that needs the job to start again with other settings says so in the same
way, since the others may be waiting for it in a collective.
"""

import contextlib
import dataclasses
import faulthandler
import json
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import psutil
import torch.distributed as dist

from torchtitan.config.schema import Config
from torchtitan.errors import RunError, StartAgain
from torchtitan.log import logger
from torchtitan.progress import set_task
from torchtitan.redaction import without_secrets
from torchtitan.runtime.attempt_record import fatal_error, fatal_status, mark_progress, report_to_launcher
from torchtitan.runtime.compat import clone_store
from torchtitan.runtime.processes import kill_tree
from torchtitan.runtime.world import World
from torchtitan.storage.lease import is_running
from torchtitan.watchdog import compat
from torchtitan.watchdog.flight_recorder import leave_flight_record
from torchtitan.watchdog.heartbeat import Heartbeat, HeartbeatSampler
from torchtitan.watchdog.stragglers import Stragglers
from torchtitan.watchdog.verdict import Verdict, blame_absent, blame_laggards

# A back end's own timeout is this much longer, so that the watchdog speaks first.
HEAD_START_SECONDS = 30
_SAMPLE_SECONDS, _SAMPLE_SECONDS_ALONE = 0.04, 0.25
_INVESTIGATORS = 4  # ranks that may investigate at a time, since each reads every rank's heartbeat
_INVESTIGATION_BEATS = 8  # an investigation lasts this many heartbeats
_DUMP_SECONDS = 5
_FAILURE_SECONDS = 10  # all ranks may be leaving with the same error
_BROKEN_COLLECTIVE = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out|Broken pipe")

# Starts this rank again with the error's changes. It is called from the watchdog's thread. If it returns, the rank
# exits, for a launcher that will start another.
Restart = Callable[[StartAgain], None]


class Watchdog:
    def __init__(
        self, world: World, config: Config, dump: Path, phase: Callable[[], str], restart: Restart | None = None
    ) -> None:
        self._world, self._comm, self._dump, self._restart = world, config.comm, dump, restart
        self._what_ends = "this attempt" if config.fault_tolerance.enable else "the job"
        # A job that keeps snapshots marks its steps itself, with the time that it has spent.
        self._marks_steps = world.place.local_rank == 0 and not config.fault_tolerance.enable
        self._idle_timeout = max(config.comm.init_timeout_seconds, config.comm.train_timeout_seconds)
        self._sampler = HeartbeatSampler(world.rank, world.device, phase, window=max(1.0, self._idle_timeout / 10))
        self._shared_advance_at = 0.0  # the time of the last progress of which this rank has told the others
        self._progress, self._progress_seen = 0, 0.0  # the shared counter, and when it last moved
        self._threads = [
            threading.Thread(target=run, name="watchdog", daemon=True) for run in (self._sample, self._listen)
        ]
        self._stragglers = Stragglers(config.parallelism.pipeline_parallel_degree)
        self._interval = max(0.25, world.size / 1000)
        self._stopped, self._store_answered_at = threading.Event(), 0.0
        self._broken_collective: str | None = None  # the traceback of a collective that failed on this rank
        self._investigated = threading.Event()  # releases a rank that holds an error back, if no verdict has ended it
        place = world.place
        self._local_ranks = range(place.rank - place.local_rank, place.rank - place.local_rank + place.local_ranks)
        # Only a rank of the same node can tell a dead process from a frozen one.
        neighbours = {(world.rank + 1) % world.size, self._local_ranks[(place.local_rank + 1) % place.local_ranks]}
        # Each one's last heartbeat count, and when that changed.
        self._neighbours = dict.fromkeys(neighbours - {world.rank}, (0, 0.0))

    def begin_step(self, step: int) -> None:
        self._sampler.begin_step(step)
        if self._marks_steps:
            mark_progress(step, {})

    @contextlib.contextmanager
    def watching(self) -> Iterator["Watchdog"]:
        """Watches the ranks for as long as the block runs. All ranks enter it together."""
        set_task("")
        store = clone_store(self._world.store)
        self._store = dist.PrefixStore(f"watchdog-{store.add(f'watchdogs/{self._world.rank}', 1)}", store)
        self._send()
        for thread in self._threads:
            thread.start()
        failure, status = None, 0
        try:
            with compat.traced_waits(), self.diagnosing_collective_errors():
                self._world.barrier()
                yield self
                set_task("finishing")
                self._world.barrier()  # rank 0 may still be uploading its metrics
        except BaseException as error:
            if isinstance(error, StartAgain) and self._restart:
                request = json.dumps({"start again": {"reason": error.reason, "changes": error.changes}})
                self._store.compare_set("verdict", "", request)
                self._investigated.wait()
            failure = str(error) if isinstance(error, RunError) else without_secrets(repr(error))
            if isinstance(error, RunError) and (status := fatal_status(error)):
                report_to_launcher(error)  # now, since another rank's exit may end this one
            raise
        finally:
            self._stopped.set()
            for thread in self._threads:
                thread.join(self._timeout)
            with contextlib.suppress(RuntimeError):
                self._store.set(str(self._world.rank), self._last_beat(failure, status).encode())

    @contextlib.contextmanager
    def diagnosing_collective_errors(self) -> Iterator[None]:
        """Turns a broken collective into a verdict, before any clean-up can wait for the rank that broke it."""
        try:
            yield
        except RuntimeError as error:
            if self._world.size > 1 and _BROKEN_COLLECTIVE.search(f"{error} {error.__cause__}"):
                self._broken_collective = without_secrets(traceback.format_exc())
                self._investigated.wait()
            raise

    @property
    def _timeout(self) -> int:
        return self._comm.init_timeout_seconds if self._sampler.starting else self._comm.train_timeout_seconds

    def _last_beat(self, failure: str | None, status: int) -> Heartbeat:
        beat = self._sampler.beat()
        return dataclasses.replace(beat, ended=True, failure=failure[:500] if failure else None, fatal_status=status)

    def _sample(self) -> None:
        """Samples the training thread. It touches no store, and so can end the rank if the store hangs."""
        while not self._stopped.wait(_SAMPLE_SECONDS if self._world.size > 1 else _SAMPLE_SECONDS_ALONE):
            self._sampler.sample([thread.ident for thread in self._threads])
            silence = self._sampler.clock - self._store_answered_at
            if silence > self._timeout + _INVESTIGATION_BEATS * self._interval + _DUMP_SECONDS:
                host = os.environ.get("MASTER_ADDR", "localhost")
                own = f"rank {self._world.rank} is {self._sampler.beat().whereabouts}"
                message = f"The first node, {host}, stopped responding; {own}."
                logger.error(message)
                self._leave_evidence(self._evidence_folder())
                _exit(message)

    def _listen(self) -> None:
        while not self._stopped.wait(self._interval):
            try:
                self._exchange()
            except RuntimeError:  # the store is gone
                self._investigated.set()

    def _exchange(self) -> None:
        """Sends one heartbeat, and acts on a verdict, on a suspicion or on a straggler."""
        own = self._send()
        if self._store.check(["verdict"]):
            self._end()
        broken = self._broken_collective is not None and not self._investigated.is_set()
        suspicious = self._idle_for() > self._idle_timeout or broken or self._sampler.stalled_for > self._timeout
        if (lost := self._lost_neighbours()) or (suspicious and self._may_investigate()):
            if verdict := self._investigate(lost):
                self._post(verdict)
                self._end()
            if broken:
                self._investigated.set()
        elif self._world.rank == 0 and self._world.size > 1 and self._stragglers.due(own):
            for report in self._stragglers.judge(self._read_all()):
                logger.error(f"warning: {report}")  # at this level it shows whatever LOG_RANK says

    def _idle_for(self) -> float:
        """Shares this rank's progress, and returns the seconds since any rank last advanced."""
        advanced_at = self._sampler.advanced_at
        has_advanced = advanced_at > self._shared_advance_at
        self._shared_advance_at = advanced_at
        if (count := self._store.add("progress", 1 if has_advanced else 0)) != self._progress:
            self._progress, self._progress_seen = count, self._sampler.clock
        return self._sampler.clock - self._progress_seen

    def _may_investigate(self) -> bool:
        turn = int(time.time() / (_INVESTIGATION_BEATS * self._interval))
        return self._store.add(f"investigators/{turn}", 1) <= _INVESTIGATORS

    def _send(self) -> Heartbeat:
        beat = self._sampler.beat()
        waiting = beat.waiting or self._broken_collective is not None
        self._store.set(str(beat.rank), dataclasses.replace(beat, waiting=waiting).encode())
        return beat

    def _read(self, rank: int) -> Heartbeat:
        return Heartbeat.decode(self._store.get(str(rank)))

    def _read_all(self) -> list[Heartbeat]:
        return [
            Heartbeat.decode(text) for text in self._store.multi_get([str(rank) for rank in range(self._world.size)])
        ]

    def _lost_neighbours(self) -> list[int]:
        lost = []
        for rank, (count, since) in self._neighbours.items():
            beat, now = self._read(rank), self._sampler.clock
            if beat.count != count:
                self._neighbours[rank] = beat.count, now
            elif self._is_lost(beat, silence=now - since):
                lost.append(rank)
        self._store_answered_at = self._sampler.clock
        return lost

    def _is_lost(self, beat: Heartbeat, silence: float) -> bool:
        if beat.failure:
            return silence > _FAILURE_SECONDS
        return not beat.ended and (silence > self._timeout or self._is_dead(beat))

    def _is_dead(self, beat: Heartbeat) -> bool:
        return beat.rank in self._local_ranks and not is_running(beat.pid)

    def _investigate(self, lost: list[int]) -> Verdict | None:
        """Watches all ranks' heartbeats for a while. Returns None if nobody can be blamed yet."""
        before = beats = self._read_all()
        for _ in range(_INVESTIGATION_BEATS):
            failed = [beat for beat in beats if beat.failure]
            dead = [beat for beat in beats if not beat.ended and self._is_dead(beat)]
            if failed or dead:
                return blame_absent(failed, dead, [])
            if self._stopped.wait(self._interval):
                return None
            self._send()
            idle = self._idle_for()
            if self._store.check(["verdict"]):
                self._end()
            beats = self._read_all()
        self._store_answered_at = self._sampler.clock
        silent = [new for old, new in zip(before, beats, strict=True) if old.count == new.count and not new.ended]
        # With no broken collective, only the neighbour that has timed a rank's silence may blame it.
        if silent:
            overdue = self._broken_collective or any(beat.rank in lost for beat in silent)
            return blame_absent([], [], silent) if overdue else None
        waited = min(self._sampler.stalled_for, *(beat.timed_for for beat in beats))
        if waited > self._timeout or "Timed out" in (self._broken_collective or ""):
            return blame_laggards(beats, max(waited, self._timeout))
        return blame_laggards(beats, idle) if idle > self._idle_timeout else None

    def _evidence_folder(self) -> Path:
        return self._dump / "stacks" / datetime.now().strftime("%Y%m%d-%H%M%S")

    def _post(self, verdict: Verdict) -> None:
        """Proposes a verdict. The first one wins, and the rank that posted it logs it."""
        folder = self._evidence_folder()
        text = json.dumps({"verdict": verdict._asdict(), "folder": folder.name, "author": self._world.rank})
        if self._store.compare_set("verdict", "", text) == text.encode():
            logger.error(
                f"{verdict.message}\nEnding {self._what_ends}. The other ranks leave their stacks in {folder}."
            )

    def _end(self) -> NoReturn:
        """Acts on the verdict that has been posted, and ends this rank."""
        posted = json.loads(self._store.get("verdict"))
        if "start again" in posted:
            self._start_again(StartAgain(**posted["start again"]))
        message, absent, status = Verdict(**posted["verdict"])
        try:
            # With its status, so that no node's launcher starts the job again if a restart cannot help.
            report_to_launcher(fatal_error(status, message) if status else RunError(message))
            self._leave_evidence(self._dump / "stacks" / posted["folder"])
            frozen = [self._read(rank) for rank in absent if rank in self._local_ranks]
            # A launcher may end every rank as soon as one exits.
            self._wait_for_ranks(self._world.size - len(absent), _DUMP_SECONDS)
            for beat in frozen:  # it would ignore the launcher's SIGTERM
                if not beat.ended:
                    kill_tree(beat.pid)
        finally:
            _exit(message)

    def _start_again(self, error: StartAgain) -> NoReturn:
        assert self._restart
        logger.warning(error.announcement)
        # A rank that saw another leave before it knew why would report a failure. The store may be rank 0's own.
        with contextlib.suppress(RuntimeError):
            self._wait_for_ranks(self._world.size, self._comm.train_timeout_seconds)
        try:
            self._restart(error)
        finally:
            _exit(error.reason)

    def _wait_for_ranks(self, count: int, seconds: float) -> None:
        """Waits until that many ranks are ready to leave."""
        self._store.add("leaving", 1)
        deadline = time.monotonic() + seconds
        while self._store.add("leaving", 0) < count and time.monotonic() < deadline:
            time.sleep(self._interval / 5)

    def _leave_evidence(self, folder: Path) -> None:
        beat = self._sampler.beat()
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            with (folder / f"rank_{beat.rank}.txt").open("w", errors="backslashreplace") as file:
                print(f"rank {beat.rank}, {beat.whereabouts}\n\n{self._broken_collective or ''}", file=file, flush=True)
                faulthandler.dump_traceback(file, all_threads=True)
        leave_flight_record(self._comm, self._world, self._dump, folder, _DUMP_SECONDS)


def _exit(message: str) -> NoReturn:
    """Ends the process from any thread and with no clean-up, since the training thread may never return."""
    try:
        report_to_launcher(RunError(message))
        sys.stdout.flush()
        for child in psutil.Process().children():
            kill_tree(child.pid)
    finally:
        os._exit(RunError.status)
