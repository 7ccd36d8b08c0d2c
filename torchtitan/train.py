"""One rank of a job: `torchrun … -m torchtitan.train [flags]`."""

import contextlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config
from torchtitan.errors import RunError, StartAgain
from torchtitan.log import start_logging
from torchtitan.planning.approximations import load_config_and_device
from torchtitan.planning.estimate import estimate
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.attempt import report_to_launcher
from torchtitan.runtime.console import ignore_stdout_errors
from torchtitan.runtime.environment import LAUNCHER, Place, set_defaults
from torchtitan.runtime.machine import detect_device
from torchtitan.runtime.processes import die_with_parent, exec_rank
from torchtitan.storage.locations import is_url

if TYPE_CHECKING:
    from torchtitan.launch.attempt import Attempt

_GRACE_SECONDS = 20


def run_rank(flags: Sequence[str], checked: bool = False) -> None:
    """`checked` says that our launcher has found nothing wrong with the job."""
    place = Place.from_environment()
    start_logging(place.rank)
    config = load_config(flags, place.ranks, detect_device)
    if config.memory_estimation.enable:
        if place.rank == 0:
            print_estimate(flags, place.ranks)
        return
    # The check reads a checkpoint's state, and hundreds of ranks would all fetch it. They check again once rank 0 has.
    if not checked and not (place.local_rank and is_url(config.checkpoint.folder)):
        runnable_recipe(config, place.ranks)

    # Only now, so that a typo is reported before torch has loaded.
    from torchtitan.runtime.world import join_world
    from torchtitan.training.run import train

    def restart(error: StartAgain) -> None:
        exec_rank([*flags, *(f"--{name}={value}" for name, value in error.changes.items())])

    with join_world(config.job.device, config.comm) as world:
        train(world, config, restart=restart)


def run_attempt(attempt: "Attempt") -> None:
    """One rank of a job that recovers from failures."""
    from torchtitan.launch.attempt import REGROUP
    from torchtitan.runtime.world import join_world
    from torchtitan.storage.files import write_atomically
    from torchtitan.training.rescue import save_snapshot
    from torchtitan.training.run import train

    ignore_stdout_errors()
    place = Place.from_environment()
    # Each rank leaves its own, since the launcher ends the others as soon as one has exited.
    file = attempt.folder.remembered / f"fallback-{place.local_rank}.json"
    changes = json.loads(file.read_text()) if file.exists() else {}

    def leave_for_next_attempt(error: StartAgain) -> None:
        write_atomically(file, json.dumps(changes | error.changes).encode())

    with _reporting_errors(), _naming_exceptions(place.rank):
        start_logging(place.rank)
        config = attempt.config
        store = attempt.store(config.comm.init_timeout_seconds)
        with join_world("cpu" if attempt.saves_only else config.job.device, config.comm, store) as world:
            if attempt.saves_only:
                return save_snapshot(world, config, attempt)
            changes = world.merge(changes)  # a rank that was ended first, or has just joined, knows of none
            ended = train(world, replace(config, changes), attempt=attempt, restart=leave_for_next_attempt)
    sys.exit(REGROUP if ended.regroups else 0)


def print_estimate(flags: Sequence[str], ranks: int) -> None:
    config, device = load_config_and_device(flags, ranks, None)
    print(estimate(config, ranks, device))


def main() -> None:
    set_defaults()
    ignore_stdout_errors()
    if LAUNCHER in os.environ:
        die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the first step there is nothing to save, or to trace back
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(f"{__doc__}\nThe flags are --job.config_file FILE and --section.key value; see `torchtitan config show`.")
        return
    with _reporting_errors():
        run_rank(sys.argv[1:], checked=LAUNCHER in os.environ)


@contextlib.contextmanager
def _reporting_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        if not report_to_launcher(error):
            # The first rank of the node has the same error, and torchrun ends the others once that one exits.
            if Place.from_environment().local_rank:
                time.sleep(_GRACE_SECONDS)
            print(f"error: {error}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        # A plain exit would tear down process groups that other ranks may have left already.
        os._exit(error.status)


@contextlib.contextmanager
def _naming_exceptions(rank: int) -> Iterator[None]:
    """The launcher would know only the exit status."""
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
