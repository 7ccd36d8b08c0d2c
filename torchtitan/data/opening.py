"""Opens what a `SourceSpec` names: as a `Corpus` of tokens, or as the text of a stream."""

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

from torchtitan.config.schema import Config, DataConfig
from torchtitan.data.chat.opening import chat_for, first_document
from torchtitan.data.chat.records import MESSAGES, Conversation
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.documents.sample import sample_files
from torchtitan.data.documents.texts import files_text, sample_text, sampled_identity
from torchtitan.data.files.listing import TABLE, TEXT, TOKENS, files_at, kind_of
from torchtitan.data.files.selection import local_files
from torchtitan.data.files.splits import PLAIN_TEXT_NAME
from torchtitan.data.fim.opening import check_plain_text, check_token_files, rearranged, rearranger_for
from torchtitan.data.registry import REGISTERED
from torchtitan.data.spec import SourceSpec
from torchtitan.data.tokens.cache import cache_folder, cached_tokens, content_identity
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.encoding import read_options_for
from torchtitan.data.tokens.formats import open_token_files
from torchtitan.data.tokens.token_file import TokenFile
from torchtitan.data.validation_split import text_side, token_side
from torchtitan.errors import InputError, count_of
from torchtitan.log import logger
from torchtitan.storage.files import digest_of
from torchtitan.storage.locations import HubName, is_hub_id, is_url
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.loading import load_tokenizer

# Where PyTorch's torchtitan keeps it.
C4_TEST_FOLDER = Path("tests/assets/c4_test")


def open_data(
    spec: SourceSpec, data: DataConfig, tokenizer: Tokenizer, vocab_size: int, probe: bool = True
) -> Corpus | ShardedText:
    """Returns the tokens of token files or of cached text, or the text of a stream. `synthetic` has neither."""
    opened = open_spec(spec, data, tokenizer, vocab_size, data.streaming)
    if probe and not isinstance(opened, Corpus):
        _read_first_document(spec, opened)
    return opened


def open_chat(spec: SourceSpec, text: ShardedText, data: DataConfig, tokenizer: Tokenizer) -> ChatEncoder | None:
    """Returns the encoder of that source's conversations, or None if its first document is plain text."""
    return _chat_of(spec, _read_first_document(spec, text), data, tokenizer)


def _chat_of(spec: SourceSpec, first: str, data: DataConfig, tokenizer: Tokenizer) -> ChatEncoder | None:
    check_plain_text(spec, first)
    return chat_for(first, tokenizer, data.chat_template, data.chat_date)


def holds_conversations(spec: SourceSpec, data: DataConfig) -> bool:
    """Tells by the source's first document, without the job's tokenizer and without tokenising."""
    spec = dataclasses.replace(spec, fim=None)
    opened = open_spec(spec, data.model_copy(update={"streaming": False}), load_tokenizer(), 2**32, streaming=True)
    return (
        opened.holds_conversations if isinstance(opened, Corpus) else isinstance(first_document(opened), Conversation)
    )


def is_streamed(spec: SourceSpec, data: DataConfig) -> bool:
    """Whether training would stream it, if it is text."""
    return data.streaming or _is_dataset_or_url(as_plain_files(spec))


def _read_first_document(spec: SourceSpec, text: ShardedText) -> str:
    """Reads it now, so that a wrong column or an empty stream is named before the model is built."""
    if not (first := first_document(text)):
        raise _no_documents(spec)
    return first


def _is_dataset_or_url(spec: SourceSpec) -> bool:
    return spec.name not in (None, "sample") or is_url(spec.path or "")


def open_corpus(spec: SourceSpec, data: DataConfig, tokenizer: Tokenizer, vocab_size: int, enough: int = 0) -> Corpus:
    """Returns even a stream's tokens, through the cache. With `enough`, it tokenises only until there are so many."""
    opened = open_spec(spec, data, tokenizer, vocab_size, streaming=False, enough=enough, to_cache=True)
    return opened if isinstance(opened, Corpus) else _cached(spec, opened, data, tokenizer, vocab_size, enough)


