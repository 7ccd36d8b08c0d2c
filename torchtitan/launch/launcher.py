"""The launcher of a job that keeps no snapshots. It starts this node's ranks through torchrun."""

import contextlib
import logging
import os
import secrets
import signal
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from torchtitan.errors import RunError
from torchtitan.launch.restarts import AttemptOutcome, RestartHistory, failure_in, read_mark
from torchtitan.runtime import network
from torchtitan.runtime.attempt import AttemptRecord, end_frozen
from torchtitan.runtime.environment import LAUNCH_ID, LAUNCHER
from torchtitan.runtime.machine import check_room_for_store, raise_descriptor_limit, thread_count
from torchtitan.runtime.processes import INTERRUPTED, handled_stop_signals

_CONNECT_SECONDS = 10  # to a store that has answered before


@dataclass(frozen=True)
class Nodes:
    ranks_each: int
    count: int = 1
    index: int = 0
    address: str | None = None  # host:port of node 0
    max_restarts: int = 0


def launch(nodes: Nodes, flags: Sequence[str], timeout: int, start_timeout: int = 0) -> None:
    """A process may be frozen for `timeout` seconds; through the first step for `start_timeout`, if that is longer."""
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher import elastic_launch

    raise_descriptor_limit()
    host, port = network.split_endpoint(nodes.address or ":0")
    host = network.rendezvous_host(host) if nodes.count > 1 else network.LOOPBACK
    if nodes.index == 0:
        check_room_for_store(nodes.count * nodes.ranks_each)
        network.note_if_unreachable(host)
        try:
            store = network.serve_store(network.listen(host, port))
        except OSError as error:
            raise network.cannot_listen(host, port, error) from None
        port = store.port
    options = [f"--nnodes={nodes.count}", f"--nproc-per-node={nodes.ranks_each}", f"--node-rank={nodes.index}"]
    options += [f"--master-addr={f'[{host}]' if ':' in host else host}", f"--master-port={port}"]
    # torchrun kills the ranks 30 s after a signal that it handles. These we forward, so a save takes what it needs.
    options += [f"--max-restarts={nodes.max_restarts}", "--signals-to-handle=SIGQUIT"]
    arguments = torchrun.parse_args([*options, "--module", "torchtitan.train"])
    arguments.training_script_args = list(flags)

    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    os.environ["OMP_NUM_THREADS"] = str(thread_count(nodes.ranks_each))
    config, command, command_arguments = torchrun.config_from_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {LAUNCHER: folder, LAUNCH_ID: secrets.token_hex(8)}
        attempts = Attempts(AttemptRecord(Path(folder)), nodes.max_restarts, (host, port) if nodes.count > 1 else None)

        class BeforeEachStart(DefaultLogsSpecs):
            """torchrun restarts after any failure. This is the one public call that it makes before it does."""

            def reify(self, envs: dict[int, dict[str, str]]) -> Any:
                attempts.begin()
                return super().reify(envs)

        config.logs_specs = BeforeEachStart(log_dir=folder)
        for number in handled_stop_signals():
            signal.signal(number, attempts.forward)
        threading.Thread(target=end_frozen, args=(attempts.record, timeout, start_timeout), daemon=True).start()
        try:
            elastic_launch(config, command)(*command_arguments)
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            if attempts.stop_signal == -failure.exitcode:  # it came during start-up
                raise SystemExit(128 - failure.exitcode) from None
            if failure.exitcode == INTERRUPTED:  # the user would not wait for the save
                raise SystemExit(INTERRUPTED) from None
            how = failure.signal_name() if failure.exitcode < 0 else f"status {failure.exitcode}"
            ending = attempts.after_failure(f"Rank {rank} ended with {how}.")
            assert ending  # torchrun has used up the restarts
            raise ending.error() from None
        except SignalException as error:
            raise SystemExit(128 + error.sigval) from None
        except DistError as error:
            meeting_error = f"Cannot meet the other nodes at {nodes.address}: {str(error).splitlines()[0]}"
            raise attempts.record.error() or RunError(meeting_error) from None


class Attempts:
    """Applies the restart policy to the attempts that torchrun makes."""

    def __init__(self, record: AttemptRecord, max_restarts: int, store: tuple[str, int] | None = None) -> None:
        """Launchers on several nodes tell each other through `store` that the job has ended."""
        self.record, self._max_restarts, self._store = record, max_restarts, store
        self._ledger, self._has_begun = RestartHistory(), False
        self.stop_signal: int | None = None

    def begin(self) -> None:
        """Raises if the ranks should not start again."""
        if self._has_begun:
            if self.stop_signal:
                raise self.record.error() or SystemExit(128 + self.stop_signal)
            if ending := self._shared(self.after_failure("A rank failed.")):
                raise ending.error()
            failures, cause = self._ledger.failures, self._ledger.causes[-1]
            print(f"Restart {failures} of {self._max_restarts}, after: {cause}", flush=True)
        self._has_begun = True
        try:
            self.record.clear()
        except OSError as error:
            raise RunError(f"Cannot write to {self.record.folder}: {error.strerror}. Set another TMPDIR.") from None

    def after_failure(self, cause: str) -> AttemptOutcome | None:
        """Returns the job's ending, if it must end. `cause` is for ranks that have left no message."""
        self._ledger = self._ledger.after(failure_in(self.record, cause), read_mark(self.record))
        return self._ledger.ending(self._max_restarts)

    def _shared(self, ending: AttemptOutcome | None) -> AttemptOutcome | None:
        if not self._store:
            return ending
        with contextlib.suppress(RuntimeError):  # if the store is lost, the next attempt says so
            store = network.connect_store(*self._store, _CONNECT_SECONDS)
            if ending:
                store.set("ending", ending.model_dump_json())
            elif store.check(["ending"]):
                return AttemptOutcome.model_validate_json(store.get("ending"))
        return ending

    def forward(self, number: int, frame: FrameType | None) -> None:
        self.stop_signal = number
        ranks = psutil.Process().children()
        if not ranks:
            raise SystemExit(128 + number)
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
