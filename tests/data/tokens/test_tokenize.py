import json

import numpy as np
import pytest
from filelock import FileLock

from tests.data.corpora import Reader, as_version_1, documents, save_jsonl, tokenizer, tokens_of
from tests.helpers import assert_refused, torchtitan
from torchtitan.data.tokens import folder_writer
from torchtitan.data.tokens.preparation import prepare
from torchtitan.errors import InputError

DOCS = documents(200)


@pytest.fixture
def inputs(tmp_path):
    save_jsonl(tmp_path / "in/a.jsonl", [*DOCS[:100], None])
    save_jsonl(tmp_path / "in/b.json.gz", DOCS[100:])
    return tmp_path / "in"


def run(inputs, output, threads=2):
    return prepare([str(inputs)], "text", tokenizer(), output, threads)


def assert_whole(folder):
    assert np.fromfile(folder / "tokens.bin", "<u2").tolist() == tokens_of(DOCS)
    lengths = [len(tokens_of([text])) for text in DOCS]
    assert np.fromfile(folder / "tokens.starts", "<i8").tolist() == np.cumsum([0, *lengths[:-1]]).tolist()


def test_the_command(inputs, tmp_path):
    result = torchtitan("tokenize", inputs / "a.jsonl", inputs / "*.gz", "--output", tmp_path / "out", "--json")
    figures = json.loads(result.stdout)
    assert (figures["documents"], figures["tokens"], figures["skipped"]) == (200, len(tokens_of(DOCS)), 1)
    assert "Tokenising" in result.stderr
    assert "Skipped 1 record " in result.stderr
    assert_whole(tmp_path / "out")
    result = torchtitan("tokenize", inputs, "--output", tmp_path / "other", "--text-field", "body")
    assert_refused(result, "a.jsonl, line 1", "'text' or 'url'")


@pytest.mark.parametrize(("batches", "version"), [(0, 4), (4, 4), (15, 4), (4, 1)])
def test_goes_on_after_an_interruption(inputs, tmp_path, monkeypatch, batches, version):
    monkeypatch.setattr(folder_writer, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(folder_writer, "_BATCH_RECORDS", 10)
    encode, output, seen = folder_writer.encode, tmp_path / "out", []

    def interrupted(pieces, loaded):
        if pieces and pieces[0].text == DOCS[10 * batches]:
            raise KeyboardInterrupt
        return encode(pieces, loaded)

    monkeypatch.setattr(folder_writer, "encode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(inputs, output)
    with pytest.raises(InputError, match="unfinished"):
        Reader(data=output)
    for name in ("tokens.bin", "tokens.starts"):  # as a kill between two saves leaves them
        (output / name).write_bytes((output / name).read_bytes() + b"torn")
    if version == 1:
        as_version_1(output)

    monkeypatch.setattr(folder_writer, "encode", lambda pieces, loaded: seen.extend(pieces) or encode(pieces, loaded))
    assert run(inputs, output, threads=3).skipped == 1
    assert_whole(output)
    assert len(seen) == 200 - 10 * batches
    assert folder_writer.read_manifest(output).format_version == version


def test_finished_work_is_neither_redone_nor_overwritten(inputs, monkeypatch):
    output = inputs / "tokens"
    first = run(inputs, output)
    monkeypatch.setattr(folder_writer, "encode", None)
    assert run(inputs, output) == first
    save_jsonl(inputs / "a.jsonl", DOCS[:5])
    with pytest.raises(InputError, match="tokens of other text"):
        run(inputs, output)
    assert_whole(output)


def test_a_mended_file_can_go_to_the_same_folder(inputs, tmp_path):
    for content, message in [("\n", "no documents"), ("{", "line 1")]:
        (tmp_path / "bad.jsonl").write_text(content)
        with pytest.raises(InputError, match=message):
            run(tmp_path / "bad.jsonl", tmp_path / "out")
    run(inputs, tmp_path / "out")
    assert_whole(tmp_path / "out")


def test_folders_that_it_must_not_use(inputs, tmp_path):
    with pytest.raises(InputError, match="holds other files"):
        run(inputs, inputs)
    with pytest.raises(InputError, match="Cannot write"):
        run(inputs, inputs / "a.jsonl")
    with FileLock(tmp_path / "out/.lock"), pytest.raises(InputError, match="Another"):
        run(inputs, tmp_path / "out")


def test_a_newer_format_is_refused(inputs, tmp_path):
    run(inputs, tmp_path / "out")
    manifest = tmp_path / "out/tokens.manifest"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 6}))
    with pytest.raises(InputError, match="Upgrade"):
        Reader(data=tmp_path / "out")
