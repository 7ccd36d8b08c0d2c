"""Chrome traces and memory snapshots of every `profile_freq`th step."""

import contextlib
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torchtitan.config.schema import Profiling
from torchtitan.errors import InputError, RunError
from torchtitan.observe.compat import memory_events
from torchtitan.observe.snapshot import cpu_snapshot
from torchtitan.runtime import compat
from torchtitan.runtime.log import logger
from torchtitan.runtime.world import World


class Profiler:
    def __init__(self, settings: Profiling, dump_folder: Path, world: World) -> None:
        self._settings, self._rank, self._on_gpu = settings, world.rank, world.device.type == "cuda"
        self._traces = dump_folder / settings.save_traces_folder if settings.enable_profiling else None
        self._snapshots = (
            dump_folder / settings.save_memory_snapshot_folder if settings.enable_memory_snapshot else None
        )
        for folder in filter(None, (self._traces, self._snapshots)):
            with _writing(folder, InputError):
                folder.mkdir(parents=True, exist_ok=True)
        if self._snapshots and self._on_gpu:
            compat.record_cuda_memory_history()

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        due = step % self._settings.profile_freq == 0
        # A CPU's allocator keeps no history, so there the profiler follows the step's allocations.
        memory = due and self._snapshots is not None and not self._on_gpu
        profile: Any = contextlib.nullcontext()
        if memory or (due and self._traces):
            # No `with_stack`: it reads the names of Python code after that code is freed.
            profile = torch.profiler.profile(record_shapes=True, profile_memory=memory)
        try:
            with profile:
                yield
        except torch.OutOfMemoryError:
            if self._snapshots and self._on_gpu:
                self._dump(f"{step}_exit", compat.cuda_memory_snapshot())
            raise
        if due and self._traces:
            with self._file(self._traces, str(step), "trace.json") as path:
                profile.export_chrome_trace(str(path))
        if due and self._snapshots:
            self._dump(str(step), cpu_snapshot(memory_events(profile)) if memory else compat.cuda_memory_snapshot())

    def _dump(self, label: str, snapshot: Any) -> None:
        assert self._snapshots
        with self._file(self._snapshots, label, "memory_snapshot.pickle") as path:
            path.write_bytes(pickle.dumps(snapshot))

    @contextlib.contextmanager
    def _file(self, folder: Path, label: str, suffix: str) -> Iterator[Path]:
        path = folder / f"iteration_{label}" / f"rank{self._rank}_{suffix}"
        with _writing(path, RunError):
            path.parent.mkdir(exist_ok=True)
            yield path
        logger.info(f"Wrote {path}.")


@contextlib.contextmanager
def _writing(path: Path, kind: type[RunError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"profiling: cannot write {path}: {error.strerror}.") from None
