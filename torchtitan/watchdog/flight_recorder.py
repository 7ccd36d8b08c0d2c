"""Dumps the flight recorder's latest collectives on each rank of a stuck job, for `torchfrtrace`."""

import contextlib
import threading
from pathlib import Path

from torchtitan.config.schema import CommConfig
from torchtitan.runtime.world import World
from torchtitan.storage.files import write_atomically
from torchtitan.watchdog import compat


def leave_flight_record(settings: CommConfig, world: World, dump: Path, stacks: Path, seconds: float) -> None:
    """Waits at most `seconds` for the dump. On a CPU the stacks say as much, so there it needs a location set."""
    on_gpu = world.device.type == "cuda"
    asked = settings.save_traces_folder or settings.save_traces_file_prefix != CommConfig().save_traces_file_prefix
    if not settings.trace_buf_size or not (on_gpu or asked):
        return
    folder = dump / settings.save_traces_folder if settings.save_traces_folder else stacks

    def write() -> None:
        with contextlib.suppress(OSError):
            write_atomically(folder / f"{settings.save_traces_file_prefix}{world.rank}", compat.flight_record(on_gpu))

    # It asks the GPU which collectives have finished, and a GPU in trouble may not answer.
    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    writer.join(seconds)