def open_spec(
    spec: SourceSpec,
    data: DataConfig,
    tokenizer: Tokenizer,
    vocab_size: int,
    streaming: bool,
    enough: int = 0,
    to_cache: bool = False,
) -> Corpus | ShardedText:
    """Returns a `ShardedText` if `streaming` or for a remote source, and otherwise a `Corpus`.

    Token files always give a `Corpus`. `to_cache` says that the caller will tokenise the text into the cache, and
    `enough` is as in `open_corpus`.
    """
    spec.check()
    hub_id, spec = HubName.parse(spec.dataset or ""), as_plain_files(spec)
    field, overrides = spec.text_field, spec.overrides
    in_pieces = bool(overrides.piece_size) and bool(
        spec.split or streaming or (_is_dataset_or_url(spec) and not to_cache)
    )
    options = read_options_for(tokenizer, field, data.messages_field)
    if in_pieces:
        options = options._replace(piece_size=overrides.piece_size, between_words=True, apart=True)
    elif spec.split:
        cuts = cache_folder(data.cache_dir).with_name("cuts-v1")
        options = options._replace(tail_share=spec.split.share, only_tail=spec.split.held_out, cuts=cuts)
    if _is_dataset_or_url(spec):
        from torchtitan.data.remote.text import dataset_text

        _check_vocabulary(tokenizer, vocab_size)
        fim = rearranger_for(spec, data, tokenizer, vocab_size)
        return rearranged(_own_side(spec, dataset_text(spec, data, options), in_pieces), fim)

    files = local_files(spec, hub_id, data) if spec.path else sample_files(spec.held_out)
    if kind_of(files[0]) == TOKENS:
        if streaming and data.streaming:
            logger.warning(f"data.streaming has no effect on {spec.label}, whose tokens need no cache.")
        tokens = open_token_files(spec.path or "", files, tokenizer, spec.token_dtype or data.token_dtype)
        check_token_files(spec, tokens, data, tokenizer, vocab_size)
        for file in tokens:
            file.is_mask_in_fingerprint = overrides.masks_in_fingerprint or not file.counted
        corpus = Corpus(spec.label, tokens, vocab_size)
        excluded = [tokens[index] for index in sorted(overrides.excluded)]
        names = [str(file.tokens.path) for file in excluded]
        corpus.exclude({file: [range(file.tokens.length)] for file in excluded}, names)
        return _non_empty(spec, token_side(corpus, spec.split, in_pieces) if spec.split and corpus.size else corpus)

    _check_vocabulary(tokenizer, vocab_size)
    fim = rearranger_for(spec, data, tokenizer, vocab_size)
    variant = f"field {field}" if spec.path else "sample"
    if data.messages_field != MESSAGES:
        variant += f" messages {data.messages_field}"
    is_sampled = streaming or bool(spec.split and data.streaming)  # a stream never reads all of the files

    def identity() -> str:
        if is_sampled:
            return sampled_identity(files, variant)
        return content_identity(files, variant, cache_folder(data.cache_dir))

    text = files_text(files, options, identity) if spec.path else sample_text(files, identity())
    text = text._replace(excluded=overrides.excluded)
    text = rearranged(_own_side(spec, text, in_pieces) if streaming or spec.split else text, fim)
    text = text._replace(sampled=files) if is_sampled and spec.path else text
    return text if streaming else _cached(spec, text, data, tokenizer, vocab_size, enough)


def has_text_files(text: ShardedText) -> bool:
    return any(map(PLAIN_TEXT_NAME.search, text.names))


def _own_side(spec: SourceSpec, text: ShardedText, in_pieces: bool) -> ShardedText:
    """Returns the spec's side of `validation.split`, or all of the text if there is no split."""
    if not in_pieces and has_text_files(text):  # the plain identity is that of their pieces
        text = text._replace(identity=digest_of(text.identity, "whole files"))
    return text_side(text, spec.split, spec.overrides.hashed_text) if spec.split else text


def as_plain_files(spec: SourceSpec) -> SourceSpec:
    """Drops a dataset's name where it says nothing about the files."""
    if spec.name in (None, "sample", *REGISTERED):
        return spec
    if spec.name == "c4_test":
        if not spec.path and not C4_TEST_FOLDER.is_dir():
            if not spec.is_debug:
                raise InputError(
                    f"c4_test has no files in {C4_TEST_FOLDER}. Name them in {spec.path_key}; or, to train on Python's "
                    f'documentation, set {spec.dataset_key} = "sample".'
                )
            logger.warning(f"c4_test has no files in {C4_TEST_FOLDER}, so this run uses `sample` instead.")
            return dataclasses.replace(spec, dataset=None)
        return dataclasses.replace(spec, dataset=None, path=spec.path or str(C4_TEST_FOLDER))
    # As when a file says `c4`, and a flag gives the folder in which that was tokenised.
    if spec.path and not is_url(spec.path) and not is_hub_id(spec.path):
        plain = (TOKENS,) if spec.name == "wikipedia" else (TOKENS, TEXT, TABLE)
        if all(kind_of(file) in (*plain, None) for file in files_at(spec.path)):
            return dataclasses.replace(spec, dataset=None)
    return spec


