"""Trains a small byte-pair tokenizer on `sample`, and writes it in Llama 3's tiktoken format."""

import argparse
import base64
import json
from collections.abc import Iterable
from pathlib import Path

from tokenizers import models, pre_tokenizers, trainers

from torchtitan.data.documents.sample import read_sample, sample_files
from torchtitan.tokenizer.byte_level import byte_level_tokenizer


def train(texts: Iterable[str], size: int) -> list[bytes]:
    """Returns the tokens in the order of their ranks: the single bytes, and then each merge."""
    tokenizer = byte_level_tokenizer(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)

    # The library spells a printable byte as itself, and the others in order from code point 256.
    unprintable = [byte for byte in range(256) if chr(byte) not in alphabet]
    byte_of = {letter: ord(letter) if ord(letter) < 256 else unprintable[ord(letter) - 256] for letter in alphabet}
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    merged = (bytes(byte_of[letter] for letter in "".join(pair)) for pair in merges)
    return list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *merged]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--ranks", type=int, default=2000, help="tokens, before the 256 special ones")
    arguments = parser.parse_args()
    tokens = train((text for path in sample_files() for text in read_sample(path)), arguments.ranks)
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    arguments.output.write_text("".join(lines))
    print(f"Wrote {len(tokens)} ranks to {arguments.output}")


if __name__ == "__main__":
    main()
