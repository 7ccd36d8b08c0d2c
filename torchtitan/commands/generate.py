"""`torchtitan generate`."""

import argparse
import contextlib
import json
import os
import secrets
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config import keys
from torchtitan.config.flags import parse_flags
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError, shown
from torchtitan.evaluation.generation.request import SAMPLING_OPTIONS, GenerationRequest, Sampling
from torchtitan.evaluation.launch import note_idle_flags, rank_count, run_on_ranks
from torchtitan.redaction import public
from torchtitan.runtime.machine import detect_device
from torchtitan.storage.errors import reported_as
from torchtitan.storage.text import read_small_text

MAX_PROMPT_BYTES = 2**22
_MAX_OUTPUT_BYTES = 2**28
_DEGREE = "parallelism.tensor_parallel_degree"


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "generate", generate)
    parser.add_argument("--checkpoint", required=True, help="a step-N folder, a Hugging Face folder or a hub id")
    parser.add_argument("--prompt", action="append", default=[], help="repeat it for a batch")
    parser.add_argument("--prompt-file", action="append", default=[], help="a file that holds one more prompt")
    parser.add_argument("--chat", action="store_true", help="answer each prompt as a user's turn, by the chat template")
    parser.add_argument("--system", metavar="TEXT", help="with --chat: the system message")
    parser.add_argument("--samples", type=at_least(1), default=1, help="of each prompt")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=64, help="default: 64")
    parser.add_argument("--temperature", type=float, help="0 is greedy; default: the model's own, or else 1")
    parser.add_argument("--top-k", type=at_least(1), help="sample from this many of the likeliest tokens")
    parser.add_argument("--top-p", type=float, help="sample from the likeliest that sum to this")
    parser.add_argument("--min-p", type=float, help="leave out the tokens below this share of the likeliest one")
    parser.add_argument("--repetition-penalty", type=float, help="on the tokens so far; 1 is none")
    parser.add_argument("--seed", type=int, help="default: debug.seed, or else a new one")
    parser.add_argument("--stop-token", action="append", default=[], help="its text or its id; may be repeated")
    parser.add_argument("--stop-token-text", action="append", default=[], help="the same, but a number is text too")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the model's own stop tokens")
    parser.add_argument("--no-cache", action="store_true", help="read the whole text again for each token")
    parser.add_argument("--ranks", type=at_least(1), help="tensor-parallel; default: the configuration's degree")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--output", metavar="FILE", help="also write that JSON to a file")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that is not this checkpoint's output")


def generate(arguments: argparse.Namespace) -> int:
    """Continues prompts, printing the first as it goes."""
    config = load_config(arguments.flags, rank_count(arguments.ranks, 1), detect_device)
    degree = config.parallelism.tensor_parallel_degree
    ranks = rank_count(arguments.ranks, degree)
    if ranks != degree and _DEGREE in parse_flags(arguments.flags):
        raise InputError(
            f"{_DEGREE} = {degree}, but generate splits the model over all {ranks} ranks. Give one of them."
        )
    if arguments.system is not None and not arguments.chat:
        raise InputError("--system is a message of a conversation. Add --chat.")
    checkpoint = _identity(arguments.checkpoint)
    if arguments.output and not arguments.overwrite:
        _check_replaceable(arguments.output, checkpoint)
    used = ("parallelism.tensor_parallel", "debug.seed")
    note_idle_flags(arguments.flags, (*used, "data.chat_") if arguments.chat else used, "generate")

    seed = next(seed for seed in (arguments.seed, config.debug.seed, secrets.randbits(31)) if seed is not None)
    given = {name: value for name in SAMPLING_OPTIONS if (value := getattr(arguments, name)) is not None}
    request = GenerationRequest(
        checkpoint=arguments.checkpoint,
        prompts=[prompt for prompt in _prompts(arguments) for _ in range(arguments.samples)],
        max_new_tokens=arguments.max_new_tokens,
        sampling=Sampling(**given, seed=seed),
        stop_tokens=tuple(arguments.stop_token),
        ignore_eos=arguments.ignore_eos,
        cache=not arguments.no_cache,
        echo=not arguments.json,
        stop_texts=tuple(arguments.stop_token_text),
        chat=arguments.chat,
        system=arguments.system,
        left_open=tuple(name for name in SAMPLING_OPTIONS if name not in given),
    )

    from torchtitan.evaluation.generation.generate import generate as generate_samples
    from torchtitan.tokenizer.generation import Echo

    if (result := run_on_ranks(ranks, generate_samples, keys.replace(config, {_DEGREE: ranks}), request)) is None:
        return 0
    first, tokens = result.samples[0], sum(len(sample.token_ids) for sample in result.samples)
    report = {
        "text": first.text,
        "token_ids": first.token_ids,
        "seed": seed,
        "checkpoint": checkpoint,
        **asdict(result),
    }
    if arguments.json:
        print(json.dumps(report))
    else:
        for number, sample in enumerate(result.samples[1:], 2):
            prompt = f"{sample.prompt}\n\n" if arguments.chat else sample.prompt
            Echo.write(f"\n--- {number} ---\n{prompt}{sample.text}\n")
        seed_note = f", seed {seed}" if arguments.temperature != 0 else ""
        print(f"{tokens} tokens, {tokens / result.seconds:.1f} a second{seed_note}", file=sys.stderr)
    if arguments.output:
        _write(arguments.output, report)
    return 0


def _prompts(arguments: argparse.Namespace) -> list[str]:
    prompts = [
        *arguments.prompt,
        *(read_small_text(path, "--prompt-file", MAX_PROMPT_BYTES) for path in arguments.prompt_file),
    ]
    if not prompts:
        raise InputError('Give --prompt TEXT or --prompt-file FILE; --prompt "" starts a new document.')
    for flag, text in [*(("--prompt", prompt) for prompt in prompts), ("--system", arguments.system or "")]:
        if text != text.encode(errors="replace").decode():
            raise InputError(f"{flag} {shown(text)} is not UTF-8 text.")
    return prompts


def _identity(checkpoint: str) -> str:
    return os.path.realpath(checkpoint) if os.path.exists(checkpoint) else public(checkpoint)


def _check_replaceable(path: str, checkpoint: str) -> None:
    if not (os.path.isfile(path) and os.path.getsize(path)):
        return
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        if json.loads(read_small_text(path, "--output", _MAX_OUTPUT_BYTES))["checkpoint"] == checkpoint:
            return
    raise InputError(
        f"--output {path} holds something other than samples of this checkpoint, which would be lost. Name another "
        "file, or add --overwrite."
    )


def _write(path: str, report: dict[str, Any]) -> None:
    with reported_as(InputError, f"Cannot write --output {path}", catching=OSError):
        Path(path).write_text(json.dumps(report, ensure_ascii=False, indent=1), encoding="utf-8")
