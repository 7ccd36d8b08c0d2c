"""One rank of a job: `torchrun … -m torchtitan.train [flags]`."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config, refuse_sweep
from torchtitan.errors import RunError, StartAgain
from torchtitan.log import start_logging
from torchtitan.planning.approximations import load_config_and_device
from torchtitan.planning.estimate import estimate
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.attempt_record import report_to_launcher, request_overrides
from torchtitan.runtime.console import ignore_stdout_errors
from torchtitan.runtime.environment import RankInfo, set_defaults
from torchtitan.runtime.machine import detect_device
from torchtitan.runtime.processes import exec_rank, finalize_forked_process, handled_stop_signals
from torchtitan.storage.locations import is_url

if TYPE_CHECKING:
    from torchtitan.launch.attempt import Attempt

_GRACE_SECONDS = 20


def main() -> None:
    set_defaults()
    ignore_stdout_errors()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the first step there is nothing to save, or to trace back
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(f"{__doc__}\nThe flags are --job.config_file FILE and --section.key value; see `torchtitan config show`.")
        return
    with _reporting_errors():
        refuse_sweep(sys.argv[1:])
        run_rank(sys.argv[1:])


def run_rank(flags: Sequence[str], checked: bool = False) -> None:
    """Runs a rank that our launcher did not start. `checked` says that the job is known to be runnable."""
    place = RankInfo.from_environment()
    start_logging(place.rank)
    config = load_config(flags, place.ranks, detect_device)
    if config.memory_estimation.enable:
        if place.rank == 0:
            print_estimate(flags, place.ranks)
        return
    # The check reads a checkpoint's state, and hundreds of ranks would all fetch it. They check again once rank 0 has.
    if not checked and not (place.local_rank and is_url(config.checkpoint.folder)):
        runnable_recipe(config, place.ranks)

    # They are imported only now, so that a typo is reported before torch has loaded.
    from torchtitan.runtime.world import join_world
    from torchtitan.training.run import train

    def restart(error: StartAgain) -> None:
        exec_rank([*flags, *_as_flags(error.changes)])

    with join_world(config.job.device, config.comm) as world:
        train(world, config, restart=restart)


def run_attempt(attempt: "Attempt") -> None:
    """Runs a rank that our launcher has just forked."""
    os.setsid()  # as under torchrun, a terminal's Ctrl-C comes only through the launcher
    for number in handled_stop_signals():  # the fork server ignores them
        signal.signal(number, signal.SIG_DFL)
    multiprocessing.set_start_method(None, force=True)  # a plugin's own workers start as in any other process
    with contextlib.suppress(OSError):  # multiprocessing has closed it, and pdb needs it
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
    ignore_stdout_errors()
    place = RankInfo.from_environment()
    with _reporting_errors(), _naming_exceptions(place.rank):
        start_logging(place.rank)
        _work_on(attempt, place)


def _work_on(attempt: "Attempt", place: RankInfo) -> None:
    from torchtitan.launch.attempt import REGROUP, SnapshotAttempt
    from torchtitan.runtime.world import join_world
    from torchtitan.training.rescue import save_snapshot
    from torchtitan.training.run import train

    if isinstance(attempt, SnapshotAttempt):
        config, with_snapshots = replace(attempt.config, attempt.history.overrides), attempt
    else:
        flags = [*attempt.flags, *_as_flags(attempt.history.overrides)]
        config, with_snapshots = load_config(flags, place.ranks, detect_device), None
    store = attempt.store(config.comm.init_timeout_seconds)
    if with_snapshots and with_snapshots.saves_only:
        with join_world("cpu", config.comm, store) as world:
            save_snapshot(world, config, with_snapshots)
        return
    with join_world(config.job.device, config.comm, store) as world:
        ended = train(world, config, attempt=with_snapshots, restart=request_overrides, history=attempt.history)
    if ended.regroups:
        sys.exit(REGROUP)
    finalize_forked_process()


def _as_flags(settings: Mapping[str, str | bool]) -> list[str]:
    return [f"--{key}={value}" for key, value in settings.items()]


def print_estimate(flags: Sequence[str], ranks: int) -> None:
    config, device = load_config_and_device(flags, ranks, None)
    print(estimate(config, ranks, device))


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    """Ends the process with a `RunError`'s status, after handing its message to the launcher or printing it."""
    try:
        yield
    except RunError as error:
        if not report_to_launcher(error):
            # The others wait, so that only local rank 0 prints a shared error. Its exit makes torchrun end them.
            if RankInfo.from_environment().local_rank:
                time.sleep(_GRACE_SECONDS)
            print(f"error: {error}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        # A plain exit would tear down process groups that other ranks may have left already.
        os._exit(error.status)


@contextlib.contextmanager
def _naming_exceptions(rank: int) -> Iterator[None]:
    """Turns any other exception into a `RunError`, since the launcher would otherwise know only the exit status."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        traceback.print_exc()
        cause = traceback.format_exception_only(error)[0].strip().splitlines()[0].rstrip(".")
        raise RunError(f"rank {rank} failed on node {socket.gethostname()}: {cause}.") from None


if __name__ == "__main__":
    main()
