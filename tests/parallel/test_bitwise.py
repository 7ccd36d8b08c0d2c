"""`training.bitwise` gives every layout the bits of the smallest one with the same TP and CP degrees."""

import contextlib
import functools
import math
import random
from unittest import mock

import numpy as np
import pytest
import torch

from tests.chats import conversations, save_chats, save_tokenizer
from tests.data.corpora import on_text
from tests.helpers import ROOT, case_id, ranks_of, tiny
from tests.parallel.bits import BITWISE, bits_of, differing
from tests.parity import SELECTED, Table
from torchtitan.config.keys import replace
from torchtitan.errors import InputError
from torchtitan.kernels import exact_sums
from torchtitan.models.families import _BUILT_IN
from torchtitan.recipe.resolve import check_recipe

FAMILIES = [family.name for family in _BUILT_IN]
SPARSE = {"experts": 6, "model__moe__top_k": 2, "model__moe__hidden_dim": 24, "model__moe__z_loss_weight": 1e-3}
LATENT = {"model__n_kv_heads": 12, "model__head_dim": 8, "model__qk_rope_head_dim": 4, "model__v_head_dim": 6}
LATENT |= {"model__kv_lora_rank": 12, "model__moe__n_groups": 3, "model__moe__top_groups": 2}
OF_FAMILY = {
    "mistral": {"model__sliding_window": 5},
    "gemma3": {"model__sliding_window": 5, "model__sliding_window_layers": "0,2", "model__logit_softcap": 3},
    "llama2": {"model__norm_type": "layernorm"},
    "mixtral": SPARSE,
    "olmoe": SPARSE | {"model__moe__aux_loss_scope": "global"},
    "deepseek_v3": SPARSE | LATENT | {"model__moe__first_dense_layers": 1},
    "olmo3": {"model__sliding_window": 5},
    "gpt_oss": SPARSE | {"model__sliding_window": 5},
    "qwen3_5": {"model__rope_fraction": 0.5},
    "qwen3_next": SPARSE | {"model__rope_fraction": 0.5},
    "glm4_moe": SPARSE,
}
SCHEDULES = ("GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV")
VALIDATED = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}
BY_OP = {"recompute": "selective", "selective": "op"}
RICH = {"precision": "bfloat16", "optimizer__name": "Muon", "tied": True, "dropout": 0.1, **SPARSE, **VALIDATED}
RICH |= {"training__z_loss_weight": 1e-3, "training__ema_decay": 0.9}


