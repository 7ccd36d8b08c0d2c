"""A file of tokens, and the ways in which files say where their documents begin."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from torchtitan.data.tokens.declared_tokenizer import DeclaredTokenizer
from torchtitan.data.tokens.disk_array import DiskArray, StampedFile


class Origin(NamedTuple):
    """Where a document came from."""

    file: str
    record: int | None  # from 1. None: the file does not number its documents


class TokenFile(ABC):
    """An array of tokens on disk, with any loss mask. Each subclass finds the documents in one kind of file."""

    needs_dtype = False  # whether `data.token_dtype` decided how it is read
    mask: DiskArray | None = None  # of conversations: true for each token that the loss leaves out
    counted: DiskArray | None = None  # another program's loss mask: nonzero for each token that the loss counts
    is_mask_in_fingerprint = True  # see `SourceOverrides.masks_in_fingerprint`
    declared: DeclaredTokenizer | None = None  # the tokenizer that another program's file names

    def __init__(self, tokens: DiskArray, *indexes: DiskArray) -> None:
        self.tokens, self._indexes = tokens, indexes

    @abstractmethod
    def starts(self, low: int, high: int) -> np.ndarray:
        """Returns the offsets from `low` up to `high` at which a document begins."""

    @abstractmethod
    def origins(self, low: int, high: int) -> list[Origin]:
        """Returns the documents that those tokens belong to."""

    def check_unchanged(self, with_index: bool) -> None:
        for stored in (self.tokens, *self._indexes) if with_index else (self.tokens,):
            stored.file.check_unchanged()
        if mask := self.mask or self.counted:
            mask.file.check_unchanged()

    @property
    def stored_files(self) -> list[StampedFile]:
        """The files whose changes a resume looks for."""
        counted = self.counted if self.is_mask_in_fingerprint else None
        return [each.file for each in (self.tokens, *self._indexes, self.mask, counted) if each]

    def masked(self, low: int, high: int) -> np.ndarray | None:
        """Returns whether the loss leaves out each of those tokens, or None if the file has no mask."""
        if self.counted:
            return self.counted.read(low, high) == 0
        return self.mask.read(low, high) if self.mask else None

    def _numbered(self, documents: range) -> list[Origin]:
        return [Origin(str(self.tokens.path), document + 1) for document in documents]


class IndexedFile(TokenFile):
    """`offsets` has the start of each document, or with `first_is_implied` of each but the first."""

    def __init__(self, tokens: DiskArray, offsets: DiskArray, first_is_implied: bool = False) -> None:
        super().__init__(tokens, offsets)
        self._offsets, self._implied = offsets, int(first_is_implied)

    def starts(self, low: int, high: int) -> np.ndarray:
        first = self._offsets.count_below(low)
        found = self._offsets.read(first, self._offsets.count_below(high, first))
        return np.append(0, found) if self._implied and low == 0 else found

    def origins(self, low: int, high: int) -> list[Origin]:
        return self._numbered(self._documents(low, high))

    def _documents(self, low: int, high: int) -> range:
        first, last = (self._offsets.count_below(offset) + self._implied for offset in (low + 1, high))
        return range(first - 1, last)


class MegatronFile(TokenFile):
    """A document is a run of sequences, each of which has its offset in bytes."""

    def __init__(self, tokens: DiskArray, pointers: DiskArray, documents: DiskArray) -> None:
        super().__init__(tokens, pointers)
        self._pointers, self._documents = pointers, documents

    def starts(self, low: int, high: int) -> np.ndarray:
        size = self.tokens.dtype.itemsize
        first = self._pointers.count_below(low * size)
        last = self._pointers.count_below(high * size, first)
        before = self._documents.count_below(first)
        sequences = self._documents.read(before, self._documents.count_below(last, before))
        return self._pointers.read(first, last)[sequences - first] // size

    def origins(self, low: int, high: int) -> list[Origin]:
        sequences = (self._pointers.count_below(offset * self.tokens.dtype.itemsize) for offset in (low + 1, high))
        first, last = map(self._documents.count_below, sequences)
        return self._numbered(range(first - 1, last))


class Separators(NamedTuple):
    bos: int | None
    eos: int | None
    from_file: bool = False  # the file's header or metadata gives them, and not the job's tokenizer


class UnindexedFile(TokenFile):
    """With no index, a document begins at a BOS or after an EOS."""

    def __init__(self, tokens: DiskArray, separators: Separators, needs_dtype: bool = False) -> None:
        super().__init__(tokens)
        self._bos, self._eos = (-1 if token is None else token for token in (separators.bos, separators.eos))
        self.separators, self.needs_dtype = separators, needs_dtype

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

    def origins(self, low: int, high: int) -> list[Origin]:
        return [Origin(str(self.tokens.path), None)]
