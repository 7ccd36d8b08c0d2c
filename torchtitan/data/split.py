"""`validation.split`: which documents are held out. That depends on no seed, layout or order of reading."""

import functools
from collections.abc import Iterator

import xxhash

from torchtitan.data.names import Split
from torchtitan.data.readers.documents import Piece, Shard, Text
from torchtitan.data.readers.records import FileCursor
from torchtitan.data.tokens.cache import digest_of
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.runtime.progress import advance
from torchtitan.tokenizer.chat.sandbox import MAX_CHARACTERS

# Every rank finds the ends of every stretch, so their number must not grow with the corpus.
_MOST_STRETCHES, _SHORTEST_STRETCH = 256, 1024
_LONGEST_WHOLE_DOCUMENT = 2**15


def _fraction(text: str) -> float:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) / 2**64


def text_side(text: Text, split: Split) -> Text:
    """By a hash of the text, so that copies of a document stay together. Each piece counts as a document."""
    return text._replace(identity=digest_of(text.identity, *split), open=functools.partial(_Side, text, split))


class _Side:
    def __init__(self, text: Text, split: Split, shard: int, start: FileCursor) -> None:
        self._whole: Shard = text.open(shard, start)
        self._split = split

    @property
    def bytes_read(self) -> int:
        return self._whole.bytes_read

    def tell(self) -> FileCursor:
        return self._whole.tell()

    def __iter__(self) -> Iterator[Piece]:
        for piece in self._whole:
            # Records with no text stay with training, which counts them.
            if (bool(piece.text) and _fraction(piece.text) < self._split.share) == self._split.held_out:
                yield piece._replace(opens=True, closes=True)
            elif piece.text:
                advance()


def token_side(corpus: Corpus, split: Split) -> Corpus:
    """Hashing the documents would read them all. Instead, a hash places one stretch in each of many equal parts."""
    count = max(1, min(_MOST_STRETCHES, int(corpus.size * split.share) // _SHORTEST_STRETCH))
    edges = [0]
    for part in range(count):
        start = part + _fraction(str(part)) * (1 - split.share)
        edges += [_document_start(corpus, int(at * corpus.size / count)) for at in (start, start + split.share)]
        advance()
    edges.append(corpus.size)
    return corpus.only([*map(range, edges, edges[1:])][split.held_out :: 2])


def _document_start(corpus: Corpus, token: int) -> int:
    """That of the document which holds the token. A very long document is cut instead, unless it is a conversation."""
    further = [4 * MAX_CHARACTERS] * corpus.holds_conversations  # a character is at most four tokens
    for reach in (2**11, _LONGEST_WHOLE_DOCUMENT, *further):  # a file with no index has to be read
        if starts := corpus.document_starts(max(0, token + 1 - reach), token + 1):
            return starts[-1]
    return token
