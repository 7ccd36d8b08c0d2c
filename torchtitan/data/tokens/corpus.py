"""A corpus of token files, and the samples that are read from it."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from torchtitan.data.tokens.token_file import Origin, TokenFile
from torchtitan.errors import InputError
from torchtitan.progress import advance

_PROBES, _PROBE_TOKENS = 256, 2048


class _FileRange(NamedTuple):
    file: TokenFile
    low: int
    high: int


class SampleBatch(NamedTuple):
    """A batch of samples on the host. Each array is [samples, seq_len + 1]."""

    tokens: np.ndarray  # int64, all within the vocabulary
    opens: np.ndarray  # whether a document begins at each token; all false unless documents were asked for
    masked: np.ndarray  # whether the loss leaves it out; all false in text with no mask

    @classmethod
    def blank(cls, samples: int, length: int) -> "SampleBatch":
        return cls(*(np.zeros((samples, length), dtype) for dtype in (np.int64, bool, bool)))

    def pad(self, rows: slice | np.ndarray) -> None:
        """Fills blank rows with padding, before conversations go into them. Padding attends only to itself."""
        self.opens[rows] = self.masked[rows] = True

    def put(self, row: int, column: int, part: "SampleBatch") -> None:
        """Copies the single row of `part` into that place."""
        for whole, values in zip(self, part, strict=True):
            whole[row, column : column + values.shape[1]] = values[0]

    def padding(self, row: int) -> int:
        """Returns the number of padding tokens at the end of the row."""
        return int((self.opens[row] & self.masked[row] & (self.tokens[row] == 0))[::-1].cumprod().sum())

    def positions(self) -> np.ndarray:
        """Returns [samples, seq_len], counted from the start of the document or the sample, whichever is later."""
        steps = np.arange(self.opens.shape[1] - 1)
        return steps - np.maximum.accumulate(steps * self.opens[:, :-1], axis=1)


class Corpus:
    """Token files that are read as if they lay end to end."""

    def __init__(
        self, name: str, files: Sequence[TokenFile], vocab_size: int, parts: Sequence[_FileRange] | None = None
    ) -> None:
        """With `parts`, it has only those ranges of the files."""
        self.name, self.files, self._vocab_size = name, files, vocab_size
        self._parts = [_FileRange(file, 0, file.tokens.length) for file in files] if parts is None else parts
        self._excluded_in: Mapping[TokenFile, Sequence[range]] = {}
        self.excluded: list[range] = []  # held-out tokens in which a resumed run's position counts, in order
        self.excluded_names: Sequence[str] = ()  # the files that those were read from
        self._starts = [0, *itertools.accumulate(high - low for _, low, high in self._parts)]
        self.size, self.file_count = self._starts[-1], len(files)
        kinds = {file.mask is not None: file for file in files if file.tokens.length}
        if len(kinds) > 1:
            raise InputError(
                f"{kinds[True].tokens.path} holds conversations, and {kinds[False].tokens.path} plain text. Give each "
                "kind an entry of data.sources."
            )
        self.holds_conversations = True in kinds
        self.has_loss_masks = any(file.counted for file in files)

    def only(self, ranges: Sequence[range]) -> "Corpus":
        """Returns a corpus of those ranges of this one, end to end."""
        parts = [_FileRange(*span[:3]) for tokens in ranges for span in self._spans(tokens.start, len(tokens))]
        corpus = Corpus(self.name, self.files, self._vocab_size, parts)
        corpus.exclude(self._excluded_in, self.excluded_names)
        return corpus

    def exclude(self, ranges: Mapping[TokenFile, Sequence[range]], names: Sequence[str]) -> None:
        """Marks those tokens of each file as `excluded`. They keep their place, and a source must not read them."""
        self._excluded_in, self.excluded_names, self.excluded = ranges, names, []
        for (file, low, high), start in zip(self._parts, self._starts, strict=False):
            for tokens in ranges.get(file, ()):
                if shared := range(max(low, tokens.start), min(high, tokens.stop)):
                    self.excluded.append(range(start + shared.start - low, start + shared.stop - low))

    def document_starts(self, start: int, stop: int) -> list[int]:
        found: list[int] = []
        for file, low, high, before in self._spans(start, stop - start):
            try:
                found += (file.starts(low, high) - low + start + before).tolist()
            finally:
                file.check_unchanged(with_index=True)
        return found

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of every token of a small corpus, or of evenly spread excerpts of a large one."""
        digest = xxhash.xxh3_128(str(self.size).encode())
        for start in range(0, self.size, max(_PROBE_TOKENS, self.size // _PROBES)):
            for file, low, high, _ in self._spans(start, _PROBE_TOKENS):
                digest.update(file.tokens.read(low, high).astype("<i8").tobytes())
                if file.is_mask_in_fingerprint and (masked := file.masked(low, high)) is not None:
                    digest.update(masked.tobytes())
            advance()
        return digest.hexdigest()

    def read(self, starts: Sequence[int], length: int, documents: bool) -> SampleBatch:
        """Reads a row from each of `starts`, and with `documents` marks their starts. Past the end lie zeros."""
        batch = tokens, opens, masked = SampleBatch.blank(len(starts), length)
        used = set()
        try:
            for row, start in enumerate(starts):
                for file, low, high, column in self._spans(start, length):
                    used.add(file)
                    tokens[row, column : column + high - low] = file.tokens.read(low, high)
                    if (left_out := file.masked(low, high)) is not None:
                        masked[row, column : column + high - low] = left_out
                    if documents:
                        opens[row, file.starts(low, high) - low + column] = True
        finally:  # a changed index may make the reading fail in any way
            for file in used:
                file.check_unchanged(with_index=documents)
        # As unsigned, a negative id is too large as well.
        if tokens.size and tokens.view(np.uint64).max() >= self._vocab_size:
            row, column = np.argwhere(tokens.view(np.uint64) >= self._vocab_size)[0].tolist()
            file, offset, _, _ = next(self._spans(starts[row] + column, 1))
            check = "Check data.token_dtype, use" if file.needs_dtype else "Use"
            raise InputError(
                f"{file.tokens.path}: token {offset:,} has the id {tokens[row, column]}, outside the vocabulary "
                f"of {self._vocab_size}. {check} the tokenizer that made the file, or set model.vocab_size."
            )
        return batch

    def masks(self, start: int, stop: int) -> np.ndarray:
        """Returns whether the loss leaves out each of those tokens of conversations."""
        spans = self._spans(start, stop - start)
        return np.concatenate([file.mask.read(low, high) for file, low, high, _ in spans if file.mask])

    def check_unchanged(self, documents: bool) -> None:
        for file in self.files:
            file.check_unchanged(with_index=documents)

    def origins(self, start: int, length: int) -> list[Origin]:
        """Returns the documents that those tokens belong to, in order."""
        return [origin for file, low, high, _ in self._spans(start, length) for origin in file.origins(low, high)]

    def _spans(self, start: int, length: int) -> Iterator[tuple[TokenFile, int, int, int]]:
        """Yields each file that has some of those tokens, their range in it, and how many of them came before."""
        at, stop = start, min(start + length, self.size)
        while at < stop:
            index = bisect.bisect_right(self._starts, at) - 1
            file, low, _ = self._parts[index]
            base, end = self._starts[index] - low, min(stop, self._starts[index + 1])
            yield file, at - base, end - base, at - start
            at = end
