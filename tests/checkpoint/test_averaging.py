import json
import shutil

import pytest
import torch

from tests.helpers import case_id, curve, flags, rows
from tests.jobs import assert_close, assert_identical, finish, tensors_at
from tests.parity import tiered
from torchtitan.commands.main import run

PLAIN = {"checkpoint__interval": 1, "steps": 4, "metrics__log_freq": 1}
HELD_OUT = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}
AVERAGING = PLAIN | HELD_OUT | {"training__ema_decay": 0.5, "training__ema_start_step": 2, "validation__freq": 1}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("whole"), **AVERAGING)
    return dump


def weights(dump, step):
    return {
        name: value for name, value in tensors_at(dump, step).items() if not name.startswith(("optimizer.", "ema."))
    }


def average(into, *words):
    assert run(["checkpoint", "average", *map(str, words), "--output", str(into / "checkpoint" / "step-0")]) == 0
    return tensors_at(into, 0)


def steps(dump, *numbers):
    return [dump / "checkpoint" / f"step-{number}" for number in numbers]


def test_the_mean_is_weighted_and_the_running_average_is_such_a_mean(whole, tmp_path):
    a, b, c = (weights(whole, step) for step in (2, 3, 4))
    expected = {name: (a[name] + 2 * b[name] + 4 * c[name]) / 7 for name in a}
    assert_close(average(tmp_path / "mean", *steps(whole, 2, 3, 4), "--weights", "1,2,4"), expected, 1e-6)
    assert_close(average(tmp_path / "ema", *steps(whole, 4), "--ema"), expected, 1e-6)
    assert_identical(average(tmp_path / "same", *steps(whole, 4, 4, 4)), c)


def test_an_average_is_scored_as_validation_did_and_can_be_exported_and_trained_on(whole, tmp_path, capsys):
    average(tmp_path, *steps(whole, 4), "--ema")
    (folder,), logged = steps(tmp_path, 0), rows(whole)
    capsys.readouterr()
    assert run(["eval", "--checkpoint", str(folder), "--json", *flags(**HELD_OUT, layers=2)]) == 0
    loss = json.loads(capsys.readouterr().out.splitlines()[-1])["loss"]
    assert loss == pytest.approx(logged[4]["val_ema_loss"], rel=1e-6) and abs(loss - logged[4]["val_loss"]) > 1e-4
    assert "val_ema_loss" not in logged[1]
    assert run(["checkpoint", "export", str(folder), str(tmp_path / "hf")]) == 0
    finish(tmp_path / "more", checkpoint__initial_load_path=folder, steps=1, lr=0)
    assert_identical(weights(tmp_path / "more", 1), tensors_at(tmp_path, 0))


def test_keeping_and_scoring_the_running_average_leaves_the_curve_alone(whole, tmp_path):
    finish(tmp_path, **PLAIN)
    assert curve(tmp_path) == curve(whole)


LAYOUTS = [{}, {"shard": 3}, {"replicate": 2, "tp": 2}, {"pp": 2, "shard": 2, "checkpoint__async_mode": "async"}]


@pytest.mark.parametrize("layout", tiered(LAYOUTS, lambda layout: not layout), ids=case_id)
def test_the_running_average_resumes_on_any_layout_whose_checkpoints_average_together(whole, tmp_path, layout):
    shutil.copytree(*steps(whole, 3), *steps(tmp_path, 3))
    finish(tmp_path, **AVERAGING, **layout)
    assert rows(tmp_path)[4]["val_ema_loss"] == pytest.approx(rows(whole)[4]["val_ema_loss"], rel=1e-5 if layout else 0)
    mixed = average(tmp_path / "mixed", *steps(whole, 4), *steps(tmp_path, 4), "--ema")
    assert_close(mixed, average(tmp_path / "own", *steps(whole, 4), "--ema"), 1e-4 if layout else 0)


def test_a_skipped_step_does_not_enter_the_running_average():
    from torchtitan.training.ema import WeightEMA

    weight = torch.zeros(1)
    mean = WeightEMA({"w": weight}, 1.0, 1, weight.device)
    for step, (value, skipped) in enumerate([(9, True), (1, False), (1, True), (4, False)], 1):
        weight.fill_(value)
        mean.update(step, torch.tensor(skipped))
    assert mean.values["w"].item() == 2.5


def test_what_cannot_be_averaged_is_refused_and_nothing_is_written(whole, tmp_path, capsys):
    finish(tmp_path / "wider", steps=1, model__ffn_hidden_dim=24)
    finish(tmp_path / "eps", steps=1, model__n_heads=6, model__n_kv_heads=3, model__head_dim=8)
    first = steps(whole, 1)
    for words, message in [
        ([*first, *steps(tmp_path / "wider", 1)], "layers.0.feed_forward.w1.weight is [48, 40]"),
        ([*first, *steps(tmp_path / "eps", 1)], "model.n_heads is 12"),
        ([*first, "--ema"], "no running average"),
        ([*first, "--weights", "1,2"], "one number for each"),
        *(([*first, f"--weights={bad}"], "none negative") for bad in ("0", "-1", "nan", "inf")),
        ([*first, tmp_path / "absent"], "absent"),
    ]:
        assert run(["checkpoint", "average", *map(str, words), "--output", str(tmp_path / "out")]) == 2
        assert message in capsys.readouterr().err and not (tmp_path / "out").exists()
    assert run(["checkpoint", "average", str(*first), "--output", str(whole)]) == 2
    assert run(["checkpoint", "average", str(*first), "--output", str(*steps(whole, 5))]) == 2
    assert "would start over" in capsys.readouterr().err
