"""Rearranges text for fill-in-the-middle, and tokenises the parts.

The two orders are those of Bavarian et al. (2022) and StarCoder, between the ends that any document has:

    prefix first (PSM)    <prefix marker> prefix <suffix marker> suffix <middle marker> middle
    suffix first (SPM)    <prefix marker> <suffix marker> suffix <middle marker> prefix middle

A middle teaches nothing unless its prefix and suffix are in the same sample. So a long document is rearranged in
*spans*, each framed as a document is. A very long one is drawn in *sections* of several spans, since it may be a whole
corpus. Every draw is a hash of the seed and of the text that it concerns, so no reader has any state.

Caches and saved positions rely on these tokens. A change to them needs a new `_VERSION`.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import xxhash

from torchtitan.data.fim.settings import FimSettings
from torchtitan.storage.files import digest_of
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.fim_markers import find_markers

_VERSION = 1
_SPANS_IN_A_SECTION = 16
_NAME, _LONGEST_NAME = re.compile(r"<[^<>]+>|\[[^][]+\]"), 64


@dataclass(frozen=True)
class Rearrangement:
    """All that decides the tokens besides the text and the tokenizer. A token folder records it."""

    settings: FimSettings
    markers: tuple[int, ...]
    version: int = _VERSION

    @property
    def digest(self) -> str:
        return digest_of(astuple(self))


class Part(NamedTuple):
    before: Sequence[int]  # the markers and separators that precede it
    text: str
    begins: bool = False  # whether it begins a document, where SentencePiece adds a space


class Rearranger:
    def __init__(self, settings: FimSettings, tokenizer: Tokenizer, names: Sequence[str] | None, rows: int) -> None:
        """`names` is the value of `data.fim_markers`, and the model's embedding has that many `rows`."""
        markers = find_markers(tokenizer, names, rows)
        self.rearrangement = Rearrangement(settings, tuple(marker.id for marker in markers))
        self._settings, self._tokenizer = settings, tokenizer
        self._before, self._after = tokenizer.document_ends
        # Code Llama's names begin with the sign for a space.
        spellings = [marker.name.lstrip("▁") for marker in markers]
        self._marker_names = re.compile("|".join(map(re.escape, spellings)))
        plain_added = tokenizer.added_ids.keys() - tokenizer.special_ids.keys()
        self._whole_names = {*tokenizer.spelled, *plain_added} - set(spellings)

    def encode(self, texts: Sequence[str]) -> list[list[tuple[Part, list[int]]]]:
        """Returns each text's parts in their new order, with their ids. They include the document's ends."""
        arranged = [self._arranged(text) for text in texts]
        parts = [part for own in arranged for part in own if part.text]
        first = iter(self._tokenizer.encode_batch([part.text for part in parts if part.begins]))
        later = iter(self._tokenizer.encode_continuations([part.text for part in parts if not part.begins]))
        return [
            [(part, next(first if part.begins else later) if part.text else []) for part in own] for own in arranged
        ]

    def _arranged(self, text: str) -> list[Part]:
        if not self._marker_names.search(text):
            return [*self._parts(text)]
        return [each for part in self._parts(text) for each in self._without_markers(part)]

    def _parts(self, text: str) -> Iterator[Part]:
        sections = self._divided(text, _SPANS_IN_A_SECTION * self._settings.span)
        for is_drawn, run in itertools.groupby(sections, self._is_drawn):
            if is_drawn:
                for section in run:
                    for span in self._divided(section, self._settings.span):
                        yield from self._rearranged(span)
            else:
                yield Part(self._before, "".join(run), begins=True)
                yield Part(self._after, "")

    def _is_drawn(self, section: str) -> bool:
        return self._draws("section", section)[0] < self._settings.rate

    def _rearranged(self, span: str) -> Iterator[Part]:
        order, *cuts = self._draws("span", span)
        low, high = sorted(self._outside_names(span, int(cut * (len(span) + 1))) for cut in cuts)
        prefix, suffix, middle, *end = self.rearrangement.markers
        if order < self._settings.suffix_first:
            yield Part([*self._before, prefix, suffix], span[high:])
            yield Part([middle], span[:low], begins=True)
            yield Part([], span[low:high])
        else:
            yield Part([*self._before, prefix], span[:low], begins=True)
            yield Part([suffix], span[high:])
            yield Part([middle], span[low:high])
        yield Part([*end, *self._after], "")

    def _draws(self, purpose: str, text: str) -> list[float]:
        """Returns three numbers in [0, 1). `purpose` keeps them independent of the text's other hashes."""
        bits = xxhash.xxh3_128_intdigest(f"{purpose} {self._settings.seed} {text}".encode(errors="surrogatepass"))
        return [(bits >> shift) % 2**42 / 2**42 for shift in (0, 42, 84)]

    def _divided(self, text: str, size: int) -> Iterator[str]:
        """Cuts the text into pieces of up to `size` characters: after a line, or else before a word, if one is near."""
        start = 0
        while len(text) - start > size:
            low, high = start + size // 2, start + size
            end = text.rfind("\n", low, high) + 1 or max(0, text.rfind(" ", low, high)) or high
            end = self._outside_names(text, end)
            yield text[start:end]
            start = end
        if start < len(text):
            yield text[start:]

    def _outside_names(self, text: str, cut: int) -> int:
        """Moves a cut to the end of a token such as `<think>`, whose halves would be ordinary text."""
        for name in _NAME.finditer(text, max(0, cut - _LONGEST_NAME), cut + _LONGEST_NAME):
            if name.start() < cut < name.end() and name[0] in self._whole_names:
                return name.end()
        return cut

    def _without_markers(self, part: Part) -> Iterator[Part]:
        """Cuts the part within each marker that it spells, which so stays text.

        The tokenizer's rule would not do: a prompt must spell the markers, and Qwen's have their ids in any text.
        """
        before, text, begins = part
        start = 0
        for name in self._marker_names.finditer(text):
            yield Part(before, text[start : name.end() - 1], begins)
            before, start, begins = [], name.end() - 1, False
        yield Part(before, text[start:], begins)
