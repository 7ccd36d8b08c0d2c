"""From a window of tokens back to the files and records that it came from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.corpora import (
    as_version_1,
    documents,
    jsonl,
    open_tokens,
    save_jsonl,
    save_megatron,
    tokenizer,
    tokens_of,
)
from torchtitan.data.tokens import disk_array, folder_writer
from torchtitan.data.tokens.manifest import place_in, runs_of
from torchtitan.data.tokens.preparation import prepare
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError
from torchtitan.tokenizer.tiktoken_file import MAX_PIECE

DOCS = documents(30)
LONG = "word " * (MAX_PIECE // 2) + "end"


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(folder_writer, "_BATCH_RECORDS", 7)
    monkeypatch.setattr(disk_array, "_SEARCHED_AT_ONCE", 2)


def save_inputs(folder):
    """Returns each document's origin."""
    save_jsonl(folder / "a.jsonl", [None, *DOCS[:10], "", " ", *DOCS[10:20]])
    (folder / "b.txt").write_text("\n")
    (folder / "c.txt").write_text(LONG)
    (folder / "d.jsonl").write_text(jsonl(DOCS[20:25]) + "\n" + jsonl(DOCS[25:]))
    records = {"a.jsonl": [*range(2, 12), *range(14, 24)], "c.txt": [1], "d.jsonl": [*range(1, 6), *range(7, 12)]}
    return [Origin(str(folder / name), record) for name, numbers in records.items() for record in numbers]


def assert_origins(corpus, expected):
    starts = corpus.read([0], corpus.size, documents=True).opens[0].nonzero()[0]
    assert corpus.origins(0, corpus.size + 5) == expected
    for index, start in enumerate(starts.tolist()):
        assert corpus.origins(start, 1) == corpus.origins(start + 1, 2) == [expected[index]]
        if index:
            assert corpus.origins(start - 1, 1) == [expected[index - 1]]
            assert corpus.origins(start - 1, 2) == expected[index - 1 : index + 1]


def test_cached_text_names_its_files_as_they_are_now(tmp_path):
    for name in ("first", "copy"):
        expected = save_inputs(tmp_path / name)
        assert_origins(open_tokens(tmp_path / name, tmp_path / "cache"), expected)
    assert len([*tmp_path.glob("cache/*/*/tokens.bin")]) == 1


def test_a_token_folder_names_its_inputs_after_an_interruption(tmp_path, monkeypatch):
    expected, output, encode = save_inputs(tmp_path / "in"), tmp_path / "out", folder_writer.encode

    def interrupted(pieces, loaded):
        if any(piece.text == DOCS[24] for piece in pieces):
            raise KeyboardInterrupt
        return encode(pieces, loaded)

    monkeypatch.setattr(folder_writer, "_SAVE_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(folder_writer, "encode", interrupted)
        prepare([str(tmp_path / "in")], "text", tokenizer(), output)
    (output / "tokens.origins").write_bytes((output / "tokens.origins").read_bytes() + b"torn")
    prepare([str(tmp_path / "in")], "text", tokenizer(), output)
    assert_origins(open_tokens(output), expected)

    for name in ("tokens.sources", "tokens.origins"):
        (output / name).write_text("[")
        corpus = open_tokens(output)  # training does not read them
        with pytest.raises(InputError, match=name):
            corpus.origins(0, 1)
    as_version_1(output)
    assert_origins(open_tokens(output), [Origin(str(output / "tokens.bin"), n) for n in range(1, 32)])


def test_other_token_files_name_themselves(tmp_path):
    docs = [tokens_of([text]) for text in DOCS]
    for name in "ab":
        save_megatron(tmp_path / name, [[doc[:2], doc[2:]] for doc in docs])
    expected = [Origin(str(tmp_path / f"{name}.bin"), number) for name in "ab" for number in range(1, 31)]
    assert_origins(open_tokens(tmp_path), expected)
    np.save(tmp_path / "c.npy", tokens_of(DOCS))
    assert open_tokens(tmp_path / "c.npy").origins(5, 100) == [Origin(str(tmp_path / "c.npy"), None)]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), max_size=12), st.integers(0, 2))
def test_runs_hold_any_places(places, first):
    runs = runs_of(places, first)
    for document, place in enumerate(places, first):
        assert place_in(runs[runs[:, 0] <= document][-1], document) == place
    assert len(runs_of([(0, record) for record in range(1, 100)], first)) == 1
