"""Tells a resume whether any of a source's local files has changed, since a fingerprint covers only excerpts."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.stamp import Stamp, hash_file, readable_stat
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.folder_reader import TokenFolder
from torchtitan.errors import InputError, RunError, count_of
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.storage.errors import reading
from torchtitan.storage.files import digest_of

# A larger source is hashed while the job trains, in groups of files that a checkpoint has room for.
HASHED_BYTES, HASHED_TOKENS = 2**30, 2**28
MOST_GROUPS = 1024
_TOKENS_AT_ONCE, _BYTES_AT_ONCE, _THREADS = 2**20, 2**22, 8
# Beyond the first figure, the first hash rests three times as long as it works. A save waits for that much of it.
_AT_FULL_SPEED, _REST, _LONGEST_WAIT_SECONDS = 2**32, 3, 30

_Group = dict[Path, Stamp]


class Contents(NamedTuple):
    """What a checkpoint records of a source's local files."""

    stamps: str  # a digest that differs if any file may have been written
    digest: str | None  # of all the bytes or tokens. None: there are too many
    groups: list[list[str]] | None = None  # of a large source: each one's stamps, and its digest or else ""

    @classmethod
    def saved_in(cls, source: Mapping[str, Any]) -> "Contents | None":
        return cls(**source["contents"]) if "contents" in source else None


def contents_of(data: Corpus | ShardedText, before: Contents | None = None, accepted: bool = False) -> Contents | None:
    """Returns None if it has no local files. They are read only if their stamps differ from those of `before`.

    A large source goes on whatever has changed if that is `accepted`, and so is not read.
    """
    if not (stamps := _stamps(data)):
        return None
    if isinstance(data, ShardedText):
        is_small = sum(stamp.size for stamp in stamps.values()) <= HASHED_BYTES
    else:
        is_small = data.size <= HASHED_TOKENS
    if not is_small:
        if isinstance(data, Corpus) and isinstance(file := data.files[0], TokenFolder) and file.is_cached:
            return Contents(file.manifest.inputs, None)  # a digest of the whole text, which outlasts the cache
        return Contents(_times(stamps), None, _hash_changed(_groups(stamps), before, accepted))
    now = digest_of(*stamps.values())
    if before and before.stamps == now:
        return before
    return Contents(now, digest_of(*map(hash_file, stamps)) if isinstance(data, ShardedText) else _hash_tokens(data))


def _times(stamps: _Group) -> str:
    """Returns a digest of the sizes and modification times, which survive `cp -p` and `rsync -t`."""
    return digest_of([(stamp.size, stamp.modified) for stamp in stamps.values()])


