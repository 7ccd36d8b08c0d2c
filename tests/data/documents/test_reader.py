"""Every format as people save it, and what is said of a file that cannot be read."""

import gzip
import json
import os

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import jsonl
from tests.data.documents.formats import BAD, LINES, MANY, SAME, TEXTS, columns, parquet, saved, table
from torchtitan.data.documents import json_values, records
from torchtitan.data.documents.reader import DocumentReader, ReadOptions, trimmed
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.documents.texts import files_text
from torchtitan.data.files.listing import find_files
from torchtitan.errors import InputError, RunError


def read(path):
    return [piece.text for piece in DocumentReader(path, ReadOptions(), FileCursor()) if piece.text]


@pytest.mark.parametrize("name", SAME)
def test_reads_like_the_clean_file(tmp_path, name):
    assert read(saved(tmp_path, name, SAME[name])) == TEXTS


def test_an_absent_answer_is_an_empty_record_as_a_null_one_is(tmp_path):
    question = {"instruction": "Say it.", "input": ""}
    records = [question, question | {"output": None}, question | {"output": "Yes."}]
    pieces = DocumentReader(saved(tmp_path, "a.json", json.dumps(records)), ReadOptions(), FileCursor())
    assert [bool(piece.text) for piece in pieces] == [False, False, True]


@pytest.mark.parametrize("name", [*SAME, "a.txt", "a.txt.gz"])
def test_goes_on_from_every_cursor(tmp_path, name):
    text = "Seven or\r\neight words, with a café. ".encode() * 3
    path = saved(tmp_path, name, (SAME | {"a.txt": text, "a.txt.gz": gzip.compress(text)})[name])
    reading = ReadOptions(piece_size=16, between_words=True)
    pieces, cursor = list(DocumentReader(path, reading, FileCursor())), FileCursor()
    for index in range(len(pieces) + 1):
        assert list(DocumentReader(path, reading, cursor)) == pieces[index:]
        shard = DocumentReader(path, reading, cursor)
        next(reader := iter(shard), None)
        cursor = FileCursor(*json.loads(json.dumps(shard.tell())))
        reader.close()


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_cursor_spares_reading_what_came_before_and_keeps_the_line(tmp_path, name):
    content = (jsonl if name == "a.jsonl" else table)(["first", "second", "third", "fourth"])
    shard = DocumentReader(saved(tmp_path, name, content), ReadOptions(), FileCursor())
    cursor = next(shard.tell() for piece in shard if piece.text == "third")
    damaged = saved(tmp_path, name, content.replace("second", '"{,,{"').replace("fourth", '"}'))
    with pytest.raises(InputError, match=f"line {4 + (name == 'a.csv')}:"):
        list(DocumentReader(damaged, ReadOptions(), cursor))


@pytest.mark.parametrize("name", BAD)
def test_a_fault_is_named_with_its_place(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read(saved(tmp_path, name, content))


@pytest.mark.parametrize("write", [jsonl, table, json.dumps])
def test_a_large_field_reads_up_to_the_limit(tmp_path, monkeypatch, write):
    texts = ["a", "many words\n" * 300_000, "b"]
    path = saved(tmp_path, "a.csv" if write is table else "a.json", write(texts))
    assert read(path) == texts
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 10**6)
    with pytest.raises(InputError, match="limit of 1,000,000 characters"):
        read(path)


def test_unquoted_tables(tmp_path):
    code = ["if a:\n\treturn b"]
    assert read(saved(tmp_path, "code.tsv", table(code, delimiter="\t"))) == code
    assert read(saved(tmp_path, "a.tsv", 'id\ttext\n1\t"Hello," she said\n2\ta "b"\n')) == [
        '"Hello," she said',
        'a "b"',
    ]
    assert read(saved(tmp_path, "a.csv", "text\none, two; three\n")) == ["one, two; three"]
    assert read(saved(tmp_path, "b.csv", 'id, text, label\n1, "a, b"\n')) == ["a, b"]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0")).filter(lambda t: t.strip()), min_size=1),
    st.sampled_from([jsonl, json.dumps, table, lambda texts: table(texts, delimiter="\t")]),
)
def test_any_texts_come_back(tmp_path_factory, texts, write):
    content = write(texts)
    assert read(saved(tmp_path_factory.getbasetemp(), "a.csv" if content[0] == "i" else "a.json", content)) == texts


