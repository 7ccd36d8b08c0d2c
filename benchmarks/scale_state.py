"""What it costs rank 0 to initialise, save and resume Llama 405B with TP 8, on fake ranks. It needs Linux.

python -m benchmarks.scale_state [--ranks 8 64 512 4096] [--stages 8]

The code is torchtitan's, and so is every rank's list of shards. A save and a resume move no values, so what is timed
is their bookkeeping.
"""

import argparse
import contextlib
import ctypes
import dataclasses
import functools
import gc
import multiprocessing
import pickle
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from benchmarks.fake_ranks import fake_world
from torchtitan.checkpoint import saver
from torchtitan.checkpoint.format import reader, writer
from torchtitan.checkpoint.format.frames import frame_of
from torchtitan.checkpoint.format.index import (
    FileContents,
    ShardFile,
    ShardRecord,
    TensorType,
    WrittenFiles,
    joined,
    padded,
)
from torchtitan.checkpoint.format.manifest import METADATA, Checksum
from torchtitan.checkpoint.open import open_native
from torchtitan.checkpoint.saver import Saver
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import CheckpointStore
from torchtitan.checkpoint.tensors import OPTIMIZER, Box
from torchtitan.config.loading import load_config
from torchtitan.model_builder import build_model, kernels_for
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.rules.base import Compute
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.channel import Channel, groups_of
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.shards import chunk_range, local
from torchtitan.storage.folders import LocalFolder, ReadInto
from torchtitan.training import changes, saving
from torchtitan.training import resume as resuming
from torchtitan.training.initial_weights import initialise_weights
from torchtitan.training.start import StartingPoint

T = TypeVar("T")
JOB = """--model.flavor 405B --model.vocab_size 128256 --training.dataset synthetic --training.local_batch_size 8
--parallelism.tensor_parallel_degree 8 --debug.seed 0 --job.device cpu"""
_CPU = torch.device("cpu")
_SAVE = saver.SaveRequest(1, "whole", State({}))
_MOST_VALUES = 2 * 10**8  # that a rank initialises here; the remaining blocks are extrapolated


class Figure(NamedTuple):
    value: float
    extrapolated: bool = False


