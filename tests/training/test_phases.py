"""A staged run: one curve and exact counts of tokens, on any layout and across resumes."""

import json
import shutil

import numpy as np
import pytest

from tests.data.corpora import Reader, sources
from tests.helpers import case_id, curve, flags, rows, tiny
from tests.jobs import SAVING, finish, refusal
from tests.parity import Table, tiered
from torchtitan.commands.main import run
from torchtitan.recipe.resolve import check_recipe

PHASES = (
    "[{start_step = 3, global_batch_size = 24, lr_scale = 1.5, weights = {b = 3}},"
    "{start_tokens = 2500, global_batch_size = 12, local_batch_size = 6, seq_len = 72, weights = {a = 0, c = 1}}]"
)
RESHAPING = "[{start_step = 2, global_batch_size = 24, local_batch_size = 4}, {start_step = 3, seq_len = 72}]"
FIGURES = ("step", "loss", "grad_norm", "lr", "tokens", "z_loss", *(f"data/{name}/tokens" for name in "abc"))


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("corpora"), np.random.default_rng(0)
    for index, name in enumerate("abc"):
        np.save(folder / f"{name}.npy", chance.integers(30 * index, 30 * index + 30, 20_000))
    return {name: {"path": folder / f"{name}.npy", "name": name} for name in "abc"}


@pytest.fixture(scope="module")
def staged(corpora):
    mixture = sources(corpora["a"], corpora["b"], corpora["c"] | {"weight": 0})
    budgets = {"steps": None, "training__total_tokens": 4000, "lr_scheduler__warmup_tokens": 500}
    saving = {"checkpoint__interval": 1, "metrics__log_freq": 1, "training__z_loss_weight": 0.01}
    return {"dataset": None, "data__sources": mixture, "phases": PHASES, **budgets, **saving}


@pytest.fixture(scope="module")
def whole(staged, tmp_path_factory):
    finish(dump := tmp_path_factory.mktemp("whole"), **staged)
    return dump


def test_each_phase_has_its_tokens_sources_and_learning_rate(whole):
    assert curve(whole, "tokens", *FIGURES[-3:]) == [
        [432, 216, 216, 0],
        [864, 432, 432, 0],
        [1728, 648, 1080, 0],
        [2592, 864, 1728, 0],
        [3456, 864, 2376, 216],
        [4320, 864, 3024, 432],
    ]
    schedule = np.array([1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25]) * [1, 1, 1.5, 1.5, 1.5, 1.5]
    np.testing.assert_allclose(np.ravel(curve(whole, "lr")), 3e-3 * schedule)


RESUMES = [
    (3, {}),
    (4, {"pp": 2}),
    (0, {"shard": 2, "pp": 2, "schedule": "GPipe"}),
    (1, {"shard": 3}),
    (2, {"tp": 2, "cp": 2}),
    (5, {"replicate": 2}),
]


@pytest.mark.parametrize("resume", tiered(RESUMES, lambda resume: not resume[1]), ids=str)
def test_a_resume_on_another_layout_lands_in_the_right_phase(staged, whole, tmp_path, resume):
    step, layout = resume
    if step:
        shutil.copytree(whole / "checkpoint" / f"step-{step}", tmp_path / "checkpoint" / f"step-{step}")
    log = finish(tmp_path, **staged, **layout)
    assert "have changed" not in log and "has changed" not in log and "other samples. It" not in log
    found, expected = curve(tmp_path, *FIGURES), curve(whole, *FIGURES)[step:]
    np.testing.assert_allclose(found, expected, rtol=2e-5 if layout else 0)


LAYOUTS = [
    {"phases": RESHAPING, "training__z_loss_weight": 0.3, **layout}
    for layout in [
        {},
        {"tp": 2},
        {"pp": 2, "tied": True},
        {"tp": 2, "whole_logits": True},
        {"cp": 2, "rotate": "alltoall"},
        {"shard": 2, "parallelism__fsdp_keep_unsharded": "weights_and_gradients"},
        {"pp": 2, "schedule": "ZBVZeroBubble", "recompute": "none"},
        {"pp": 2, "compile__enable": True, "compile__backend": "aot_eager"},
        {"pp": 2, "shard": 2, "schedule": "Interleaved1F1B"},
        {"shard": 2, "ep": 2, "experts": 4},
    ]
]
TABLE = Table(LAYOUTS)


@pytest.mark.parametrize("case", tiered(LAYOUTS, lambda case: len(case) == 2), ids=lambda case: case_id(case)[90:])
def test_phases_and_the_z_loss_match_one_process(case):
    TABLE.assert_matches(case)