def _cached(
    spec: SourceSpec, text: ShardedText, data: DataConfig, tokenizer: Tokenizer, vocab_size: int, enough: int
) -> Corpus:
    def find_chat() -> ChatEncoder | None:
        return _chat_of(spec, first_document(text), data, tokenizer)

    if (
        spec.overrides.hashed_text
    ):  # only the cache may tell the two apart, since a stream's position holds the identity
        text = text._replace(identity=digest_of(text.identity, "first sides"))
    tokens = cached_tokens(text, tokenizer, cache_folder(data.cache_dir), enough, find_chat, spec.launch)
    corpus = Corpus(spec.label, [tokens], vocab_size)
    if text.excluded:
        corpus.exclude({tokens: _excluded_tokens(tokens, text)}, _excluded_names(text))
    return _non_empty(spec, corpus)


def _excluded_tokens(cached: TokenFile, text: ShardedText) -> list[range]:
    """Returns where the text's excluded shards lie in its entry of the cache."""
    shard_of = {name: shard for shard, name in enumerate(text.names)}

    def start_of(shard: int) -> int:
        tokens = range(cached.tokens.length)
        return bisect.bisect_left(tokens, shard, key=lambda at: shard_of[cached.origins(at, at + 1)[0].file])

    runs = itertools.groupby(range(len(text.names)), text.excluded.__contains__)
    shards = [list(run) for is_excluded, run in runs if is_excluded]
    return [range(start_of(run[0]), start_of(run[-1] + 1)) for run in shards]


def _excluded_names(text: ShardedText) -> list[str]:
    return [text.names[shard] for shard in sorted(text.excluded)]


def warn_of_exclusions(label: str, data: Corpus | ShardedText | None) -> None:
    """Says which of the files that a resumed run began with it no longer trains on."""
    if data and (names := data.excluded_names if isinstance(data, Corpus) else _excluded_names(data)):
        which = "that is held out or is" if len(names) == 1 else "that are held out or are"
        logger.warning(
            f"This run began with {count_of(len(names), 'file')} of {label} {which} no part of its training split, "
            f"such as {names[0]}. It skips them from here on, and the other files keep their order. The model "
            "may have seen them, so scores on them may be too good."
        )


def warn_of_unused_dtypes(specs: Sequence[SourceSpec], corpora: Sequence[Corpus | None], config: Config) -> None:
    """Warns of each `token_dtype` that no file needs. `corpora` has None for a stream and for `synthetic`."""
    is_shared_needed, idle = False, []
    for spec, corpus in zip(specs, corpora, strict=True):
        is_needed = corpus is not None and any(file.needs_dtype for file in corpus.files)
        is_shared_needed |= is_needed and not spec.token_dtype
        if spec.token_dtype and not is_needed:
            idle.append(f"{spec.path_key.removesuffix('path')}token_dtype")
    if config.data.token_dtype and not is_shared_needed:
        idle.insert(0, "data.token_dtype")
    if idle:
        logger.warning(
            f"note: {', '.join(dict.fromkeys(idle))}: no effect, since no token file without a header depends on it."
        )


def _non_empty(spec: SourceSpec, corpus: Corpus) -> Corpus:
    if not corpus.size:
        raise _no_documents(spec)
    return corpus


class NothingHeldOutError(InputError):
    """`validation.split` holds out no document of one source."""


def _no_documents(spec: SourceSpec) -> InputError:
    if spec.split and spec.split.held_out:
        return NothingHeldOutError(f"validation.split = {spec.split.share} holds out no document of {spec.label}.")
    if spec.split:
        return InputError(
            f"{spec.label} has no documents to train on. Give {spec.path_key} more, or lower validation.split."
        )
    return InputError(f"{spec.label} is empty: it has no documents. Give {spec.path_key} some text or tokens.")


def _check_vocabulary(tokenizer: Tokenizer, vocab_size: int) -> None:
    if vocab_size < tokenizer.needed_rows:
        raise InputError(
            f"model.vocab_size = {vocab_size} is smaller than the tokenizer's {tokenizer.vocab_size}. "
            "Raise it, or leave it unset."
        )
