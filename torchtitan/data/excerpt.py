"""A bounded amount of a corpus's text, taken from all over it."""

import contextlib
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from torchtitan.config.schema import DataConfig
from torchtitan.data.chat.records import Conversation
from torchtitan.data.documents.reader import ShardedText, TextChunk
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.files.listing import TOKENS, files_at, kind_of
from torchtitan.data.opening import open_data
from torchtitan.data.spec import ON_THE_HUB, SourceSpec
from torchtitan.errors import InputError
from torchtitan.storage.files import exists
from torchtitan.storage.locations import is_hub_id, is_url
from torchtitan.tokenizer.loading import load_tokenizer

# Opening a remote shard fetches a block or a row group, however little of it is wanted.
MAX_SHARDS = 256


def open_text(location: str, text_field: str) -> ShardedText:
    """Opens what `training.dataset_path` or `training.dataset` would name. Where both could, files win."""
    # `folder/name.txt` also has the form of a hub id.
    is_name = location.lower() in ("sample", *ON_THE_HUB) or (is_hub_id(location) and not kind_of(Path(location)))
    if is_name and not exists(location):
        spec = SourceSpec(location, None, text_field, "INPUT", "INPUT")
    else:
        spec = SourceSpec(None, location, text_field, "INPUT", "INPUT")
        if not is_url(location) and any(kind_of(file) == TOKENS for file in files_at(location)):
            raise InputError(f"{location} holds tokens. Give the text that they were made from.")
    unused = load_tokenizer()  # a stream is opened with one, and is not tokenised here
    text = open_data(spec, DataConfig(streaming=True), unused, unused.vocab_size)
    assert isinstance(text, ShardedText)
    return text


@dataclass
class _ExcerptShard:
    text: ShardedText
    index: int
    size: int
    cursor: FileCursor = field(default_factory=FileCursor)
    offset: int = 0  # the characters that were taken from the chunk at the cursor
    is_done: bool = False

    def read(self, wanted: int) -> Iterator[str]:
        """Yields its next `wanted` bytes of text, less a character that would be cut in two."""
        shard = self.text.open(self.index, self.cursor)
        with contextlib.closing(cast(Generator[TextChunk, None, None], iter(shard))) as chunks:
            for chunk in chunks:
                text = chunk.text.plain_text() if isinstance(chunk.text, Conversation) else chunk.text
                rest = text[self.offset :]
                if len(data := rest.encode(errors="replace")) > wanted:
                    part = data[:wanted].decode(errors="ignore")
                    self.offset += len(part)
                    yield part
                    return
                wanted -= len(data)
                self.cursor, self.offset = shard.tell(), 0
                yield data.decode()
        self.is_done = True


class Excerpt:
    """At most `limit` bytes of UTF-8 text. Each shard gives its start, in proportion to its size.

    What short shards leave unspent goes to the others, so a corpus within the limit is read whole.
    """

    def __init__(self, texts: Sequence[ShardedText], limit: int) -> None:
        self._texts, self._limit = texts, limit
        self.bytes, self.is_whole = 0, False

    def __iter__(self) -> Iterator[str]:
        known = [size for text in self._texts for size in text.sizes if size > 1]
        usual = sum(known) // len(known) if known else 1
        left = [
            _ExcerptShard(text, index, size if size > 1 else usual)
            for text in self._texts
            for index, size in enumerate(text.sizes)
        ]
        self.bytes, progressed = 0, True
        while left and progressed:
            before, count = (self.bytes, len(left)), min(len(left), MAX_SHARDS)
            chosen = [left[turn * len(left) // count] for turn in range(count)]
            waiting = sum(shard.size for shard in chosen)
            for shard in sorted(chosen, key=lambda shard: shard.size):
                for text in filter(None, shard.read((self._limit - self.bytes) * shard.size // waiting)):
                    self.bytes += len(text.encode())
                    yield text
                waiting -= shard.size
            left = [shard for shard in left if not shard.is_done]
            # Up to three bytes may be left over, which are too few for a character.
            progressed = before != (self.bytes, len(left)) and self._limit - self.bytes > 3
        self.is_whole = not left
