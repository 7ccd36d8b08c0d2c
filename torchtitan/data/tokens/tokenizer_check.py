"""Checks that a job's token files were made by its tokenizer, with its rule and its chat template."""

from collections.abc import Callable, Sequence

from torchtitan.config.schema import Config
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.folder_reader import TokenFolder, folders_of, manifests_of
from torchtitan.data.tokens.manifest import lost_text
from torchtitan.data.tokens.migrate import encodes_alike
from torchtitan.data.tokens.token_file import Separators, TokenFile, UnindexedFile
from torchtitan.errors import InputError, shown
from torchtitan.log import logger
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import template_digest
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import is_far_smaller, is_packaged

_ON_PURPOSE = 'If this is on purpose, set checkpoint.accept_changes = ["tokenizer"].'


def check_tokenizer(
    corpora: Sequence[Corpus | None], tokenizer: Tokenizer, config: Config, lenient: bool, learned: bool = False
) -> Tokenizer:
    """Refuses token files that are known to be of another tokenizer. With `lenient`, they get just a warning.

    `corpora` has None for a stream. `learned` says that the tokenizer came from the job's checkpoint.
    Returns the tokenizer as checkpoints should store it: with no files if it has nothing to do with the model.
    """
    files = [file for corpus in filter(None, corpora) for file in corpus.files if file.tokens.length]
    own = {(each.manifest.tokenizer, each.manifest.rule): each for each in files if isinstance(each, TokenFolder)}
    named = {file.declared: file for file in files if file.declared}
    encodes = own or None in corpora or config.validation.tasks or config.validation.prompts
    # A model with far more rows cannot have learned the packaged tokenizer, even if its checkpoint holds that.
    learned = learned and not (is_packaged(tokenizer) and is_far_smaller(tokenizer, config.model.vocab_size or 0))
    is_unused = not (encodes or learned or config.model.tokenizer_path) and is_packaged(tokenizer)
    is_accepted = "tokenizer" in config.checkpoint.accept_changes

    def refuse(fault: str, remedy: str) -> None:
        if not (lenient or is_accepted):
            raise InputError(f"{fault}. {remedy}. {_ON_PURPOSE}")
        logger.warning(f"{fault}, so `generate` and exports would take its ids for other text.")

    for corpus in filter(None, corpora):
        if corpus.holds_conversations and not is_accepted:
            _check_template(corpus, with_template(tokenizer, config.data.chat_template))
    ours, remedy = _described(config, learned), "Tokenize the text again with this run's tokenizer"
    if not learned:
        remedy = "Set model.tokenizer_path to the one that made it, or tokenize the text again"
    for folder in own.values():
        if not is_made_by(folder, tokenizer):
            refuse(f"{folder.folder} was made by another tokenizer than this run's, {ours}", remedy)
        elif not folder.is_cached:
            _check_rule(folder, files, tokenizer, refuse)
    for declared, file in named.items():
        if is_unused:
            logger.warning(
                f"{file.tokens.path} has the tokens of {shown(declared.name)}, and no tokenizer is named, so the model "
                "has none. To generate text, set model.tokenizer_path to that one."
            )
        elif (matches := declared.matches(tokenizer)) is None:
            logger.warning(
                f"note: {file.tokens.path} was made by {shown(declared.name)}, which is neither on this disk nor in "
                f"the hub's cache, so it cannot be compared with this run's tokenizer, {ours}."
            )
        elif not matches:
            refuse(
                f"{file.tokens.path} was made by another tokenizer than this run's, {ours}: it names "
                f"{shown(declared.name)}",
                remedy,
            )
    _note_lost_text(corpora)
    if config.data.document_masking and not lenient:
        _check_separators(files, is_unused and (bool(named) or is_far_smaller(tokenizer, config.model.vocab_size or 0)))
    if is_unused and files and not named:
        logger.info(
            "note: no tokenizer is named, so the model has none. To generate text, set model.tokenizer_path to the one "
            "that made the token files."
        )
    return tokenizer.with_files({}) if is_unused and files else tokenizer


def is_made_by(folder: TokenFolder, tokenizer: Tokenizer) -> bool:
    if folder.manifest.tokenizer == tokenizer.fingerprint:
        return True
    if folder.manifest.vocabulary:
        return folder.manifest.vocabulary == tokenizer.vocabulary_digest
    return encodes_alike(folder, tokenizer)


def _described(config: Config, learned: bool) -> str:
    if learned:
        return "which is its checkpoint's"
    path = config.model.tokenizer_path
    return f"model.tokenizer_path = {shown(path)}" if path else "which is the packaged one"


def _check_rule(
    first: TokenFolder, files: Sequence[TokenFile], tokenizer: Tokenizer, refuse: Callable[[str, str], None]
) -> None:
    """Checks the folders that have the rule of `first` against the job's rule."""
    ours = set(tokenizer.spelled.values())
    names = {token: name for name, token in tokenizer.special_ids.items()}
    alike = [file for file in files if isinstance(file, TokenFolder) and file.manifest.rule == first.manifest.rule]
    if folder := next((file for file in alike if not ours.issuperset(file.manifest.spelled_ids)), None):
        name = shown(names.get(min(set(folder.manifest.spelled_ids) - ours)))
        refuse(
            f"{folder.folder} has the id of {name} where its text spells that, but in this run it stays text",
            "Tokenize the text again with this run's --chat-template and --special-tokens, or name that token in "
            "data.special_tokens",
        )
    if missing := ours - set(first.manifest.special_tokens.values()):
        logger.warning(
            f"note: {first.folder} was tokenised with other special tokens than this run's. Where its text spells "
            f"one such as {shown(names[min(missing)])}, that is text and not its id."
        )


def _check_separators(files: Sequence[TokenFile], has_no_tokenizer: bool) -> None:
    """Refuses a file with no index, if the tokenizer's BOS and EOS cannot divide it into documents."""
    for file in files:
        if not isinstance(file, UnindexedFile) or file.separators.from_file:
            continue
        if has_no_tokenizer or file.separators == Separators(None, None):
            raise InputError(
                f"data.document_masking needs the token that separates the documents of {file.tokens.path}. Set "
                "model.tokenizer_path to the tokenizer that made it, with an eos_token in its configuration."
            )


def _check_template(corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Refuses conversations of another template, since checkpoints would not carry the one that was learned."""
    ours = template_digest(tokenizer)
    for file in folders_of(corpus):
        if file.manifest.template not in (None, ours):
            has = "another" if ours else "none"
            raise InputError(
                f"{file.folder} was made with a chat template, and this run has {has}. Set data.chat_template to that "
                "folder, which holds its template, or tokenize the conversations again."
            )


def _note_lost_text(corpora: Sequence[Corpus | None]) -> None:
    for corpus in filter(None, corpora):
        if said := lost_text(manifests_of(corpus)):
            logger.warning(f"{corpus.name}: {said}")
