"""Conversations as version 2 read and encoded them, in which the positions of the runs that it began still count."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from torchtitan.config.schema import DataConfig
from torchtitan.data.chat.opening import parse_date
from torchtitan.data.chat.packing import Packing
from torchtitan.data.chat.records import Conversation, as_json
from torchtitan.data.documents.reader import ReaderFilter, ShardedText, TextChunk
from torchtitan.data.documents.records import clean, find_column
from torchtitan.data.indexed.shuffle import samples_for
from torchtitan.data.tokens.cache import cache_folder, cached_tokens
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.folder_reader import folders_of
from torchtitan.errors import InputError
from torchtitan.progress import advance
from torchtitan.storage.files import digest_of
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import template_digest
from torchtitan.tokenizer.chat.migrate import FirstChatEncoder
from torchtitan.tokenizer.chat.templates import template_files, templates_in, with_template
from torchtitan.tokenizer.rule import FIRST_RULE

_ROLE_OF = {"human": "user", "observation": "tool"}
_ROLE_OF |= dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant")


def first_encoder(tokenizer: Tokenizer, saved_files: Mapping[str, str] | None, data: DataConfig) -> FirstChatEncoder:
    """Returns the encoder of version 2, with the checkpoint's template, since `chatml` has gained parts since."""
    tokenizer = with_template(tokenizer, data.chat_template)
    saved = tokenizer.with_templates(template_files(templates_in(saved_files or {})))
    is_same_template = template_digest(saved) == template_digest(tokenizer)
    return FirstChatEncoder(
        (saved if is_same_template else tokenizer).with_rule(FIRST_RULE), parse_date(data.chat_date)
    )


def in_first_form(text: ShardedText) -> ShardedText:
    """Returns the text with each conversation as version 2 read it."""
    return text._replace(
        identity=digest_of(text.identity, "first form"), open=lambda *place: _FirstFormReader(text.open(*place))
    )


class _FirstFormReader(ReaderFilter):
    def __iter__(self) -> Iterator[TextChunk]:
        for chunk in self._whole:
            if isinstance(chunk.text, Conversation):
                text = _first_text(chunk.text)
                chunk = chunk._replace(text=text and Conversation(clean(text, "the conversation")))
            yield chunk


def with_first_tokens(
    corpus: Corpus, tokenizer: Tokenizer, saved_files: Mapping[str, str] | None, data: DataConfig
) -> Corpus | None:
    """Tokenises cached conversations again as version 2 did. Returns None if it would have refused them.

    Its checkpoints know a source only by its tokens, so nothing else can tell whether the files are still the same.
    """
    folders = folders_of(corpus)
    if not (folders and (text := folders[0].text)):
        return None
    try:
        chat = first_encoder(tokenizer, saved_files, data)
        tokens = cached_tokens(in_first_form(text), chat.tokenizer, cache_folder(data.cache_dir), 0, lambda: chat)
    except InputError:
        return None
    return Corpus(corpus.name, [tokens], vocab_size=2**32)


def sample_of_each(packing: Packing, epoch: int, seed: int | None) -> np.ndarray:
    """Returns the sample that holds each of the corpus's conversations in that epoch, or -1 if none does."""
    starts = np.array(packing.corpus.document_starts(0, packing.corpus.size))
    samples = np.full(len(starts), -1)
    for index, sample in enumerate(samples_for(range(packing.count), epoch, packing.count, seed).tolist()):
        samples[starts.searchsorted([start for start, _ in packing.spans(index)])] = sample
        advance()
    return samples


def same_records(flags: np.ndarray, earlier: Corpus, corpus: Corpus) -> np.ndarray:
    """Turns a flag for each conversation of one entry of the cache into a flag for each one of another."""
    if earlier is corpus:
        return flags
    before, now = (folders_of(each)[0].places() @ (2**40, 1) for each in (earlier, corpus))
    return np.isin(now, before[flags])


def first_form(document: str) -> str:
    """Returns the text by whose hash version 2 chose a document's side of `validation.split`.

    A record that those runs refused, and so never trained on, gets today's text.
    """
    return (isinstance(document, Conversation) and _first_text(document)) or document


def _first_text(conversation: Conversation) -> str:
    """Returns the template's variables as JSON, or an empty text if version 2 found no conversation in the record."""
    try:
        return as_json(_variables(conversation.record, conversation.column))
    except (AttributeError, LookupError, TypeError, ValueError):
        return ""


def _variables(record: Mapping[str, Any], column: str) -> dict[str, Any]:
    present = {name: value for name, value in record.items() if value is not None and value != ""}

    def field(name: str) -> Any:
        return present.get(find_column(present, name) or name)

    if lists := [each for name in (column, "conversations", "conversation") if (each := field(name)) is not None]:
        turns = _parsed(lists[0])
    else:
        turns = [*_half(field("prompt"), "user"), *_half(field("completion"), "assistant")]
    turns = [*map(_message, turns)]
    if isinstance(system := field("system"), str) and system.strip() and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    variables = _without_nulls(_parsed(field("chat_template_kwargs")) or {}) | {"messages": turns}
    if field("tools") is not None:
        variables["tools"] = _parsed(field("tools"))
    if isinstance(field("documents"), list):
        variables["documents"] = field("documents")
    return variables


def _parsed(value: Any) -> Any:
    return json.loads(value, strict=False) if isinstance(value, str) else value


def _without_nulls(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _half(value: Any, role: str) -> list[Any]:
    if value is None:
        raise LookupError(role)
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    message = _without_nulls(turn)
    for ours, other in (("role", "from"), ("content", "value")):
        if ours not in message and (name := find_column(message, ours) or find_column(message, other)):
            message[ours] = message.pop(name)
    given = message["role"].strip().lower()
    message["role"] = _ROLE_OF.get(given, given)
    if given == "function_call" and "content" in message:
        calls = _parsed(message["content"])
        calls = calls if isinstance(calls, list) else [calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    if "tool_calls" in message:
        message["tool_calls"] = _parsed(message["tool_calls"])
    reasoning = next((message[key] for key in ("reasoning_content", "thinking", "reasoning") if key in message), None)
    if reasoning:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if not isinstance(content := message.get("content", ""), str):
        parts = content if isinstance(content, list) else []
        texts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        message["content"] = "".join(texts) if texts and all(isinstance(t, str) for t in texts) else as_json(content)
    return message