@given(st.text("ab \n", min_size=1).filter(str.strip), st.integers(1, 9), st.booleans())
def test_the_pieces_of_a_text_file_are_one_document(tmp_path_factory, text, size, between_words):
    path = saved(tmp_path_factory.getbasetemp(), "a.txt", text)
    texts, opens, closes, _ = zip(
        *DocumentReader(path, ReadOptions("", size, between_words), FileCursor()), strict=True
    )
    assert "".join(texts) == trimmed(text)
    assert max(map(len, texts)) <= size
    assert opens == closes[::-1] == (True, *[False] * (len(texts) - 1))


@given(
    st.text("ab \n").map(lambda middle: f" a{middle}b"),
    st.sampled_from(["", "\n", " \r\n\n"]),
    st.text(" \t\r\n"),
    st.builds(ReadOptions, piece_size=st.integers(1, 9), between_words=st.booleans(), by_line=st.just(False)),
)
def test_blanks_around_a_text_file_change_no_piece(tmp_path_factory, text, before, after, reading):
    folder = tmp_path_factory.getbasetemp()
    clean, padded = (
        list(DocumentReader(saved(folder, "a.txt", content), reading, FileCursor()))
        for content in (text, before + text + after)
    )
    assert padded == clean
    assert "".join(piece.text for piece in clean) == text


def test_a_cursor_within_a_long_run_of_blanks_stays_small(tmp_path):
    path, reading = saved(tmp_path, "a.txt", "a" + "\n" * 50_000 + "b\n"), ReadOptions(piece_size=8000)
    shard = DocumentReader(path, reading, FileCursor())
    pieces, cursors = zip(*((piece, shard.tell()) for piece in shard), strict=True)
    for done, cursor in enumerate(cursors, 1):
        assert len(cursor.carry) < 5000
        assert tuple(DocumentReader(path, reading, cursor)) == pieces[done:]
    assert read(saved(tmp_path, "b.txt", " \n" * 500_000)) == []


def test_a_file_a_folder_or_a_glob(tmp_path, log):
    (tmp_path / "in[ner]").mkdir()
    for name in ("b.txt", "in[ner]/a.CSV", "._b.txt", "notes.md", "dataset_info.json", "state.json"):
        (tmp_path / name).touch()
    assert find_files(str(tmp_path)) == [tmp_path / "b.txt", tmp_path / "in[ner]/a.CSV"]
    assert "Leaving out 1 file " in log.text
    assert find_files(f"{tmp_path}/**/*.CSV") == find_files(f"{tmp_path}/in[ner]") == [tmp_path / "in[ner]/a.CSV"]
    (tmp_path / "c.npy").touch()
    for location, message in [("none", "does not exist"), ("notes.md", "has no .txt"), ("", "both text and token")]:
        with pytest.raises(InputError, match=f"validation.dataset_path = .*{message}"):
            find_files(str(tmp_path / location), "validation.dataset_path")


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("blank.jsonl", [3, 5, 7, 9, 11]),
        ("lines.json.gz", [1, 2, 3, 4, 5]),
        ("indented.json", [1, 2, 3, 4, 5]),
        ("title.csv", [4, 5, 6, 9, 10]),
        ("nulls.parquet", [2, 3, 4, 5, 6]),
    ],
)
def test_a_record_has_the_number_by_which_a_user_finds_it(tmp_path, name, numbers):
    pieces = DocumentReader(saved(tmp_path, name, SAME[name]), ReadOptions(), FileCursor())
    assert [piece.record for piece in pieces if piece.text] == numbers


