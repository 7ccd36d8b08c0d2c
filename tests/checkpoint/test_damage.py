import json
import os
import pickle
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.checkpoint.disturbances import flip
from tests.helpers import curve
from tests.jobs import assert_identical, attempt, finish, refusal, saved, tensors_at
from torchtitan.checkpoint.survey import survey
from torchtitan.commands.main import run
from torchtitan.errors import InputError


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("harm", "file"),
    [(flip, "__0_0.distcp"), (cut, ".metadata"), (os.remove, "state.json"), (os.remove, "manifest.json")],
)
def test_damage_is_found_named_and_survived(done, calm, capsys, harm, file):
    path = done / "checkpoint" / "step-6" / file
    harm(path)
    assert run(["checkpoint", "verify", str(done)]) == 1
    assert str(path) in capsys.readouterr().out

    log = finish(done)
    assert str(path) in log and f"Resuming from {done}/checkpoint/step-4" in log
    assert saved(done) == ["step-2", "step-4", "step-6", "step-6.damaged"]
    assert curve(done) == curve(calm)
    assert_identical(tensors_at(done, 6), tensors_at(calm, 6))
    assert run(["checkpoint", "verify", str(done)]) == 0


def test_each_rank_hears_of_damage_that_another_found(done):
    flip(done / "checkpoint" / "step-6" / "tokenizer.model")
    flip(done / "checkpoint" / "step-4" / "__0_0.distcp")
    assert f"Resuming from {done}/checkpoint/step-2" in finish(done, shard=3)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=200)
@given(st.data(), st.floats(0, 1), st.integers(0, 7))
def test_any_flipped_bit_is_noticed(done, data, position, bit):
    folder = done / "checkpoint" / "step-2"
    path = data.draw(st.sampled_from(sorted(folder.iterdir())))
    flip(path, position, bit)
    try:
        (found,) = survey(str(folder), check=True)
        assert len(found.damage) == 1 and str(path) in found.damage[0]
    finally:
        flip(path, position, bit)


def test_with_no_good_checkpoint_the_job_stops_every_time(done):
    for folder in (done / "checkpoint").iterdir():
        cut(folder / "__0_0.distcp")
    for name in (".metadata", "manifest.json"):
        (done / "checkpoint" / "step-6" / name).unlink()
    for _ in range(2):
        ran = attempt(done, steps=7)
        assert ran.status == 1 and "no good checkpoint" in ran.error and "step-2/__0_0.distcp" in ran.error
        assert "step-6/manifest.json is missing" in ran.error
    assert saved(done) == ["step-2", "step-4", "step-6"]


def test_a_newer_format_is_refused_and_left_alone(done):
    path = done / "checkpoint" / "step-6" / "manifest.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), "format_version": 5}))
    assert "format version 5" in refusal(done, steps=7)
    assert saved(done) == ["step-2", "step-4", "step-6"]
    with pytest.raises(InputError, match="Upgrade"):
        survey(str(done), check=False)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_runs_no_code(calm, tmp_path):
    folder = shutil.copytree(
        calm / "checkpoint" / "step-2", tmp_path / "foreign", ignore=lambda *_: ["manifest.json", "state.json"]
    )
    (folder / ".metadata").write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    assert "loading runs no code" in refusal(tmp_path / "job", checkpoint__initial_load_path=folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(("inside", "steps"), [("", [2, 4, 6]), ("checkpoint", [2, 4, 6]), ("checkpoint/step-4", [4])])
def test_list_and_verify_take_three_kinds_of_folder(calm, capsys, inside, steps):
    for action in ("list", "verify"):
        assert run(["checkpoint", action, str(calm / inside), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)["checkpoints"]
        assert [(each["step"], each["kind"], each["verified"]) for each in found] == [
            (step, "whole", action == "verify") for step in steps
        ]


def test_a_folder_with_no_checkpoint_is_wrong_input(tmp_path, capsys):
    assert run(["checkpoint", "verify", str(tmp_path)]) == 2
    assert "is not a checkpoint" in capsys.readouterr().err
