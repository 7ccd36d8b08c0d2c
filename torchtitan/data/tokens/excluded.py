"""Held-out files in which a resumed run's position counts. They keep their place in the order, and are passed over."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence

from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.token_file import TokenFile
from torchtitan.log import logger


class CorpusWithExclusions(Corpus):
    def __init__(self, corpus: Corpus, held_out: Mapping[TokenFile, Sequence[range]], names: Sequence[str]) -> None:
        """`held_out` has ranges of tokens within each file, and `names` are the files that they were read from."""
        super().__init__(corpus.name, corpus.files, corpus._vocab_size, corpus._parts)
        self._held_out, self.held_out_names = held_out, names

    def only(self, stretches: Sequence[range]) -> "CorpusWithExclusions":
        return CorpusWithExclusions(super().only(stretches), self._held_out, self.held_out_names)

    @functools.cached_property
    def excluded(self) -> list[range]:
        """In the order of the corpus's tokens."""
        ranges = []
        for (file, low, high), start in zip(self._parts, self._starts, strict=False):
            for each in self._held_out.get(file, ()):
                if shared := range(max(low, each.start), min(high, each.stop)):
                    ranges.append(range(start + shared.start - low, start + shared.stop - low))
        return ranges


def without_token_files(corpus: Corpus, places: frozenset[int]) -> Corpus:
    if not places:
        return corpus
    files = [corpus.files[place] for place in sorted(places)]
    held_out = {file: [range(file.tokens.length)] for file in files}
    return CorpusWithExclusions(corpus, held_out, [str(file.tokens.path) for file in files])


def without_cached_shards(corpus: Corpus, text: ShardedText) -> Corpus:
    """`corpus` is the cache's entry for that text."""
    if not text.excluded:
        return corpus
    (file,), places = corpus.files, {name: place for place, name in enumerate(text.names)}

    def start_of(shard: int) -> int:
        return bisect.bisect_left(range(corpus.size), shard, key=lambda at: places[file.origins(at, at + 1)[0].file])

    runs = itertools.groupby(range(len(text.names)), text.excluded.__contains__)
    shards = [list(run) for is_held_out, run in runs if is_held_out]
    ranges = [range(start_of(run[0]), start_of(run[-1] + 1)) for run in shards]
    return CorpusWithExclusions(corpus, {file: ranges}, _names(text))


def note_passed_over(label: str, data: Corpus | ShardedText | None) -> None:
    if not isinstance(data, ShardedText | CorpusWithExclusions):
        return
    if names := _names(data) if isinstance(data, ShardedText) else data.held_out_names:
        logger.warning(
            f"This run began with {len(names):,} files of {label} that are held out or are no part of its training "
            f"split, such as {names[0]}. It passes over them from here on, and the other files keep their order. "
            "The model may have seen them, so scores on them may be too good."
        )


def _names(text: ShardedText) -> list[str]:
    return [text.names[shard] for shard in sorted(text.excluded)]