def _groups(stamps: _Group) -> list[_Group]:
    files, size = list(stamps.items()), -(-len(stamps) // MOST_GROUPS)
    return [dict(files[start : start + size]) for start in range(0, len(files), size)]


def _hash_changed(groups: list[_Group], before: Contents | None, accepted: bool) -> list[list[str]]:
    known = (
        before.groups if before and before.groups and len(before.groups) == len(groups) else [["", ""]] * len(groups)
    )
    found = [[times, old[1] if times == old[0] else ""] for times, old in zip(map(_times, groups), known, strict=True)]
    changed = [place for place, old in enumerate(known) if old[0] != found[place][0]]
    if changed and not accepted and all(known[place][1] for place in changed):
        stamps = [stamp for place in changed for stamp in groups[place].values()]
        logger.info(
            f"Hashing {count_of(len(stamps), 'file')} of {sum(stamp.size for stamp in stamps):,} bytes, since some "
            'were written or copied after the checkpoint. "dataset" in checkpoint.accept_changes would skip that.'
        )
        with ThreadPoolExecutor(_THREADS) as pool:
            digests = pool.map(lambda place: _hash_group(groups[place], lambda _: advance()), changed)
            for place, digest in zip(changed, digests, strict=True):
                found[place][1] = digest
    return found


def _hash_group(group: _Group, after_read: Callable[[int], None]) -> str:
    """Returns a digest of the files, or an empty text if one has been written since it was stamped."""
    digest = xxhash.xxh3_64()
    for path, stamp in group.items():
        with reading(path), path.open("rb", buffering=0) as file:
            while chunk := file.read(_BYTES_AT_ONCE):
                digest.update(chunk)
                after_read(len(chunk))
            if Stamp.of(os.fstat(file.fileno())).was_written_since(stamp):
                return ""
    return digest.hexdigest()


class BackgroundHasher:
    """Hashes those groups of a large source that have no digest yet, on a thread. A resume takes up the rest."""

    def __init__(self, data: Corpus | ShardedText, contents: Contents) -> None:
        assert contents.groups
        self._contents, self._digests = contents, [digest for _, digest in contents.groups]
        self._left = {place: group for place, group in enumerate(_groups(_stamps(data))) if not self._digests[place]}
        self._is_awaited = (
            sum(stamp.size for group in self._left.values() for stamp in group.values()) <= _AT_FULL_SPEED
        )
        self._done, self._rested_at, self._stopped = 0, time.monotonic(), threading.Event()
        self._thread = threading.Thread(target=self._hash, name="first hash", daemon=True)
        self._thread.start()

    def contents(self) -> Contents:
        """Returns the contents with the digests that have been made so far."""
        if self._is_awaited:
            self._thread.join(_LONGEST_WAIT_SECONDS)
            self._is_awaited = False
        pairs = zip(self._contents.groups or [], self._digests, strict=True)
        return self._contents._replace(groups=[[times, digest] for (times, _), digest in pairs])

    def stop(self) -> None:
        self._stopped.set()

    def _hash(self) -> None:
        with contextlib.suppress(CancelledError):
            for place, group in self._left.items():
                with contextlib.suppress(RunError):  # training reports a file that it cannot read
                    self._digests[place] = _hash_group(group, self._rest)

    def _rest(self, size: int) -> None:
        """Pauses after a read. It reports no progress, which would hide a hung job from the watchdog."""
        self._done += size
        if self._stopped.wait(_REST * (time.monotonic() - self._rested_at) if self._done > _AT_FULL_SPEED else 0):
            raise CancelledError
        self._rested_at = time.monotonic()


def have_changed(saved_source: Mapping[str, Any], now: Contents | None) -> bool:
    """Whether the content is known to differ from that which a checkpoint's source had."""
    before = Contents.saved_in(saved_source)
    return bool(before and now and before.digest != now.digest)


def check_contents(name: str, data: Corpus | ShardedText, before: Contents, now: Contents, accepted: bool) -> None:
    """Refuses a source whose files have changed since the checkpoint, or warns if that is `accepted`."""
    if (before.stamps, before.digest) == (now.stamps, now.digest) or (now.digest and now.digest == before.digest):
        return
    pairs = [
        (old[1], new[1]) for old, new in zip(before.groups or [], now.groups or [], strict=False) if old[0] != new[0]
    ]
    is_hashed = bool(pairs) and all(old and new for old, new in pairs)
    if is_hashed and all(old == new for old, new in pairs):
        return
    stamps = _stamps(data)
    latest = max(stamps, key=lambda file: stamps[file].status_changed)
    is_cached = isinstance(data, Corpus) and isinstance(data.files[0], TokenFolder) and data.files[0].is_cached
    which = "" if is_cached else f" (the file written last is {latest})"
    if now.digest:
        change, effect = f"the content of {name} has changed{which}", "starts from its beginning"
    elif is_cached:
        change, effect = f"the text of {name} has changed", "goes on from where it was"
    elif is_hashed:
        change, effect = f"the content of {name} has changed{which}", "goes on from where it was"
    else:
        change = f"files of {name} were written or copied since{which}"
        change += "" if accepted else ", before the run had hashed them"
        effect = "goes on from where it was"
    if not accepted:
        raise InputError(
            f"This job differs from its checkpoint in its dataset: {change}. Put the files back as they were, or set "
            f'checkpoint.accept_changes = ["dataset"], with which that source {effect}.'
        )
    logger.warning(f"Accepting a change in the dataset: {change}. That source {effect}.")


def _stamps(data: Corpus | ShardedText) -> dict[Path, Stamp]:
    if isinstance(data, ShardedText):
        return {file: Stamp.of(readable_stat(file)) for file in data.sampled}
    return {stored.path: stored.stamp for file in data.files for stored in file.stored_files}


def _hash_tokens(corpus: Corpus) -> str:
    """Returns a digest that depends neither on how the tokens are divided into files nor on the size of an id."""
    tokens, masks = xxhash.xxh3_128(), xxhash.xxh3_128()
    for file in corpus.files:
        for low in range(0, file.tokens.length, _TOKENS_AT_ONCE):
            high = min(low + _TOKENS_AT_ONCE, file.tokens.length)
            tokens.update(file.tokens.read(low, high).astype("<u4").tobytes())
            if file.is_mask_in_fingerprint and (masked := file.masked(low, high)) is not None:
                masks.update(masked.tobytes())
            advance()
    return digest_of(tokens.hexdigest(), masks.hexdigest())
