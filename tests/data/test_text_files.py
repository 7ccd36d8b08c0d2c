"""A plain text file is one document on every path, and `validation.split` holds out a long one's tail."""

import gzip
import itertools
import json

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corpora import BOS, EOS, Reader, documents, save_jsonl, tokenizer, tokens_of, whole_documents
from torchtitan.config.schema import DataConfig
from torchtitan.data import opening
from torchtitan.data.documents import tails
from torchtitan.data.documents.reader import ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.opening import open_corpus, open_data
from torchtitan.data.spec import SourceSpec, SplitSide
from torchtitan.data.stream import readers
from torchtitan.data.stream.loader import alone
from torchtitan.data.tokens.preparation import prepare

STREAM = {"data__streaming": True, "batch": 2, "local": 2}
FORMS = {
    "a.txt": str.encode,
    "a.txt.gz": lambda text: gzip.compress(text.encode()),
    "a.txt.zst": lambda text: zstandard.compress(text.encode()),
    "marked.txt": lambda text: text.encode("utf-8-sig"),
    "wide.txt": lambda text: text.encode("utf-16"),
    "reversed.txt": lambda text: ("\ufeff" + text).encode("utf-16-be"),
}


def book(words, name="w"):
    return " ".join(f"{name}é{index}" for index in range(words))


def all_of(corpus):
    return corpus.read([0], corpus.size, documents=False).tokens[0].tolist()


def side(path, share, held_out):
    return SourceSpec(path=str(path), split=SplitSide(share, held_out))


def use_short_pieces(patch):
    def read_options_for(_, field, messages):
        return ReadOptions(field, 200, between_words=True, messages=messages)

    patch.setattr(opening, "read_options_for", read_options_for)


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_stream_gives_a_long_file_the_tokens_of_the_cache(tmp_path, prefix):
    (path := tmp_path / "a.txt").write_text(text := book(56_000))
    assert len(text) > 400_000
    expected = all_of(
        open_corpus(SourceSpec(path=str(path)), DataConfig(cache_dir=str(tmp_path / "c")), tokenizer(), 2256)
    )
    assert expected == tokens_of([text])
    reader = Reader(data=f"{prefix}{path}", seq_len=len(expected) // 2, data__cache_dir=tmp_path / "c", **STREAM)
    reader.mixture.marks_documents = True
    windows = reader.windows()
    assert windows.tokens.ravel()[: len(expected)].tolist() == expected
    assert (windows.opens == (windows.tokens == BOS)).all()


@settings(max_examples=12, deadline=None)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.integers(1, 4), st.integers(1, 9), st.integers(1, 7))
def test_each_file_comes_unbroken_once_an_epoch_through_resumes(tmp_path_factory, sizes, count, buffer, interval):
    folder, texts = tmp_path_factory.mktemp("books"), [book(size, "abcde"[at]) for at, size in enumerate(sizes)]
    for at, text in enumerate(texts):
        (folder / f"{at}.txt{'.gz' if at % 2 else ''}").write_bytes(FORMS["a.txt.gz" if at % 2 else "a.txt"](text))
    save_jsonl(folder / "short.jsonl", short := documents(9))
    texts += short
    job = {"data": folder, "seq_len": 149, "data__stream_readers": count, "data__shuffle_buffer": buffer, **STREAM}
    steps = 2 * len(tokens_of(texts)) // 300 + 2
    with pytest.MonkeyPatch.context() as patch:
        use_short_pieces(patch)
        whole, reader = Reader(**job), Reader(**job)
        expected = whole.steps(steps)
        for step in range(steps):
            if step and step % interval == 0:
                state, reader = reader.state(), Reader(**job)
                reader.mixture.restore(state)
            assert (reader.steps(1)[0] == expected[step]).all()
    assert reader.state() == whole.state()
    given = tokens_of(texts)
    first, second = expected.ravel()[: 2 * len(given)].reshape(2, -1).tolist()
    assert sorted(first) == sorted(second) == sorted(given)
    whole_text = "".join(map(chr, given))
    for sample in expected.reshape(-1, 150):
        assert all(
            "".join(map(chr, part)) in whole_text for part in np.split(sample, np.flatnonzero(sample == EOS) + 1)
        )


