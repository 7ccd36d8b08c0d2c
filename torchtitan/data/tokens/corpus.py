"""Token files end to end, read as one."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from torchtitan.data.tokens.token_file import Origin, TokenFile
from torchtitan.errors import InputError
from torchtitan.progress import advance

_PROBES, _PROBE_TOKENS = 256, 2048
_Part = tuple[TokenFile, int, int]  # a file, and the range within it


class Windows(NamedTuple):
    """Each is [samples, seq_len + 1]."""

    tokens: np.ndarray  # int64, all within the vocabulary
    opens: np.ndarray  # whether a document begins at each; all false unless documents were asked for
    masked: np.ndarray  # whether the loss leaves it out; all false in text with no mask

    @classmethod
    def blank(cls, samples: int, length: int) -> "Windows":
        return cls(*(np.zeros((samples, length), dtype) for dtype in (np.int64, bool, bool)))

    def pad(self, rows: slice | np.ndarray) -> None:
        """Before conversations are put into blank rows. A token of padding attends only to itself."""
        self.opens[rows] = self.masked[rows] = True

    def padding(self, row: int) -> int:
        """How many of that row's last tokens are."""
        return int((self.opens[row] & self.masked[row] & (self.tokens[row] == 0))[::-1].cumprod().sum())

    def positions(self) -> np.ndarray:
        """[samples, seq_len], counted from the start of the document or of the window, whichever is later."""
        steps = np.arange(self.opens.shape[1] - 1)
        return steps - np.maximum.accumulate(steps * self.opens[:, :-1], axis=1)


class Corpus:
    def __init__(
        self, name: str, files: Sequence[TokenFile], vocab_size: int, parts: Sequence[_Part] | None = None
    ) -> None:
        self.name, self.files, self._vocab_size = name, files, vocab_size
        self._parts = [(file, 0, file.tokens.length) for file in files] if parts is None else parts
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

    def only(self, stretches: Sequence[range]) -> "Corpus":
        """Those stretches of it, end to end."""
        parts = [span[:3] for stretch in stretches for span in self._spans(stretch.start, len(stretch))]
        return Corpus(self.name, self.files, self._vocab_size, parts)

    def document_starts(self, start: int, stop: int) -> list[int]:
        found: list[int] = []
        for file, low, high, before in self._spans(start, stop - start):
            try:
                found += (file.starts(low, high) - low + start + before).tolist()
            finally:
                file.check_unchanged(with_index=True)
        return found

    def fingerprint(self) -> str:
        """Of every token of a small corpus, and of evenly spread stretches of a large one."""
        digest = xxhash.xxh3_128(str(self.size).encode())
        for start in range(0, self.size, max(_PROBE_TOKENS, self.size // _PROBES)):
            for file, low, high, _ in self._spans(start, _PROBE_TOKENS):
                digest.update(file.tokens.read(low, high).astype("<i8").tobytes())
                if (masked := file.masked(low, high)) is not None:
                    digest.update(masked.tobytes())
            advance()
        return digest.hexdigest()

    def read(self, starts: Sequence[int], length: int, documents: bool) -> Windows:
        """What lies past the end reads as zeros."""
        windows = tokens, opens, masked = Windows.blank(len(starts), length)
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
        return windows

    def masks(self, start: int, stop: int) -> np.ndarray:
        """Of conversations: whether the loss leaves out each of those tokens."""
        spans = self._spans(start, stop - start)
        return np.concatenate([file.mask.read(low, high) for file, low, high, _ in spans if file.mask])

    def check_unchanged(self, documents: bool) -> None:
        for file in self.files:
            file.check_unchanged(with_index=documents)

    def origins(self, start: int, length: int) -> list[Origin]:
        """The documents that those tokens belong to, in order."""
        return [origin for file, low, high, _ in self._spans(start, length) for origin in file.origins(low, high)]

    def _spans(self, start: int, length: int) -> Iterator[tuple[TokenFile, int, int, int]]:
        """Each file, the range within it, and the tokens that came before."""
        at, stop = start, min(start + length, self.size)
        while at < stop:
            index = bisect.bisect_right(self._starts, at) - 1
            file, low, _ = self._parts[index]
            base, end = self._starts[index] - low, min(stop, self._starts[index + 1])
            yield file, at - base, end - base, at - start
            at = end
