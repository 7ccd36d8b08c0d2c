"""The job that a replay makes of a run's settings."""

import pytest

from tests.helpers import ROOT, flags
from torchtitan.checkpoint.state import State
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.replay_config import UserSettings, replay_config

FILES = sorted(file for file in (ROOT / "train_configs").glob("*b.toml") if not file.stem.startswith("recipe"))


def refitted(words, before, ranks, *given, run=ROOT / "run", device="cuda"):
    ran = check_recipe(load_config(words, before, "cuda"), before, 1000, read_checkpoint=False)
    state = State(ran.shape.sizes(), settings=ran.settings_on("cuda"))
    config = replay_config("step-1", state, state.settings, UserSettings.of(given, ranks), ranks, device, run)
    return ran, check_recipe(config, ranks, read_checkpoint=False)


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_a_shipped_job_on_512_ranks_fits_8_and_1(file):
    for ranks in (8, 1):
        ran, replayed = refitted([f"--job.config_file={file}", "--training.global_batch_size=4096"], 512, ranks)
        assert replayed.shape == ran.shape and replayed.batch.global_size == 4096
        assert replayed.config.training.steps == ran.config.training.steps
        assert replayed.layout.tp == min(ranks, ran.layout.tp)


@pytest.mark.parametrize(
    ("ranks", "given", "layout"),
    [
        (16, {}, "pp 2 x dp_replicate 2 x dp_shard 2 x tp 2, with ep 4"),
        (6, {}, "dp_shard 3 x tp 2, with ep 2"),
        (3, {}, "dp_shard 3"),
        (4, {"pp": 2}, "pp 2 x tp 2, with ep 2"),
        (4, {"replicate": 2, "tp": 1}, "dp_replicate 2 x dp_shard 2, with ep 2"),
    ],
)
def test_the_degrees_are_kept_where_they_fit_and_flags_win(ranks, given, layout):
    words = flags(pp=2, replicate=2, shard=2, tp=2, ep=4, experts=4, cuts="layers.1", job__device=None)
    assert str(refitted(words, 16, ranks, *flags({}, **given), device="cpu")[1].layout) == layout


def test_no_cache_lies_in_the_run(tmp_path):
    inside, outside = flags(data__cache_dir=tmp_path / "run" / "cache"), flags(data__cache_dir=tmp_path / "cache")
    assert refitted(inside, 1, 1, run=tmp_path / "run")[1].config.data.cache_dir is None
    assert refitted(outside, 1, 1, run=tmp_path / "run")[1].config.data.cache_dir == str(tmp_path / "cache")
    with pytest.raises(InputError, match="lies in the run"):
        refitted(outside, 1, 1, inside[-1], run=tmp_path / "run")
