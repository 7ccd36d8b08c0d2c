"""Random corpora, forms of storage, held-out sets, phases and resumes, through the feed that a job reads.

The tokens trained on and those counted as lost are the tokens given, once an epoch, and none is held out. Each word
of a corpus is a token that it has only once, so a token that is repeated, missed or leaked cannot hide behind another.
"""

import bz2
import functools
import gzip
import json
import lzma
import random
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.data.corpora import BOS, jsonl, on_text, save_megatron, sources, tokenizer, tokens_of
from tests.helpers import tiny
from torchtitan.commands.main import run
from torchtitan.data.held_out import open_sets
from torchtitan.data.saved_position import SavedData
from torchtitan.data.spec import validation_sources
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.mesh import Meshes
from torchtitan.training.feed import open_feed

COMPRESSORS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESSORS["zst"] = functools.partial(pa.compress, codec="zstd", asbytes=True)
TEXT_FORMS = ["txt", "jsonl", "compressed", "parquet"]
FORMS = [*TEXT_FORMS, "npy", "megatron", "token folder"]
LENGTHS = [4, 7, 8, 15, 16, 22, 31]
VOCABULARY = 2256


@functools.cache
def words():
    texts = {token: tokenizer().decode([token]) for token in range(BOS)}
    return [
        text for token, text in texts.items() if re.fullmatch(" [a-z]+", text) and tokenizer().encode(text) == [token]
    ]


