import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT, flags, tiny
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.errors import InputError
from torchtitan.planning.devices import find_device
from torchtitan.planning.search import Search
from torchtitan.recipe.resolve import check_recipe

TWO = '[{dataset = "synthetic", name = "a.b"}, {dataset = "sample", weight = 0}]'
LAPTOP = f"--job.config_file={ROOT / 'train_configs' / 'debug_recipe.toml'}"


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(1, 40))
def test_a_count_of_tokens_is_rounded_up_to_a_whole_step(start, total, batch):
    phases = f"[{{start_tokens = {start}, global_batch_size = {batch}}}]"
    recipe = check_recipe(tiny(steps=None, training__total_tokens=total, phases=phases), 1)
    timeline, steps = recipe.timeline, recipe.config.training.steps
    assert timeline.tokens_after(steps - 1) < total <= timeline.tokens_after(steps)
    first = timeline.phases[1].first_step
    assert timeline.tokens_after(first - 2) < start <= timeline.tokens_after(first - 1)
    assert timeline.tokens_after(steps) == sum(timeline.at(step).tokens_per_step for step in range(1, steps + 1))


def test_a_flag_in_either_form_replaces_the_files_other_form(tmp_path):
    def budgets(*words):
        config = check_recipe(load_config(words), 1).config
        return config.training.steps, config.lr_scheduler.warmup_steps

    assert budgets("--training.total_tokens=1e4", "--lr_scheduler.warmup_tokens=2049") == (5, 2)
    assert budgets(LAPTOP, "--training.steps=7", "--training.warmup_steps=3") == (7, 3)
    (tmp_path / "again.toml").write_text(to_toml(check_recipe(load_config([LAPTOP]), 1).config))
    assert budgets(f"--job.config_file={tmp_path / 'again.toml'}") == budgets(LAPTOP) == (113, 10)


@pytest.mark.parametrize(
    ("ranks", "changes", "message"),
    [
        (1, {"phases": "[{seq_len = 8}]"}, r"phases\[0\] does not say when"),
        (1, {"phases": "[{start_step = 3}, {start_step = 3}]"}, r"phases\[1\] starts at step 3, but phases\[0\]"),
        (1, {"phases": "[{start_step = 4}, {start_tokens = 500}]"}, "in order"),
        (1, {"phases": "[{start_step = 2, start_tokens = 500}]"}, "means step 3"),
        (1, {"phases": "[{start_step = 2, batch = 8}]"}, "batch"),
        (
            2,
            {"phases": "[{start_step = 99, global_batch_size = 1}]"},
            "step 99: global_batch_size = 1 cannot be shared",
        ),
        (2, {"cp": 2, "phases": "[{start_step = 2, seq_len = 18}]"}, "seq_len = 18 must be a multiple of 4"),
        (3, {"tp": 3, "phases": "[{start_step = 2, seq_len = 16}]"}, "seq_len = 16 must be a multiple of 3"),
        (2, {"pp": 2, "phases": "[{start_step = 2, local_batch_size = 1}]"}, r"phases\[0\].*2 microbatches"),
        (1, {"data__sources": TWO, "phases": "[{start_step = 2, weights = {c = 1}}]"}, "'c', which is not a source"),
        (1, {"data__sources": TWO, "phases": '[{start_step = 2, weights = {"a.b" = 0}}]'}, "weight of 0"),
        (1, {"data__sources": '[{dataset = "sample", weight = 0}]'}, "In data.sources, every source"),
        (1, {"training__total_tokens": 500}, "training.steps = 6 contradicts"),
        (1, {"lr_scheduler__warmup_steps": 1, "lr_scheduler__warmup_tokens": 500}, "warmup_steps = 1 contradicts"),
        *((1, {"data__skip_steps": bad}, "skip_steps") for bad in ("0", "5-3", "x", "0-2", "1-999999")),
    ],
)
def test_a_wrong_timeline_is_refused_before_any_step(ranks, changes, message):
    with pytest.raises(InputError, match=message):
        check_recipe(tiny(**changes), ranks)


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"lr_scheduler__warmup_steps": 200}, "warm-up of 200 steps is longer than the schedule"),
        ({"lr_scheduler__total_steps": 4}, "the 2 steps after it run at its last learning rate, 0."),
        ({"lr_scheduler__decay_ratio": 1}, "asks for 6 steps of decay, but the warm-up leaves 4"),
        ({"phases": "[{start_step = 7}]"}, "phases[0]: no effect"),
        ({"phases": "[{start_step = 1, seq_len = 8}]"}, "training.seq_len: no effect"),
        ({"dataset": None, "data__sources": TWO}, "sample: never trained on"),
        ({"phases": "[{start_step = 2, local_batch_size = 24}]"}, "phases[0].local_batch_size is only a limit"),
        ({"data__download_cache_gb": 1}, "no data is remote"),
        ({"data__skip_steps": "2,8"}, "no effect from 8 on"),
        ({"training__ema_decay": 0.5, "training__ema_start_step": 7}, "ema_decay: no effect"),
        ({"training__ema_start_step": 2}, "ema_decay is unset"),
    ],
)
def test_a_schedule_that_is_not_as_written_gets_a_note(changes, note):
    assert not check_recipe(tiny(data__skip_steps="2,7"), 1).notes()
    assert note in " ".join(check_recipe(tiny(**changes), 1).notes())


def test_config_show_prints_the_timeline_and_a_file_that_reads_back(tmp_path, capsys):
    words = flags(data__sources=TWO, phases='[{start_tokens = 1e3, seq_len = 72, weights = {"a.b" = 1, sample = 3}}]')
    assert run(["config", "show", *words]) == 0
    (tmp_path / "shown.toml").write_text(text := capsys.readouterr().out)
    assert "# Phase 2: steps 4 to 6, up to 3,888 tokens: 12 sequences of 72" in text and "75.0% 'sample'" in text
    assert run(["config", "show", "--json", f"--job.config_file={tmp_path / 'shown.toml'}"]) == 0
    assert [phase["weights"]["sample"] for phase in json.loads(capsys.readouterr().out)["timeline"]] == [0, 3]


def test_plan_offers_only_layouts_that_run_every_phase_and_sizes_the_largest():
    def best(**changes):
        sizes = {"model__dim": 512, "seq_len": 1024, "batch": 8, "local": 8}
        return {
            each.recipe.layout: each for each in Search(tiny(**sizes, **changes), 4, find_device("H100", 4)).best(4)
        }

    plain, staged = best(), best(phases="[{start_step = 6, seq_len = 8192, global_batch_size = 2}]")
    assert {layout.dp for layout in plain} == {1, 2, 4} and {layout.dp for layout in staged} == {1, 2}
    layout = next(layout for layout in staged if layout.pp == 1 and layout.dp == 2)
    assert staged[layout].peak > plain[layout].peak
    tokens = staged[layout].tokens_per_second * staged[layout].seconds_to_finish
    assert tokens == pytest.approx(5 * 8 * 1024 + 2 * 8192)
