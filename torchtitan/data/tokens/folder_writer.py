"""Writes text as a token folder, on all cores, in bounded memory, and from where an earlier attempt stopped."""

import collections
import contextlib
import functools
import json
import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from torchtitan.data.documents.reader import ShardedText, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.files.listing import MANIFEST, MASK_FILE, NAMES_FILE, ORIGINS_FILE, STARTS_FILE, TOKEN_FILE
from torchtitan.data.tokens.encoding import Encoded, EncodingError, encode, encode_conversations, encode_rearranged
from torchtitan.data.tokens.manifest import (
    FIM_VERSION,
    FORMAT_VERSION,
    STARTS_TYPE,
    Place,
    TokenManifest,
    has_files_of,
    read_manifest,
    runs_of,
)
from torchtitan.data.tokens.parts import CorpusPart
from torchtitan.errors import count_of
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.runtime.machine import usable_cores
from torchtitan.storage.files import write_atomically
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder, spelled_in_messages, template_digest
from torchtitan.tokenizer.chat.templates import template_files

_BATCH_CHARACTERS, _BATCH_RECORDS = 2**18, 2**12
_SAVE_SECONDS = 2.0
OTHER_TEXT = "other text"


class _Batch(NamedTuple):
    chunks: list[TextChunk]
    places: list[Place]  # of the documents that begin in it
    skipped: int
    end: tuple[int, FileCursor]
    progress: int


def write_tokens(
    text: ShardedText,
    tokenizer: Tokenizer,
    folder: Path,
    threads: int = 0,
    enough: int = 0,
    part: CorpusPart | None = None,
    vocabulary: str | None = None,
    before_write: Callable[[], None] = lambda: None,
    chat: ChatEncoder | None = None,
) -> TokenManifest:
    """Tokenises `text` into the folder, and with `enough` stops soon after that many tokens.

    The caller holds a lock, which `before_write` checks.
    """
    manifest = _begin(text, tokenizer, folder, chat)
    # Also in a finished part, whose own tokens are still right after another part's file was mended.
    if manifest.has_origins and (manifest.part, manifest.vocabulary) != (part, vocabulary):
        manifest.part, manifest.vocabulary = part, vocabulary
        _save(manifest, folder, [])
    if manifest.resume_at is None:
        return manifest
    if chat:
        for name, source in template_files(chat.sources).items():
            (folder / name).write_bytes(source.encode())
    elif tokenizer.eos_id is None:
        logger.warning("The tokenizer names no eos_token in a tokenizer_config.json, so generation will not stop.")
    spellable = set((spelled_in_messages(chat.tokenizer) if chat else tokenizer.spelled).values())
    spellable -= set(manifest.fim.markers if manifest.fim else ())
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context(_open_at(folder / name, size)) for name, size in manifest.sizes().items()}
        if ORIGINS_FILE in files:
            names = files[NAMES_FILE] = stack.enter_context((folder / NAMES_FILE).open("wb"))
            names.write(json.dumps([*text.names], indent=0).encode())
        show = stack.enter_context(_progress(sum(text.sizes)))
        threads = threads or usable_cores()
        pool = ThreadPoolExecutor(threads)
        stack.callback(pool.shutdown, cancel_futures=True)
        saved = time.monotonic()
        work = functools.partial(_encode, text, tokenizer, chat, threads)
        for batch, encoded in _encoded(_batches(text, *manifest.resume_at), work, pool, 2 * threads):
            before_write()
            _append(batch, encoded, files, manifest)
            manifest.spelled_ids = sorted({*manifest.spelled_ids, *_among(encoded.tokens, spellable)})
            show(batch.progress)
            advance()
            if 0 < enough <= manifest.tokens:
                show(sum(text.sizes))
                break
            if time.monotonic() - saved >= _SAVE_SECONDS:
                _save(manifest, folder, files.values())
                saved = time.monotonic()
        manifest.resume_at = None
        before_write()
        _save(manifest, folder, files.values())
    return manifest


def _among(tokens: np.ndarray, ids: set[int]) -> set[int]:
    """Returns those of `ids` that occur."""
    if not ids:
        return set()
    return ids.intersection(tokens[(tokens >= min(ids)) & (tokens <= max(ids))].tolist())


def _open_at(path: Path, size: int) -> IO[bytes]:
    """Opens without appending, so that a last write of a writer that lost its lock lands on the same bytes."""
    path.touch()
    file = path.open("r+b")
    file.truncate(size)
    file.seek(size)
    return file


def _append(batch: _Batch, encoded: Encoded, files: Mapping[str, IO[bytes]], manifest: TokenManifest) -> None:
    if lost := encoded.lost:
        places = [place for document, place in enumerate(batch.places) if document not in lost]
        batch = batch._replace(places=places, skipped=batch.skipped + len(lost))
        encoded = encoded._replace(starts=np.delete(encoded.starts, list(lost)))
        manifest.lost += sum(lost.values())
    files[TOKEN_FILE].write(encoded.tokens.astype(manifest.dtype).data)
    files[STARTS_FILE].write((encoded.starts + manifest.tokens).astype(STARTS_TYPE).data)
    if encoded.masked is not None:
        files[MASK_FILE].write(encoded.masked.data)
    if ORIGINS_FILE in files:
        runs = runs_of(batch.places, manifest.documents)
        files[ORIGINS_FILE].write(runs.tobytes())
        manifest.runs += len(runs)
    manifest.tokens += len(encoded.tokens)
    manifest.documents += len(encoded.starts)
    manifest.skipped += batch.skipped
    manifest.text_bytes += encoded.text_bytes
    manifest.lost_bytes += encoded.lost_bytes
    manifest.resume_at = batch.end


