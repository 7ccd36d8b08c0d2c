"""Turns written tensors into a published checkpoint."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from torch import Tensor

from torchtitan.checkpoint.dcp import DcpSource, Written, metadata_of, write_parts
from torchtitan.checkpoint.export import Export
from torchtitan.checkpoint.folders import Folder, reported_as
from torchtitan.checkpoint.manifest import METADATA, Checksum, Kind, Manifest, summed, write_manifest
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import Store
from torchtitan.checkpoint.tensors import Part
from torchtitan.errors import RunError
from torchtitan.runtime.channel import Channel
from torchtitan.runtime.log import logger

_FILE_BYTES = 2**30


@dataclass(frozen=True)
class Save:
    step: int
    kind: Kind
    state: State
    export: Export | None = None  # makes the folder a Hugging Face model too


def _publish(folder: Folder, save: Save, tensors: Sequence[Written]) -> None:
    checksums: dict[str, Checksum] = {name: value for file in tensors for name, value in file.checksums.items()}
    if absent := sorted(checksums.keys() - folder.draft.list().keys()):
        raise OSError(f"rank 0 cannot see {absent[0]}; checkpoint.folder must be one that all hosts share")
    writing = functools.partial(summed, folder.draft, checksums=checksums)
    with writing(METADATA) as file:
        file.write(metadata_of(tensors))
    for name, content in save.state.files(inline=save.export is not None).items():
        with writing(name) as file:
            file.write(content)
    if save.export:
        save.export.write(DcpSource(folder.draft), writing)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    write_manifest(folder.draft, Manifest(save.step, save.kind, now, checksums))
    folder.publish()


@contextlib.contextmanager
def _saving(folder: Folder) -> Iterator[None]:
    """A save that fails gives its space back."""
    try:
        with reported_as(RunError, f"Could not save {folder}"):
            yield
    except RunError:
        with contextlib.suppress(Exception):
            if folder.draft.is_scratch():
                folder.draft.remove()
        raise


def save_alone(folder: Folder, save: Save, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Writes a new folder from one process, which holds about a gigabyte of the tensors at a time."""
    with _saving(folder):
        folder.begin()
        files: list[Written] = []
        parts: dict[str, Part] = {}
        for name, tensor in tensors:
            parts[name] = Part.of(tensor)
            if sum(part.values.nbytes for part in parts.values()) >= _FILE_BYTES:
                files.append(write_parts(folder.draft, len(files), parts))
                parts = {}
        _publish(folder, save, [*files, write_parts(folder.draft, len(files), parts)])


class Committer:
    """All ranks call it together, over a channel that nothing else uses. If any of them fails, all raise."""

    def __init__(self, store: Store, keep: int, channel: Channel) -> None:
        self._store, self._keep, self._channel = store, keep, channel

    def __call__(self, save: Save, write: Callable[[Folder, int], Written]) -> None:
        folder = self._store[save.step]
        self._on_first_rank(folder, None, lambda _: self._begin(save.step))
        outcome: Written | RunError
        try:
            with reported_as(RunError, f"Could not save {folder}"):
                outcome = write(folder.draft, self._channel.rank)
        except RunError as error:
            outcome = error
        self._on_first_rank(folder, outcome, lambda outcomes: self._finish(save, outcomes))

    def _begin(self, step: int) -> None:
        if step in self._store.owners():
            self._store.set_aside(step, "replaced")
        self._store[step].begin()

    def _finish(self, save: Save, outcomes: list[Any]) -> None:
        for outcome in outcomes:
            if isinstance(outcome, RunError):
                raise outcome
        _publish(self._store[save.step], save, outcomes)
        logger.info(f"Saved {self._store[save.step]}.")
        with reported_as(RunError, f"Could not tidy {self._store.folder}"):
            self._store.set_aside_after(save.step)
            if self._keep:
                self._store.retain(self._keep)

    def _on_first_rank(self, folder: Folder, value: Any, work: Callable[[list[Any]], None]) -> None:
        """`work` gets every rank's value."""
        values, failure = self._channel.collect(value), None
        if self._channel.rank == 0:
            try:
                with _saving(folder):
                    work(values)
            except RunError as error:
                failure = error
        if failure := self._channel.broadcast(failure):
            raise failure