def draw_pair(index):
    """Returns a recipe, which is also its reference's layout, and the keys of another layout."""
    chance, ranks = random.Random(f"pair {index}"), 1 + index % 7

    def maybe(keys, share=0.5):
        return keys if chance.random() < share else {}

    def factor_of(number, among):
        return chance.choice([each for each in among if number % each == 0])

    family, size = FAMILIES[index % len(FAMILIES)], chance.choice([1, 2])
    recipe = {"model__name": family, **OF_FAMILY.get(family, {}), "layers": 4, "steps": 2, "seed": index}
    recipe |= {"training__bitwise_microbatch_size": size, "batch": size * chance.choice([7, 8])}
    recipe |= {"precision": chance.choice(["float32", "bfloat16"]), "tied": chance.random() < 0.5}
    recipe |= maybe({"optimizer__name": "Muon"}) | maybe({"dropout": 0.1}) | maybe({"training__z_loss_weight": 1e-3})
    recipe |= maybe(VALIDATED) | maybe({"training__ema_decay": 0.9}, 0.3) | maybe({"conversations": True}, 0.25)
    recipe |= maybe({"phases": f"[{{start_step = 2, seq_len = 72, global_batch_size = {9 * size}}}]"}, 0.3)
    recipe |= maybe(SPARSE, 0.15)
    # The other layout needs some of the ranks for itself, so only 4 or 6 leave room for TP or CP.
    in_turn = {4: [{"tp": 2}, {"cp": 2}, {}], 6: [{"tp": 3}, {"cp": 3}, {"tp": 2}, {"cp": 2}, {}]}.get(ranks, [{}])
    recipe |= in_turn[index // 7 % len(in_turn)]
    fixed = ranks_of(recipe)

    pp = factor_of(ranks // fixed, [1, 2, 2, 3])
    replicate = factor_of(ranks // fixed // pp, [1, 1, 2, 3, 5])
    shard = ranks // fixed // pp // replicate
    layout = {"pp": pp, "replicate": replicate, "shard": shard, "local": size * chance.randint(1, 4)}
    if pp > 1:
        layout["schedule"] = chance.choice(SCHEDULES if pp == 2 else SCHEDULES[:2])
    if "experts" in recipe:
        layout["ep"] = factor_of(math.gcd(shard * fixed, 6), [2, 3, 6] if math.gcd(shard * fixed, 6) > 1 else [1])
    layout |= chance.choice([{}, {"recompute": "full"}, BY_OP]) | {"threads": chance.choice([1, 2, 3])}
    layout |= maybe({"training__enable_cpu_offload": True}, 0.2)
    layout |= maybe({"parallelism__fsdp_keep_unsharded": chance.choice(["weights", "weights_and_gradients"])}, 0.4)
    return recipe, layout


PAIRS = [draw_pair(index) for index in range(40)]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    path = save_chats(folder / "chats.jsonl", conversations(300, words=(1, 2), turns=(1, 1)))
    keys = {"model__tokenizer_path": save_tokenizer(folder / "tokenizer"), "data__chat_template": "chatml"}
    return on_text(data=path, seq_len=144, data__max_lost_fraction=1, **keys)


@pytest.fixture(scope="module")
def outcome_of(chats):
    """Runs a pair in the launches of the other selected pairs with as many ranks."""

    @functools.cache
    def run(ranks):
        chosen = [pair for pair in PAIRS if id(pair) in SELECTED and ranks_of(pair[0] | pair[1]) == ranks]
        cases = []
        for recipe, layout in chosen:
            recipe = dict(recipe)
            recipe |= chats if recipe.pop("conversations", False) else {}
            cases += [recipe, recipe | layout]
        bits = bits_of(*cases)
        return {id(pair): (bits[2 * place], bits[2 * place + 1]) for place, pair in enumerate(chosen)}

    return lambda pair: run(ranks_of(pair[0] | pair[1]))[id(pair)]


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: f"{pair[0]['seed']}-{case_id(pair[1])}")
def test_a_random_layout_gives_the_bits_of_its_reference(pair, outcome_of):
    reference, found = outcome_of(pair)
    assert reference[2, "skipped"] == 0 and reference[2, "grad_norm"] > 0
    assert not differing(found, reference)


def test_the_random_pairs_cover_what_is_promised():
    recipes, layouts = zip(*PAIRS, strict=True)
    assert {ranks_of(recipe | layout) for recipe, layout in PAIRS} == set(range(1, 8))
    assert {recipe["model__name"] for recipe in recipes} == set(FAMILIES)
    for key in ("optimizer__name", "tied", "dropout", "phases", "conversations", "validation__enable"):
        assert 4 <= sum(bool(recipe.get(key)) for recipe in recipes) <= 36, key
    for key, among in {"tp": recipes, "cp": recipes, "ep": layouts, "pp": layouts, "replicate": layouts}.items():
        assert {2, 3} <= {each.get(key) for each in among}, key


def test_two_ranks_give_the_bits_of_one():
    reference, *others = bits_of(RICH, RICH | {"shard": 2, "ep": 2, **BY_OP}, RICH | {"pp": 2, "recompute": "full"})
    assert reference[3, "skipped"] == 0 and ("held-out", "loss") in reference
    assert [differing(found, reference) for found in others] == [[], []]


@pytest.mark.slow
def test_every_schedule_gives_the_bits_of_one_rank():
    recipe = RICH | {"layers": 4, "batch": 7, "steps": 2}
    layouts = [{"pp": 2, "schedule": schedule} for schedule in SCHEDULES]
    layouts += [{"pp": 2, "cuts": "layers.1.feed_forward"}, {"pp": 2, "replicate": 2, "shard": 2, "local": 2}]
    reference, *others = bits_of(recipe, *(recipe | layout for layout in layouts))
    assert [layout for layout, found in zip(layouts, others, strict=True) if differing(found, reference)] == []


def without_the_grid(job):
    return mock.patch.object(job.model.grid, "_round", lambda gradient, limit, dtype: gradient.to(dtype))


def test_the_float64_sums_differ_without_the_grid():
    case = {"batch": 12, "steps": 1}
    reference, found = bits_of(case, case | {"shard": 2}, tamper=with_spread_terms)
    assert not differing(found, reference)
    reference, found = bits_of(case, case | {"shard": 2}, tamper=with_spread_terms_and_no_grid)
    assert any(str(name).startswith("sum") for name in differing(found, reference))


@contextlib.contextmanager
def with_spread_terms(job):
    """Makes the model confident, so that the terms of one sum differ in size as those of a trained model do."""
    with torch.no_grad():
        job.model.weights["norm.weight"].mul_(40)
    yield


@contextlib.contextmanager
def with_spread_terms_and_no_grid(job):
    with with_spread_terms(job), without_the_grid(job):
        yield


def with_a_small_range(job):
    return mock.patch.object(exact_sums, "_GRADIENT_RANGE", 2.0**-6)


def test_a_gradient_beyond_the_range_skips_the_step_on_every_layout():
    case = {"steps": 1}
    (start,) = bits_of({"steps": 1, "lr": 0})
    for bits in bits_of(case, case | {"shard": 2}, case | {"pp": 2}, tamper=with_a_small_range):
        assert bits[1, "skipped"] == 1 and np.isfinite(bits[1, "loss"])
        assert not differing(bits, start, ["norm.weight", "output.weight", "layers.0.attention.wq.weight"])


AGAINST_PLAIN = [
    BITWISE | {"tied": True, "training__z_loss_weight": 1e-3} | more for more in ({}, {"tp": 2}, {"pp": 2})
]
TABLE = Table(AGAINST_PLAIN)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("case", AGAINST_PLAIN, ids=case_id)
def test_the_mode_agrees_with_the_plain_path(case):
    TABLE.assert_matches(case)


EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ({"model__converters": "float8", "seq_len": 32}, "model.converters"),
        ({"optimizer__eps": 1e-15}, "optimizer.eps = 1e-15"),
        ({"in_backward": True}, "optimizer.early_step_in_backward"),
        ({"tp": 2, "parallelism__enable_async_tensor_parallel": True, "compile__enable": True}, "enable_async"),
        ({"compile__enable": True, "compile__enable_compiled_autograd": True}, "enable_compiled_autograd"),
        ({"debug__deterministic": True, "debug__deterministic_warn_only": True}, "deterministic_warn_only"),
        ({"plugins": EXAMPLES / "gpt2.py", "model__name": "gpt2"}, "hand-written module of model.name = 'gpt2'"),
        ({"plugins": EXAMPLES / "mamba2.py", "model__name": "mamba2", "model__dim": 64}, "Mamba"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_cannot_keep_the_bits_is_refused_by_name(case, named):
    config = tiny(**BITWISE | case)
    with pytest.raises(InputError, match=f"training.bitwise cannot keep the bits with .*{named}"):
        check_recipe(config, ranks_of(case))
    check_recipe(replace(config, {"training.bitwise": False}), ranks_of(case))
