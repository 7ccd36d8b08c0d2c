"""Streams of files, workers, plugins' datasets, and local copies of datasets."""

import itertools
import json
import multiprocessing
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.corpora import Reader, documents, save_c4, save_jsonl, tokenizer, whole_documents
from tests.helpers import ROOT
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import DataConfig
from torchtitan.data import register_dataset, registry
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.held_out import open_held_out
from torchtitan.data.spec import SourceSpec
from torchtitan.data.stream.assignment import AssignmentKey, ShardAssigner
from torchtitan.data.stream.readers import ReaderCursor, ReaderPool, StreamInput
from torchtitan.errors import InputError, RunError
from torchtitan.storage import retry

DOCS = documents(48)
STREAM = {"data__streaming": True, "data__shuffle_buffer": 5, "batch": 4}
IN_ORDER = {"batch": 1, "data__shuffle": False}


@pytest.fixture(autouse=True)
def private_registry():
    before = dict(registry.REGISTERED)
    yield
    registry.REGISTERED.clear()
    registry.REGISTERED.update(before)


@pytest.mark.parametrize("change", [{"debug__seed": 8}, {"data__shuffle": False}])
def test_a_resume_under_another_order_seeks_in_the_right_files(tmp_path, log, change):
    texts = documents(1500)
    for index, (start, stop) in enumerate(itertools.pairwise([0, 700, 1000, 1500])):
        save_jsonl(tmp_path / f"{index}.jsonl", texts[start:stop])
    case = {"data": tmp_path, "seq_len": 999, "data__stream_readers": 2, **STREAM}
    first, second = Reader(**case), Reader(**case | change)
    before = first.steps(4)
    assert any(file[1] for _, _, file, _, _ in first.state()["sources"][0]["stream"]["readers"])
    second.mixture.restore(first.state())
    assert sorted(whole_documents(np.concatenate([before, second.steps(6)]).ravel())[:1500]) == sorted(texts)
    assert "a stream finishes its epoch first" in log.text


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:.*worker processes")
@pytest.mark.parametrize("dataset", [None, "c4"])
def test_workers_change_nothing(tmp_path, dataset):
    settings = {"dataset": dataset, "data": save_c4(tmp_path, DOCS, 3), **STREAM}
    alone, helped = Reader(**settings), Reader(**settings, training__dataloader__num_workers=3)
    assert (alone.steps(9) == helped.steps(9)).all()
    assert alone.state() == helped.state()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_workers_error_arrives_as_it_is(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", DOCS)
    path.write_text(path.read_text() + "{")
    with pytest.raises(InputError, match=f"^{path}, line 49"):
        Reader(data=path, training__dataloader__num_workers=1, **STREAM).steps(30)


def with_one_worker(tmp_path):
    """Returns a stream that has taken a step, and the process of its loader worker."""
    before = set(multiprocessing.active_children())
    reader = Reader(data=save_jsonl(tmp_path / "a.jsonl", DOCS), training__dataloader__num_workers=1, **STREAM)
    reader.steps(1)
    (worker,) = set(multiprocessing.active_children()) - before
    return reader, worker


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_outlives_a_stop_signal_to_the_whole_job(tmp_path):
    reader, worker = with_one_worker(tmp_path)
    subprocess.run(["sh", "-c", f"kill -INT {worker.pid}; kill -TERM {worker.pid}"], check=True)
    reader.steps(9)
    assert worker.is_alive()
    worker.terminate()
    worker.join()
    assert worker.exitcode == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_worker_is_an_error_of_the_data_and_interrupts_nothing_else(tmp_path):
    reader, worker = with_one_worker(tmp_path)
    worker.kill()
    worker.join()
    with pytest.raises(RunError, match="exited unexpectedly"):
        reader.steps(3000)


def test_the_readers_wait_for_a_dead_server_only_once(monkeypatch):
    monkeypatch.setattr(retry, "pause", (pauses := []).append)

    def open_shard(index, start):
        retry.RetryPolicy("a shard").call(mock.Mock(side_effect=ConnectionResetError))

    sizes, cursors = [1] * 8, {(0, reader): ReaderCursor() for reader in range(8)}
    readers = ReaderPool(
        {0: StreamInput(ShardedText("", sizes, open_shard), ShardAssigner(sizes, AssignmentKey(0, 8)))},
        tokenizer(),
        cursors,
    )
    results = [result for _ in cursors for result in readers.serve(dict.fromkeys(cursors, (1, 0))).results]
    assert len(results) == 8 and all("Cannot read a shard" in str(result.error) for result in results)
    assert len(pauses) == len(retry.PAUSES)


def test_a_resume_goes_on_from_the_same_token_under_another_batch_and_length(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", DOCS)
    first, wider, shorter = (Reader(data=path, **STREAM | new) for new in ({}, {"batch": 6}, {"seq_len": 20}))
    first.steps(2)
    for reader in (wider, shorter):
        reader.mixture.restore(first.state())
    expected = first.steps(3).ravel()
    assert (wider.steps(2).ravel() == expected).all()
    assert (shorter.steps(5).ravel() == expected[:420]).all()


def test_a_copy_of_c4_gives_its_english_training_or_validation_split(tmp_path):
    held_out = documents(6, "held")
    save_c4(tmp_path, DOCS, 2)
    save_c4(tmp_path, held_out, 1, split="validation")
    save_c4(tmp_path, documents(6, "other"), 1, language="realnewslike")
    assert Reader(dataset="c4", data=tmp_path, **IN_ORDER).documents(40)[:49] == DOCS[::2] + DOCS[1::2] + DOCS[:1]
    windows = open_held_out(SourceSpec("c4_validation", str(tmp_path)), DataConfig(), tokenizer(), 2256, 500)
    assert whole_documents(windows.read(range(1)).tokens[0]) == held_out


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("split", ["", "test", "extra_2"])
def test_a_local_copy_gives_only_the_split_that_is_named(tmp_path, log, split, suffix):
    for name in ("train", "test", "extra_2"):
        (tmp_path / f"{name}.{suffix}").write_text(f"text\n{name}\n" if suffix == "csv" else f'{{"text": "{name}"}}')
    held_out = open_held_out(SourceSpec(f"owner/name::{split}", str(tmp_path)), DataConfig(), tokenizer(), 2256, 99)
    assert whole_documents(held_out.read(range(1)).tokens[0]) == [split or "train"]
    assert "Leaving out 2 files" in log.text


def test_a_local_copy_with_no_folder_for_the_configuration_is_refused(tmp_path):
    for language in ("de", "en"):
        (tmp_path / language).mkdir()
        (tmp_path / language / "train.jsonl").write_text(f'{{"text": "{language}"}}')
    held_out = open_held_out(SourceSpec("owner/name:en", str(tmp_path)), DataConfig(), tokenizer(), 2256, 99)
    assert whole_documents(held_out.read(range(1)).tokens[0]) == ["en"]
    with pytest.raises(InputError, match=r"folders de or en.*configuration 'eng'"):
        open_held_out(SourceSpec("owner/name:eng", str(tmp_path)), DataConfig(), tokenizer(), 2256, 99)


def test_a_bad_shard_is_named_with_its_line(tmp_path):
    save_c4(tmp_path, DOCS, 2)
    (tmp_path / "en/c4-train.00002-of-00003.json").write_text('{"text": "a"}\n{"text": "b')
    with pytest.raises(InputError, match=r"00002-of-00003\.json, line 2"):
        Reader(dataset="c4", data=tmp_path, **IN_ORDER).steps(40)
    with pytest.raises(InputError, match="text_field to 'text' or 'url'"):
        Reader(dataset="c4", data=tmp_path, data__text_field="body")


def test_token_files_stand_for_the_dataset_that_they_were_made_from(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    assert Reader(dataset="c4", data=tmp_path, **IN_ORDER).steps(1).ravel().tolist() == list(range(37))


def test_a_plugins_held_out_files_may_change(tmp_path):
    register_dataset("lines", lambda path: Path(path).read_text().splitlines())
    for last in ("one", "another"):
        (tmp_path / "lines").write_text("a\n" * 300 + last)
        held_out = open_held_out(SourceSpec("lines", str(tmp_path / "lines")), DataConfig(), tokenizer(), 2256, 999)
        assert whole_documents(held_out.read(range(1)).tokens[0])[-1] == last


def test_wikipedia_is_title_blank_line_text(tmp_path):
    pq.write_table(pa.table({"title": ["A", "B", "C"], "text": ["one", None, "two"]}), tmp_path / "train-0.parquet")
    reader = Reader(dataset="wikipedia", data=tmp_path, **IN_ORDER)
    assert reader.documents(1)[:3] == ["A\n\none", "C\n\ntwo", "A\n\none"]
    assert reader.mixture.streams[0].position.skipped > 0


@pytest.mark.parametrize("kind", ["list", "generator", "dataset", "iterable dataset"])
def test_a_loader_may_return_any_iterable(kind):
    import datasets

    def load(path):
        rows = [{"body": text + path} for text in DOCS]
        table = datasets.Dataset.from_list(rows)
        return {"list": rows, "generator": iter(rows), "dataset": table}.get(kind) or table.to_iterable_dataset(3)

    register_dataset("Mine", load, lambda record: record["body"].upper())
    first, second = (Reader(dataset="mine", data="!", data__shuffle_buffer=5, **IN_ORDER) for _ in range(2))
    assert first.documents(80)[:50] == [text.upper() + "!" for text in DOCS + DOCS[:2]]
    second.mixture.restore(first.state())
    assert (first.steps(9) == second.steps(9)).all()


def test_loaders_and_processors_that_are_wrong():
    register_dataset("splits", lambda path: {"train": [], "test": []})
    register_dataset("numbers", lambda path: DOCS, len)
    register_dataset("nothing", lambda: [])
    for name, message in {"splits": "train or test", "numbers": "record 1: .* not text", "nothing": "no doc"}.items():
        with pytest.raises(InputError, match=message):
            Reader(dataset=name)
    with pytest.raises(InputError, match="built in"):
        register_dataset("sample", list)


def test_a_dropped_connection_loses_and_repeats_nothing(monkeypatch, log):
    monkeypatch.setattr(retry, "PAUSES", (0, 0))
    faults = {10: 2, 30: 2}

    def load(path):
        for index, text in enumerate(DOCS):
            if faults.get(index):
                faults[index] -= 1
                raise ConnectionResetError("dropped")
            yield text

    register_dataset("flaky", load)
    reader = Reader(dataset="flaky", **IN_ORDER)
    faults = {10: 2, 30: 2}
    assert reader.documents(30)[:40] == DOCS[:40]
    assert "dropped. Trying again" in log.text
    faults = {5: 3}
    with pytest.raises(RunError, match="after 3 attempts") as caught:
        reader.steps(60)
    assert caught.value.status == 1


def test_the_example(tmp_path):
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    import_plugins([str(ROOT / "examples/dialogue_dataset.py")])
    texts = Reader(dataset="dialogues", data=tmp_path / "*.jsonl", **IN_ORDER).documents(1)
    assert texts[0] == "User: Hello.\n\nAssistant: Good day."
