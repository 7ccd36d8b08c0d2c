"""Made-up documents that can be told apart after tokenising, and ways to save and open them."""

import functools
import gzip
import json
import random
import re
import struct

import numpy as np

from tests.helpers import tiny
from torchtitan.config.schema import DataConfig
from torchtitan.data.loader import open_mixture
from torchtitan.data.opening import open_corpus
from torchtitan.data.spec import SourceSpec
from torchtitan.data.stream.loader import alone
from torchtitan.recipe.schedule import timeline_of
from torchtitan.tokenizer.loading import load_tokenizer

WORDS = ["the", "value", "of", "a", "list", "is", "returned", "when", "café", "object"]
tokenizer = functools.cache(load_tokenizer)
BOS, EOS = 2000, 2001


def documents(count, name="doc", words=(3, 12)):
    chance = random.Random(name)
    return [f"{name}{index}: " + " ".join(chance.choices(WORDS, k=chance.randint(*words))) for index in range(count)]


def tokens_of(texts):
    return [token for text in texts for token in (BOS, *tokenizer().encode(text), EOS)]


def whole_documents(tokens):
    """The texts of those that both begin and end within `tokens`."""
    return re.findall(r"<\|begin_of_text\|>([^<]*)<\|end_of_text\|>", tokenizer().decode(list(map(int, tokens))))


def jsonl(texts):
    return "".join(json.dumps({"text": text, "url": "x"}) + "\n" for text in texts)


def save_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    content = jsonl(texts).encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def save_c4(folder, texts, shards, split="train", language="en"):
    for index in range(shards):
        save_jsonl(folder / language / f"c4-{split}.{index:05}-of-{shards:05}.json.gz", texts[index::shards])
    return folder


def save_megatron(prefix, docs, dtype="<u2", code=8):
    """Each document is a list of sequences."""
    sequences = [sequence for doc in docs for sequence in doc]
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = ((np.cumsum(lengths) - lengths) * np.dtype(dtype).itemsize).astype("<i8")
    index = np.cumsum([0, *map(len, docs)]).astype("<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(index))
    prefix.with_suffix(".idx").write_bytes(header + lengths.tobytes() + pointers.tobytes() + index.tobytes())
    np.concatenate(sequences).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix


def open_tokens(path, cache=None, loaded=None, **settings):
    data = DataConfig(cache_dir=cache and str(cache), **settings)
    return open_corpus(SourceSpec(path=str(path)), data, loaded or tokenizer(), 2256)


def as_version_1(folder):
    manifest = json.loads((folder / "tokens.manifest").read_text())
    later = ("runs", "vocabulary", "part", "special_tokens", "single_separator")
    kept = {key: value for key, value in manifest.items() if key not in later}
    (folder / "tokens.manifest").write_text(json.dumps(kept | {"format_version": 1}))
    for name in ("tokens.origins", "tokens.sources"):
        (folder / name).unlink()


def on_text(**changes):
    """The changes to the tiny job that make it read real text."""
    return {"dataset": None, "model__vocab_size": None} | changes


def sources(*entries):
    """The value of a `data.sources` flag."""
    tables = (", ".join(f"{key} = {json.dumps(value, default=str)}" for key, value in item.items()) for item in entries)
    return "[" + ", ".join(f"{{{table}}}" for table in tables) + "]"


class Reader:
    """A job's data in this process, as its only rank."""

    def __init__(self, **changes):
        config = tiny(**on_text(**changes))
        self.size = config.training.global_batch_size
        timeline = timeline_of(config, self.size)
        self.mixture = open_mixture(config, tokenizer(), config.model.vocab_size or 2256, timeline)

    def windows(self):
        self.mixture.start(alone())
        step = self.mixture.read(range(self.size))
        self.mixture.advance(step)
        return step.batch

    def steps(self, count):
        """[count, batch, window]."""
        return np.stack([self.windows().tokens for _ in range(count)])

    def documents(self, steps):
        """Of a stream, whose samples follow on each other."""
        return whole_documents(self.steps(steps).ravel())

    def metrics(self):
        """The first source's."""
        return self.mixture.sources[0].metrics(self.mixture.position)

    def state(self):
        return json.loads(json.dumps(self.mixture.state()))
