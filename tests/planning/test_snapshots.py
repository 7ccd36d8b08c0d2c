"""The formula for the snapshots' memory, against what the ranks of real jobs would save."""

import sys

import pytest

from tests.helpers import ROOT, case_id, flags, run, tiny
from torchtitan.launch.ranks import run_ranks
from torchtitan.planning.snapshots import node_bytes, rank_bytes
from torchtitan.recipe.resolve import check_recipe
from torchtitan.training.job import build_job
from torchtitan.training.saving import _whole

MUON, AVERAGED = {"optimizer__name": "Muon"}, {"training__ema_decay": 0.9}
OPEN = {"model__vocab_size": None}
LATENT = {"model__name": "deepseek_v3", "model__n_kv_heads": None, "model__head_dim": None}
GPT2 = {"model__name": "gpt2", "plugins": ROOT / "examples" / "gpt2.py", "model__n_kv_heads": None, "model__dim": 48}
CASES = [
    {"shard": 4},
    {"replicate": 2, "cp": 2} | AVERAGED,
    {"shard": 2, "tp": 2, "split_mlp": "0,2", "split_attention": "1", "model__attention_bias": True} | MUON,
    {"pp": 2, "replicate": 2, "tied": True, "cuts": "layers.0.feed_forward"},
    {"pp": 2, "tp": 2, "schedule": "ZBVZeroBubble", "model__name": "olmo2"} | OPEN,
    {"shard": 4, "experts": 3, "model__moe__n_shared_experts": 1},
    {"shard": 2, "tp": 2, "experts": 3} | MUON,
    {"shard": 2, "tp": 2, "ep": 2, "experts": 6} | MUON | AVERAGED,
    {"replicate": 2, "tp": 2, "ep": 2} | LATENT,
    {"pp": 2, "tp": 2} | GPT2 | MUON,
]


def saved_bytes(world):
    jobs = (build_job(tiny(**case), world, initialise=False) for case in CASES)
    return [sum(part.values.nbytes for part in _whole(job).values()) for job in jobs]


@pytest.fixture(scope="module")
def measured():
    """For each case, the bytes of each rank."""
    return list(zip(*run_ranks(4, "cpu", saved_bytes), strict=True))


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_the_formula_gives_the_bytes_of_each_rank_and_of_the_worst_node(case, measured):
    recipe, (a, b, c, d) = check_recipe(tiny(**case), 4), measured[CASES.index(case)]
    assert rank_bytes(recipe) == [a, b, c, d]
    assert node_bytes(recipe, 4) == node_bytes(recipe, 2) == 2 * (a + b + c + d)
    assert node_bytes(recipe, 1) == 2 * max(d + a, a + b, b + c, c + d)


def test_a_launcher_can_ask_without_torch():
    script = """if True:
        import sys
        from torchtitan.config.loading import load_config
        from torchtitan.planning.snapshots import node_bytes
        from torchtitan.recipe.resolve import check_recipe
        print(node_bytes(check_recipe(load_config(sys.argv[1:]), 4), 2) > 0, "torch" in sys.modules)"""
    result = run([sys.executable, "-c", script, *flags(pp=2, experts=4, **MUON, **OPEN)])
    assert result.stdout == "True False\n", result.stderr
