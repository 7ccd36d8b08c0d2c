"""Tokenises the user's text files, or one part of them, into a token folder for `torchtitan tokenize`."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path

from torchtitan.data.chat.opening import chat_for, first_document
from torchtitan.data.chat.records import MESSAGES, Conversation
from torchtitan.data.documents.reader import ReadOptions, ShardedText, ShardReader
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.documents.sample import sample_files
from torchtitan.data.documents.texts import files_text, sample_text, sampled_identity
from torchtitan.data.files.listing import LOCK_FILE, MANIFEST, NAMES_FILE, TOKENS, distinct, find_files, kind_of
from torchtitan.data.files.stamp import readable_stat
from torchtitan.data.fim.opening import rearranged
from torchtitan.data.fim.rearranger import Rearranger
from torchtitan.data.fim.settings import FimSettings
from torchtitan.data.tokens.encoding import read_options_for
from torchtitan.data.tokens.folder_writer import OTHER_TEXT, difference, new_manifest, write_tokens
from torchtitan.data.tokens.manifest import TokenManifest, read_manifest
from torchtitan.data.tokens.parts import PART_FOLDER, CorpusPart, share_of
from torchtitan.errors import InputError, count_of
from torchtitan.log import logger
from torchtitan.storage.errors import error_for
from torchtitan.storage.files import digest_of, exists
from torchtitan.storage.locations import user_path
from torchtitan.storage.locks import LockHeldError, writing_alone
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.rule import FIRST_RULE


def prepare(
    inputs: Sequence[str],
    text_field: str,
    tokenizer: Tokenizer,
    output: Path,
    threads: int = 0,
    part: CorpusPart | None = None,
    messages_field: str = MESSAGES,
    chat_date: str | None = None,
    overwrite: bool = False,
    fim: FimSettings | None = None,
    fim_markers: Sequence[str] | None = None,
) -> TokenManifest:
    """Writes the token folder `output`, or a part's folder inside it. With `overwrite`, it may replace other tokens."""
    files = distinct([file for location in inputs for file in _files_of(location, output)])
    if tokens := [file for file in files if kind_of(file) == TOKENS]:
        raise InputError(f"{tokens[0]} holds tokens already. Give it to training.dataset_path as it is.")
    folder, options = output, read_options_for(tokenizer, text_field, messages_field)
    # By the first document of all, so that every part takes the corpus for the same kind.
    firsts = (first_document(_documents_in([file], options, "")) for file in files)
    if not (first := next(filter(None, firsts), "")):
        raise InputError(f"{', '.join(inputs)} is empty: it has no documents. Give it some text.")
    if not overwrite:
        tokenizer = _with_saved_rule(tokenizer, output / part.folder_name if part else output)
    if fim and isinstance(first, Conversation):
        raise InputError(
            f"{', '.join(inputs)} holds conversations, which fill-in-the-middle cannot rearrange. Leave out --fim-rate."
        )
    rearranger = Rearranger(fim, tokenizer, fim_markers, tokenizer.vocab_size) if fim else None
    chat = chat_for(first, tokenizer, None, chat_date)
    variant = digest_of(text_field, messages_field, chat.fingerprint) if chat else text_field
    if part:
        rearrangement = [rearranger.rearrangement.digest] if rearranger else []
        corpus = digest_of(sampled_identity(files, variant), tokenizer.fingerprint, *rearrangement)
        part, folder = CorpusPart(index=part.index, count=part.count, corpus=corpus), output / part.folder_name
        files = _share(files, part)
    text = rearranged(_text_of(files, variant, options), rearranger)
    try:
        _check_output(output, part)
        if part:
            _check_output(folder, None)
        with writing_alone(folder / LOCK_FILE, work=None) as claim:
            assert claim
            _check_replaceable(folder, new_manifest(text, tokenizer, chat), text, overwrite)
            manifest = write_tokens(
                text,
                tokenizer,
                folder,
                threads,
                part=part,
                vocabulary=tokenizer.vocabulary_digest,
                before_write=claim.check,
                chat=chat,
            )
            if not manifest.documents and not part:  # each conversation has an empty turn
                for name in (*manifest.file_names(), MANIFEST):
                    (folder / name).unlink(missing_ok=True)
                raise InputError(f"{', '.join(inputs)} is empty: it has no documents. Give it some text.")
    except LockHeldError:
        raise InputError(f"Another `torchtitan tokenize` is writing to {folder}. Wait for it.") from None
    except OSError as error:
        message = f"Cannot write to --output {folder}: {error.strerror}. Mend that, and run this again."
        raise error_for(error, message) from None
    return manifest


