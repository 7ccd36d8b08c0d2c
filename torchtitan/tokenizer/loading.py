"""Finds and opens a tokenizer, from a path or from a checkpoint's files."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from torchtitan.errors import InputError, either, shown
from torchtitan.log import logger
from torchtitan.storage.errors import reading
from torchtitan.storage.locations import user_path
from torchtitan.storage.text import read_small_text
from torchtitan.tokenizer.base import TEMPLATES, Tokenizer
from torchtitan.tokenizer.byte_level import spelled
from torchtitan.tokenizer.hugging_face import IDENTIFYING_FILES, HuggingFace, files_fingerprint
from torchtitan.tokenizer.migrate import VERSION, VERSION_FILE, open_hugging_face, was_rewritten
from torchtitan.tokenizer.rule import TextRule, rule_in, without_rule
from torchtitan.tokenizer.settings import HF, HF_CONFIG, MAX_FILE_BYTES, MODEL_CONFIG, document_in, files_beside
from torchtitan.tokenizer.tiktoken_file import TIKTOKEN, Tiktoken, read_ranks

DEFAULT_PATH = Path(__file__).parents[1] / "data" / "assets" / "tokenizer.model"
_kept: dict[Path, Tokenizer] = {}


def load_tokenizer(location: str | Path | None = None) -> Tokenizer:
    path = user_path(location) if location else DEFAULT_PATH
    with reading(path):
        return _kept.get(path) or _load(path).with_rule(TextRule())


def is_far_smaller(tokenizer: Tokenizer, rows: int) -> bool:
    """Says whether a model with so many rows is too large to have been made for this tokenizer."""
    return rows > 2 * tokenizer.vocab_size


def is_packaged(tokenizer: Tokenizer) -> bool:
    """Whether it is the small one that a job gets if it names none."""
    return tokenizer.fingerprint == _packaged_fingerprint()


@functools.cache
def _packaged_fingerprint() -> str:
    return load_tokenizer().fingerprint


def keep_tokenizer(location: str | None) -> None:
    """Caches that tokenizer and the packaged one, so that this process and its forks do not read them again."""
    for each in {location, None}:
        _kept[user_path(each) if each else DEFAULT_PATH] = load_tokenizer(each)


def tokenizer_from(files: Mapping[str, str]) -> Tokenizer:
    """Opens a tokenizer from its `files`, as a checkpoint of any age stores them."""
    if HF in files:
        return open_hugging_face(files, f"the checkpoint's {HF}", default_version=1)
    tokenizer = Tiktoken(read_ranks(files.get(TIKTOKEN, ""), f"the checkpoint's {TIKTOKEN}")).with_templates(files)
    return tokenizer.with_rule(rule_in(files))


def stored_tokenizer_for(files: Mapping[str, str], named: Tokenizer) -> Tokenizer | None:
    """Returns a checkpoint's tokenizer if it came from the files of `named`, but its model has learned other ids."""
    if HF not in files or not isinstance(named, HuggingFace):
        return None
    if (found := named.files_as_found) and all(found.get(name) == files.get(name) for name in IDENTIFYING_FILES):
        return tokenizer_from(files)  # the model has learned no EOS
    if VERSION_FILE not in named.files or without_rule(named.files) == without_rule(files):
        return None
    stored = tokenizer_from(files)
    return stored if was_rewritten(stored.files) and stored.fingerprint == files_fingerprint(named.files) else None


def as_learned(tokenizer: Tokenizer, files: Mapping[str, str]) -> Tokenizer:
    """Returns the tokenizer with the rule that a checkpoint's files record, unless those are of another tokenizer."""
    if not files or (rule := rule_in(files)) == TextRule():
        return tokenizer
    is_same = without_rule(files) == without_rule(tokenizer.files) or tokenizer_from(files).gives_same_ids(tokenizer)
    return tokenizer.with_rule(rule) if is_same else tokenizer


