"""`torchtitan tokenize`."""

import argparse
import json
import logging
import re
import sys
import time
from pathlib import Path

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.data.fim.settings import fim_of
from torchtitan.data.tokens.parts import MAX_PARTS, CorpusPart
from torchtitan.errors import InputError, count_of, shown
from torchtitan.log import logger
from torchtitan.storage.locations import user_path
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import load_tokenizer, with_special_tokens

_FIM_KEYS = {
    "--fim-rate": "data.fim_rate",
    "--fim-suffix-first": "data.fim_suffix_first",
    "--fim-span": "data.fim_span",
    "--fim-markers": "data.fim_markers",
    "--seed": "debug.seed",
}


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "tokenize", tokenize, takes_flags=False)
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="a file, folder or glob of text, or `sample`")
    parser.add_argument("--tokenizer", help="as model.tokenizer_path; default: the packaged one")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="give it to training.dataset_path")
    parser.add_argument("--text-field", "--text_field", "--data.text_field", default="text", metavar="NAME")
    parser.add_argument("--messages-field", "--data.messages_field", default="messages", metavar="NAME")
    parser.add_argument(
        "--chat-template", "--data.chat_template", metavar="T", help="as data.chat_template; default: the tokenizer's"
    )
    parser.add_argument("--chat-date", "--data.chat_date", metavar="DATE", help="as data.chat_date; default: today")
    parser.add_argument(
        "--special-tokens",
        action="extend",
        nargs="*",
        metavar="NAME",
        help="as data.special_tokens; with no name, text spells none",
    )
    for flag, name in _FIM_KEYS.items():
        default = "; default: 0" if flag == "--seed" else ""
        parser.add_argument(flag, f"--{name}", dest=name, metavar="VALUE", help=f"as {name}{default}")
    parser.add_argument("--overwrite", action="store_true", help="replace other tokens that DIR holds")
    parser.add_argument(
        "--part", type=_part, metavar="I/N", help="do only part I of N, from 0, into a folder inside DIR"
    )
    parser.add_argument("--threads", type=at_least(1), default=0, help="default: one for each core")
    parser.add_argument("--json", action="store_true")


def _part(text: str) -> CorpusPart:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    if not found or not int(found[1]) < int(found[2]) <= MAX_PARTS:
        raise argparse.ArgumentTypeError(f"{shown(text)} is not I/N, with I from 0 to N - 1 and N up to {MAX_PARTS:,}")
    return CorpusPart(index=int(found[1]), count=int(found[2]))


def tokenize(arguments: argparse.Namespace) -> int:
    """Turns text into token files, on all cores. Run it again to go on after an interruption."""
    from torchtitan.data.tokens.manifest import lost_text
    from torchtitan.data.tokens.preparation import prepare

    logger.handlers = [logging.StreamHandler(sys.stderr if arguments.json else sys.stdout)]
    logger.setLevel(logging.INFO)
    try:
        config = _fim_config(arguments)
        tokenizer = with_template(load_tokenizer(arguments.tokenizer), arguments.chat_template)
        if arguments.special_tokens is not None:
            tokenizer = with_special_tokens(tokenizer, arguments.special_tokens, tokenizer.vocab_size)
    except InputError as error:
        raise InputError(_as_flags(error)) from None
    began = time.perf_counter()
    output, part = arguments.output, arguments.part
    try:
        done = prepare(
            arguments.inputs,
            arguments.text_field,
            tokenizer,
            user_path(output),
            threads=arguments.threads,
            part=part,
            messages_field=arguments.messages_field,
            chat_date=arguments.chat_date,
            overwrite=arguments.overwrite,
            fim=fim_of(config),
            fim_markers=config.data.fim_markers,
        )
    except InputError as error:
        raise InputError(_as_flags(error)) from None
    seconds = time.perf_counter() - began

    if arguments.chat_template and not done.conversations:
        logger.warning("note: the input is plain text, so --chat-template only keeps its special tokens as text.")
    if arguments.chat_date and not done.conversations:
        logger.warning("note: --chat-date: no effect, since the input is plain text.")
    if said := lost_text([done]):
        logger.warning(said)
    if done.skipped:
        lost = f" or an empty turn, and the {done.lost:,} tokens of their answers" if done.lost else ""
        logger.warning(f"Skipped {count_of(done.skipped, 'record')} with no text{lost}.")
    if arguments.json:
        counts = {"documents", "tokens", "skipped", *(["lost_bytes"] if done.lost_bytes else [])}
        print(json.dumps({**done.model_dump(include=counts), "seconds": seconds}))
    else:
        folder = output / part.folder_name if part else output
        kind = "conversation" if done.conversations else "document"
        print(f"{folder} has {count_of(done.documents, kind)} and {done.tokens:,} tokens ({seconds:.1f} s).")
    return 0


def _fim_config(arguments: argparse.Namespace) -> Config:
    """Reads the flags for fill-in-the-middle as a job reads its keys."""
    given = {flag: name for flag, name in _FIM_KEYS.items() if getattr(arguments, name) is not None}
    config = load_config([f"--{name}={getattr(arguments, name)}" for name in given.values()]) if given else Config()
    if not config.data.fim_rate and (idle := [flag for flag in given if flag != "--fim-rate"]):
        logger.warning(f"note: {', '.join(idle)}: no effect, since --fim-rate is 0.")
    return config


def _as_flags(error: InputError) -> str:
    message = str(error).replace("model.tokenizer_path", "--tokenizer").replace("data.chat_", "--chat-")
    for flag, name in _FIM_KEYS.items():
        message = message.replace(f"--{name}", flag).replace(name, flag)
    return message.replace("data.special_tokens", "--special-tokens")
