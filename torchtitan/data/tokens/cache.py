"""Text is tokenised once, into a folder that is named by its content and tokenizer."""

import contextlib
import secrets
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.listing import MANIFEST, TOKEN_FILE, kind_of
from torchtitan.data.files.stamp import Stamp, hash_file, readable_stat
from torchtitan.data.tokens.folder_reader import TokenFolder
from torchtitan.data.tokens.folder_writer import write_tokens
from torchtitan.data.tokens.manifest import is_finished, read_manifest
from torchtitan.errors import InputError, count_of
from torchtitan.log import logger
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import digest_of, write_atomically
from torchtitan.storage.locations import user_cache, user_path
from torchtitan.storage.locks import writing_alone
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder

FORMAT_VERSION = 4
_REMEMBER_ABOVE_BYTES = 2**26


def cache_folder(chosen: str | None) -> Path:
    return (user_path(chosen) if chosen else user_cache()) / f"tokens-v{FORMAT_VERSION}"


def cached_tokens(
    text: ShardedText,
    tokenizer: Tokenizer,
    cache: Path,
    enough: int = 0,
    find_chat: Callable[[], ChatEncoder | None] = lambda: None,
    launch: str | None = None,
) -> TokenFolder:
    """Returns the cache's entry for all of the text, or with `enough` for at least that many of its first tokens.

    `find_chat` reads the first document, so plain text that is in the cache already does without it.
    Text that may change unseen is read anew once for each `launch`, or at each call if that is None.
    """
    if text.sampled:
        text = text._replace(
            identity=digest_of(text.identity, [Stamp.of(readable_stat(file)) for file in text.sampled])
        )
    folder = cache / digest_of(text.identity, tokenizer.text_fingerprint, enough)
    if chat := None if is_finished(folder) else find_chat():
        text = text._replace(identity=digest_of(text.identity, chat.fingerprint))
        folder = cache / digest_of(text.identity, tokenizer.text_fingerprint, enough)
    if text.may_change:
        note = cache / f"{digest_of(folder.name, launch or secrets.token_hex())}.entry"
        folder = _read_anew(text, tokenizer, note, enough, chat)
    # A finished folder needs no lock, so a cache may be read-only.
    if not is_finished(folder):
        with _writing(cache):
            folder.mkdir(parents=True, exist_ok=True)
            with writing_alone(folder.with_suffix(".lock"), folder / TOKEN_FILE, lambda: is_finished(folder)) as claim:
                if claim:
                    try:
                        read_manifest(folder)
                    except InputError:  # a damaged cache is only lost time
                        (folder / MANIFEST).unlink(missing_ok=True)
                    write_tokens(text, tokenizer, folder, enough=enough, before_write=claim.check, chat=chat)
    if skipped := read_manifest(folder).skipped:
        logger.warning(f"Skipped {count_of(skipped, 'record')} with no text.")
    return TokenFolder(folder, text)


def _read_anew(text: ShardedText, tokenizer: Tokenizer, note: Path, enough: int, chat: ChatEncoder | None) -> Path:
    """Tokenises into an entry named by all that it holds, so equal launches share one. `note` tells that name."""
    cache, draft = note.parent, note.with_suffix(".draft")
    with _writing(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with writing_alone(note.with_suffix(".lock"), draft / TOKEN_FILE, note.exists) as claim:
            if claim:
                draft.mkdir(exist_ok=True)
                write_tokens(text, tokenizer, draft, enough=enough, before_write=claim.check, chat=chat)
                folder = cache / digest_of(*(hash_file(file) for file in sorted(draft.iterdir())))
                folder.mkdir(exist_ok=True)
                # Another job may be using the entry, so its files stay. The manifest comes last.
                for file in sorted(draft.iterdir(), key=lambda file: file.name == MANIFEST):
                    kept = folder / file.name
                    if not kept.exists() or kept.stat().st_size != file.stat().st_size:
                        file.replace(kept)
                write_atomically(note, folder.name.encode())
                shutil.rmtree(draft)
        return cache / note.read_text()


def content_identity(files: Sequence[Path], variant: str, cache: Path) -> str:
    """Returns a digest of the files' whole content. `variant` is whatever else decides what is read from them."""
    with _writing(cache):
        return digest_of(variant, *(f"{kind_of(file)} {_digest(file, cache)}" for file in files))


def _writing(cache: Path) -> contextlib.AbstractContextManager[None]:
    advice = "Set data.cache_dir to another folder."
    return reported_as(InputError, f"Cannot write the token cache in {cache}", advice, catching=OSError)


def _digest(file: Path, cache: Path) -> str:
    """Hashes a file. A large one's digest is cached for as long as the file system shows it unchanged."""
    stat = readable_stat(file)
    if stat.st_size <= _REMEMBER_ABOVE_BYTES:
        return hash_file(file)
    note = cache / f"{digest_of(file.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)}.digest"
    if not note.exists():
        cache.mkdir(parents=True, exist_ok=True)
        partial = note.with_suffix(".partial")
        with writing_alone(note.with_suffix(".lock"), partial, note.exists) as claim:
            if claim:
                digest = hash_file(file, partial.touch)
                claim.check()
                write_atomically(note, digest.encode())
                partial.unlink(missing_ok=True)
    return note.read_text()