def new_manifest(text: ShardedText, tokenizer: Tokenizer, chat: ChatEncoder | None) -> TokenManifest:
    return TokenManifest(
        format_version=FIM_VERSION if text.fim else FORMAT_VERSION,
        dtype="<u2" if tokenizer.vocab_size <= 2**16 else "<u4",
        tokenizer=tokenizer.fingerprint,
        inputs=text.identity,
        conversations=chat is not None,
        template=template_digest(chat.tokenizer) if chat else None,
        single_separator=tokenizer.rule.single_separator,
        special_tokens=tokenizer.spelled,
        fim=text.fim.rearrangement if text.fim else None,
    )


def difference(found: TokenManifest, wanted: TokenManifest) -> str | None:
    """Returns what a folder was made with that `wanted` is not, if anything."""
    if found.tokenizer != wanted.tokenizer:
        return "another tokenizer"
    if found.template != wanted.template:
        return "another chat template"
    if found.rule != wanted.rule:
        return "other special tokens"
    if found.fim != wanted.fim:
        return "other settings for fill-in-the-middle"
    return OTHER_TEXT if found.inputs != wanted.inputs else None


def _begin(text: ShardedText, tokenizer: Tokenizer, folder: Path, chat: ChatEncoder | None) -> TokenManifest:
    """Returns the manifest to go on from. The caller has seen to it that what else the folder holds may go."""
    fresh = new_manifest(text, tokenizer, chat)
    if (folder / MANIFEST).exists():
        found = read_manifest(folder)
        if other := difference(found, fresh):
            if found.tokens:
                logger.warning(f"{folder} was begun with {other}, so this starts afresh.")
            for name in found.file_names():
                (folder / name).unlink(missing_ok=True)
        elif has_files_of(folder, found):
            if found.resume_at is not None and found.tokens:
                logger.info(f"Resuming after {count_of(found.documents, 'document')} and {found.tokens:,} tokens.")
            return found
    _save(fresh, folder, [])
    return fresh


def _save(manifest: TokenManifest, folder: Path, files: Iterable[IO[bytes]]) -> None:
    for file in files:
        file.flush()
        os.fsync(file.fileno())
    write_atomically(folder / MANIFEST, manifest.to_json().encode(), durable=True)


def _batches(text: ShardedText, first: int, start: FileCursor) -> Iterator[_Batch]:
    chunks: list[TextChunk] = []
    places: list[Place] = []
    size = skipped = 0
    before = sum(text.sizes[:first])
    for index in range(first, len(text.sizes)):
        shard = text.open(index, start if index == first else FileCursor())
        for chunk in shard:
            if chunk.text:
                chunks.append(chunk)
                size += len(chunk.text)
                if chunk.opens:
                    places.append((index, chunk.record))
            else:
                skipped += 1
                advance()
            if size >= _BATCH_CHARACTERS or len(chunks) >= _BATCH_RECORDS:
                yield _Batch(chunks, places, skipped, (index, shard.tell()), before + shard.bytes_read)
                chunks, places, size, skipped = [], [], 0, 0
        before += text.sizes[index]
    yield _Batch(chunks, places, skipped, (len(text.sizes), FileCursor()), before)


def _encode(text: ShardedText, tokenizer: Tokenizer, chat: ChatEncoder | None, threads: int, batch: _Batch) -> Encoded:
    try:
        if text.fim:
            return encode_rearranged(batch.chunks, tokenizer, text.fim)
        return encode_conversations(batch.chunks, chat, threads) if chat else encode(batch.chunks, tokenizer)
    except EncodingError as error:
        raise error.named(text, batch.places) from None


def _encoded(
    batches: Iterator[_Batch], work: Callable[[_Batch], Encoded], pool: ThreadPoolExecutor, ahead: int
) -> Iterator[tuple[_Batch, Encoded]]:
    """Encodes batches in order. Both tokenizer libraries release the interpreter's lock, so threads use every core."""
    waiting: collections.deque[Future[tuple[_Batch, Encoded]]] = collections.deque()
    for batch in batches:
        waiting.append(pool.submit(lambda batch: (batch, work(batch)), batch))
        if len(waiting) > ahead:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Callable[[int], None]]:
    from rich import progress
    from rich.console import Console

    # Wherever the log goes.
    output = next((getattr(handler, "stream", None) for handler in logger.handlers), None) or sys.stdout
    quiet = not logger.isEnabledFor(logging.INFO)
    with progress.Progress(console=Console(file=output), disable=quiet, refresh_per_second=2) as bar:
        task = bar.add_task("Tokenising", total=total)
        yield lambda done: bar.update(task, completed=done)
