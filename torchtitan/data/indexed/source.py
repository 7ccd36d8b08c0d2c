"""Samples by global index, so that any rank can read any of them."""

import bisect
import copy
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from torchtitan.data.indexed.epochs import LengthPhase, TokenOrder, begun_epoch
from torchtitan.data.tokens.corpus import Corpus, Windows
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError
from torchtitan.runtime.seeds import keyed_generator

_SYNTHETIC_DOCUMENTS = 3  # in a window, on average


class Samples(Protocol):
    description: str
    fingerprint: str
    size: int  # in tokens; 0 if there is no end

    def resized(self, window: int, seed: int, shift: int = 0) -> "Samples":
        """Returns the samples of that length, in that seed's order if they are shuffled. `shift` is a `Position`'s."""

    def read(self, samples: range, documents: bool = False) -> Windows: ...

    def origins(self, sample: int) -> list[Origin]:
        """The documents in that sample."""


class TokenSource:
    """A corpus split into disjoint windows. An epoch leaves out only the tokens that are too few for another."""

    def __init__(self, corpus: Corpus, window: int, seed: int | None, fingerprint: str | None = None) -> None:
        self._corpus, self._window, self._seed, self._shift = corpus, window, seed, 0
        self._planned: TokenOrder | None = None
        self.size = corpus.size
        self._check_size()
        self.description = f"{corpus.name}: {corpus.size:,} tokens, {corpus.size // window:,} samples an epoch"
        self.fingerprint = fingerprint or corpus.fingerprint()

    def _check_size(self) -> None:
        if self.size < self._window:
            raise InputError(
                f"{self._corpus.name} has {self.size} tokens, but one sample needs {self._window}. "
                "Add text, or lower training.seq_len."
            )

    def plan(self, stretches: Sequence[LengthPhase] | None, saved: Mapping[str, Any], offset: int, seed: int) -> None:
        """Goes on from `offset`, where `saved` was the result of `state`. With no stretches, each length is alone."""
        if stretches is None:
            self._planned = None
            return
        begun = None
        if offset:
            epoch = saved.get("epoch") or TokenOrder.of_one_length(self.size, saved["window"]).state(offset)
            begun = begun_epoch(epoch, offset)
        stretches = stretches or ([] if begun else [LengthPhase(self._window, 0)])
        self._planned = TokenOrder.planned(self.size, stretches, self._seed is not None, begun)

    def order(self, window: int) -> TokenOrder:
        return self._planned or TokenOrder.of_one_length(self.size, window)

    def state(self, offset: int, window: int) -> dict[str, Any]:
        """Empty where the offset says it all, as in a job with one length."""
        epoch = self.order(window).state(offset)
        is_implied = not offset or epoch == TokenOrder.of_one_length(self.size, window).state(offset)
        return {} if is_implied else {"epoch": epoch}

    def resized(self, window: int, seed: int, shift: int = 0) -> "TokenSource":
        other = copy.copy(self)
        other._window, other._seed, other._shift = window, None if self._seed is None else seed, shift
        other._check_size()
        return other

    def spans(self, samples: range) -> list[list[range]]:
        """Returns each sample's tokens in the corpus. One has several spans only if the recipe did not foresee it."""
        offsets = range(self._shift + samples.start * self._window, self._shift + samples.stop * self._window)
        rows, room = list[list[range]](), 0
        for span in self.order(self._window).spans(offsets, self._seed):
            while span:
                if not room:
                    rows.append([])
                    room = self._window
                rows[-1].append(span[:room])
                span, room = span[room:], room - len(rows[-1][-1])
        return rows

    def origins(self, sample: int) -> list[Origin]:
        (spans,) = self.spans(range(sample, sample + 1))
        return [origin for span in spans for origin in self._corpus.origins(span.start, len(span))]

    def find(self, origin: Origin, sample: int, most: int) -> tuple[int, list[range]]:
        """As `TokenOrder.find`, for one of that sample's documents."""
        (spans,) = self.spans(range(sample, sample + 1))

        def is_other(token: int) -> bool:
            return origin not in self._corpus.origins(token, 1)

        starts = (at for span in spans for at in (span.start, *self._corpus.document_starts(span.start, span.stop)))
        inside = next((start for start in starts if not is_other(start)), None)
        if inside is None:  # an empty document
            return 0, []
        before, after = (
            bisect.bisect(side, False, key=is_other) for side in (range(inside)[::-1], range(inside, self.size))
        )
        tokens, offset = range(inside - before, inside + after), self._shift + sample * self._window
        return self.order(self._window).find(tokens, offset, self._seed, most)

    def read(self, samples: range, documents: bool = False) -> Windows:
        rows = self.spans(samples)
        if all(len(spans) == 1 for spans in rows):
            return self._corpus.read([span.start for (span,) in rows], self._window, documents)
        windows = Windows.blank(len(rows), self._window)
        for row, spans in enumerate(rows):
            column = 0
            for span in spans:
                for whole, part in zip(windows, self._corpus.read([span.start], len(span), documents), strict=True):
                    whole[row, column : column + len(span)] = part[0]
                if documents and column:  # the text before it is unrelated
                    windows.opens[row, column] = True
                column += len(span)
        return windows

    @property
    def corpus(self) -> Corpus:
        return self._corpus


class SyntheticSource:
    """Endless random tokens. Low ids are the more common, as in text, so that there is something to learn."""

    description = "synthetic tokens"
    fingerprint = "synthetic"
    size = 0

    def __init__(self, window: int, vocab_size: int, seed: int) -> None:
        self._window, self._vocab_size, self._seed = window, vocab_size, seed

    def resized(self, window: int, seed: int, shift: int = 0) -> "SyntheticSource":
        return SyntheticSource(window, self._vocab_size, seed)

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
