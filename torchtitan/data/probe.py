"""Looks at a source for `doctor`, without tokenising or caching it."""

from typing import NamedTuple

from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.opening import is_streamed, open_chat, open_spec, warn_of_exclusions
from torchtitan.data.spec import SourceSpec
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.encoding import EncodingError, encode, encode_conversations, encode_rearranged
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder

_PROBED_TOKENS, _PROBED_CHARACTERS, _PROBED_CHAT_CHARACTERS = 2**16, 2**20, 2**17


class SourceProbe(NamedTuple):
    """What `doctor` learns of a source without reading it in full."""

    description: str
    is_stream: bool = False
    token_files: int = 0
    corpus: Corpus | None = None
    text: ShardedText | None = None  # if the sizes of its files are known
    chat: ChatEncoder | None = None


def probe_source(spec: SourceSpec, data: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> SourceProbe:
    """Opens every local file and reads the start of the first. Nothing is tokenised or cached."""
    if spec.name == "synthetic":
        return SourceProbe("random tokens")
    opened = open_spec(spec, data, tokenizer, vocab_size, streaming=True)
    warn_of_exclusions(spec.label, opened)
    if isinstance(opened, Corpus):
        opened.read([0], _PROBED_TOKENS, documents=False)
        return SourceProbe(f"{opened.size:,} tokens", token_files=opened.file_count, corpus=opened)
    is_stream, chat = is_streamed(spec, data), open_chat(spec, opened, data, tokenizer)
    kind = "conversations" if chat else "text"
    if is_stream:
        kind = "a stream of conversations" if chat else "a stream"
    return SourceProbe(
        f"{kind} (shards: {len(opened.sizes):,})",
        is_stream=is_stream,
        token_files=0 if is_stream else 1,
        text=opened if opened.has_sizes else None,
        chat=chat,
    )


def estimated_tokens(probe: SourceProbe, tokenizer: Tokenizer) -> int | None:
    """Returns a source's tokens, or None if unknown. For much text, it extrapolates from the first bytes."""
    if probe.corpus:
        return probe.corpus.size
    if not probe.text:
        return None
    tokens, characters, sizes = 0, 0, probe.text.sizes
    enough = _PROBED_CHAT_CHARACTERS if probe.chat else _PROBED_CHARACTERS
    for index in range(len(sizes)):
        shard = probe.text.open(index, FileCursor())
        for chunk in shard:
            try:
                if chunk.text and probe.text.fim:
                    tokens += len(encode_rearranged([chunk], tokenizer, probe.text.fim).tokens)
                elif chunk.text:
                    encoded = encode_conversations([chunk], probe.chat) if probe.chat else encode([chunk], tokenizer)
                    tokens += len(encoded.tokens)
            except EncodingError as error:
                raise error.named(probe.text, [(index, chunk.record)]) from None
            characters += len(chunk.text)
            if characters > enough and (read := sum(sizes[:index]) + shard.bytes_read):
                return tokens * sum(sizes) // read
    return tokens
