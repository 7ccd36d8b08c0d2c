"""One rank of a job: `torchrun … -m torchtitan.train [flags]`."""

import os
import signal
import sys
import time
from collections.abc import Sequence

from torchtitan.config.loading import load_config
from torchtitan.errors import RunError
from torchtitan.planning.approximations import load_for
from torchtitan.planning.estimate import estimate
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.console import forgive_console
from torchtitan.runtime.environment import set_defaults
from torchtitan.runtime.launch import LAUNCHER, die_with_parent, leave_message
from torchtitan.runtime.log import start_logging
from torchtitan.runtime.machine import device_at_hand
from torchtitan.runtime.place import Place

_GRACE_SECONDS = 20


def run_rank(flags: Sequence[str], checked: bool = False) -> None:
    """`checked` says that our launcher has found nothing wrong with the job."""
    place = Place.from_environment()
    start_logging(place.rank)
    config = load_config(flags, place.ranks, device_at_hand)
    if config.memory_estimation.enable:
        if place.rank == 0:
            print_estimate(flags, place.ranks)
        return
    if not checked:
        runnable_recipe(config, place.ranks)

    # Only now, so that a typo is reported before torch has loaded.
    from torchtitan.runtime.world import join_world
    from torchtitan.training.run import train

    with join_world(config.job.device, config.comm) as world:
        train(world, config)


def print_estimate(flags: Sequence[str], ranks: int) -> None:
    config, device = load_for(flags, ranks, None)
    print(estimate(config, ranks, device))


def main() -> None:
    set_defaults()
    forgive_console()
    if LAUNCHER in os.environ:
        die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # until the first step there is nothing to save, or to trace back
    if {"-h", "--help"} & set(sys.argv[1:]):
        print(f"{__doc__}\nThe flags are --job.config_file FILE and --section.key value; see `torchtitan config show`.")
        return
    try:
        run_rank(sys.argv[1:], checked=LAUNCHER in os.environ)
    except RunError as error:
        if not leave_message(error):
            # The first rank of the node has the same error, and torchrun ends the others once that one exits.
            if Place.from_environment().local_rank:
                time.sleep(_GRACE_SECONDS)
            print(f"error: {error}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
        # A plain exit would tear down process groups that other ranks may have left already.
        os._exit(error.status)


if __name__ == "__main__":
    main()
