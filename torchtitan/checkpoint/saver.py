"""Saves a checkpoint: each rank writes its shards to a draft, and rank 0 adds the rest and publishes it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from torch import Tensor

from torchtitan.checkpoint.claim import ClaimCheck
from torchtitan.checkpoint.digest import shard_digests, weights_digest
from torchtitan.checkpoint.format.dcp_metadata import metadata_pieces
from torchtitan.checkpoint.format.index import WrittenFiles, index_to_json, joined
from torchtitan.checkpoint.format.manifest import METADATA, SHARDS, Kind, Manifest, checksummed, write_manifest
from torchtitan.checkpoint.format.reader import ShardSource
from torchtitan.checkpoint.format.writer import write_shards
from torchtitan.checkpoint.interop.export import Export
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import CheckpointStore
from torchtitan.checkpoint.tensors import TensorShard, TensorShards, TensorSource, copied_to_host
from torchtitan.checkpoint.writer_process import WriterProcess
from torchtitan.errors import RunError
from torchtitan.log import logger
from torchtitan.runtime.channel import Channel
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, writing_whole

_FILE_BYTES = 2**30


@dataclass(frozen=True)
class SaveRequest:
    step: int
    kind: Kind
    state: State
    export: Export | None = None  # makes the folder a Hugging Face model too
    keep_earlier: bool = False  # removes no checkpoint, however many there are
    weights_digest: str | None = None
    exported: Callable[[TensorSource], TensorSource] | None = None  # from the saved tensors to those of `export`


def _complete(draft: Folder, save: SaveRequest, tensors: WrittenFiles) -> None:
    """Adds the other files to those of the tensors, with the manifest last."""
    checksums = dict(tensors.checksums)
    if absent := sorted(checksums.keys() - draft.names()):
        raise OSError(f"rank 0 cannot see {absent[0]}; checkpoint.folder must be one that all nodes share")
    writing = functools.partial(checksummed, draft, checksums=checksums)
    with writing(METADATA) as file:
        for piece in metadata_pieces(tensors.index):
            file.write(piece)
    small = {SHARDS: index_to_json(tensors.index), **save.state.files(inline=save.export is not None)}
    for name, content in small.items():
        with writing(name) as file:
            file.write(content)
    if save.export:
        source = ShardSource(draft, tensors.index)
        save.export.write(save.exported(source) if save.exported else source, writing)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    write_manifest(draft, Manifest(save.step, save.kind, now, checksums, save.weights_digest))


def save_weights(folder: Folder, state: State, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Saves a step 0 from one process, which holds about a gigabyte of the tensors at a time."""
    with reported_as(RunError, f"Could not save {folder}"), writing_whole(folder) as draft:
        files: list[WrittenFiles] = []
        shards: dict[str, TensorShard] = {}
        digests = []
        for name, tensor in tensors:
            shards[name] = TensorShard.of(tensor)
            digests.append(shard_digests({name: shards[name]}))
            if sum(shard.values.nbytes for shard in shards.values()) >= _FILE_BYTES:
                files.append(write_shards(draft, len(files), shards))
                shards = {}
        save = SaveRequest(0, "weights", state, weights_digest=weights_digest(digests))
        _complete(draft, save, joined([*files, write_shards(draft, len(files), shards)]))


class Committer:
    """Runs one save on all ranks together, over a channel that nothing else uses. If any of them fails, all raise."""

    def __init__(
        self, store: CheckpointStore, keep: int, channel: Channel, check_claim: ClaimCheck | None = None
    ) -> None:
        self._store, self._keep, self._channel, self._check_claim = store, keep, channel, check_claim
        self._has_saved = self._has_failed = False

    @property
    def has_only_failed(self) -> bool:
        return self._has_failed and not self._has_saved

    def __call__(self, save: SaveRequest, write: Callable[[Folder, int], WrittenFiles]) -> None:
        folder = self._store[save.step]
        self._on_first_rank(folder, WrittenFiles({}, {}), lambda _: self._begin(save.step))
        outcome: WrittenFiles | RunError
        try:
            with reported_as(RunError, f"Could not save {folder}"):
                outcome = write(folder.draft, self._channel.rank)
        except RunError as error:
            outcome = error
        self._on_first_rank(folder, outcome, lambda written: self._finish(save, written))
        self._has_saved = True

    def _begin(self, step: int) -> None:
        if step in self._store.numbers():
            self._store.set_aside(step, "replaced")
        self._store[step].begin()

    def _finish(self, save: SaveRequest, written: WrittenFiles) -> None:
        folder = self._store[save.step]
        _complete(folder.draft, save, written)
        folder.publish()
        logger.info(f"Saved {folder}.")
        with reported_as(RunError, f"Could not tidy {self._store.folder}"):
            self._store.set_aside_after(save.step)
            passed = self._store.mark_audited(audited) if (audited := save.state.audited_step) else 0
            if self._keep and not save.keep_earlier:
                self._store.retain(self._keep, passed)

    def _on_first_rank(
        self, folder: Folder, outcome: WrittenFiles | RunError, work: Callable[[WrittenFiles], None]
    ) -> None:
        """`work` gets all ranks' files, unless a rank has failed."""
        total, failure = self._channel.reduce(outcome, _joined_or_failed), None
        if self._channel.rank == 0:
            try:
                with reported_as(RunError, f"Could not save {folder}"):
                    if self._check_claim:  # if it fails, the draft is the other job's and must stay
                        self._check_claim()
                    try:
                        if isinstance(total, RunError):
                            raise total
                        work(total)
                    except Exception:
                        folder.discard()  # a save that fails gives its space back
                        raise
            except RunError as error:
                failure = error
        if failure := self._channel.broadcast(failure):
            self._has_failed = True
            raise failure


def _joined_or_failed(outcomes: list[WrittenFiles | RunError]) -> WrittenFiles | RunError:
    failure = next((outcome for outcome in outcomes if isinstance(outcome, RunError)), None)
    return failure or joined(outcome for outcome in outcomes if isinstance(outcome, WrittenFiles))


class Saver:
    """Saves synchronously, from a thread or from a process, as `checkpoint.async_mode` says."""

    def __init__(self, mode: str, commit: Committer, shards: TensorShards) -> None:
        """`shards` are like those of every whole save to come."""
        self._mode, self._commit = mode, commit
        self._process = WriterProcess(shards) if mode == "async_with_pinned_mem" else None
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    @property
    def failed(self) -> bool:
        """Whether a save in the background has failed. Every rank learns it, though not at the same moment."""
        return self._failure is not None

    @property
    def has_only_failed(self) -> bool:
        return self._commit.has_only_failed

    def save(self, save: SaveRequest, shards: TensorShards) -> None:
        """Returns once the tensors may change again."""
        self.wait()
        # Only the last save is of weights alone, and then there is no step to overlap.
        if self._mode == "disabled" or save.kind != "whole":
            self._commit(save, functools.partial(write_shards, shards=shards))
        elif self._process:
            self._process.stage(shards)
            self._in_background(save, self._process.write)
        else:
            self._in_background(save, functools.partial(write_shards, shards=copied_to_host(shards)))

    def _in_background(self, save: SaveRequest, write: Callable[[Folder, int], WrittenFiles]) -> None:
        def work() -> None:
            try:
                self._commit(save, write)
            except Exception as error:
                self._failure = error

        # It is a daemon, since after a crash it could wait for a rank that will never answer.
        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        if self._failure:
            raise self._failure

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.wait()
            elif isinstance(error, RunError):  # all ranks raise those together, so the save can still finish
                with contextlib.suppress(RunError):
                    self.wait()
        finally:
            if self._process:
                self._process.close()
