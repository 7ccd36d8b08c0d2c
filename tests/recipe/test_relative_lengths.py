"""`training.tokens_per_parameter` and `lr_scheduler.warmup_ratio`."""

import pytest

from tests.helpers import curve, flags, tiny
from tests.observe.records import SAVES, launch, run_info
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe

RELATIVE = {"steps": None, "training__tokens_per_parameter": 20, "lr_scheduler__warmup_ratio": 0.1}
PHASE = "[{start_step = 9, global_batch_size = 24}]"


@pytest.mark.parametrize("case", [{}, {"layers": 1}, {"tied": True}, {"experts": 4}, {"phases": PHASE}], ids=str)
def test_the_budget_and_the_warm_up_follow_all_of_the_parameters(case):
    recipe = check_recipe(tiny(**RELATIVE, **case), 1)
    parameters, steps = (
        sum(each.numel for each in recipe.description.unique_params.values()),
        recipe.config.training.steps,
    )
    assert recipe.timeline.tokens_after(steps - 1) < 20 * parameters <= recipe.timeline.tokens_after(steps)
    assert recipe.config.lr_scheduler.warmup_steps == -(-steps // 10)


def test_the_budget_is_counted_again_once_the_tokenizer_is_known():
    first = check_recipe(tiny(**RELATIVE, model__vocab_size=None), 1)
    second = check_recipe(first.config, 1, tokenizer_size=50_000)
    assert second.config.training.steps == -(-20 * second.cost.parameters // (12 * 36)) > first.config.training.steps


def test_a_stronger_layer_replaces_the_length_and_one_layer_gives_only_one(tmp_path):
    (tmp_path / "job.toml").write_text(to_toml(check_recipe(tiny(**RELATIVE), 1).config))
    file = f"--job.config_file={tmp_path / 'job.toml'}"
    assert check_recipe(load_config([file, "--model.n_layers=1"]), 1).config.training.steps < 2000
    config = check_recipe(load_config([file, "--training.steps=50"]), 1).config
    assert (config.training.steps, config.lr_scheduler.warmup_steps) == (50, 5)
    for other in ("steps", "training__total_tokens", "lr_scheduler__warmup_steps"):
        with pytest.raises(InputError, match="both give one length"):
            tiny(**RELATIVE | {other: 5})


def test_a_job_follows_the_schedule_of_those_steps_across_a_resume(tmp_path, capsys):
    common = {**SAVES, "lr_scheduler__total_steps": None, "checkpoint__last_save_model_only": True}
    relative = common | RELATIVE | {"training__tokens_per_parameter": 0.004, "lr_scheduler__warmup_ratio": 0.3}
    launch(tmp_path / "relative", **relative, training__stop_at_step=2)
    launch(tmp_path / "relative", **relative)
    assert 4 * 16 < 0.004 * run_info(tmp_path / "relative")["parameters"] <= 5 * 16
    launch(tmp_path / "plain", **common, steps=5, lr_scheduler__warmup_steps=2)
    assert curve(tmp_path / "relative") == curve(tmp_path / "plain")
    before = (tmp_path / "relative" / "metrics.jsonl").read_text()
    launch(tmp_path / "relative", **relative)  # its last save has no optimizer, and needs none
    assert (tmp_path / "relative" / "metrics.jsonl").read_text() == before


@pytest.mark.slow
def test_a_run_is_replayed(tmp_path, capsys):
    changes = RELATIVE | {"training__tokens_per_parameter": 0.004, "lr_scheduler__total_steps": None}
    launch(tmp_path, **SAVES, **changes)
    assert run(["replay", f"--checkpoint={tmp_path / 'checkpoint' / 'step-2'}", "--steps=3"]) == 0, capsys.readouterr()


@pytest.mark.parametrize(
    "words",
    [
        ["config", "show"],
        ["plan", "--ranks=2", "--device=H100"],
        pytest.param(["verify", "--ranks=2"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_other_commands_take_the_keys(words, capsys):
    assert run([*words, *flags(**RELATIVE, layers=1)]) == 0, capsys.readouterr()
