"""`torchtitan tokenizer train`."""

import argparse
import contextlib
import json
import logging
import math
import os
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import nearest_existing
from torchtitan.storage.locations import user_path
from torchtitan.tokenizer.fim_markers import USUAL_MARKERS
from torchtitan.tokenizer.migrate import VERSION_FILE
from torchtitan.tokenizer.settings import HF_ADDED, HF_FILES, HF_SPECIAL
from torchtitan.tokenizer.training import Vocabulary, train

MAX_MEGABYTES = 500


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    actions = commands.add_parser("tokenizer", help="Trains tokenizers.").add_subparsers(
        required=True, metavar="ACTION"
    )
    parser = add_command(actions, "train", train_tokenizer, takes_flags=False)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder, glob, URL, hub id, or `sample`")
    parser.add_argument("--vocab-size", type=at_least(1), required=True, metavar="N", help="with the special tokens")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--overwrite", action="store_true", help="replace a tokenizer that DIR holds")
    parser.add_argument(
        "--special-token",
        "--special-tokens",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help="besides BOS and EOS; may be repeated",
    )
    parser.add_argument("--fim", action="store_true", help="add the three markers for fill-in-the-middle")
    parser.add_argument("--bos-token", default="<|begin_of_text|>", metavar="NAME", help="default: %(default)s, or ''")
    parser.add_argument("--eos-token", default="<|end_of_text|>", metavar="NAME", help="default: %(default)s")
    parser.add_argument("--text-field", "--text_field", "--data.text_field", default="text", metavar="NAME")
    parser.add_argument(
        "--max-megabytes",
        type=_megabytes,
        default=MAX_MEGABYTES,
        metavar="MB",
        help="of text to read, spread over the files; default: %(default)s",
    )
    parser.add_argument("--json", action="store_true")


def train_tokenizer(arguments: argparse.Namespace) -> int:
    """Trains a byte-level BPE tokenizer. Give its folder to model.tokenizer_path."""
    from torchtitan.data.excerpt import Excerpt, open_text

    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO)
    others = [*arguments.special_token, *(USUAL_MARKERS if arguments.fim else ())]
    vocabulary = Vocabulary(arguments.vocab_size, arguments.bos_token, arguments.eos_token, others)
    began, folder = time.perf_counter(), user_path(arguments.output)
    _check_output(folder, arguments.overwrite)
    texts = [open_text(location, arguments.text_field) for location in dict.fromkeys(arguments.inputs)]
    excerpt = Excerpt(texts, int(arguments.max_megabytes * 1e6))
    trained = train(excerpt, vocabulary)
    if not excerpt.bytes:
        raise InputError(f"{', '.join(arguments.inputs)} is empty: it has no documents. Give it some text.")
    _write(trained.files, folder, arguments.overwrite)

    if not excerpt.is_whole:
        logger.info(f"note: read {arguments.max_megabytes:g} MB of the text. --max-megabytes raises that limit.")
    if trained.vocab_size < vocabulary.size:
        logger.warning(f"The text gives only {trained.vocab_size:,} of the {vocabulary.size:,} tokens. Give it more.")
    seconds = time.perf_counter() - began
    if arguments.json:
        report = {"vocab_size": trained.vocab_size, "bytes_per_token": trained.bytes_per_token}
        print(json.dumps(report | {"bytes": excerpt.bytes, "seconds": seconds}))
    else:
        print(
            f"{arguments.output} has {trained.vocab_size:,} tokens, of {trained.bytes_per_token:.2f} bytes on average "
            f"in the {excerpt.bytes / 1e6:,.1f} MB that it was trained on ({seconds:.1f} s)."
        )
    return 0


def _megabytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text) * 1e6) and float(text) >= 0.001:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} should be a number, at least 0.001")


def _writing(folder: Path) -> contextlib.AbstractContextManager[None]:
    return reported_as(InputError, f"Cannot write to --output {folder}", catching=OSError)


def _check_output(folder: Path, overwrite: bool) -> None:
    """Before the training too, which may take long. Another tokenizer's files beside ours would change its ids."""
    with _writing(folder):
        names = {file.name for file in folder.iterdir() if not file.name.startswith(".")} if folder.exists() else set()
        if others := names - {*HF_FILES, VERSION_FILE}:  # such as the weights of a model that needs its own tokenizer
            raise InputError(f"--output {folder} already holds {min(others)}. Choose a new or empty folder.")
        if names and not overwrite:
            raise InputError(
                f"--output {folder} already holds {min(names)}. Choose a new or empty folder, or replace that "
                "tokenizer with --overwrite."
            )
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()


def _write(files: Mapping[str, str], folder: Path, overwrite: bool) -> None:
    """All of them or none, with `tokenizer.json` last."""
    _check_output(folder, overwrite)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as draft:
            for name, text in files.items():
                Path(draft, name).write_bytes(text.encode())
            for name in (HF_SPECIAL, HF_ADDED, VERSION_FILE):  # they would change the new ids
                (folder / name).unlink(missing_ok=True)
            for name in files:
                os.replace(Path(draft, name), folder / name)
