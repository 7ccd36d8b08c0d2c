"""Token files, used as they are: `.npy`, the output of `torchtitan tokenize`, and Megatron's `.bin` with `.idx`."""

import bisect
import functools
import os
import struct
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from torchtitan.data.files import MANIFEST, STARTS_FILE, TOKEN_FILE, sibling
from torchtitan.data.tokens.token_folder import STARTS_TYPE, read_manifest
from torchtitan.errors import InputError
from torchtitan.faults import reading, unreadable
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import advance
from torchtitan.tokenizer.loading import Tokenizer

_MEGATRON_MAGIC = b"MMIDIDX\x00\x00"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype, sequences, entries of the document index
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
# A corpus may have more files than a process may hold open.
KEPT_OPEN = 256


@dataclass(frozen=True, eq=False)
class Stored:
    """An array inside a file."""

    path: Path
    dtype: np.dtype
    length: int
    offset: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.length * self.dtype.itemsize

    def read(self, low: int, high: int) -> np.ndarray:
        """One request for just these. A map would read far around each sample, and count all of it as resident."""
        size = self.dtype.itemsize
        try:
            file = _opened(self)
            content = os.pread(file.descriptor, (high - low) * size, self.offset + low * size)
        except OSError as error:
            raise unreadable(self.path, error) from None
        if len(content) < (high - low) * size:
            raise InputError(f"{self.path} has become shorter while it was in use. Restore it, and resume.")
        return np.frombuffer(content, self.dtype)

    @property
    def mapped(self) -> np.ndarray:
        """For searching an index."""
        return _mapped(self)


class _Open:
    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


@functools.lru_cache(KEPT_OPEN)
def _opened(stored: Stored) -> _Open:
    return _Open(stored.path)


@functools.lru_cache(KEPT_OPEN)
def _mapped(stored: Stored) -> np.ndarray:
    # A plain array is indexed several times faster than a `memmap`.
    with reading(stored.path):
        return np.asarray(np.memmap(stored.path, stored.dtype, "r", stored.offset, (stored.length,)))


class TokenFile(ABC):
    def __init__(self, tokens: Stored) -> None:
        self.tokens = tokens

    @abstractmethod
    def starts(self, low: int, high: int) -> np.ndarray:
        """The offsets from `low` up to `high` at which a document begins."""


class _Listed(TokenFile):
    def __init__(self, tokens: Stored, starts: Stored) -> None:
        super().__init__(tokens)
        self._starts = starts

    def starts(self, low: int, high: int) -> np.ndarray:
        offsets = self._starts.mapped
        return offsets[slice(*offsets.searchsorted([low, high]))]


class _Megatron(TokenFile):
    """A document is a run of sequences, each of which has its offset in bytes."""

    def __init__(self, tokens: Stored, pointers: Stored, documents: Stored) -> None:
        super().__init__(tokens)
        self._pointers, self._documents = pointers, documents

    def starts(self, low: int, high: int) -> np.ndarray:
        pointers, documents, size = self._pointers.mapped, self._documents.mapped, self.tokens.dtype.itemsize
        # Not `searchsorted`, which would first copy the whole of these unaligned arrays.
        first, last = (bisect.bisect_left(documents, bisect.bisect_left(pointers, at * size)) for at in (low, high))
        return np.array([pointers[sequence] for sequence in documents[first:last].tolist()], np.int64) // size


class _Bare(TokenFile):
    """With no index, a document begins at a BOS or after an EOS."""

    def __init__(self, tokens: Stored, tokenizer: Tokenizer) -> None:
        super().__init__(tokens)
        self._bos, self._eos = (-1 if token is None else token for token in (tokenizer.bos_id, tokenizer.eos_id))

    def starts(self, low: int, high: int) -> np.ndarray:
        # Two tokens of context come first.
        tokens = np.full(high - low + 2, -2, np.int64)
        tokens[max(0, 2 - low) :] = self.tokens.read(max(0, low - 2), high)
        opens = tokens[1:-1] == self._eos
        if self._bos == self._eos:
            opens &= tokens[:-2] != self._eos  # the second of a pair is a BOS
        else:
            opens |= tokens[2:] == self._bos
        if low == 0:
            opens[0] = True
        return opens.nonzero()[0] + low


def open_token_file(path: Path, tokenizer: Tokenizer) -> TokenFile:
    advance()  # a corpus may have a million files
    with reading(path):
        if path.suffix.lower() == ".npy":
            return _Bare(_numpy(path), tokenizer)
        if path.name == TOKEN_FILE and path.with_name(MANIFEST).exists():
            return _ours(path, tokenizer)
        return _megatron(path)


def _numpy(path: Path) -> Stored:
    try:
        tokens = np.lib.format.open_memmap(path, mode="r")
    except OSError:
        raise
    except Exception as error:  # a damaged header fails in many ways
        raise InputError(f"{path} is empty, cut short or not a NumPy array of integers: {error}.") from None
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise InputError(
            f"{path} holds {tokens.dtype} of shape {tokens.shape}, but a token file is one-dimensional integers."
        )
    return Stored(path, tokens.dtype, len(tokens), tokens.offset)


def _ours(path: Path, tokenizer: Tokenizer) -> TokenFile:
    manifest = read_manifest(path.parent)
    if manifest.resume_at is not None:
        raise InputError(f"{path.parent} is unfinished. Run the same `torchtitan tokenize` again, and it will go on.")
    if manifest.tokenizer != tokenizer.fingerprint:
        logger.warning(f"{path.parent} was made by another tokenizer than this run's. Check model.tokenizer_path.")
    tokens = Stored(path, np.dtype(manifest.dtype), manifest.tokens)
    starts = Stored(path.with_name(STARTS_FILE), STARTS_TYPE, manifest.documents)
    for stored in (tokens, starts):
        _check_size(stored, MANIFEST)
    return _Listed(tokens, starts)


def _megatron(path: Path) -> TokenFile:
    index = sibling(path, ".idx")
    if not index.exists():
        raise InputError(f"{path} has no {index.name} beside it to give its dtype. Add that, or save the ids as .npy.")
    with index.open("rb") as file:
        header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\xff")
    magic, version, code, sequences, entries = _MEGATRON_HEADER.unpack(header)
    if magic != _MEGATRON_MAGIC or version != 1 or code not in _MEGATRON_DTYPES:
        raise InputError(f"{index} is not a Megatron index of version 1 over integer tokens.")
    dtype = np.dtype(_MEGATRON_DTYPES[code])
    lengths = Stored(index, np.dtype("<i4"), sequences, _MEGATRON_HEADER.size)
    pointers = Stored(index, STARTS_TYPE, sequences, lengths.end)
    documents = Stored(index, STARTS_TYPE, entries, pointers.end)
    if index.stat().st_size < documents.end:
        raise InputError(f"{index} is cut short: its header promises {sequences:,} sequences. Copy it again.")
    count = 0
    if sequences:
        pointer, length = (int(stored.read(sequences - 1, sequences)[0]) for stored in (pointers, lengths))
        count = pointer // dtype.itemsize + length
    tokens = Stored(path, dtype, count)
    _check_size(tokens, index.name)
    return _Megatron(tokens, pointers, documents)


def _check_size(stored: Stored, index: str) -> None:
    if (size := stored.path.stat().st_size) != stored.end:
        raise InputError(
            f"{stored.path} has {size:,} bytes, but {index} promises {stored.end:,}. Copy it or make it again."
        )
