"""`validation.split`: which documents are held out. That depends on no seed, layout or order of reading."""

import collections
import functools
from collections.abc import Callable, Iterator

import xxhash

from torchtitan.data.documents.reader import ReaderFilter, ShardedText, SplitChunk, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.spec import SplitSide
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.folder_reader import TokenFolder
from torchtitan.progress import advance
from torchtitan.storage.files import digest_of
from torchtitan.tokenizer.chat.sandbox import MAX_CHARACTERS

# Every rank finds the ends of every held-out range, so their number must not grow with the corpus.
_MOST_RANGES, _SHORTEST_RANGE = 256, 1024
_LONGEST_WHOLE_DOCUMENT = 2**15


def _fraction(text: str) -> float:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) / 2**64


def text_side(text: ShardedText, split: SplitSide, hashed_text: Callable[[str], str] | None = None) -> ShardedText:
    """Returns one side of the text, by a hash of each document, so that copies of one stay together.

    The reader divides a long text file itself. `hashed_text` is as in `SourceOverrides`.
    """
    return text._replace(
        identity=digest_of(text.identity, *split), open=functools.partial(_Side, text, split, hashed_text)
    )


class _Side(ReaderFilter):
    def __init__(
        self,
        text: ShardedText,
        split: SplitSide,
        hashed_text: Callable[[str], str] | None,
        shard: int,
        start: FileCursor,
    ) -> None:
        super().__init__(text.open(shard, start))
        self._split, self._hashed_text = split, hashed_text

    def __iter__(self) -> Iterator[TextChunk]:
        is_own = True  # a cursor lies within a document only if that is of this side
        for chunk in self._whole:
            if chunk.opens:
                hashed = self._hashed_text(chunk.text) if self._hashed_text else chunk.text
                # Records with no text stay with training, which counts them.
                is_held_out = bool(chunk.text) and _fraction(hashed) < self._split.share
                is_own = isinstance(chunk, SplitChunk) or is_held_out == self._split.held_out
            if is_own:
                yield chunk
            elif chunk.text:
                advance()


def token_side(corpus: Corpus, split: SplitSide, in_pieces: bool = False) -> Corpus:
    """Returns one side of a corpus. A hash places a held-out range in each of many equal parts of it.

    Hashing the documents would read them all. In our own token folders, a long document gives its tail in place of the
    ranges within it, unless `in_pieces`.

    For example, a share of 0.1 of 20,480 tokens makes two parts, each with a range of 1,024 tokens. Among short
    documents, both ends of a range move back to the start of their document.
    """
    count = max(1, min(_MOST_RANGES, int(corpus.size * split.share) // _SHORTEST_RANGE))
    has_tails = not (in_pieces or corpus.holds_conversations) and all(isinstance(f, TokenFolder) for f in corpus.files)
    long = min(_LONGEST_WHOLE_DOCUMENT, corpus.size // count)
    held_out, tails = list[range](), collections.Counter[int]()  # the tokens of each tail, by its end
    for part in range(count):
        place = part + _fraction(str(part)) * (1 - split.share)
        low, high = (int(at * corpus.size / count) for at in (place, place + split.share))
        if not has_tails:
            held_out.append(range(_document_start(corpus, low), _document_start(corpus, high)))
        elif (first := _document_at(corpus, low)) == (last := _document_at(corpus, high)):
            tails[first.stop] += high - low if len(first) >= long else 0
        else:
            held_out.append(range(first.stop if len(first) >= long else first.start, last.start))
            tails[first.stop] += first.stop - low if len(first) >= long else 0
            tails[last.stop] += high - last.start if len(last) >= long else 0
        advance()
    held_out += [range(end - size, end) for end, size in tails.items()]
    edges = [0, *(edge for pair in sorted((each.start, each.stop) for each in held_out if each) for edge in pair)]
    ranges = [*map(range, edges, [*edges[1:], corpus.size])]  # trained on and held out in turn
    return corpus.only(ranges[1::2] if split.held_out else ranges[::2])


def _document_at(corpus: Corpus, token: int) -> range:
    """Returns the tokens of the document that holds that one, in a corpus with an index."""
    reaches = [4**power for power in range(5, 32)]
    before = (corpus.document_starts(max(0, token + 1 - reach), token + 1) for reach in reaches)
    after = (corpus.document_starts(token + 1, token + 1 + reach) for reach in reaches)
    return range(next(filter(None, before), [0])[-1], next(filter(None, after), [corpus.size])[0])


def _document_start(corpus: Corpus, token: int) -> int:
    """Returns where that token's document begins. A very long one is cut instead, unless it is a conversation."""
    further = [4 * MAX_CHARACTERS] if corpus.holds_conversations else []  # a character is at most four tokens
    for reach in (2**11, _LONGEST_WHOLE_DOCUMENT, *further):  # a file with no index has to be read
        if starts := corpus.document_starts(max(0, token + 1 - reach), token + 1):
            return starts[-1]
    return token
