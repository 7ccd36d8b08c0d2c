"""The user's text files to a token folder of the user's choosing."""

from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock, Timeout

from torchtitan.data.files import LOCK_FILE, MANIFEST, NAMES_FILE, TOKENS, find_files, kind_of
from torchtitan.data.readers.texts import files_text, sampled_identity
from torchtitan.data.tokens.cache import digest_of, readable_stat
from torchtitan.data.tokens.encoding import reading_for
from torchtitan.data.tokens.token_folder import TokenManifest, write_tokens
from torchtitan.errors import InputError
from torchtitan.faults import failure
from torchtitan.tokenizer.loading import Tokenizer


def prepare(
    inputs: Sequence[str], text_field: str, tokenizer: Tokenizer, folder: Path, threads: int = 0
) -> TokenManifest:
    files = list(dict.fromkeys(file for location in inputs for file in find_files(location, "INPUT", without=folder)))
    if tokens := [file for file in files if kind_of(file) == TOKENS]:
        raise InputError(f"{tokens[0]} holds tokens already. Give it to training.dataset_path as it is.")
    # Hashing terabytes again would make a resume slow. An edit that the samples miss still changes a time.
    times = [readable_stat(file).st_mtime_ns for file in files]
    text = files_text(files, reading_for(tokenizer, text_field), digest_of(sampled_identity(files, text_field), times))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        names = {file.name for file in folder.iterdir() if not file.name.startswith(".")}
        if names and MANIFEST not in names:
            raise InputError(
                f"--output {folder} holds other files, such as {min(names)}. Choose a new or empty folder."
            )
        with FileLock(folder / LOCK_FILE, timeout=0):
            manifest = write_tokens(text, tokenizer, folder, threads)
            if not manifest.documents:
                for name in (*manifest.sizes(), NAMES_FILE, MANIFEST):
                    (folder / name).unlink(missing_ok=True)
                raise InputError(f"{', '.join(inputs)} is empty: it has no documents. Give it some text.")
    except Timeout:
        raise InputError(f"Another `torchtitan tokenize` is writing to {folder}. Wait for it.") from None
    except OSError as error:
        message = f"Cannot write to --output {folder}: {error.strerror}. Mend that, and run this again."
        raise failure(error, message) from None
    return manifest
