"""Whether a job's token files suit its settings: their tokenizer, and `data.token_dtype`."""

from collections.abc import Sequence

from torchtitan.config.schema import Config
from torchtitan.data.names import SourceSpec
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.own_tokens import OwnTokens
from torchtitan.errors import InputError, shown
from torchtitan.runtime.log import logger
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import template_digest
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import is_packaged


def check_tokenizer(corpora: Sequence[Corpus | None], tokenizer: Tokenizer, config: Config, lenient: bool) -> None:
    """Only our own token folders say which tokenizer made them. With `lenient`, another one gets just a warning."""
    path = config.model.tokenizer_path
    for corpus in filter(None, corpora):
        if corpus.holds_conversations and "tokenizer" not in config.checkpoint.accept_changes:
            _check_template(corpus, with_template(tokenizer, config.data.chat_template))
        own = (file for file in reversed(corpus.files) if isinstance(file, OwnTokens) and file.tokens.length)
        first_of_each = {file.manifest.tokenizer: file for file in own}.values()
        if not (other := next((file for file in first_of_each if not file.is_made_by(tokenizer)), None)):
            continue
        if path and not lenient and "tokenizer" not in config.checkpoint.accept_changes:
            raise InputError(
                f"{other.folder} was made by another tokenizer than model.tokenizer_path = {shown(path)}. Name the "
                "one that made it, or tokenize the text again. If this is on purpose, set "
                'checkpoint.accept_changes = ["tokenizer"].'
            )
        logger.warning(
            f"{other.folder} was made by another tokenizer than this run's, so `generate` and exports would take its "
            "ids for other text. Check model.tokenizer_path."
        )


def _check_template(corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Checkpoints would carry another template than the one that the model has learned, or none."""
    ours = template_digest(tokenizer)
    for file in corpus.files:
        if isinstance(file, OwnTokens) and file.manifest.template not in (None, ours):
            has = "another" if ours else "none"
            raise InputError(
                f"{file.folder} was made with a chat template, and this run has {has}. Set data.chat_template to that "
                "folder, which holds its template, or tokenize the conversations again."
            )


def reads_as_text(corpus: Corpus | None, tokenizer: Tokenizer) -> bool:
    """Whether its ids are that tokenizer's. A file that does not say is taken to be of the one that the job names."""
    if corpus is None:
        return False
    own = {file.manifest.tokenizer: file for file in corpus.files if isinstance(file, OwnTokens) and file.tokens.length}
    has_foreign = not all(isinstance(file, OwnTokens) for file in corpus.files)
    return all(file.is_made_by(tokenizer) for file in own.values()) and not (has_foreign and is_packaged(tokenizer))


def note_idle_dtypes(specs: Sequence[SourceSpec], corpora: Sequence[Corpus | None], config: Config) -> None:
    """`corpora` has that of each source, or None for a stream and for `synthetic`."""
    shared, idle = False, []
    for spec, corpus in zip(specs, corpora, strict=True):
        is_needed = corpus is not None and any(file.needs_dtype for file in corpus.files)
        shared |= is_needed and not spec.token_dtype
        if spec.token_dtype and not is_needed:
            idle.append(f"{spec.path_key.removesuffix('path')}token_dtype")
    if idle := ["data.token_dtype"] * bool(config.data.token_dtype and not shared) + idle:
        logger.warning(
            f"note: {', '.join(dict.fromkeys(idle))}: no effect, since no token file without a header depends on it."
        )