def initialisation(ranks: int, stages: int = 1) -> dict[str, Figure]:
    """Measures `seconds` on this process's threads, and `cpu_seconds`. The all-gathers only copy memory."""
    with rank_of(0, ranks, stages) as job:
        parts: dict[str, dict[str, Any]] = {}
        for name, weight in job.model.weights.items():
            parts.setdefault(name.split(".")[1] if name.startswith("layers.") else "ends", {})[name] = weight

        def timed(weights: dict[str, Any]) -> np.ndarray:
            weights = {name: allocated(weight) for name, weight in weights.items()}
            before = _clocks()
            initialise_weights(weights, job.recipe)
            return _clocks() - before

        ends, blocks = timed(parts.pop("ends")), list(parts.values())
        count = max(1, _MOST_VALUES // sum(local(weight).numel() for weight in blocks[0].values()))
        seconds, cpu_seconds = ends + np.mean([timed(block) for block in blocks[:count]], axis=0) * len(blocks)
    return {"seconds": Figure(seconds, count < len(blocks)), "cpu_seconds": Figure(cpu_seconds, count < len(blocks))}


def save(ranks: int, stages: int = 1) -> dict[str, Figure]:
    """Measures a first save's `seconds`, `cpu_seconds` and `memory`, and the size of its `.metadata`."""
    answers = in_a_child(_subtrees, ranks, stages)
    figures: dict[str, Figure] = {}
    write_shards, one_value = writer.write_shards, torch.zeros(1)

    def timed_write(folder: Any, index: int, shards: Any) -> WrittenFiles:
        for name in range(1, ranks):  # the other ranks' files
            (folder.path / writer.file_name(name)).touch()
        start = time.perf_counter()
        written = write_shards(folder, index, shards)
        figures["file_seconds"] = Figure(time.perf_counter() - start)
        return written

    with rank_of(0, ranks, stages) as job, tempfile.TemporaryDirectory() as folder:
        store = CheckpointStore(LocalFolder(folder))
        with (
            mock.patch.object(writer, "_on_host", lambda values: one_value),
            mock.patch("torchtitan.checkpoint.saver.write_shards", timed_write),
            measured(figures),
        ):
            parts = saving._whole(job)
            Saver("disabled", saver.Committer(store, 1, _Tree(ranks, answers)), parts).save(_SAVE, parts)
        return figures | {"metadata_bytes": Figure(store[_SAVE.step].list()[METADATA])}


def resume(ranks: int, stages: int = 1) -> dict[str, Figure]:
    """On the layout that saved: `seconds`, `cpu_seconds` and `memory`; the tensor `files` that the rank opens, its
    `requests` to them, and `read_share`, the bytes that it asks for over the size of its own file."""
    figures: dict[str, Figure] = {}
    asked, requests = Counter[str](), Counter[str]()

    def ranges(folder: LocalFolder, name: str) -> contextlib.AbstractContextManager[ReadInto]:
        def count(offset: int, buffer: memoryview) -> None:
            asked[name] += len(buffer)
            requests[name] += 1

        return contextlib.nullcontext(count)

    always_right = SimpleNamespace(xxh3_64_intdigest=lambda _: mock.ANY, xxh3_128_hexdigest=lambda _: mock.ANY)
    with tempfile.TemporaryDirectory() as parent:
        folder = CheckpointStore(LocalFolder(parent))[_SAVE.step]
        in_a_child(_publish_empty_files, ranks, stages, folder)
        with (
            rank_of(0, ranks, stages) as job,
            mock.patch.object(LocalFolder, "ranges", ranges),
            mock.patch.object(reader, "xxhash", always_right),
            measured(figures),
        ):
            start = StartingPoint(open_native(folder, job.world), _SAVE.step)
            changes._shape_mismatches(job, start)
            resuming._load_tensors(job, start, with_optimizer=True)
        share = asked.total() / folder.list()[writer.file_name(0)]
    return figures | {"files": Figure(len(asked)), "requests": Figure(requests.total()), "read_share": Figure(share)}


@contextlib.contextmanager
def rank_of(rank: int, ranks: int, stages: int) -> Iterator[Any]:
    """Builds as much of a `Job` as its state needs. The matrices are on the meta device."""
    recipe = runnable_recipe(load_config([*JOB.split(), f"--parallelism.pipeline_parallel_degree={stages}"]), ranks)
    with fake_world(rank, ranks, _CPU) as world:
        meshes, kernels = Meshes(recipe.layout, "cpu"), kernels_for(recipe, _CPU, torch.float32)
        weights = build_model(recipe, meshes, torch.device("meta"), torch.float32, kernels).weights
        model = SimpleNamespace(weights={name: w if w.ndim > 1 else allocated(w) for name, w in weights.items()})
        model.buffers = list
        optimizer = ModelOptimizer(model.weights, recipe.config.optimizer, Compute(reference=True))
        world = dataclasses.replace(world, control=_Tree(ranks, {}))
        step = SimpleNamespace(ema=None)
        yield SimpleNamespace(recipe=recipe, world=world, meshes=meshes, model=model, optimizer=optimizer, step=step)


def allocated(weight: Any) -> DTensor:
    """Allocates the tensor and touches its pages now, since a GPU's memory has no page faults."""
    values, sharding = torch.zeros(local(weight).shape), (weight.device_mesh, weight.placements)
    return DTensor.from_local(values, *sharding, run_check=False, shape=weight.shape, stride=weight.stride())


@contextlib.contextmanager
def measured(figures: dict[str, Figure]) -> Iterator[None]:
    """`memory` is the growth of the resident size, at its peak."""

    def peak() -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    gc.collect()
    gc.freeze()  # as in training
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    memory, before = peak(), _clocks()
    yield
    seconds, cpu_seconds = _clocks() - before
    figures |= {"seconds": Figure(seconds), "cpu_seconds": Figure(cpu_seconds), "memory": Figure(peak() - memory)}


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


class _Tree(Channel):
    """Rank 0 of the real tree. Each child sends its subtree's files when they are due, and else what rank 0 gives."""

    def __init__(self, ranks: int, files: dict[int, bytes]) -> None:
        def connect(members: range) -> Any:
            return SimpleNamespace(
                send=lambda value, member: pickle.dumps(value),
                receive=lambda member: pickle.loads(self._echo or files[members[member]]),
            )

        super().__init__(0, ranks, connect)
        self._echo = b""

    def _up(self, value: T, combine: Callable[[list[T]], T]) -> T:
        self._echo = b"" if isinstance(value, WrittenFiles) and value.index else pickle.dumps(value)
        return super()._up(value, combine)


class _Sharding(NamedTuple):
    """A tensor's shape, and the dimension that FSDP and TP each shard. A number is saved by the first rank alone."""

    shape: torch.Size
    dims: tuple[int | None, ...]

    def box(self, degrees: tuple[int, ...], place: tuple[int, ...]) -> Box | None:
        """Returns the box of the rank at that place, or None if it is empty or another replica saves it."""
        box = [range(size) for size in self.shape]
        for dim, degree, index in reversed(list(zip(self.dims, degrees, place, strict=True))):
            if dim is not None:
                box[dim] = chunk_range(box[dim], degree, index)
            elif index:
                return None
        return tuple(box) if all(box) else None


def _files_of_stage(first: int, ranks: int, stages: int) -> Iterator[tuple[FileContents, tuple[ShardRecord, ...]]]:
    """Returns what each rank of a stage saves, by building its first rank, which holds a shard of everything."""
    with rank_of(first, ranks, stages) as job:
        own, weights, tp = saving._whole(job), job.model.weights, job.recipe.layout.tp
    degrees, shardings = (ranks // stages // tp, tp), {}
    for name, part in own.items():
        weight = weights[name.removeprefix(OPTIMIZER).partition(".weight")[0] + ".weight"]
        dims = tuple(getattr(each, "dim", None) if part.box else None for each in weight.placements)
        shardings[name] = _Sharding(part.shape, (None,) * (len(degrees) - len(dims)) + dims)
        assert shardings[name].box(degrees, (0, 0)) == part.box
    kinds = list(dict.fromkeys(shardings.values()))

    @functools.cache
    def by_name(by_kind: FileContents) -> FileContents:
        forms = {kinds[int(kind)]: form for kind, form in by_kind.tensors}
        return by_kind._replace(
            tensors=tuple((name, forms[sharding]) for name, sharding in shardings.items() if sharding in forms)
        )

    for place in np.ndindex(degrees):
        boxes = ((str(kind), sharding.shape, sharding.box(degrees, place)) for kind, sharding in enumerate(kinds))
        by_kind, records = writer.by_form((kind, *_form(shape, box)) for kind, shape, box in boxes if box is not None)
        yield by_name(by_kind), records


def _form(shape: torch.Size, box: Box) -> tuple[TensorType, ShardRecord]:
    starts, stops = tuple(axis.start for axis in box), tuple(axis.stop for axis in box)
    frame = frame_of(torch.float32, torch.Size(map(len, box)))
    return TensorType("float32", tuple(shape)), ShardRecord(starts, stops, len(frame.head), frame.length)


def _every_ranks_file(ranks: int, stages: int) -> list[WrittenFiles]:
    files: list[WrittenFiles] = []
    for first in range(0, ranks, ranks // stages):
        for contents, records in _files_of_stage(first, ranks, stages):
            lengths = padded(np.array([record.length for record in records]))[[form for _, form in contents.tensors]]
            size = int(lengths.sum() + 8 * (-(-lengths // writer.BLOCK_BYTES)).sum())
            name, digest = writer.file_name(len(files)), f"{len(files):032}"
            entry = ShardFile(records, writer.BLOCK_BYTES, digest)
            files.append(WrittenFiles({contents: {name: entry}}, {name: Checksum(size, digest)}))
    return files


def _subtrees(ranks: int, stages: int) -> dict[int, bytes]:
    """Returns the message of each of rank 0's children."""
    files = _every_ranks_file(ranks, stages)
    children = ((child, members.step) for members in groups_of(0, ranks) for child in members[1:])
    return {child: pickle.dumps(joined(files[child : child + size])) for child, size in children}


def _publish_empty_files(ranks: int, stages: int, folder: LocalFolder) -> None:
    """Publishes a checkpoint of sparse files, which have their real lengths and take no space."""
    written = joined(_every_ranks_file(ranks, stages))
    folder.begin()
    for name, (size, _) in written.checksums.items():
        with (folder.draft.path / name).open("wb") as file:
            file.truncate(size)
    saver._complete(folder.draft, _SAVE, written)
    folder.publish()


def in_a_child(work: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(work, *arguments).result()


MEASURES = {measure.__name__: measure for measure in (initialisation, save, resume)}


def figures_for(ranks: int, stages: int = 1, only: Iterable[str] = MEASURES) -> dict[str, dict[str, Figure]]:
    """Each measure runs in a fork, so call it before this process has trained or computed on several threads."""
    return {name: in_a_child(MEASURES[name], ranks, stages) for name in only}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 512, 4096])
    parser.add_argument("--stages", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=MEASURES)
    arguments = parser.parse_args()
    for ranks in arguments.ranks:
        for name, figures in figures_for(ranks, arguments.stages, arguments.only).items():
            told = (
                f"{key} {value:.3g}{' (extrapolated)' if guess else ''}"
                for key, (value, guess) in sorted(figures.items())
            )
            print(f"{ranks:>5} ranks, {name}: {', '.join(told)}", flush=True)


if __name__ == "__main__":
    main()
