"""The checkpoints from which a preview reads a step."""

import contextlib

from torchtitan.checkpoint.open import open_native, skipping_checksums
from torchtitan.checkpoint.select import NoGoodCheckpoint, select_checkpoint, store_of
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.runtime.world import single_process_world
from torchtitan.training.resume import plan_load
from torchtitan.training.start import StartingPoint, inspect_start


def nearest_starts(config: Config, step: int, saved: list[int]) -> tuple[StartingPoint | None, StartingPoint | None]:
    """Returns the checkpoints before and after `step`. `saved` has the steps of the job's own.

    The first is the newest good one before it; else the initial one; else a later one, for its seed.
    The second is the first one that has trained on that step, unless the job rewinds to before it.
    """
    store, world = store_of(config), single_process_world()
    # Here any checkpoint will do, even one that holds weights alone.
    newest = replace(config, {"checkpoint.load_step": -1, "checkpoint.exclude_from_loading": ["optimizer"]})

    def newest_good(numbers: list[int]) -> StartingPoint | None:
        with skipping_checksums(), contextlib.suppress(NoGoodCheckpoint):
            found = select_checkpoint(
                newest, numbers, lambda number: open_native(store[number], world), restarted=False
            )
            return StartingPoint(found.checkpoint, found.step) if found else None
        return None

    rewinds = 0 <= config.checkpoint.load_step < step
    last = config.checkpoint.load_step if rewinds and config.checkpoint.load_step in saved else step - 1
    before = newest_good([number for number in saved if number <= last])
    later = next(filter(None, (newest_good([number]) for number in saved if number >= step)), None)
    start = before or inspect_start(replace(config, {"checkpoint.enable": False}), world) or later
    return start, None if rewinds else later


def as_loaded(config: Config, start: StartingPoint) -> Config:
    """Returns the configuration with what the job takes from that checkpoint."""
    return plan_load(config, start, single_process_world()).config
