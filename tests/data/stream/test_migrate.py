"""Positions that c4e945e (text) and 7648c65 (conversations) wrote, each with the documents that it had given whole."""

import collections
import contextlib
import copy
import json
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from tests.chats import conversations, save_chats
from tests.data.chat.helpers import JOB, encoded, rows_of, whole_turns
from tests.data.corpora import Reader, on_text, tokenizer, whole_documents
from tests.data.server import serving
from tests.data.stream import old_corpora
from tests.helpers import tiny
from torchtitan.data import register_dataset, registry
from torchtitan.data.loader import open_mixture, restore_mixture
from torchtitan.data.saved_position import SavedData
from torchtitan.data.stream import migrate
from torchtitan.recipe.schedule import timeline_of
from torchtitan.tokenizer.rule import FIRST_RULE

POSITIONS = json.loads(Path(__file__).with_name("old_positions.json").read_text())
CHATS = ["tools", "chats"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpora")
    old_corpora.save_corpora(root)
    register_dataset("old_poems", lambda path: old_corpora.poems())
    with serving(root) as server:
        yield old_corpora.jobs(root, server.url)
    del registry.REGISTERED["old_poems"]


def opened(job, saved):
    reader, config = Reader.__new__(Reader), tiny(**on_text(**job))
    reader.size = config.training.global_batch_size
    timeline, own_tokenizer = timeline_of(config, reader.size), tokenizer().with_rule(FIRST_RULE)
    reader.mixture = open_mixture(config, own_tokenizer, 2256, timeline, None, saved)
    return reader


def resumed(job, saved):
    reader = opened(job, saved)
    assert reader.mixture.fingerprint == saved.fingerprint
    reader.mixture.restore(saved.state)
    return reader


def position_of(reader):
    return reader.state()["sources"][0]["stream"]


def through_epoch(job, reader, epoch):
    """Returns the samples through the step that ends that epoch, and the reader. It resumes after steps 0, 1 and 4."""
    steps = []
    while position_of(reader)["epoch"] <= epoch:
        if len(steps) in (0, 1, 4):
            reader = resumed(job, SavedData(reader.state(), reader.mixture.fingerprint))
        steps.append(reader.steps(1)[0])
    return np.concatenate(steps), reader


@pytest.mark.parametrize("case", [case for case in POSITIONS if case not in (*CHATS, "a validation file")])
def test_a_position_of_version_1_misses_nothing_and_counts_its_repeats_once(jobs, log, case):
    job, size = jobs[case]
    for point in POSITIONS[case]:
        log.clear()
        reader = resumed(job, SavedData(point["state"], point["fingerprint"]))
        epochs = 1 + max(map(int, position_of(reader)["consumed"]))
        samples, reader = through_epoch(job, reader, epochs - 1)
        at = position_of(reader)
        assert at["epoch"] == epochs and "consumed" not in at
        new = [text.split()[0] for text in whole_documents(samples.ravel()[: -at["before"] - at["token"]])]
        old = point["given"].split()
        counts = collections.Counter(old + new)
        assert len(counts) == size and min(counts.values()) >= epochs
        (printed,) = map(int, re.findall(r"(\d+) documents from its shuffle buffers come again", log.text))
        repeats = counts.total() - epochs * size
        assert repeats <= printed <= repeats + job["batch"]  # each lane may have given a part of one more
        assert printed <= job["batch"] * job["data__shuffle_buffer"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_migrated_stream_leaves_out_held_out_files(jobs, log, is_remote):
    case, held_out = ("JSON at a URL", "g") if is_remote else ("a validation file", "b")
    (job, size), point = jobs[case], POSITIONS[case][0]
    if is_remote:
        job, size = job | {"validation__dataset_path": job["data"].replace("{0..3}", "2")}, size - 25
    reader = resumed(job, SavedData(point["state"], point["fingerprint"]))
    first, reader = through_epoch(job, reader, 0)
    second, _ = through_epoch(job, reader, 1)
    new, later = ({text.split()[0] for text in whole_documents(each.ravel())} for each in (first, second))
    assert not any(name.startswith(held_out) for name in new | later)
    assert len(new | {name for name in point["given"].split() if not name.startswith(held_out)}) == size
    assert "scores on them may be too good" in log.text


def test_the_epoch_after_a_migrated_one_is_whole(jobs):
    (job, size), point = jobs["files"], POSITIONS["files"][0]
    reader = resumed(job, SavedData(point["state"], point["fingerprint"]))
    samples, reader = through_epoch(job, reader, 1)
    at = position_of(reader)
    epoch = samples.ravel()[: -at["before"] - at["token"]][-at["epoch_tokens"] :]
    assert len(set(whole_documents(epoch))) == len(whole_documents(epoch)) == size


@pytest.mark.parametrize("case", CHATS)
def test_conversations_of_version_2_come_again_only_if_their_tokens_have_changed(jobs, log, case):
    job, size = jobs[case]
    for point in POSITIONS[case]:
        log.clear()
        reader = resumed(job | {"batch": 1, "local": 1}, SavedData(point["state"], point["fingerprint"]))
        samples, _ = through_epoch(job | {"batch": 1, "local": 1}, reader, 0)
        counts = collections.Counter(point["given"].split())
        counts.update(re.findall(r"chat\d+", tokenizer().decode(samples[:-1].ravel().tolist())))
        assert len(counts) == size
        printed = re.findall(r"its last (\d+) samples .* come again, and (\d+) earlier ones", log.text)
        if case == "chats":
            assert not printed and counts.total() == size
        else:
            ((_, earlier),) = printed
            assert int(earlier) < counts.total() - size <= int(earlier) + job["data__shuffle_buffer"]


def saved_at(case):
    return SavedData(POSITIONS[case][0]["state"], POSITIONS[case][0]["fingerprint"])


def test_an_old_position_can_be_restored_twice_and_so_can_the_next(jobs):
    saved = saved_at("JSON at a URL")
    reader = resumed(jobs["JSON at a URL"][0], saved)
    first, state, second = reader.steps(1), reader.state(), reader.steps(1)
    reader.mixture.restore(saved.state, fingerprint=saved.fingerprint)
    assert (reader.steps(1) == first).all()
    reader.mixture.restore(state)
    assert (reader.steps(1) == second).all()


def test_a_stream_of_version_1_that_was_dropped_returns_to_its_place(jobs):
    job, saved = jobs["files"][0], saved_at("files")
    (source,) = opened(job, saved).mixture.sources
    entry = saved.state["sources"][0] | {"name": source.name, "fingerprint": saved.fingerprint}
    named = SavedData(saved.state | {"format_version": 2, "sources": [entry]}, saved.fingerprint)
    without = opened(job | {"data": None, "dataset": "synthetic"}, named)
    without.mixture.restore(named.state)
    dropped, returned = SavedData(without.state(), "synthetic"), opened(job, SavedData(without.state(), "synthetic"))
    returned.mixture.restore(dropped.state)
    assert (returned.steps(2) == resumed(job, saved).steps(2)).all()


def test_a_skip_ahead_in_a_stream_of_version_1_takes_todays_samples_and_says_so_once(jobs, log):
    job, saved = jobs["files"][0], saved_at("files")
    unskipped, skipping = resumed(job, saved).steps(3), job | {"data__skip_steps": str(saved.state["step"] + 2)}
    reader = resumed(skipping, saved)
    reader = resumed(skipping, SavedData(reader.state(), reader.mixture.fingerprint))
    assert (reader.steps(2) == unskipped[[0, 2]]).all() and log.text.count("this release cannot repeat") == 1


def test_only_the_first_rank_reads_files_to_migrate_a_stream(jobs, monkeypatch):
    job, saved = jobs["tools"][0], saved_at("tools")
    expected, mixture = position_of(resumed(job, saved)), opened(job, saved).mixture
    monkeypatch.setattr(migrate, "_documents_near", None)
    second_rank = mock.MagicMock(rank=1, raise_on_all_ranks=contextlib.nullcontext)
    second_rank.broadcast.return_value = {0: saved.state["sources"][0] | {"stream": expected}}
    restore_mixture(mixture, second_rank, saved.state, None, None)
    assert json.loads(json.dumps(mixture.state()))["sources"][0]["stream"] == expected


def test_a_buffer_that_begins_again_keeps_the_counts_so_far(jobs):
    saved = copy.deepcopy(saved_at("tools"))
    saved.state["sources"][0]["stream"] |= {"cut": 3, "before": 0}
    assert position_of(resumed(jobs["tools"][0], saved))["cut"] == 3


def test_a_resumed_buffer_of_version_2_cuts_no_answer(tmp_path):
    path = save_chats(tmp_path / "a.jsonl", conversations(30, words=(1, 12)))
    job = JOB | {"data": path, "data__streaming": True, "data__shuffle_buffer": 30, "batch": 1, "local": 1}
    reader = Reader(**job)
    reader.steps(1)
    state = reader.state()
    state["sources"][0]["stream"]["packings"] = [[64, 1]]
    reader.mixture.restore(state)
    found = {each for row in rows_of(reader, 12) for each in row}
    assert found <= set(whole_turns(conversations(30, words=(1, 12)), 64))
    assert found - set(encoded(conversations(30, words=(1, 12))))


def test_a_shard_that_starts_again_has_its_repeats_counted_in_documents(jobs, log):
    job, saved = jobs["a plugin"][0], saved_at("a plugin")
    reader = opened(job, saved)
    inherited = reader.mixture.sources[0].inherited
    inherited.version_1 = inherited.version_1._replace(locate=lambda: [migrate.OldShard(0, first_record=None)])
    reader.mixture.restore(saved.state)
    ((buffered, earlier),) = re.findall(
        r"(\d+) documents from its .* at least (\d+) earlier doc.* of 1 shard", log.text
    )
    given = len(POSITIONS["a plugin"][0]["given"].split())
    assert int(earlier) and given <= int(buffered) + int(earlier) <= given + job["batch"]
