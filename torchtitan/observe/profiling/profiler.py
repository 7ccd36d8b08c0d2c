"""Chrome traces and memory snapshots, one of each in every `profile_freq` steps."""

import contextlib
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from torchtitan.config.schema import ProfilingConfig
from torchtitan.log import logger
from torchtitan.observe.outputs import BestEffortOutput
from torchtitan.observe.profiling.compat import memory_events
from torchtitan.observe.profiling.snapshot import cpu_snapshot
from torchtitan.runtime import compat
from torchtitan.runtime.world import World
from torchtitan.storage.files import write_atomically

_TRACE_END_BYTES = 2**13


class _ProfileFolder:
    def __init__(self, path: Path, what: str, rank: int, suffix: str) -> None:
        self._path, self._name, self._output = path, f"rank{rank}_{suffix}", BestEffortOutput(f"{what} in {path}")
        with self._output.opening(f"profiling: cannot write {path}"):
            path.mkdir(parents=True, exist_ok=True)

    def write(self, label: object, write: Callable[[Path], None]) -> None:
        path = self._path / f"iteration_{label}" / self._name
        with self._output.writing():
            write(path)
            logger.info(f"Wrote {path}.")


class Profiler:
    """Profiles the steps that are due. A trace can span several, so `close` must end one that is unfinished."""

    def __init__(self, settings: ProfilingConfig, dump_folder: Path, world: World) -> None:
        self._every, self._on_gpu = settings.profile_freq, world.device.type == "cuda"
        self._traces = self._snapshots = None
        self._warmup, self._active = 0, 1
        if settings.enable_profiling:
            self._traces = _ProfileFolder(dump_folder / settings.save_traces_folder, "traces", world.rank, "trace.json")
            self._warmup, self._active = settings.profiler_warmup, settings.profiler_active
        if settings.enable_memory_snapshot:
            folder = dump_folder / settings.save_memory_snapshot_folder
            self._snapshots = _ProfileFolder(folder, "memory snapshots", world.rank, "memory_snapshot.pickle")
            if self._on_gpu:
                compat.record_cuda_memory_history()
        # A CPU's allocator keeps no history, so there the profiler follows the allocations.
        self._follows_memory = settings.enable_memory_snapshot and not self._on_gpu
        self._profile: Any = None
        self._recording = False

    @contextlib.contextmanager
    def step(self, step: int) -> Iterator[None]:
        steps_left = -step % self._every
        if (self._traces or self._follows_memory) and steps_left < self._warmup + self._active:
            self._prepare()
            if steps_left < self._active:
                self._record()
        marked = self._recording and self._active > 1
        try:
            with torch.profiler.record_function(f"ProfilerStep#{step}") if marked else contextlib.nullcontext():
                yield
        except BaseException as error:
            self.close()
            if isinstance(error, torch.OutOfMemoryError) and self._snapshots and self._on_gpu:
                self._write_snapshot(f"{step}_exit", compat.cuda_memory_snapshot())
            raise
        if steps_left:
            return
        profile = self._profile
        self.close()
        if self._traces:
            self._traces.write(step, lambda path: _export(profile, path))
        if self._snapshots:
            memory = cpu_snapshot(memory_events(profile)) if self._follows_memory else compat.cuda_memory_snapshot()
            self._write_snapshot(step, memory)

    def close(self) -> None:
        if self._profile is not None:
            self._record()  # PyTorch cannot stop a profile that is still warming up
            self._profile.stop_trace()
            self._profile, self._recording = None, False

    def _prepare(self) -> None:
        if self._profile is None:
            # No `with_stack`: it reads the names of Python code after that code is freed.
            self._profile = torch.profiler.profile(record_shapes=True, profile_memory=self._follows_memory)
            self._profile.prepare_trace()

    def _record(self) -> None:
        if not self._recording:
            self._profile.start_trace()
            self._recording = True

    def _write_snapshot(self, label: object, snapshot: Any) -> None:
        assert self._snapshots
        self._snapshots.write(label, lambda path: write_atomically(path, pickle.dumps(snapshot)))


def _export(profile: Any, path: Path) -> None:
    """Writes the trace, or raises. When PyTorch's exporter fails, it only leaves no file or a short one."""
    write_atomically(path, b"\n")  # this does raise, with the system's reason
    try:
        profile.export_chrome_trace(str(path))
        if not _is_whole(path):
            raise OSError("the file was cut short, as on a full disk")
    except OSError:
        for leftover in (path, path.with_name(f"{path.name}.tmp")):
            leftover.unlink(missing_ok=True)
        raise


def _is_whole(trace: Path) -> bool:
    """Whether the trace was written to its end, where its last field is its name."""
    if not trace.is_file():
        return False
    with trace.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TRACE_END_BYTES))
        end = file.read()
    return b'"traceName"' in end and end.rstrip().endswith(b"}")
