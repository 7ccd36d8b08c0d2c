"""Times `tokenize` beside its tokenizer library, and a feed on a sparse token file of 100 billion tokens."""

import argparse
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from torchtitan.data.documents.sample import read_sample, sample_files
from torchtitan.data.tokens.preparation import prepare
from torchtitan.runtime.machine import usable_cores
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.hugging_face import HuggingFace
from torchtitan.tokenizer.loading import load_tokenizer

MEGABYTE = 10**6
DOCUMENT_CHARACTERS = 2200  # as in C4
LIBRARY_BATCH = 1000


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def documents(megabytes: int) -> Iterator[str]:
    english = "\n\n".join(text for path in sample_files() for text in read_sample(path))
    texts = [english[at : at + DOCUMENT_CHARACTERS] for at in range(0, len(english), DOCUMENT_CHARACTERS)]
    return itertools.islice(itertools.cycle(texts), megabytes * MEGABYTE // DOCUMENT_CHARACTERS)


def write_corpus(path: Path, megabytes: int) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps({"text": text}) + "\n" for text in documents(megabytes))
    return path


def seconds_of(work: Callable[..., object], *arguments: Any) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def library_alone(tokenizer: Any, texts: list[str]) -> None:
    """Times the library's fastest batch call, on texts that are in memory already, with nothing written."""
    for at in range(0, len(texts), LIBRARY_BATCH):
        if isinstance(tokenizer, HuggingFace):
            tokenizer._tokenizer.encode_batch_fast(texts[at : at + LIBRARY_BATCH], add_special_tokens=False)
        else:
            tokenizer._encoding.encode_ordinary_batch(texts[at : at + LIBRARY_BATCH], num_threads=usable_cores())


def rate(tokenizer: Tokenizer, megabytes: int) -> None:
    os.environ.setdefault("RAYON_NUM_THREADS", str(usable_cores()))
    texts, ours, theirs = list(documents(megabytes)), [], []
    with scratch() as folder:
        corpus = write_corpus(folder / "text.jsonl", megabytes)
        for turn in range(3):
            theirs.append(megabytes / seconds_of(library_alone, tokenizer, texts))
            ours.append(megabytes / seconds_of(prepare, [str(corpus)], "text", tokenizer, folder / str(turn)))
    own, library = statistics.median(ours), statistics.median(theirs)
    print(f"{usable_cores()} cores: tokenize {own:.1f} MB/s, the library {library:.1f} MB/s, ratio {own / library:.2f}")


def memory(tokenizer: str | None, megabytes: int) -> None:
    with scratch() as folder:
        words = ["tokenize", str(write_corpus(folder / "text.jsonl", megabytes)), "--output", str(folder / "tokens")]
        words += ["--tokenizer", tokenizer] if tokenizer else []
        command = psutil.Popen([sys.executable, "-m", "torchtitan", *words], stdout=subprocess.DEVNULL)
        peak = 0
        while command.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, command.memory_info().rss)
            time.sleep(0.02)
        if command.returncode:
            sys.exit(command.returncode)
    print(f"{megabytes:,} MB of text: at most {peak / MEGABYTE:.0f} MB resident")


def feed(tokens: int, batch: int, seq_len: int) -> None:
    import numpy as np

    from torchtitan.config.loading import load_config
    from torchtitan.recipe.resolve import runnable_recipe
    from torchtitan.runtime.mesh import Meshes
    from torchtitan.runtime.world import join_world
    from torchtitan.training.feed import open_feed

    tokenizer = load_tokenizer()
    with scratch() as folder:
        np.lib.format.open_memmap(folder / "tokens.npy", "w+", np.uint16, (tokens,))
        settings = {"dataset_path": folder / "tokens.npy", "local_batch_size": batch, "seq_len": seq_len}
        config = load_config(["--debug.seed=0", *(f"--training.{key}={value}" for key, value in settings.items())])
        recipe = runnable_recipe(config, 1, tokenizer.vocab_size)
        with join_world("cpu", config.comm) as world:
            meshes = Meshes(recipe.layout, "cpu")

            began = time.perf_counter()
            first = open_feed(recipe, tokenizer, meshes, world)
            first.next()
            print(f"{tokens:,} tokens: the first batch after {time.perf_counter() - began:.3f} s")

            steps = 50 * 10**6 // (batch * seq_len)
            seconds = sum(seconds_of(first.next) for _ in range(steps))
            print(f"{steps * batch * seq_len / seconds / 1e6:.1f} million tokens a second, in {batch} x {seq_len}")

            state = first.state()
            state["sources"][0]["taken"] = tokens // seq_len * 3 // 2  # the middle of the second epoch
            began = time.perf_counter()
            second = open_feed(recipe, tokenizer, meshes, world)
            second.restore(state)
            second.next()
            print(f"the first batch of a resume after {time.perf_counter() - began:.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["rate", "memory", "feed"])
    parser.add_argument("--tokenizer", help="default: the packaged one")
    parser.add_argument("--megabytes", type=int, nargs="+", help="default: 30 for rate; 100 and 1000 for memory")
    parser.add_argument("--tokens", type=int, default=100 * 10**9)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=2048)
    arguments = parser.parse_args()
    if arguments.what == "feed":
        feed(arguments.tokens, arguments.batch, arguments.seq_len)
    elif arguments.what == "rate":
        for megabytes in arguments.megabytes or [30]:
            rate(load_tokenizer(arguments.tokenizer), megabytes)
    else:
        for megabytes in arguments.megabytes or [100, 1000]:
            memory(arguments.tokenizer, megabytes)


if __name__ == "__main__":
    main()