def show(capsys, step, **case):
    assert run(["data", "show", "--step", str(step), "--json", *flags(**SAVING | case)]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("skipped", ["", "2,4"])
def test_data_show_gives_the_samples_that_training_reads(staged, tmp_path, capsys, skipped):
    case = staged | {"data__skip_steps": skipped, "model__vocab_size": 101}
    reader = Reader(**case)
    for step, size in enumerate([12, 12, 24, 24, 12, 12], 1):
        reader.size = size
        shown = show(capsys, step, dump=tmp_path, **case)["samples"]
        assert [sample["token_ids"] for sample in shown] == reader.windows().tokens.tolist()
        for sample in shown:
            assert sample["source"] == "abc"[sample["token_ids"][0] // 30]
            assert sample["documents"][0]["file"].endswith(f"{sample['source']}.npy")


def test_data_show_takes_a_drawn_seed_from_the_run(tmp_path, capsys):
    assert run(["data", "show", "--step=1", *flags(seed=None, dump=tmp_path)]) == 2
    assert "debug.seed" in capsys.readouterr().err
    finish(tmp_path, seed=None, steps=2)
    seed = json.loads((tmp_path / "checkpoint" / "step-2" / "state.json").read_text())["settings"]["debug.seed"]
    for step in (1, 3):
        for saving in (True, False):
            found = show(capsys, step, seed=None, dump=tmp_path, checkpoint__enable=saving)
            assert found == show(capsys, step, seed=seed, dump=tmp_path / "none")


@pytest.mark.parametrize("version", [1, 2])
def test_a_source_added_in_front_leaves_the_others_where_they_were(corpora, version):
    def reader(*names):
        return Reader(data__sources=sources(*(corpora[name] for name in names)), batch=6, seq_len=9)

    def of(steps, name):
        return [row for row in steps.reshape(-1, 10).tolist() if "abc"[row[0] // 30] == name]

    before, grown = reader("a", "b"), reader("c", "a", "b")
    before.steps(3)
    state = before.state()
    if version == 1:
        kept = [{key: saved[key] for key in ("quota", "drawn", "taken", "tokens")} for saved in state["sources"]]
        state = {"format_version": 1, "window": 10, "order": state["order"], "sources": kept}
    grown.mixture.restore(state, 3, before.mixture.fingerprint)
    first, again = grown.steps(1), reader("c", "a", "b")
    again.mixture.restore(grown.state())
    found, expected = np.concatenate([first, again.steps(2)]), before.steps(2)
    assert of(found, "a") == of(expected, "a") and of(found, "b") == of(expected, "b") and len(of(found, "c")) == 6


def test_a_run_takes_a_new_source_and_names_only_what_changed(corpora, tmp_path):
    common = {"dataset": None, "metrics__log_freq": 1, "lr_scheduler__total_steps": 4}
    finish(tmp_path, data__sources=sources(corpora["a"], corpora["b"]), steps=2, **common)
    grown = {"data__sources": sources(*reversed(corpora.values())), "steps": 3, "model__rope_theta": 500000, **common}
    log = finish(tmp_path, checkpoint__accept_changes="dataset", **grown)
    assert [rows(tmp_path)[3][name] for name in FIGURES[-3:]] == [576, 576, 144]
    assert f"data.sources['c'].path = '{corpora['c']['path']}', was None" in log and "c is new to this run" in log
    assert "rope_theta" not in log and "sources['a']" not in log and "schedule has changed" not in log


def test_a_resume_says_that_its_schedule_moved_and_refuses_a_budget_that_slipped(tmp_path):
    finish(tmp_path, steps=2, lr_scheduler__warmup_steps=0)
    slipped = {"steps": None, "training__total_tokens": 2000, "batch": 24}
    assert "a phase with start_step = 3" in refusal(tmp_path, **slipped)
    log = finish(tmp_path, steps=3, lr_scheduler__warmup_steps=0, data__skip_steps="2-3")
    assert "note: 2 in data.skip_steps: no effect" in log
    assert "step 2 ran at a learning rate of 0.0015, where this job has 0.002" in log


def test_the_checks_before_a_resume_take_the_checkpoints_batch(tmp_path):
    phases = "[{start_step = 2, lr_scale = 2}, {start_tokens = 800, lr_scale = 3}]"
    finish(tmp_path, steps=1, batch=None, phases=phases)
    resumed = tiny(**SAVING, dump=tmp_path, batch=None, phases=phases)
    assert [plan.first_step for plan in check_recipe(resumed, 2).timeline.phases] == [1, 2, 3]
