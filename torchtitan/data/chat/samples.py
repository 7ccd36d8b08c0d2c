"""Tokenised conversations as samples by global index."""

import bisect
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from torchtitan.data.chat.packing import pack
from torchtitan.data.order import windows_for
from torchtitan.data.tokens.corpus import Corpus, Windows
from torchtitan.data.tokens.token_file import Origin
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import advance
from torchtitan.runtime.remembered import remembered

# The conversations that begin within so many windows of tokens are packed together. Saved positions depend on it.
GROUP = 128
_KEPT_GROUPS = 64

Span = tuple[int, int]  # a conversation's first token in the corpus, and its length in the window


class Packing:
    """Only each group's start and number of windows are kept. A group is packed again when one of them is read."""

    def __init__(self, corpus: Corpus, window: int, together: bool = True) -> None:
        """Without `together`, each conversation has a window of its own, and attention needs no mask."""
        self.corpus, self.window, self._together = corpus, window, together
        survey = remembered(lambda: f"packing-{corpus.fingerprint()}-{window}-{together}", self._survey)
        self._edges, self._ends, (self.conversations, self.cut, kept) = survey
        self.count = self._ends[-1]
        self.padding = 1 - kept / (self.count * window)
        self._group = functools.lru_cache(_KEPT_GROUPS)(self._spans_in)

    def note_cuts(self) -> None:
        if self.cut:
            logger.warning(
                f"{self.cut:,} of the {self.conversations:,} conversations in {self.corpus.name} are longer than "
                f"{self.window:,} tokens, and are cut there."
            )

    def spans(self, index: int) -> list[Span]:
        group = bisect.bisect_right(self._ends, index) - 1
        return self._group(group)[index - self._ends[group]]

    def read(self, indices: Sequence[int]) -> Windows:
        windows = Windows.blank(len(indices), self.window)
        windows.pad(slice(None))
        for row, index in enumerate(indices):
            column = 0
            for start, length in self.spans(index):
                for whole, part in zip(windows, self.corpus.read([start], length, documents=False), strict=True):
                    whole[row, column : column + length] = part[0]
                windows.opens[row, column], column = True, column + length
        return windows

    def _survey(self) -> list[list[int]]:
        """The groups' edges in tokens and in windows; and the counts of conversations, cuts and kept tokens."""
        edges, ends, counts = [0], [0], np.zeros(3, np.int64)
        for bounds in self._groups():
            lengths = np.diff(bounds)
            counts += len(lengths), (lengths > self.window).sum(), lengths.clip(max=self.window).sum()
            edges.append(bounds[-1])
            ends.append(ends[-1] + len(self._pack(lengths.tolist())))
        return [edges, ends, counts.tolist()]

    def _groups(self) -> Iterator[list[int]]:
        """Where each of a group's conversations begins, and where the last one ends."""
        held: list[int] = []
        for start in range(0, self.corpus.size, GROUP * self.window):
            if starts := self.corpus.document_starts(start, start + GROUP * self.window):
                yield from [[*held, starts[0]]] * bool(held)
                held = starts
            advance()
        yield [*held, self.corpus.size]

    def _pack(self, lengths: list[int]) -> list[list[int]]:
        return pack(lengths, self.window) if self._together else [[index] for index in range(len(lengths))]

    def _spans_in(self, group: int) -> list[list[Span]]:
        start, stop = self._edges[group : group + 2]
        starts = self.corpus.document_starts(start, stop)
        lengths = np.diff([*starts, stop]).tolist()
        return [[(starts[at], min(lengths[at], self.window)) for at in each] for each in self._pack(lengths)]


class Conversations:
    """The `Samples` of a corpus of conversations. Each epoch has the same windows, in a new order."""

    def __init__(self, corpus: Corpus, window: int, seed: int | None, like: "Conversations | None" = None) -> None:
        """`like` has the same corpus, and lends what it has computed."""
        self.corpus, self.size, self._seed = corpus, corpus.size, seed
        self.fingerprint: str = like.fingerprint if like else corpus.fingerprint()
        self._packings: dict[int, Packing] = like._packings if like else {}
        if window not in self._packings:
            self._packings[window] = Packing(corpus, window)
            self._packings[window].note_cuts()
        self.packing = packing = self._packings[window]
        self.description = (
            f"{corpus.name}: {packing.conversations:,} conversations of {corpus.size:,} tokens, {packing.count:,} "
            f"samples an epoch, {packing.padding:.1%} padding"
        )

    def resized(self, window: int, seed: int) -> "Conversations":
        return Conversations(self.corpus, window, None if self._seed is None else seed, self)

    def read(self, samples: range, documents: bool = False) -> Windows:
        """Conversations are kept apart whatever `documents` is."""
        return self.packing.read(windows_for(samples, self.packing.count, self._seed).tolist())

    def epochs(self, samples: int, window: int) -> float:
        """After so many samples of that length. For a length that it never had, by the packing that it began with."""
        packing = self._packings.get(window, self.packing)
        return samples * window / (packing.count * packing.window)

    def origins(self, sample: int) -> list[Origin]:
        (index,) = windows_for(range(sample, sample + 1), self.packing.count, self._seed).tolist()
        return [origin for span in self.packing.spans(index) for origin in self.corpus.origins(*span)]