def _files_of(location: str, output: Path) -> list[Path]:
    """Returns an input's files. As for `tokenizer train`, a path that is named `sample` wins over the dataset."""
    if location.lower() == "sample" and (not exists(location) or user_path(location).resolve() == output.resolve()):
        return sample_files()
    return find_files(location, "INPUT", without=output)


def _documents_in(files: Sequence[Path], options: ReadOptions, identity: str) -> ShardedText:
    """Returns the files' documents, which for the modules of `sample` are their docstrings."""
    text = files_text(files, options, identity)
    modules = set(sample_files()) if any(file.suffix == ".py" for file in files) else set()

    def open_shard(index: int, start: FileCursor) -> ShardReader:
        if files[index] in modules:
            return sample_text([files[index]], identity).open(0, start)
        return text.open(index, start)

    return text._replace(open=open_shard) if modules else text


def _with_saved_rule(tokenizer: Tokenizer, folder: Path) -> Tokenizer:
    """Returns the tokenizer with `FIRST_RULE` if the folder was begun with that, and the caller has chosen no rule."""
    if tokenizer.rule.special_tokens is not None or not exists(str(folder / MANIFEST)):
        return tokenizer
    found = read_manifest(folder)
    return tokenizer.with_rule(FIRST_RULE) if found.tokens and found.rule == FIRST_RULE else tokenizer


def _check_replaceable(folder: Path, wanted: TokenManifest, text: ShardedText, overwrite: bool) -> None:
    """Without `overwrite`, only unfinished tokens of these same files are replaced, when a file has been mended."""
    if not (folder / MANIFEST).exists():
        return
    found = read_manifest(folder)
    if overwrite or not (other := difference(found, wanted)):
        return
    # A template that was put beside the tokens is not ours to replace.
    foreign = {name for name in wanted.file_names() if (folder / name).exists()} - set(found.file_names())
    is_mended = other == OTHER_TEXT and _names_in(folder) == list(text.names)
    if found.resume_at is None or foreign or (found.tokens and not is_mended):
        kind = "tokens" if found.resume_at is None else "unfinished tokens"
        raise InputError(f"{folder} holds the {kind} of {other}. Choose a new folder, or pass --overwrite.")


def _names_in(folder: Path) -> object:
    with contextlib.suppress(FileNotFoundError, ValueError):
        return json.loads((folder / NAMES_FILE).read_bytes())
    return None


def _share(files: list[Path], part: CorpusPart) -> list[Path]:
    sizes = [readable_stat(file).st_size for file in files]
    share = share_of(sizes, part.index, part.count)
    logger.info(
        f"Part {part.index} of {part.count} has {len(files[share]):,} of {count_of(len(files), 'file')}, "
        f"and {sum(sizes[share]):,} of {sum(sizes):,} bytes."
    )
    if max(sizes) * part.count > 2 * sum(sizes):
        logger.warning(
            f"{files[sizes.index(max(sizes))]} is more than two parts' share, and a file is never divided. Split it, "
            "or use fewer parts."
        )
    return files[share]


def _text_of(files: list[Path], variant: str, options: ReadOptions) -> ShardedText:
    # Hashing terabytes again would make a resume slow. An edit that the samples miss still changes a time.
    times = [readable_stat(file).st_mtime_ns for file in files]
    identity = digest_of(sampled_identity(files, variant), times) if files else ""
    return _documents_in(files, options, identity)


def _check_output(folder: Path, part: CorpusPart | None) -> None:
    """Makes the folder, unless it holds something else."""
    folder.mkdir(parents=True, exist_ok=True)
    names = {file.name for file in folder.iterdir() if not file.name.startswith(".")}
    if part:
        names = {name for name in names if not (PART_FOLDER.fullmatch(name) and int(name[-5:]) == part.count)}
    if names and (part or MANIFEST not in names):
        raise InputError(f"--output {folder} holds other files, such as {min(names)}. Choose a new or empty folder.")
