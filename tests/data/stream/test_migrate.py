"""Positions that c4e945e (text) and 7648c65 (conversations) wrote, each with the documents that it had given whole."""

import collections
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.data.corpora import Reader, on_text, tokenizer, whole_documents
from tests.data.server import serving
from tests.data.stream import old_corpora
from tests.helpers import tiny
from torchtitan.data import register_dataset, registry
from torchtitan.data.loader import open_mixture
from torchtitan.data.saved_position import SavedData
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


def resumed(job, saved):
    reader, config = Reader.__new__(Reader), tiny(**on_text(**job))
    reader.size = config.training.global_batch_size
    timeline, own_tokenizer = timeline_of(config, reader.size), tokenizer().with_rule(FIRST_RULE)
    reader.mixture = open_mixture(config, own_tokenizer, 2256, timeline, None, saved)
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
    assert "scores on them may be too good" in log.text
    first, reader = through_epoch(job, reader, 0)
    second, _ = through_epoch(job, reader, 1)
    new, later = ({text.split()[0] for text in whole_documents(each.ravel())} for each in (first, second))
    assert not any(name.startswith(held_out) for name in new | later)
    assert len(new | {name for name in point["given"].split() if not name.startswith(held_out)}) == size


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