def save(stem, form, texts, chance):
    """Returns the path of one file of that form. A text file has one document."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    with_empty = [each for text in texts for each in ([text] if chance.random() < 0.8 else ["", text])]
    if form == "txt":
        (path := stem.with_suffix(".txt")).write_text(*texts)
    elif form == "compressed":
        suffix, compress = chance.choice([*COMPRESSORS.items()])
        (path := stem.with_suffix(f".jsonl.{suffix}")).write_bytes(compress(jsonl(with_empty).encode()))
    elif form == "parquet":
        pq.write_table(pa.table({"text": with_empty}), path := stem.with_suffix(".parquet"), row_group_size=3)
    elif form == "npy":
        np.save(path := stem.with_suffix(".npy"), np.array(tokens_of(texts), np.uint16))
    elif form == "megatron":
        path = save_megatron(stem, [[tokens_of([text])] for text in texts]).with_suffix(".bin")
    else:
        (path := stem.with_suffix(".jsonl")).write_text(jsonl(with_empty))
    return path


@dataclass
class Source:
    """What one source was given, and what the feed has done with it."""

    name: str
    is_stream: bool
    given: Counter
    unread: Counter = field(default_factory=Counter)  # in the present epoch
    begun: int = 0  # epochs
    labels: int = 0
    lost: int | None = None  # as last reported in this epoch, under the present recipe

    def take(self, sample):
        self.labels += len(sample) - 1
        if not self.is_stream and len(sample) > self.unread.total():
            assert self.lost in (None, self.unread.total()), "the tokens that an epoch left out are not those counted"
            self.unread.clear()
        for token in sample:
            if not self.unread.total():
                self.unread, self.begun, self.lost = self.given.copy(), self.begun + 1, None
            assert self.unread[token] > 0, f"{tokenizer().decode([token])!r} is held out, or came twice in an epoch"
            self.unread[token] -= 1

    def check(self, metrics):
        tokens, epochs, lost = (metrics[f"data/{self.name}/{name}"] for name in ("tokens", "epochs", "lost_tokens"))
        assert tokens == self.labels and (lost == 0 or not self.is_stream)
        if self.begun:
            self.lost, size = lost, self.given.total()
            true = self.begun - 1 + (size - self.unread.total()) / (size - lost)
            # Until a stream has seen all of its documents, it goes by the shards that it has finished.
            assert epochs == pytest.approx(true) or (self.is_stream and true <= 1 and epochs <= 1)


def make_source(folder, form, own_words, chance, holds_out):
    """Returns its path, the tokens of its training files, and the path of a held-out file among them, if any."""
    texts = []
    while own_words:
        count = chance.choice([1, 3, 8, 20])
        texts, own_words = [*texts, "".join(own_words[:count])], own_words[count:]
    files = len(texts) if form == "txt" else chance.randint(1, 4)
    held_out = save(folder / "part-apart", form, [texts.pop()], chance) if holds_out else None
    for number in range(min(files, len(texts))):
        save(folder / f"part-{number:02}", form, texts[number::files], chance)
    if form == "token folder":
        inputs, folder = folder, folder.with_suffix(".tokens")
        assert run(["tokenize", str(inputs), "--output", str(folder)]) == 0
    return folder, Counter(tokens_of(texts)), held_out


def random_recipe(chance, names, done):
    phases = []
    for step in sorted(chance.sample(range(done + 2, done + 14), chance.randint(0, 3))):
        weights = ", ".join(f"{name} = {chance.randint(name == names[0], 3)}" for name in names)
        sizes = f"seq_len = {chance.choice(LENGTHS)}, global_batch_size = {chance.randint(1, 3)}"
        phases.append(f"{{start_step = {step}, {sizes}, weights = {{{weights}}}}}")
    last = ", ".join(f"{name} = 1" for name in names)
    phases.append(f"{{start_step = {done + 14}, weights = {{{last}}}}}")
    return {"seq_len": chance.choice(LENGTHS), "batch": chance.randint(1, 3), "phases": f"[{', '.join(phases)}]"}


def follow(world, folder, seed):
    """Checks each sample and each step's metrics, until every source has finished two epochs."""
    chance = random.Random(seed)
    pool, streaming = chance.sample(words(), 360), seed % 3 == 2
    holding = chance.choice([None, "file", "split"])
    forms = [(TEXT_FORMS if streaming else FORMS)[seed % (4 if streaming else 7)]]
    forms += chance.choices(FORMS, k=chance.randint(0, 2))
    made, entries, held_out_files = [], [], []
    for name, form in zip("abc", forms, strict=False):
        own, pool = pool[: chance.randint(90, 120)], pool[120:]
        path, given, apart = make_source(folder / name, form, own, chance, holding == "file" and form != "token folder")
        made.append(Source(name, streaming and form in TEXT_FORMS, given))
        entries.append({"path": path, "name": name, "weight": chance.randint(1, 3)})
        held_out_files += [{"path": apart, "name": f"{name}_apart"}] if apart else []
    settings = on_text(data__sources=sources(*entries), local=1, steps=1000, seed=seed, data__max_lost_fraction=1)
    settings |= {"data__streaming": streaming, "data__shuffle": chance.random() < 0.8, "data__shuffle_buffer": 4}
    settings |= {"data__cache_dir": folder / "cache", "data__document_masking": chance.random() < 0.5}
    if held_out_files:
        settings |= {"validation__enable": True, "validation__sources": sources(*held_out_files)}
    elif holding == "split":
        settings |= {"validation__enable": True, "validation__split": 0.2}
        config = tiny(**settings)
        for each in open_sets(validation_sources(config), config.data, tokenizer(), VOCABULARY, 8).values():
            held_out = Counter(each.corpus.read([0], each.corpus.size, False).tokens[0].tolist())
            (source,) = (source for source in made if held_out <= source.given)
            source.given -= held_out

    names, saved, done = [source.name for source in made], None, 0
    while min(source.begun for source in made) < 3:
        if not saved or chance.random() < 0.6:
            changes = random_recipe(chance, names, done)
            for source in made:
                source.lost = None
        recipe = runnable_recipe(tiny(**settings | changes), 1, VOCABULARY)
        feed = open_feed(recipe, tokenizer(), Meshes(recipe.layout, "cpu"), world, saved)
        if saved:
            feed.restore(saved.state, done, saved.fingerprint)
        for _ in range(chance.randint(1, 20)):
            owners = feed.mixture.schedule.next_step(feed.mixture.position).sources.tolist()
            samples = [torch.cat([tokens, labels[:, -1:]], 1) for tokens, _, labels in feed.next().local_batches]
            for owner, sample in zip(owners, torch.cat(samples).tolist(), strict=True):
                made[owner].take(sample)
            for source in made:
                source.check(feed.metrics())
            done += 1
        saved = SavedData(json.loads(json.dumps(feed.state())), feed.fingerprint)


@pytest.mark.slow(except_first=7)
@pytest.mark.parametrize("seed", range(42))
def test_the_tokens_trained_on_and_those_lost_are_the_tokens_given(tmp_path, seed):
    run_ranks(1, "cpu", follow, tmp_path, seed)
