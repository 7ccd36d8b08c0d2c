"""From a spike to its cause, and past it."""

import itertools
import json
import random

import numpy as np
import pytest
import torch

from tests.data.corpora import documents, on_text, save_jsonl
from tests.helpers import case_id, flags, rows
from tests.jobs import SAVING, finish, tensors_at
from tests.parity import tiered
from torchtitan.commands.main import run


def printed(capsys, *words):
    capsys.readouterr()
    assert run(list(map(str, words))) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("shuffle", tiered([True, False], bool))
def test_the_manuals_way_through_a_spike(tmp_path, capsys, shuffle):
    texts, chance = documents(300, words=(10, 20)), random.Random(0)
    texts[149] = "\x1b[2J" + "".join(chr(chance.randrange(33, 127)) for _ in range(130))
    corpus, dump = save_jsonl(tmp_path / "corpus.jsonl", texts), tmp_path / "run"
    job = on_text(data=corpus, steps=85, batch=2, lr=1e-2, data__shuffle=shuffle, data__cache_dir=tmp_path / "cache")
    job |= {"checkpoint__interval": 10, "metrics__layer_stats_freq": 1}
    finish(dump, **job)

    spike, *_ = json.loads(printed(capsys, "report", dump, "--json"))["runs"][0]["spikes"]
    step, page = spike["step"], (dump / "report.html").read_text()
    assert f"<td>{step}</td>" in page and "Update norms" in page and spike["gradient_factor"] > 1

    def shown(step, *more):
        return printed(capsys, "data", "show", "--step", step, *flags(**SAVING | job, dump=dump), *more)

    text, garbage = shown(step), {"file": str(corpus), "record": 150}
    assert f"{corpus}, record 150\n" in text and "\x1b" not in text and f"add {step} to data.skip_steps" in text
    samples = json.loads(shown(step, "--json"))["samples"]
    number = next(number for number, sample in enumerate(samples, 1) if garbage in sample["documents"])
    (spread,) = (
        each for each in json.loads(shown(step, "--json", "--sample", number))["spread"] if each["record"] == 150
    )
    assert step in spread["skip_steps"] and spread["samples"] > 3
    following = next(later for later in itertools.count(step) if later not in spread["skip_steps"])
    expected = json.loads(shown(following, "--json"))["samples"]

    job["data__skip_steps"] = ",".join(map(str, spread["skip_steps"]))
    finish(dump, **job, checkpoint__load_step=(step - 1) // 10 * 10)
    assert json.loads(printed(capsys, "report", dump, "--json"))["runs"][0]["spikes"] == []
    assert rows(dump)[step]["loss"] < spike["loss"] - 0.5
    after = json.loads(shown(step, "--json"))
    assert after["samples"] == expected and after["skip_steps"] == [following]


def test_a_rewind_can_turn_the_spike_rule_on_at_once(tmp_path):
    np.save(tmp_path / "a.npy", np.r_[np.arange(37 * 12 * 12) % 3, np.random.default_rng(0).integers(3, 101, 37 * 24)])
    job = {"dataset": None, "data": tmp_path / "a.npy", "data__shuffle": False, "steps": 13, "lr": 2e-2}
    finish(tmp_path, **job, checkpoint__interval=12)
    assert rows(tmp_path)[13]["skipped_steps"] == 0
    finish(tmp_path, **job, checkpoint__load_step=12, training__loss_spike_sigma=3, training__loss_spike_window=5)
    assert rows(tmp_path)[13]["skipped_steps"] == 1


MEASURED = {"metrics__layer_stats_freq": 2, "checkpoint__interval": 1, "steps": 3, "training__max_norm": 0}


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("measured"), **MEASURED)
    return dump


def layer_stats(row):
    return {name: value for name, value in row.items() if "/" in name and name.endswith("_norm")}


def test_the_layers_norms_are_those_of_the_checkpoints(measured):
    logged, before, after = rows(measured), tensors_at(measured, 1), tensors_at(measured, 2)
    assert not layer_stats(logged[1]) and not layer_stats(logged[3]) and len(layer_stats(logged[2])) == 12
    parts = {"layers/0": "layers.0.", "layers/1": "layers.1.", "embedding": "tok_", "output": ("norm.", "output.")}
    for part, prefix in parts.items():
        old, new = (torch.cat([t[n].flatten() for n in after if n.startswith(prefix)]) for t in (before, after))
        assert logged[2][f"{part}/weight_norm"] == pytest.approx(new.double().norm().item(), rel=1e-6)
        assert logged[2][f"{part}/update_norm"] == pytest.approx((new - old).double().norm().item(), rel=1e-6)
    whole = np.linalg.norm([logged[2][f"{part}/grad_norm"] for part in parts])
    assert whole == pytest.approx(logged[2]["grad_norm"], rel=1e-6)


LAYOUTS = [{"in_backward": True}, {"shard": 3}, {"replicate": 2, "tp": 2}, {"pp": 2, "cp": 2}]


@pytest.mark.parametrize("layout", tiered(LAYOUTS, lambda layout: "in_backward" in layout), ids=case_id)
def test_the_layers_norms_are_the_same_on_any_layout(measured, tmp_path, layout):
    finish(tmp_path, **MEASURED, **layout)
    assert layer_stats(rows(tmp_path)[2]) == pytest.approx(layer_stats(rows(measured)[2]), rel=1e-4)
