"""Samples by global index, so that any rank can read any of them."""

import bisect
from typing import Protocol

import numpy as np

from torchtitan.data.order import samples_for, windows_for
from torchtitan.data.tokens.corpus import Corpus, Windows
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError
from torchtitan.runtime.seeds import keyed_generator

_SYNTHETIC_DOCUMENTS = 3  # in a window, on average


class Samples(Protocol):
    description: str
    fingerprint: str
    size: int  # in tokens; 0 if there is no end

    def resized(self, window: int, seed: int) -> "Samples":
        """The same tokens in windows of that length, and in that seed's order if they are shuffled."""

    def read(self, samples: range, documents: bool = False) -> Windows: ...

    def origins(self, sample: int) -> list[Origin]:
        """The documents in that sample."""


class Packed:
    """A corpus split into disjoint windows. An epoch leaves out only the last, partial one."""

    def __init__(self, corpus: Corpus, window: int, seed: int | None, fingerprint: str | None = None) -> None:
        self._corpus, self._window, self._seed = corpus, window, seed
        self.size, self._count = corpus.size, corpus.size // window
        if not self._count:
            raise InputError(
                f"{corpus.name} has {corpus.size} tokens, but one sample needs {window}. "
                "Add text, or lower training.seq_len."
            )
        self.description = f"{corpus.name}: {corpus.size:,} tokens, {self._count:,} samples an epoch"
        self.fingerprint = fingerprint or corpus.fingerprint()

    def resized(self, window: int, seed: int) -> "Packed":
        return Packed(self._corpus, window, None if self._seed is None else seed, self.fingerprint)

    def origins(self, sample: int) -> list[Origin]:
        (index,) = windows_for(range(sample, sample + 1), self._count, self._seed).tolist()
        return self._corpus.origins(index * self._window, self._window)

    def samples_with(self, origin: Origin, sample: int) -> list[int]:
        """All those of that sample's epoch that hold a part of one of its documents."""
        (index,) = windows_for(range(sample, sample + 1), self._count, self._seed).tolist()

        def lacks(other: int) -> bool:
            return origin not in self._corpus.origins(other * self._window, self._window)

        before, after = (
            bisect.bisect(side, False, key=lacks) for side in (range(index)[::-1], range(index, self._count))
        )
        return samples_for(
            range(index - before, index + after), sample // self._count, self._count, self._seed
        ).tolist()

    def read(self, samples: range, documents: bool = False) -> Windows:
        starts = windows_for(samples, self._count, self._seed) * self._window
        return self._corpus.read(starts.tolist(), self._window, documents)

    @property
    def corpus(self) -> Corpus:
        return self._corpus


class Synthetic:
    """Endless random tokens. Low ids are the more common, as in text, so that there is something to learn."""

    description = "synthetic tokens"
    fingerprint = "synthetic"
    size = 0

    def __init__(self, window: int, vocab_size: int, seed: int) -> None:
        self._window, self._vocab_size, self._seed = window, vocab_size, seed

    def resized(self, window: int, seed: int) -> "Synthetic":
        return Synthetic(window, self._vocab_size, seed)

    def origins(self, sample: int) -> list[Origin]:
        return []

    def read(self, samples: range, documents: bool = False) -> Windows:
        windows = Windows.blank(len(samples), self._window)
        for row, index in enumerate(samples):
            chance = keyed_generator(self._seed, "sample", index)
            ranks = ((self._vocab_size + 1) ** chance.random(self._window)).astype(np.int64)
            windows.tokens[row] = ranks.clip(max=self._vocab_size) - 1
            if documents:
                windows.opens[row] = chance.random(self._window) < _SYNTHETIC_DOCUMENTS / self._window
        return windows
