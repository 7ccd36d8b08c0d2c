"""Lanes, workers, plugins' datasets, and the real `datasets` code on local files."""

import collections
import itertools
import json
import multiprocessing
import subprocess
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import Reader, documents, save_c4, save_jsonl, tokenizer, whole_documents
from tests.helpers import ROOT
from torchtitan.config.data import Data
from torchtitan.config.plugins import import_plugins
from torchtitan.data import register_dataset, registry
from torchtitan.data.held_out import open_held_out
from torchtitan.data.names import SourceSpec
from torchtitan.data.readers.texts import Counted
from torchtitan.data.remote import patience
from torchtitan.data.streaming.lanes import LanePosition, Lanes
from torchtitan.data.tokens.token_folder import Text
from torchtitan.errors import InputError, RunError

DOCS = documents(48)
STREAM = {"data__streaming": True, "data__shuffle_buffer": 5, "batch": 4}
ONE_LANE = {"batch": 1, "data__shuffle": False}


@pytest.fixture(autouse=True)
def private_registry():
    before = dict(registry.REGISTERED)
    yield
    registry.REGISTERED.clear()
    registry.REGISTERED.update(before)


def lanes_over(shards, count, seed, buffer_size=4, opened=None):
    def open_shard(index, start):
        if opened is not None:
            opened.append((index, start.records))
        return Counted(shards[index][start.records :], start)

    return Lanes(Text("", [1] * len(shards), open_shard), tokenizer(), count, 11, seed, buffer_size)