def test_a_huge_file_is_neither_read_ahead_nor_read_again_on_a_resume(tmp_path, monkeypatch):
    use_short_pieces(monkeypatch)
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(book(20_000, name))
    read, encode = [], readers.encode
    monkeypatch.setattr(readers, "encode", lambda pieces, own: read.extend(pieces) or encode(pieces, own))
    job = {"data": tmp_path, "seq_len": 199, **STREAM}
    first, second = Reader(**job), Reader(**job)
    trained = len(tokenizer().decode(first.steps(60).ravel().tolist()))
    assert sum(len(piece.text) for piece in read) < 1.25 * trained
    state, expected = first.state(), first.steps(1)
    read.clear()
    second.mixture.restore(state)
    assert (second.steps(1) == expected).all()
    assert sum(len(piece.text) for piece in read) < trained / 4


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("text", [book(2500), "一个人🙂" * 2500], ids=["words", "no spaces"])
def test_a_split_holds_out_the_tail_of_a_long_file(tmp_path, monkeypatch, name, text):
    use_short_pieces(monkeypatch)
    (path := tmp_path / name).write_bytes(FORMS[name](text))
    found = []
    for held_out in (False, True):
        stream = open_data(side(path, 0.2, held_out), DataConfig(streaming=True), tokenizer(), 2256)
        pieces = list(stream.open(0, FileCursor()))
        assert [piece.opens for piece in pieces] == [piece.closes for piece in pieces[::-1]]
        assert [piece.opens for piece in pieces] == [True] + [False] * (len(pieces) - 1)
        shard = stream.open(0, FileCursor())
        some = iter(shard)
        assert [*itertools.islice(some, 3), *stream.open(0, shard.tell())] == pieces
        found.append("".join(piece.text for piece in pieces))
    assert "".join(found) == text and len(found[1]) / len(text) == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_a_compressed_file_is_measured_once_for_each_content_and_share(tmp_path, monkeypatch, prefix):
    skipped, skip = [], tails._skip
    monkeypatch.setattr(tails, "_skip", lambda *arguments: skipped.append(skip(*arguments)) or skipped[-1])
    path, data = tmp_path / "a.txt.gz", DataConfig(streaming=True, cache_dir=str(tmp_path / "cache"))

    def read(share, held_out):
        skipped.clear()
        stream = open_data(side(f"{prefix}{path}", share, held_out), data, tokenizer(), 2256)
        return "".join(piece.text for piece in stream.open(0, FileCursor()))

    for words, share in [(40_000, 0.2), (41_000, 0.2), (41_000, 0.1)]:
        if share == 0.2:
            path.write_bytes(FORMS[path.name](book(words)))
        head = read(share, False)
        assert len(book(words).encode()) in skipped and len(head) / len(book(words)) == pytest.approx(1 - share, 0.02)
        assert read(share, False) == head and not any(skipped)
        assert head + read(share, True) == book(words) and {*skipped} == {0, len(head.encode())}
    for note in (tmp_path / "cache" / "cuts-v1").iterdir():
        note.write_text(note.read_text()[:-1])
    assert read(0.1, False) == head


def test_every_path_holds_out_a_tail_and_short_files_stay_whole(tmp_path):
    (folder := tmp_path / "texts").mkdir()
    (folder / "book.txt").write_text(text := book(8000))
    data = DataConfig(cache_dir=str(tmp_path / "cache"))

    def sides(path):
        return [all_of(open_corpus(side(path, 0.25, each), data, tokenizer(), 2256)) for each in (False, True)]

    head, tail = sides(folder)
    assert head[:-1] + tail[1:] == tokens_of([text]) and (head[-1], tail[0]) == (EOS, BOS)
    assert sides(f"file://{folder}") == [head, tail]
    streamed = Reader(data=folder, seq_len=len(head), validation__split=0.25, **STREAM).steps(1).ravel()
    assert streamed[: 2 * len(head)].tolist() == head * 2

    prepare([str(folder)], "text", tokenizer(), tmp_path / "tokens")
    head, tail = sides(tmp_path / "tokens")
    assert head + tail == tokens_of([text]) and len(tail) / len(head) == pytest.approx(1 / 3, rel=0.01)

    for index, short in enumerate(notes := documents(40)):
        (folder / f"{index}.txt").write_text(short)
    trained, held = (set(whole_documents(each)) & set(notes) for each in sides(folder))
    assert held and sorted([*trained, *held]) == sorted(notes)


def test_the_sides_of_a_token_folder_divide_short_and_long_documents(tmp_path):
    texts = [*documents(300), book(9000, "a"), *documents(300, "more"), book(9000, "b")]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    prepare([str(tmp_path / "a.jsonl")], "text", tokenizer(), tmp_path / "tokens")
    trained, held = (
        all_of(open_corpus(side(tmp_path / "tokens", 0.2, each), DataConfig(), tokenizer(), 2256))
        for each in (False, True)
    )
    assert np.array_equal(np.sort(trained + held), np.sort(tokens_of(texts)))
    assert len(held) / len(trained) == pytest.approx(0.25, rel=0.1)
    for name in "ab":
        assert f"{name}é8999<|end_of_text|>" in tokenizer().decode(held)
        assert book(6000, name) in tokenizer().decode(trained)


def test_long_files_give_the_same_samples_when_steps_are_skipped_or_passed(tmp_path, monkeypatch):
    use_short_pieces(monkeypatch)
    for name in "abc":
        (tmp_path / f"{name}.txt").write_text(book(600, name))
    job = {"data": tmp_path, "seq_len": 30, "steps": 20, **STREAM}
    assert (Reader(**job, data__skip_steps="[3, 4]").steps(6) == Reader(**job).steps(8)[[0, 1, 4, 5, 6, 7]]).all()

    job |= {"phases": "[{start_step = 4, seq_len = 47}]", "data__skip_steps": "[2, 4]"}
    trained = Reader(**job)
    for step in range(7):
        shown = Reader(**job)
        shown.mixture.start(alone())
        shown.mixture.skip_to(step)
        assert (shown.steps(1) == trained.steps(1)).all()
