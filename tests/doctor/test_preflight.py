"""What `doctor` finds out about a job."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.chats import said, save_chats
from tests.helpers import ROOT, tiny
from tests.jobs import SAVING, finish
from torchtitan.config.loading import load_config
from torchtitan.doctor import preflight, resources
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime import machine
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.chat.templates import with_template
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.job import build_job

TEXT = {"dataset": None, "model__vocab_size": None}


def examine(ranks=1, **changes):
    return {finding.check: finding for finding in preflight.examine_job(tiny(**changes), ranks)}


def failures(findings):
    return {check: finding.detail for check, finding in findings.items() if finding.status == "failed"}


def with_free(monkeypatch, count):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=count))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    dump = tmp_path_factory.mktemp("trained")
    finish(dump, steps=2)
    return dump


def test_a_sound_job_passes_and_nothing_is_written(tmp_path):
    (tmp_path / "a.txt").write_text("Some words. " * 100)
    np.save(tmp_path / "held.npy", np.arange(500, dtype=np.uint16))
    held_out = {"validation__enable": True, "validation__dataset_path": tmp_path / "held.npy"}
    places = {"data": tmp_path / "a.txt", "dump": tmp_path / "out", "data__cache_dir": tmp_path / "cache"}
    found = examine(**TEXT, **SAVING, **held_out, **places)
    assert {finding.status for finding in found.values()} == {"ok"}, found
    assert "500 tokens" in found["held-out data"].detail
    assert f"{load_tokenizer().vocab_size:,} tokens" in found["tokenizer"].detail
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "held.npy"]


def test_a_job_that_repeats_its_text_says_how_often(tmp_path):
    (tmp_path / "a.txt").write_text(text := "Some words. " * 100)
    epochs = 6 * 12 * 36 / (len(load_tokenizer().encode(text.strip())) + 2)
    for streaming in (False, True):
        found = examine(**TEXT, data=tmp_path / "a.txt", data__streaming=streaming)
        assert f"about {epochs:.1f} epochs" in found["data"].detail


def test_a_job_that_repeats_its_conversations_says_how_often(tmp_path):
    messages, job = said("user", "a", "assistant", "b"), TEXT | {"data__chat_template": "chatml"}
    size = len(ChatEncoder(with_template(load_tokenizer(), "chatml")).encode({"messages": messages}).ids)
    path = save_chats(tmp_path / "a.jsonl", [messages] * 3)
    assert f"about {6 * 12 * 36 / (3 * size):.1f} epochs" in examine(**job, data=path)["data"].detail
    path.write_text(path.read_text() + '{"text": "plain"}\n')
    assert "a.jsonl, record 4: it is plain text" in failures(examine(**job, data=path))["data"]


def test_every_missing_file_is_named_in_one_run(tmp_path):
    keys = {
        "tokenizer": "model__tokenizer_path",
        "data": "data",
        "held-out data": "validation__dataset_path",
        "checkpoint": "checkpoint__initial_load_path",
    }
    found = failures(examine(**TEXT, validation__enable=True, **{key: tmp_path / key for key in keys.values()}))
    assert found.keys() == keys.keys()
    assert all(str(tmp_path / key) in found[check] for check, key in keys.items())


def test_data_that_is_there_but_of_no_use_fails(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "words"}\n')
    assert "body" in failures(examine(**TEXT, data=tmp_path / "a.jsonl"))["data"]
    np.save(tmp_path / "ids.npy", np.arange(500, dtype=np.uint16))
    assert "outside the vocabulary" in failures(examine(dataset=None, data=tmp_path / "ids.npy"))["data"]


def test_a_layout_that_does_not_fit_the_ranks_fails():
    assert failures(examine(ranks=3, tp=2)).keys() == {"job"}


def test_a_read_that_hangs_is_a_finding(tmp_path):
    os.mkfifo(pipe := tmp_path / "stuck.txt")
    assert failures(examine(**TEXT, data=pipe, comm__init_timeout_seconds=2))["data"] == "no answer in 2 s"
    with pipe.open("wb"):  # lets the reader go
        pipe.unlink()


def test_the_initial_checkpoint_is_opened(trained, tmp_path):
    origin = shutil.copytree(trained / "checkpoint" / "step-2", tmp_path / "origin")
    job = {"checkpoint__initial_load_path": origin, "layers": None, "dump": tmp_path / "out"}
    found = examine(**job)
    assert not failures(found) and found["checkpoint"].detail == f"starts from {origin}"
    (origin / "__0_0.distcp").unlink()
    assert "__0_0.distcp" in failures(examine(**job))["checkpoint"]


def test_a_job_that_resumes_needs_no_origin_and_keeps_its_save_under_way(trained, tmp_path):
    draft = shutil.copytree(trained, tmp_path / "run") / "checkpoint" / ".step-4.partial"
    draft.mkdir()
    found = examine(**SAVING, dump=tmp_path / "run", checkpoint__initial_load_path=tmp_path / "gone")
    assert not failures(found) and found["checkpoint"].detail.endswith("step-2") and draft.exists()


def test_the_checkpoints_that_are_kept_must_fit(trained, tmp_path, monkeypatch):
    each = sum(file.stat().st_size for file in (trained / "checkpoint" / "step-2").glob("*.distcp"))
    job = {**SAVING, "dump": tmp_path, "steps": 100}
    with_free(monkeypatch, 10 * each)
    assert failures(examine(**job)).keys() == {"disk space"}
    assert not failures(examine(**job, checkpoint__keep_latest_k=8))
    assert examine(**job, checkpoint__interval_type="seconds")["disk space"].status == "note"
    with_free(monkeypatch, each // 2)
    assert failures(examine(**job, checkpoint__keep_latest_k=1))


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 4), st.booleans(), st.integers(0, 5))
def test_the_count_of_checkpoints_is_the_most_that_a_run_holds(steps, interval, kept, first, saves_done):
    config = tiny(
        steps=steps,
        checkpoint__interval=interval,
        checkpoint__keep_latest_k=kept,
        checkpoint__enable_first_step_checkpoint=first,
    )
    saves = [step for step in range(1, steps + 1) if step % interval == 0 or step == steps or (first and step == 1)]
    stored = held = saves[:saves_done][-kept:]
    most = len(held)
    for step in saves[saves_done:]:
        most, held = max(most, len(held) + 1), [*held, step][-kept:]
    assert resources.more_checkpoints(config, stored) == most - len(stored)


def test_a_large_job_needs_descriptors_and_shared_memory(monkeypatch):
    recipe = runnable_recipe(load_config([f"--job.config_file={ROOT}/train_configs/llama3_405b.toml"], 512), 512)
    for limit, status in ((1024, "failed"), (4096, "ok")):
        monkeypatch.setattr(machine, "raise_descriptor_limit", lambda limit=limit: limit)
        assert resources.descriptors(recipe, True, []).status == status
    for free, status in ((2**26, "failed"), (2**29, "note"), (2**30, "ok")):
        with_free(monkeypatch, free)
        assert resources.shared_memory(recipe, True, []).status == status
        assert resources.shared_memory(recipe, False, []).status == "ok"


def open_descriptors(world, config):
    job = build_job(config, world)
    for _ in range(2):
        job.step(job.feed.next())
    return psutil.Process().num_fds()


@pytest.mark.slow
def test_the_estimate_of_descriptors_covers_a_real_job(tmp_path):
    for index in range(48):
        (tmp_path / f"{index}.txt").write_text(f"Some words of file {index}. " * 2000)
    job = {"shard": 2, "cp": 2, "tp": 2, "batch": 48, "local": 24, "layers": 1, "data__streaming": True}
    config = tiny(**TEXT, **job, data=tmp_path)
    held = max(run_ranks(8, "cpu", open_descriptors, config))
    recipe = runnable_recipe(config, 8)
    assert held <= machine.descriptors_needed(recipe.layout, False, resources.stream_descriptors(recipe, 1)) < 3 * held
