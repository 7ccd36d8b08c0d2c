"""A job with `checkpoint.enable` unset keeps its weights, apart from the checkpoints that jobs resume."""

import contextlib
import dataclasses
import functools
import json
import re
import resource
import shutil
from unittest import mock

import pytest

from benchmarks.kills import stored_tensors
from tests.checkpoint.disturbances import contents, signal_during
from tests.helpers import curve, tiny
from tests.jobs import assert_identical, attempt, finish, saved, tensors_at
from tests.observe.records import launch
from torchtitan.checkpoint import select
from torchtitan.checkpoint.format.manifest import read_manifest
from torchtitan.checkpoint.open import open_any
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.config.schema import Config
from torchtitan.runtime.world import single_process_world

UNSET = {"checkpoint__enable": None, "checkpoint__interval": None}


def newest(folder):
    return open_any(str(folder), Config(), single_process_world()).name


def test_each_launch_trains_anew_and_keeps_its_weights_beside_all_earlier_ones(done, calm, capsys):
    store, before = done / "checkpoint", contents(done / "checkpoint")
    log = finish(done, **UNSET, checkpoint__keep_latest_k=1)
    assert "step:  1" in log and f"The weights are in {store}/last-1/step-6" in log
    assert_identical(stored_tensors(store / "last-1" / "step-6"), tensors_at(calm, 6))
    assert before.items() <= contents(store).items()

    before = contents(store)
    assert "step:  1" in finish(done, checkpoint__enable=None, steps=3)
    assert before.items() <= contents(store).items()
    assert saved(done) == ["last-1", "last-2", "step-2", "step-4", "step-6"]
    assert [path.name for path in (store / "last-2").iterdir()] == ["step-3"]

    assert newest(done) == newest(store) == newest(store / "last-2") == f"{store}/last-2/step-3"
    assert run(["checkpoint", "list", str(done), "--json"]) == 0
    assert [each["step"] for each in json.loads(capsys.readouterr().out)["checkpoints"]] == [2, 4, 6, 6, 3]


@pytest.mark.slow
def test_a_job_with_checkpoints_neither_resumes_nor_moves_a_last_save(tmp_path):
    finish(tmp_path, **UNSET)
    before = contents(tmp_path / "checkpoint")
    assert "step:  1" in finish(tmp_path, steps=4, checkpoint__keep_latest_k=1)
    assert before.items() <= contents(tmp_path / "checkpoint").items() and saved(tmp_path) == ["last-1", "step-4"]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("layout", [{}, {"shard": 2}], ids=["one rank", "two ranks"])
def test_a_stopped_job_saves_and_goes_on_whole_by_the_flags_that_it_prints(tmp_path, calm, layout):
    log = finish(tmp_path, functools.partial(signal_during, 3, 15), **UNSET, **layout)
    assert "Run it again to go on" not in log
    path, model_only = re.search(r"initial_load_path (\S+) --checkpoint.initial_load_model_only=(\w+)", log).groups()
    finish(tmp_path, **UNSET, checkpoint__initial_load_path=path, checkpoint__initial_load_model_only=model_only)
    assert curve(tmp_path)[-1] == pytest.approx(curve(calm)[-1], abs=1e-5)
    if not layout:
        assert_identical(stored_tensors(tmp_path / "checkpoint" / "last-2" / "step-6"), tensors_at(calm, 6))


def test_false_saves_nothing_and_stays_false_in_a_stored_configuration(tmp_path):
    assert "saves no weights" in finish(tmp_path, checkpoint__enable=False, steps=1)
    assert not (tmp_path / "checkpoint").exists()
    for enable in (False, None):
        (tmp_path / "job.toml").write_text(to_toml(tiny(checkpoint__enable=enable)))
        assert load_config([f"--job.config_file={tmp_path}/job.toml"]).checkpoint.enable is enable


@pytest.mark.slow
def test_the_commands_take_a_run_whose_checkpoint_folder_is_elsewhere(tmp_path, capsys):
    job = {**UNSET, "steps": 1, "model__vocab_size": None, "checkpoint__folder": tmp_path / "store"}
    for name in ("first", "second"):
        finish(tmp_path / name, **job)
    assert newest(tmp_path / "first") == f"{tmp_path}/store/last-1/step-1"
    (tmp_path / "held.txt").write_text("Some text that the model has never seen. " * 20)
    for words in (
        ["generate", f"--checkpoint={tmp_path}/second", "--prompt=a", "--max-new-tokens=2"],
        ["eval", f"--checkpoint={tmp_path}/second", f"--data={tmp_path}/held.txt", "--seq-len=16"],
        ["checkpoint", "export", f"{tmp_path}/second", f"{tmp_path}/exported"],
    ):
        assert run(words) == 0
        assert "store/last-2/step-1" in "".join(capsys.readouterr())


def test_a_runs_folder_never_stands_for_another_runs_weights(tmp_path):
    first, second, store = tmp_path / "first", tmp_path / "second", tmp_path / "first" / "checkpoint"
    launch(first, steps=1)
    launch(second, steps=1, checkpoint__folder=store)
    launch(tmp_path / "third", steps=2, checkpoint__folder=store, checkpoint__enable=True)

    def without_ties(folder):
        return dataclasses.replace(read_manifest(folder), saved_at=folder.name)

    with mock.patch.object(select, "read_manifest", without_ties):
        assert (newest(first), newest(second)) == (f"{store}/last-1/step-1", f"{store}/last-2/step-1")
        assert newest(tmp_path / "third") == newest(store) == f"{store}/step-2"


def test_a_job_with_load_only_says_that_it_saves_nothing(tmp_path):
    launch(tmp_path, steps=1, checkpoint__load_only=True)
    assert "checkpoint.load_only is true, so this job saves no weights" in (tmp_path / "log.txt").read_text()


@contextlib.contextmanager
def with_free(count, world):
    with mock.patch("shutil.disk_usage", return_value=shutil.disk_usage("/")._replace(free=count)):
        yield


@contextlib.contextmanager
def with_file_limit(count, world):
    resource.setrlimit(resource.RLIMIT_FSIZE, (count, count))
    yield


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(("limit", "enable"), [(with_free, None), (with_free, True), (with_file_limit, None)])
def test_a_folder_too_small_for_the_last_save_is_found_at_start_up(tmp_path, calm, limit, enable):
    size = sum(path.stat().st_size for path in (calm / "checkpoint" / "step-6").iterdir())
    ran = attempt(tmp_path, functools.partial(limit, int(0.8 * size)), checkpoint__enable=enable)
    assert ran.status == 2 and "weights would be lost" in ran.error and "step:" not in ran.log
    assert not (tmp_path / "checkpoint").exists()
    finish(tmp_path, functools.partial(limit, int(1.1 * size)), checkpoint__enable=enable, steps=1)