def with_special_tokens(tokenizer: Tokenizer, names: Sequence[str] | None, rows: int) -> Tokenizer:
    """Applies `data.special_tokens` for an embedding of that many rows. The result's files record the choice."""
    if names is None:
        past = [name for name, token in tokenizer.special_ids.items() if token >= rows]
        if past and rows >= tokenizer.needed_rows:  # with fewer rows, text is refused
            logger.warning(
                f"note: the model's embedding has {rows:,} rows, and none for {len(past):,} of the tokenizer's special "
                f"tokens, such as {shown(past[0])}. Text that spells them stays text."
            )
        return tokenizer.spelling(name for name, token in tokenizer.spelled.items() if token < rows)
    for name in names:
        if (token := tokenizer.special_ids.get(name)) is None:
            # An added token that is not marked as special has its id in any text.
            if not (len(ids := tokenizer.encode(name)) == 1 and tokenizer.decode(ids) == name):
                raise InputError(
                    f"data.special_tokens has {shown(name)}, which is not a token of the tokenizer. Correct it, or "
                    "leave it out."
                )
        elif token >= rows:
            raise InputError(
                f"data.special_tokens has {shown(name)}, whose id {token:,} is past the {rows:,} rows of the model's "
                "embedding. Leave it out."
            )
    return tokenizer.spelling(names)


def _load(path: Path) -> Tokenizer:
    if path.is_dir():
        path = _file_in(path)
    try:
        text = read_small_text(path, "model.tokenizer_path", MAX_FILE_BYTES)
    except InputError as error:
        fix = "It should be a tiktoken file or a tokenizer.json; not SentencePiece."
        if not path.exists():
            fix += " scripts/download_tokenizer.py fetches one."
        raise InputError(f"{error} {fix}") from None
    if not text.lstrip().startswith("{"):
        return Tiktoken(read_ranks(text, path)).with_templates(files_beside(path, TEMPLATES))
    files = {HF: text} | files_beside(path)
    if (version_file := path.with_name(VERSION_FILE)).is_file():
        files[VERSION_FILE] = read_small_text(version_file, "the tokenizer's configuration", MAX_FILE_BYTES)
    tokenizer = open_hugging_face(files, path, VERSION)
    if not tokenizer.framing_ids and (eos := _eos_of_model(path, tokenizer)):
        config = json.dumps(document_in(files, HF_CONFIG) | {"eos_token": eos})
        tokenizer = open_hugging_face(files | {HF_CONFIG: config}, path, VERSION)
        tokenizer.files_as_found = files
    for note in tokenizer.notes:
        logger.warning(f"note: {path} {note}.")
    return tokenizer


def _eos_of_model(path: Path, tokenizer: Tokenizer) -> str | None:
    """Returns the special token that the model's `config.json` calls EOS. GPT-2's tokenizer files name none."""
    try:
        token = document_in(files_beside(path, [MODEL_CONFIG]), MODEL_CONFIG).get("eos_token_id")
    except ValueError as error:
        raise InputError(
            f"model.tokenizer_path: cannot read the model's configuration beside {path}: {error}"
        ) from None
    return next((name for name, index in tokenizer.special_ids.items() if token in (index, [index])), None)


def _file_in(folder: Path) -> Path:
    """Returns the folder's tokenizer file. It may hold one tokenizer in both formats, as Llama 3's does."""
    names = (HF, TIKTOKEN, f"original/{TIKTOKEN}")
    found = [folder / name for name in names if (folder / name).is_file()]
    if not found:
        raise InputError(f"model.tokenizer_path: the folder {folder} has no {either(names)}.")
    if folder / names[-1] in found[1:] and are_different_tokenizers(found[0], folder / names[-1]):
        raise InputError(
            f"model.tokenizer_path: {found[0]} and {folder / names[-1]} are two different tokenizers. Name the file "
            "that you mean, or give each a folder of its own."
        )
    return found[0]


def are_different_tokenizers(first: Path, second: Path) -> bool:
    """Compares their ordinary tokens. Returns False if either file is none that we read, such as SentencePiece's."""

    def vocabulary(path: Path) -> dict[str, int]:
        if (text := read_small_text(path, "the tokenizer", MAX_FILE_BYTES)).lstrip().startswith("{"):
            return dict(json.loads(text)["model"]["vocab"])
        return {spelled(token): rank for token, rank in read_ranks(text, path).items()}

    try:
        one, other = vocabulary(first).items(), vocabulary(second).items()
    except (InputError, ValueError, KeyError, TypeError):
        return False
    return not (one <= other or other <= one)
