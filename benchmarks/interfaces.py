"""Times the commands that prepare and show data, each beside its peer. The sides take turns, and the median counts."""

import argparse
import functools
import importlib.util
import itertools
import json
import logging
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchtitan import make_config
from torchtitan.data.excerpt import Excerpt, open_text
from torchtitan.data.loader import open_mixture
from torchtitan.data.stream.loader import alone
from torchtitan.data.tokens.preparation import prepare
from torchtitan.log import logger
from torchtitan.recipe.schedule import timeline_of
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.byte_level import SPLIT_PATTERN
from torchtitan.tokenizer.loading import load_tokenizer

# The exchanges of a conversation, and the median words of a question and of an answer.
LENGTHS = {"short": (1, 15, 50), "long": (4, 50, 250)}
BATCH, SEQ_LEN = 8, 8192
RUSTBPE = """
import json, sys, rustbpe
texts = (json.loads(line)["text"] for line in open(sys.argv[1]))
rustbpe.Tokenizer().train_from_iterator(texts, int(sys.argv[2]), pattern=sys.argv[3])
"""

Side = Callable[[Path], object]  # gets a new, empty folder


def compare(sides: Mapping[str, Side], rounds: int) -> None:
    """Prints each side's seconds, and how many times as fast as the first side it is."""
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(rounds), sides.items()):
        with tempfile.TemporaryDirectory() as folder:
            began = time.perf_counter(), cpu_seconds()
            side(Path(folder))
            times[name].append((time.perf_counter() - began[0], cpu_seconds() - began[1]))
    medians = {name: [*map(statistics.median, zip(*each, strict=True))] for name, each in times.items()}
    first_wall, first_cpu = next(iter(medians.values()))
    for name, (wall, cpu) in medians.items():
        print(f"  {name:<20}{wall:6.2f} s ({first_wall / wall:.2f}), CPU {cpu:5.2f} s ({first_cpu / cpu:.2f})")


def cpu_seconds() -> float:
    """Returns the CPU time of this process and of its finished children."""
    return sum(os.times()[:4])


def python(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)


def conversations_from(text: str, exchanges: int, asked: int, answered: int) -> Iterator[list[dict[str, str]]]:
    """Cuts the text into messages of log-normal lengths. None of it is used twice, which would flatter a cache."""
    words, draw = (found[0] for found in re.finditer(r"\S+\s*", text)), random.Random(0).lognormvariate
    while True:
        messages = [
            {"role": role, "content": "".join(itertools.islice(words, 1 + int(median * draw(0, 0.5)))).strip()}
            for role, median in [("user", asked), ("assistant", answered)] * exchanges
        ]
        if not messages[-1]["content"]:
            return
        yield messages


def apply_chat_template(peer: Any, path: Path, folder: Path) -> int:
    """Reads the file and encodes it in batches, on all cores. It finds no mask and writes nothing."""
    tokens = 0
    with path.open() as lines:
        while batch := [json.loads(line)["messages"] for line in itertools.islice(lines, 256)]:
            tokens += sum(map(len, peer.apply_chat_template(batch, tokenize=True, return_dict=False)))
    return tokens


def tokenize(tokenizer: Tokenizer, path: Path, folder: Path) -> int:
    return prepare([str(path)], "text", tokenizer, folder / "tokens").tokens


def read_as_a_job(tokenizer: Tokenizer, path: Path, tokens: int, streamed: bool, folder: Path) -> None:
    """Opens the file as a job does, and reads the steps that hold so many tokens."""
    data = {"streaming": streamed, "cache_dir": str(folder)}
    training = {"dataset": "", "dataset_path": path, "seq_len": SEQ_LEN, "global_batch_size": BATCH}
    config = make_config({"data": data, "training": training, "debug.seed": 0})
    mixture = open_mixture(config, tokenizer, tokenizer.vocab_size, timeline_of(config, BATCH))
    mixture.start(alone())
    for _ in range(-(-tokens // (BATCH * SEQ_LEN))):
        mixture.advance(mixture.read(range(BATCH)))


def conversations(arguments: argparse.Namespace, folder: Path) -> None:
    """Encodes conversations through `tokenize`, a cached job and a stream, beside `apply_chat_template`."""
    from transformers import AutoTokenizer

    peer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    peer.save_pretrained(folder / "tokenizer")
    tokenizer, path = load_tokenizer(folder / "tokenizer"), folder / "chats.jsonl"
    text = "\n".join(Excerpt([open_text(arguments.text, "text")], int(arguments.megabytes * 1e6)))
    records = [{"messages": each} for each in conversations_from(text, *LENGTHS[arguments.length])]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    tokens = apply_chat_template(peer, path, folder)
    if tokens != tokenize(tokenizer, path, folder):
        sys.exit("The two sides give different numbers of tokens.")
    print(f"{len(records):,} conversations of {tokens / len(records):,.0f} tokens on average")
    sides: dict[str, Side] = {
        "apply_chat_template": functools.partial(apply_chat_template, peer, path),
        "tokenize": functools.partial(tokenize, tokenizer, path),
        "a cached job": functools.partial(read_as_a_job, tokenizer, path, tokens, False),
        "a stream": functools.partial(read_as_a_job, tokenizer, path, tokens, True),
    }
    compare(sides, arguments.rounds)


def show(arguments: argparse.Namespace, folder: Path) -> None:
    """Runs `data show` on the debug job, whose tokens are cached, beside `config check`."""
    job = "--debug.seed=0", f"--job.dump_folder={folder}", f"--data.cache_dir={folder}"
    sides: dict[str, Side] = {
        "data show": lambda _: python("-m", "torchtitan", "data", "show", "--step=1", *job),
        "config check": lambda _: python("-m", "torchtitan", "config", "check", *job),
    }
    sides["data show"](folder)
    compare(sides, arguments.rounds)


def train(arguments: argparse.Namespace, folder: Path) -> None:
    """Runs `tokenizer train` on a file of JSON Lines, beside rustbpe if that is installed."""
    size, sides = arguments.vocab_size, dict[str, Side]()
    if importlib.util.find_spec("rustbpe"):
        sides["rustbpe"] = lambda _: python("-c", RUSTBPE, arguments.text, size - 2, SPLIT_PATTERN)
    words = "-m", "torchtitan", "tokenizer", "train", arguments.text, f"--vocab-size={size}", "--output"
    compare(sides | {"tokenizer train": functools.partial(python, *words)}, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands, parsers = parser.add_subparsers(required=True), {}
    for measure, rounds in ((conversations, 2), (show, 9), (train, 1)):
        parsers[measure] = commands.add_parser(measure.__name__, help=measure.__doc__)
        parsers[measure].add_argument("--rounds", type=int, default=rounds)
        parsers[measure].set_defaults(measure=measure)
    for measure in (conversations, train):
        parsers[measure].add_argument("text", help="such as a train.jsonl of benchmarks.corpora")
    parsers[conversations].add_argument("--length", choices=LENGTHS, default="short")
    parsers[conversations].add_argument("--megabytes", type=float, default=5)
    parsers[conversations].add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parsers[train].add_argument("--vocab-size", type=int, default=4096)
    arguments = parser.parse_args()
    logger.setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        arguments.measure(arguments, Path(folder))


if __name__ == "__main__":
    main()
