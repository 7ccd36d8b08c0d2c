"""Positions that 7648c65 wrote with skipped steps ahead, each with the documents that those steps had there."""

import collections
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.data.corpora import Reader, on_text, tokenizer
from tests.data.stream import old_corpora
from tests.helpers import tiny
from torchtitan.data.loader import open_mixture, restore_mixture
from torchtitan.data.saved_position import SavedData
from torchtitan.recipe.schedule import timeline_of
from torchtitan.runtime.world import single_process_world
from torchtitan.tokenizer.rule import FIRST_RULE

SAVED = json.loads(Path(old_corpora.__file__).with_name("old_skips.json").read_text())
CASES = SAVED["cases"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpora")
    old_corpora.save_corpora(root)
    old_corpora.save_late_corpora(root)
    return {name: job | {"data__cache_dir": root / "cache"} for name, job in old_corpora.skipping_jobs(root).items()}


def saved_in(case):
    return SavedData(CASES[case]["state"], CASES[case]["fingerprint"], {"chat_template.jinja": SAVED["chatml"]})


def opened(job, saved):
    reader, config = Reader.__new__(Reader), tiny(**on_text(**job))
    reader.size = config.training.global_batch_size
    timeline = timeline_of(config, reader.size)
    reader.mixture = open_mixture(config, tokenizer().with_rule(FIRST_RULE), 2256, timeline, None, saved)
    return reader


def resumed(job, saved):
    reader = opened(job, saved)
    assert reader.mixture.fingerprint == saved.fingerprint
    restore_mixture(reader.mixture, single_process_world(), saved.state, None, saved.fingerprint)
    return reader


def names_by_epoch(job, saved, epochs):
    """Returns the documents of each of the first epochs. It takes a sample a step, and resumes after every fourth."""
    reader, found = resumed(job, saved), collections.defaultdict(list)
    (source,), step = reader.mixture.sources, 0
    job = job | {"batch": 1, "local": 1, "data__skip_steps": None} if source.holds_conversations else job
    while True:
        if step % 4 == 0:
            reader = resumed(job, SavedData(reader.state(), reader.mixture.fingerprint))
        rows, step = reader.steps(1)[0].tolist(), step + 1
        entry = reader.state()["sources"][0]
        if (epoch := entry["stream"]["epoch"] if "stream" in entry else entry["epoch"]["number"]) == epochs:
            return found
        found[epoch].append(re.findall(r"(?:chat|(?<=\|>)[abcx])\d+(?= )", " ".join(map(tokenizer().decode, rows))))


@pytest.mark.parametrize("case", CASES)
def test_the_documents_that_a_skip_meant_stay_out_of_their_epoch_and_no_others(jobs, log, case):
    job, epoch, meant = jobs[case], CASES[case]["epoch"], set(CASES[case]["skipped"].split())
    steps = names_by_epoch(job, saved_in(case), epoch + 2)
    assert log.text.count("that those steps had in that order") == 1
    later = {name for step in steps[epoch + 1] for name in step}
    if "data__chat_template" not in job:  # a step may straddle two epochs, and a sample may cut a name
        own = {name for step in steps[epoch][1 if epoch else 0 :] for name in step}
        assert not own & meant and len(later & meant) > len(meant) / 2 and len(own) > 35
        return
    counts = collections.Counter(name for step in steps[epoch] for name in step)
    given = set() if epoch else set(CASES[case]["given"].split())
    assert not meant & counts.keys() and set(counts.values()) == {1}
    assert later - meant <= given | counts.keys() and later & meant
    assert not given & counts.keys() or case == "streamed tools"  # whose buffer begins again


@pytest.mark.parametrize("case", ["tools", "a validation file", "a streamed validation file"])
def test_a_step_that_is_named_a_second_time_is_skipped_in_todays_order_too(jobs, log, case):
    def resaved(job, saved):
        reader = resumed(job, saved)
        return SavedData(reader.state(), reader.mixture.fingerprint)

    once = jobs[case]
    twice, migrated = once | {"data__skip_steps": once["data__skip_steps"] + ",7"}, resaved(once, saved_in(case))
    log.clear()
    reader = resumed(once, migrated)
    assert log.text.count("add its number a second time") == 1
    taken = []  # each sample with the entry that `data show` gives for it
    for _ in range(8):
        mixture = reader.mixture
        samples = mixture.schedule.next_step(mixture.position)
        entries = [mixture.schedule.unskipped_step(0, index, samples.after.sample_len) for index in samples.indices]
        taken += zip(entries, reader.steps(1)[0].tolist(), strict=True)
    expected = [row for entry, row in taken if entry != 7]
    assert len(expected) < len(taken)
    for saved in (saved_in(case), migrated, resaved(twice, migrated)):
        assert [row for step in resumed(twice, saved).steps(8).tolist() for row in step][: len(expected)] == expected


@pytest.mark.parametrize("case", ["tools", "tools with a split", "cut tools"])
def test_cached_conversations_that_get_other_tokens_finish_their_epoch(jobs, log, case):
    given = CASES[case]["given"].split()
    steps = names_by_epoch(jobs[case] | {"data__skip_steps": None}, saved_in(case), 2)
    first, second = ([name for step in each for name in step] for each in steps.values())
    assert not {*given} & {*first} and sorted({*first, *given} & {*second}) == sorted(second) and len(second) > 50
    assert len(first) == len({*first}) and log.text.count(f"Its epoch has had {len(given)} of") == 1


def test_cached_conversations_whose_files_have_changed_are_other_data(jobs, tmp_path):
    job, saved = jobs["tools"] | {"data": shutil.copytree(jobs["tools"]["data"], tmp_path / "tools")}, saved_in("tools")
    assert opened(job, saved).mixture.fingerprint == saved.fingerprint
    (file := tmp_path / "tools/1.jsonl").write_text(file.read_text().replace("chat11 ", "chat12 "))
    assert opened(job, saved).mixture.fingerprint != saved.fingerprint
