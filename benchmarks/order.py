"""The CPU time and memory that the order of samples takes on a sparse file of tokens, through changes of length."""

import argparse
import tempfile
import time
import tracemalloc
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.config.loading import load_config
from torchtitan.data.loader import open_mixture
from torchtitan.data.mixture import MixtureDataset
from torchtitan.recipe.schedule import timeline_of
from torchtitan.tokenizer.loading import load_tokenizer

BATCH = 8


def first_batch(name: str, flags: list[str], state: dict[str, Any] | None = None) -> MixtureDataset:
    config, tokenizer = load_config(flags), load_tokenizer()

    def read() -> MixtureDataset:
        mixture = open_mixture(config, tokenizer, tokenizer.vocab_size, timeline_of(config, BATCH))
        if state:
            mixture.restore(state)
        mixture.advance(mixture.read(range(BATCH)))
        return mixture

    began = time.process_time()
    mixture = read()
    seconds = time.process_time() - began
    tracemalloc.start()
    read()
    print(f"  {name}: {seconds:.3f} CPU seconds, {tracemalloc.get_traced_memory()[1] / 1e6:.2f} MB at most")
    tracemalloc.stop()
    return mixture


def measure(tokens: int, folder: Path) -> None:
    np.lib.format.open_memmap(path := folder / f"{tokens}.npy", "w+", np.uint16, (tokens,))
    half = tokens // (2 * BATCH * 2049)
    job = ["--debug.seed=0", f"--training.dataset_path={path}", f"--training.local_batch_size={BATCH}"]
    staged = [*job, "--training.seq_len=2048", f"--phases=[{{start_step = {half}, seq_len = 8192}}]"]
    print(f"{tokens:,} tokens")
    mixture = first_batch("the first batch", staged)
    mixture.skip_to(half // 2)
    first_batch("a resume with another length", [*job, "--training.seq_len=3000"], mixture.state())
    mixture.skip_to(half + half // 8)
    first_batch("a resume in the longer phase", staged, mixture.state())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[10**9, 100 * 10**9])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for tokens in arguments.tokens:
            measure(tokens, Path(folder))


if __name__ == "__main__":
    main()