def lane_documents(lanes, lane, rounds):
    samples = itertools.takewhile(lambda pair: pair[1].round < rounds, lanes._documents(lane, LanePosition()))
    return [whole_documents(marked // 2)[0] for marked, _ in samples]


@given(st.integers(1, 7), st.integers(1, 7), st.none() | st.integers(0, 9))
def test_the_lanes_together_read_each_document_once_an_epoch(shards, count, seed):
    lanes = lanes_over([DOCS[index::shards] for index in range(shards)], count, seed)
    rounds = 2 * lanes.parts // count
    found = collections.Counter(text for lane in range(count) for text in lane_documents(lanes, lane, rounds))
    assert found == dict.fromkeys(DOCS, 2)


@pytest.mark.parametrize(("shards", "count", "parts"), [(1024, 512, 1), (1024, 96, 2), (41, 1024, 25), (1, 8, 8)])
def test_shards_are_shared_no_more_than_even_shares_need(shards, count, parts):
    assert lanes_over([[]] * shards, count, 0).parts_per_shard == parts


def test_the_buffer_shuffles_within_its_bound_and_anew_each_epoch():
    order = [DOCS.index(text) for text in lane_documents(lanes_over([DOCS], 1, 3, buffer_size=8), 0, 2)]
    assert order[:48] != order[48:]
    assert [index // 8 for index in order] == [index // 8 for index in range(48)] * 2
    assert lane_documents(lanes_over([DOCS], 1, None), 0, 1) == DOCS


def test_a_resume_begins_at_its_buffer():
    opened = []
    lanes = lanes_over([DOCS[:24], DOCS[24:]], 1, None, opened=opened)
    position = next(sample.after for sample in lanes.read(0, LanePosition()) if sample.after.buffer.records == 20)
    opened.clear()
    next(lanes.read(0, position))
    assert opened == [(0, 20)]


def test_lanes_with_no_documents_of_their_own_move_on(tmp_path):
    for shuffle in (False, True):
        reader = Reader(data=save_jsonl(tmp_path / "a.jsonl", ["", "only"]), data__shuffle=shuffle, **STREAM)
        assert [set(lane) for lane in reader.by_lane(1)] == [{"only"}] * 4


def test_lanes_share_a_plain_text_file(tmp_path):
    text = " ".join(f"w{index}" for index in range(4000))
    (tmp_path / "a.txt").write_text(text)
    lanes = Reader(data=tmp_path, seq_len=8000, data__shuffle=False, **STREAM | {"batch": 3}).by_lane(1)
    assert "".join(lane[0] for lane in lanes) == text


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


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_worker_outlives_a_stop_signal_to_the_whole_job(tmp_path):
    before = set(multiprocessing.active_children())
    reader = Reader(data=save_jsonl(tmp_path / "a.jsonl", DOCS), training__dataloader__num_workers=1, **STREAM)
    reader.steps(1)
    (worker,) = set(multiprocessing.active_children()) - before
    subprocess.run(["sh", "-c", f"kill -INT {worker.pid}; kill -TERM {worker.pid}"], check=True)
    reader.steps(9)
    assert worker.is_alive()
    worker.terminate()
    worker.join()
    assert worker.exitcode == 0


def test_a_resume_keeps_the_lanes_under_another_batch_and_length(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", DOCS)
    first, wider, shorter = (Reader(data=path, **STREAM | new) for new in ({}, {"batch": 6}, {"seq_len": 20}))
    first.steps(2)
    for reader in (wider, shorter):
        reader.blend.restore(first.state())
    expected = first.steps(3)
    assert (wider.steps(2).ravel() == expected.ravel()).all()
    assert (shorter.steps(1)[0] == expected[0, :, :21]).all()


def test_a_copy_of_c4_gives_its_english_training_or_validation_split(tmp_path):
    held_out = documents(6, "held")
    save_c4(tmp_path, DOCS, 2)
    save_c4(tmp_path, held_out, 1, split="validation")
    save_c4(tmp_path, documents(6, "other"), 1, language="realnewslike")
    assert Reader(dataset="c4", data=tmp_path, **ONE_LANE).by_lane(40)[0][:49] == DOCS[::2] + DOCS[1::2] + DOCS[:1]
    windows = open_held_out(SourceSpec("c4_validation", str(tmp_path)), Data(), tokenizer(), 2256, 500)
    assert whole_documents(windows.read(range(1)).tokens[0]) == held_out


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize("split", ["", "test", "extra_2"])
def test_a_local_copy_gives_only_the_split_that_is_named(tmp_path, log, split, suffix):
    for name in ("train", "test", "extra_2"):
        (tmp_path / f"{name}.{suffix}").write_text(f"text\n{name}\n" if suffix == "csv" else f'{{"text": "{name}"}}')
    held_out = open_held_out(SourceSpec(f"owner/name::{split}", str(tmp_path)), Data(), tokenizer(), 2256, 99)
    assert whole_documents(held_out.read(range(1)).tokens[0]) == [split or "train"]
    assert "Leaving out 2 files" in log.text


def test_a_local_copy_with_no_folder_for_the_configuration_says_what_it_reads(tmp_path, log):
    for language in ("de", "en"):
        (tmp_path / language).mkdir()
        (tmp_path / language / "train.jsonl").write_text(f'{{"text": "{language}"}}')
    for configuration, read in (("en", ["en"]), ("eng", ["de", "en"])):
        held_out = open_held_out(
            SourceSpec(f"owner/name:{configuration}", str(tmp_path)), Data(), tokenizer(), 2256, 99
        )
        assert whole_documents(held_out.read(range(1)).tokens[0]) == read
        assert ("configuration 'eng': reading all of de" in log.text) == (configuration == "eng")


def test_a_bad_shard_is_named_with_its_line(tmp_path):
    save_c4(tmp_path, DOCS, 2)
    (tmp_path / "en/c4-train.00002-of-00003.json").write_text('{"text": "a"}\n{"text": "b')
    with pytest.raises(InputError, match=r"00002-of-00003\.json, line 2"):
        Reader(dataset="c4", data=tmp_path, **ONE_LANE).steps(40)
    with pytest.raises(InputError, match="text_field to 'text' or 'url'"):
        Reader(dataset="c4", data=tmp_path, data__text_field="body")


def test_token_files_stand_for_the_dataset_that_they_were_made_from(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    assert Reader(dataset="c4", data=tmp_path, **ONE_LANE).steps(1).ravel().tolist() == list(range(37))


def test_a_plugins_held_out_files_may_change(tmp_path):
    register_dataset("lines", lambda path: Path(path).read_text().splitlines())
    for last in ("one", "another"):
        (tmp_path / "lines").write_text("a\n" * 300 + last)
        held_out = open_held_out(SourceSpec("lines", str(tmp_path / "lines")), Data(), tokenizer(), 2256, 999)
        assert whole_documents(held_out.read(range(1)).tokens[0])[-1] == last


def test_wikipedia_is_title_blank_line_text(tmp_path):
    pq.write_table(pa.table({"title": ["A", "B", "C"], "text": ["one", None, "two"]}), tmp_path / "train-0.parquet")
    reader = Reader(dataset="wikipedia", data=tmp_path, **ONE_LANE)
    assert reader.by_lane(1)[0][:3] == ["A\n\none", "C\n\ntwo", "A\n\none"]
    assert reader.state()["sources"][0]["lanes"][0][-1] > 0  # the skipped records


@pytest.mark.parametrize("kind", ["list", "generator", "dataset", "iterable dataset"])
def test_a_loader_may_return_any_iterable(kind):
    import datasets

    def load(path):
        rows = [{"body": text + path} for text in DOCS]
        table = datasets.Dataset.from_list(rows)
        return {"list": rows, "generator": iter(rows), "dataset": table}.get(kind) or table.to_iterable_dataset(3)

    register_dataset("Mine", load, lambda record: record["body"].upper())
    first, second = (Reader(dataset="mine", data="!", data__shuffle_buffer=5, **ONE_LANE) for _ in range(2))
    assert first.by_lane(80)[0][:50] == [text.upper() + "!" for text in DOCS + DOCS[:2]]
    second.blend.restore(first.state())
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
    monkeypatch.setattr(patience, "PAUSES", (0, 0))
    faults = {10: 2, 30: 2}

    def load(path):
        for index, text in enumerate(DOCS):
            if faults.get(index):
                faults[index] -= 1
                raise ConnectionResetError("dropped")
            yield text

    register_dataset("flaky", load)
    reader = Reader(dataset="flaky", **ONE_LANE)
    faults = {10: 2, 30: 2}
    assert reader.by_lane(30)[0][:40] == DOCS[:40]
    assert "dropped. Trying again" in log.text
    faults = {5: 3}
    with pytest.raises(RunError, match="after 3 attempts") as caught:
        reader.steps(60)
    assert caught.value.status == 1


def test_the_example(tmp_path):
    messages = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Good day."}]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    import_plugins([str(ROOT / "examples/dialogue_dataset.py")])
    lanes = Reader(dataset="dialogues", data=tmp_path / "*.jsonl", **ONE_LANE).by_lane(1)
    assert lanes[0][0] == "User: Hello.\n\nAssistant: Good day."