@pytest.mark.parametrize("name", SAME)
def test_a_cursor_that_only_counts_records_is_still_good(tmp_path, name):
    """Token caches and checkpoints hold such cursors into arrays and compressed files."""
    pieces = list(DocumentReader(path := saved(tmp_path, name, SAME[name]), ReadOptions(), FileCursor()))
    assert list(DocumentReader(path, ReadOptions(), FileCursor(3))) == pieces[3:]


SPELLINGS = ["a", ",", "{", "]", " NaN", "\t", "\ufeff", "é", r"\\", r"\"", r"\n", r"\ud83d", r"\ude42", r"\\ud83d"]


@given(
    st.lists(st.lists(st.sampled_from(SPELLINGS)).map("".join), min_size=1),
    st.sampled_from(["NaN", "-Infinity", "1e400", str(2**70), '{"text": [1, {}]}']),
    st.sampled_from(["]", ",\n]"]),
    st.integers(1, 40),
)
def test_an_array_reads_as_the_same_records_do_on_lines(tmp_path_factory, spelled, other, end, chunk):
    folder, lines = tmp_path_factory.getbasetemp(), [f'{{"other": {other}, "text": "{text}"}}' for text in spelled]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "_CHUNK", chunk)
        array = read(saved(folder, "a.json", "[" + ",\n".join(lines) + end + "\n\ufeff[]"))
    assert array == read(saved(folder, "a.jsonl", "\n".join(lines)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_title_goes_above_its_text(tmp_path, name):
    content = {
        "a.jsonl": '{"title": "A", "text": "b"}\n{"title": "C", "text": ""}',
        "a.csv": "title,text\nA,b\nC,\n",
        "a.parquet": columns(
            lambda content, output: parquet(content.append_column("title", [["A", "C"]]), output), ["b", ""]
        ),
    }[name]
    pieces = DocumentReader(saved(tmp_path, name, content), ReadOptions(title="title"), FileCursor())
    assert [piece.text for piece in pieces] == ["A\n\nb", ""]


def test_one_large_row_group_of_parquet_is_read_in_little_memory(tmp_path):
    books = pa.table({"text": [f"{number} " * 50_000 for number in range(100, 300)]})  # 40 MB
    pq.write_table(books, tmp_path / "a.parquet", compression="none", use_dictionary=False, write_batch_size=1)
    before = pa.total_allocated_bytes()
    held = [
        pa.total_allocated_bytes() - before for _ in DocumentReader(tmp_path / "a.parquet", ReadOptions(), FileCursor())
    ]
    assert len(held) == 200 and max(held) < 8 * 2**20


@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize("fate", ["changed", "emptied", "replaced", "deleted"])
def test_a_file_that_changes_during_a_run_is_named(tmp_path, fate, begun):
    path, other = saved(tmp_path, "a.jsonl", MANY), saved(tmp_path, "b.jsonl", MANY.replace(b"doc", b"new"))
    os.utime(path, (0, 0))
    os.utime(other, (0, 0))
    text = files_text([path], ReadOptions(), "")
    pieces, found = iter(text.open(0, FileCursor())), []
    if begun:
        next(pieces)
    while other.stat().st_ctime_ns == path.stat().st_ctime_ns:  # the file system's clock is coarse
        other.chmod(0o644)
    if fate == "replaced":
        other.replace(path)
    elif fate == "deleted":
        path.unlink()
    else:
        path.write_bytes(other.read_bytes() if fate == "changed" else b"")
    with pytest.raises(RunError, match=f"a.jsonl was .*{fate}") as caught:
        found.extend(piece.text for piece in pieces)
    assert caught.value.status == 1 and all(text.startswith("doc") for text in found)


def test_a_new_link_or_mode_is_no_change(tmp_path):
    text = files_text([path := saved(tmp_path, "a.jsonl", LINES)], ReadOptions(), "")
    path.chmod(0o400)
    (tmp_path / "link").hardlink_to(path)
    assert [piece.text for piece in text.open(0, FileCursor())] == TEXTS
