"""The lanes of a stream that one rank reads, in this process or in loader workers. Sample n is from lane n mod L."""

import collections
import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.utils.data

from torchtitan.config.schema import DataloaderConfig
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.stream.v1.lanes import LanePosition, Lanes, LaneSample
from torchtitan.data.stream.workers import load, with_workers
from torchtitan.errors import RunError


class _Rounds(torch.utils.data.IterableDataset):
    """One sample from each of a worker's lanes at a time. Each carries its position, so what is read ahead is not
    counted, and the saved state depends neither on the ranks nor on the workers."""

    def __init__(self, lanes: Lanes, positions: dict[int, LanePosition]) -> None:
        self._lanes, self._positions = lanes, positions

    def __iter__(self) -> Iterator[dict[int, LaneSample] | RunError]:
        worker = torch.utils.data.get_worker_info()
        own = list(self._positions)[worker.id :: worker.num_workers] if worker else self._positions
        readers = {lane: self._lanes.read(lane, self._positions[lane]) for lane in own}
        try:
            while True:
                yield {lane: next(reader) for lane, reader in readers.items()}
        except RunError as error:
            yield error  # raised in a worker, it would arrive with a traceback in its message


class LaneStream:
    def __init__(self, name: str, fingerprint: str, lanes: Lanes, saved: dict[str, Any]) -> None:
        """`saved` has every lane's position, and the settings that gave their order."""
        self._order = saved["order"]
        self.name, self.fingerprint, self.text, self._lanes = name, fingerprint, lanes.text, lanes
        # After the samples that were trained on. The caller moves it on, since only it knows which those are.
        self.position: Sequence[LanePosition] = [
            LanePosition(at[0], FileCursor(*at[1]), *at[2:]) for at in saved["lanes"]
        ]
        self.ahead = list(self.position)  # after those that were read
        self._ready: dict[int, collections.deque[LaneSample]] = {}
        self._rounds: Iterator[Any] = iter(())

    @property
    def description(self) -> str:
        shards, lanes = len(self._lanes.text.sizes), self._lanes.count
        return f"{self.name}: a stream in the order of version 1 (shards: {shards:,}, lanes: {lanes:,})"

    @property
    def epochs(self) -> float:
        return sum(at.round for at in self.position) / self._lanes.parts

    @property
    def skipped(self) -> int:
        return sum(at.skipped for at in self.position)

    def state(self) -> dict[str, Any]:
        return {"lanes": json.loads(json.dumps(self.position)), "order": self._order}

    def start(self, rank: int, ranks: int, settings: DataloaderConfig) -> None:
        """On the main thread: workers are forked, and end with the thread that forked them."""
        count = self._lanes.count
        self._ready = {lane: collections.deque() for lane in range(count) if lane * ranks // count == rank}
        workers = min(settings.num_workers, len(self._ready))
        helped = with_workers(lambda: self._load(workers, settings.prefetch_factor)) if workers else None
        self._rounds = self._load() if helped is None else helped

    def take(self, samples: range, window: int) -> Iterator[tuple[int, int, LaneSample]]:
        """Those that are from this rank's lanes: each one's number, its lane, and itself."""
        if window != self._lanes.window:
            self._lanes = dataclasses.replace(self._lanes, window=window)
            self._ready, self._rounds = {lane: collections.deque() for lane in self._ready}, self._load()
        lanes = np.arange(samples.start, samples.stop) % self._lanes.count
        for sample, lane in zip(samples, lanes.tolist(), strict=True):
            if lane in self._ready:
                while not self._ready[lane]:
                    if isinstance(found := next(self._rounds), RunError):
                        raise found
                    for source, item in found.items():
                        self._ready[source].append(item)
                item = self._ready[lane].popleft()
                self.ahead[lane] = item.after
                yield sample, lane, item

    def _load(self, workers: int = 0, prefetch: int | None = None) -> Iterator[Any]:
        return load(_Rounds(self._lanes, {lane: self.ahead[lane] for lane in self._ready}), workers, prefetch)
