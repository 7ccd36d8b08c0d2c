"""`validation.split` divides the documents in two, in the same way however they are read."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtitan.config.schema import DataConfig
from torchtitan.data import held_out
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.opening import open_corpus, open_data
from torchtitan.data.spec import SourceSpec, SplitSide
from torchtitan.data.validation_split import token_side
from torchtitan.errors import InputError
from torchtitan.tokenizer.loading import load_tokenizer

TOKENIZER = load_tokenizer()
VOCAB, BOS = TOKENIZER.vocab_size, TOKENIZER.bos_id


def side(path, share, is_held_out):
    return SourceSpec(None, str(path), split=SplitSide(share, is_held_out))


def documents_in(corpus):
    tokens, opens, _ = (each[0] for each in corpus.read([0], corpus.size, documents=True))
    assert opens[0]
    return [document.tolist() for document in np.split(tokens, opens.nonzero()[0][1:])]


def texts_in(corpus):
    return [TOKENIZER.decode(document[1:-1]) for document in documents_in(corpus)]


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_the_cache_and_a_stream_hold_out_the_same_documents(tmp_path):
    texts = [f"Document number {n % 900}." for n in range(1000)]
    path, data = write(tmp_path / "a.jsonl", texts), DataConfig(cache_dir=str(tmp_path / "cache"))
    trained, held = (texts_in(open_corpus(side(path, 0.2, each), data, TOKENIZER, VOCAB)) for each in (False, True))
    assert not {*trained} & {*held}
    assert 0.1 < len(held) / (len(held) + len(trained)) < 0.3
    assert sorted(trained + held) == sorted(texts)

    streaming = DataConfig(cache_dir=data.cache_dir, streaming=True)
    stream = open_data(side(path, 0.2, False), streaming, TOKENIZER, VOCAB)
    shard = stream.open(0, FileCursor())
    pieces = iter(shard)
    first = [next(pieces).text for _ in range(7)]
    assert first + [piece.text for piece in stream.open(0, shard.tell())] == trained
    assert texts_in(open_corpus(side(path, 0.2, True), streaming, TOKENIZER, VOCAB)) == held


def test_only_the_start_of_a_stream_is_searched(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "HELD_OUT_OF_A_STREAM", 500)
    path = write(tmp_path / "a.jsonl", [f"{n}" for n in range(300_000)])
    with path.open("a") as file:
        file.write("{not read\n")
    data = DataConfig(cache_dir=str(tmp_path / "cache"), streaming=True)
    assert held_out.open_held_out(side(path, 0.5, True), data, TOKENIZER, VOCAB, 16).size == 500


@settings(max_examples=25, deadline=None)
@given(st.integers(0, 2**32), st.integers(1, 3), st.floats(0.01, 0.9), st.integers(5, 3000))
def test_token_files_are_divided_between_documents(tmp_path_factory, seed, files, share, longest):
    chance, folder, documents = np.random.default_rng(seed), tmp_path_factory.mktemp("tokens"), []
    for file in range(files):
        own = [[BOS, file, n, *chance.integers(0, 99, chance.integers(longest)).tolist()] for n in range(60)]
        np.save(folder / f"{file}.npy", np.concatenate(own).astype(np.uint16))
        documents += own
    whole = open_corpus(SourceSpec(None, str(folder)), DataConfig(), TOKENIZER, VOCAB)
    sides = [token_side(whole, SplitSide(share, each)) for each in (False, True)]
    assert sorted(document for each in sides if each.size for document in documents_in(each)) == sorted(documents)


@pytest.mark.parametrize("length", [100, 3 * 10**6])
def test_token_files_give_up_about_the_share_from_all_over(tmp_path, length):
    tokens = np.arange(3 * 10**6) // 3000
    tokens[::length] = BOS
    np.save(tmp_path / "a.npy", tokens.astype(np.uint16))
    held = open_corpus(side(tmp_path / "a.npy", 0.05, True), DataConfig(), TOKENIZER, VOCAB)
    assert held.size / len(tokens) == pytest.approx(0.05, rel=0.2)
    assert {*(held.read([0], held.size, False).tokens[0] // 100).tolist()} >= {*range(10)}


def test_a_source_with_nothing_held_out_is_left_out_unless_it_is_the_only_one(tmp_path):
    small = side(write(tmp_path / "small.jsonl", ["Just one."]), 0.01, True)
    large = side(write(tmp_path / "large.jsonl", [f"Number {n}." for n in range(900)]), 0.01, True)
    rest = DataConfig(cache_dir=str(tmp_path / "cache")), TOKENIZER, VOCAB, 16
    assert [*held_out.open_sets({"small": small, "large": large}, *rest)] == ["large"]
    with pytest.raises(InputError, match=r"validation.split = 0.01 holds out no document of .*small.jsonl. Raise it"):
        held_out.open_sets({"small": small}, *rest)
