"""Applies a source's settings for fill-in-the-middle as it opens, or refuses data that cannot be rearranged."""

from collections.abc import Sequence
from dataclasses import replace

from torchtitan.config.schema import DataConfig
from torchtitan.data.chat.records import Conversation
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.fim.rearranger import Rearranger
from torchtitan.data.spec import SourceSpec
from torchtitan.data.tokens.folder_reader import TokenFolder
from torchtitan.data.tokens.token_file import TokenFile
from torchtitan.errors import InputError
from torchtitan.storage.files import digest_of
from torchtitan.tokenizer.base import Tokenizer


def rearranged(text: ShardedText, fim: Rearranger | None) -> ShardedText:
    """Returns the text with an identity of its own, so that the cache and a resume know the settings."""
    return text._replace(identity=digest_of(text.identity, fim.rearrangement.digest), fim=fim) if fim else text


def rearranger_for(spec: SourceSpec, data: DataConfig, tokenizer: Tokenizer, vocab_size: int) -> Rearranger | None:
    return Rearranger(spec.fim, tokenizer, data.fim_markers, vocab_size) if spec.fim else None


def check_plain_text(spec: SourceSpec, first: str) -> None:
    """Refuses to rearrange a source whose `first` document is a conversation."""
    if spec.fim and isinstance(first, Conversation):
        raise InputError(
            f"{spec.label} holds conversations, which fill-in-the-middle cannot rearrange. Set {_rate_key(spec)} = 0."
        )


def check_token_files(
    spec: SourceSpec, files: Sequence[TokenFile], data: DataConfig, tokenizer: Tokenizer, vocab_size: int
) -> None:
    """Token files are used as they are, so they must have been rearranged as the job asks, with any seed."""
    fim = rearranger_for(spec, data, tokenizer, vocab_size)
    for file in files:
        made = file.manifest.fim if isinstance(file, TokenFolder) else None
        if made and spec.split:
            raise InputError(
                f"{spec.label} was rearranged for fill-in-the-middle, so validation.split would hold out text that is "
                "not plain. Train on the text itself, or name other files in validation.dataset_path instead."
            )
        if not fim:
            continue
        wanted, markers = fim.rearrangement.settings, fim.rearrangement.markers
        if not made:
            raise InputError(
                f"{spec.label} holds tokens, which fill-in-the-middle cannot rearrange. Give it the text, or make the "
                f"tokens with `torchtitan tokenize --fim-rate {wanted.rate}`, or set {_rate_key(spec)} = 0."
            )
        if (replace(made.settings, seed=wanted.seed), made.markers) != (wanted, markers):
            how = made.settings.description if made.markers == markers else "rearranged with other markers"
            raise InputError(
                f"{spec.label} was {how}, which is not what this job asks for. Tokenize the text again, or "
                f"set {_rate_key(spec)} = 0 to use the tokens as they are."
            )


def _rate_key(spec: SourceSpec) -> str:
    is_entry = spec.path_key.startswith("data.sources")
    return f"{spec.path_key.removesuffix('path')}fim_rate" if is_entry else "data.fim_rate"
