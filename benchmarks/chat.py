"""The padding of packed conversations, in the cache and in a stream, and the time that a rank takes to pack them."""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import numpy as np

from torchtitan import make_config
from torchtitan.data.chat.packing import GROUP, pack
from torchtitan.data.loader import open_mixture
from torchtitan.data.stream.loader import alone
from torchtitan.recipe.schedule import timeline_of
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import load_tokenizer

BATCH = 32


def lengths_of(count: int, seq_len: int, sigma: float) -> np.ndarray:
    """Draws log-normal lengths, with a median of an eighth of the window."""
    return np.random.default_rng(0).lognormal(math.log(seq_len / 8), sigma, count).round().astype(int).clip(min=2)


def conversation(words: int) -> dict[str, list[dict[str, str]]]:
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a" + " a" * words}]}


def padding(path: Path, seq_len: int, steps: int, streamed: bool) -> float:
    data = {"chat_template": "chatml", "streaming": streamed, "cache_dir": str(path.parent / "cache")}
    data["max_lost_fraction"] = 1.0
    training = {"dataset": "", "dataset_path": path, "seq_len": seq_len, "global_batch_size": BATCH}
    config, tokenizer = make_config({"data": data, "training": training, "debug.seed": 0}), load_tokenizer()
    mixture, padded = open_mixture(config, tokenizer, tokenizer.vocab_size, timeline_of(config, BATCH)), 0
    mixture.start(alone())
    for _ in range(steps):
        mixture.advance(step := mixture.read(range(BATCH)))
        padded += sum(map(step.batch.padding, range(BATCH)))
    return padded / (steps * BATCH * (seq_len + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--conversations", type=int, default=5000)
    arguments = parser.parse_args()
    seq_len = arguments.seq_len
    least = len(ChatEncoder(with_template(load_tokenizer(), "chatml")).encode(conversation(0)).ids)
    for sigma in (0.5, 1.0, 1.5):
        lengths = lengths_of(arguments.conversations, seq_len, sigma).clip(min=least)
        steps = int(lengths[lengths <= seq_len + 1].sum()) // (BATCH * (seq_len + 1))  # nearly an epoch
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            path.write_text("".join(json.dumps(conversation(length - least)) + "\n" for length in lengths.tolist()))
            cached, streamed = (padding(path, seq_len, steps, streamed) for streamed in (False, True))
        cut = (lengths > seq_len + 1).mean()
        print(f"sigma {sigma}: {cached:.2%} padding cached, {streamed:.2%} streamed; {cut:.1%} are too long")

    lengths, began = lengths_of(10**6, seq_len, 1.0), time.process_time()
    for group in np.array_split(lengths, lengths.sum() // (GROUP * (seq_len + 1))):
        pack(group.tolist(), seq_len + 1)
    print(f"a million conversations are packed in {time.process_time() - began:.1f} s of CPU time")


if __name__ == "__main__":
    main()
