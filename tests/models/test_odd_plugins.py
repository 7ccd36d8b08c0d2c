"""A plugin's module gives the result of one process, or is refused by name before it trains."""

import runpy

import pytest
import torch

from tests.helpers import ROOT, case_id, curve, ranks_of, tiny
from tests.jobs import assert_identical, finish, refusal, tensors_at
from torchtitan import InputError
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import allocate, build_module
from torchtitan.models.families import describe
from torchtitan.parallel.module_checks import (
    check_blank_sequences,
    check_module,
    check_parameters_are_used,
    suits_the_cache,
)
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import one_process

PLUGIN, CPU = ROOT / "tests" / "models" / "odd_module.py", torch.device("cpu")
MASKED, HALVES = {"data__document_masking": True}, {"pp": 2, "cuts": "layers.1.feed_forward"}


@pytest.fixture(autouse=True)
def frozen_names():
    import examples.gpt2  # noqa: F401

    runpy.run_path(str(ROOT / "examples" / "gpt2.py"))
    return runpy.run_path(str(PLUGIN))["FROZEN"]


def odd(oddity, **case):
    return {
        "plugins": PLUGIN,
        "model__name": "odd",
        "model__oddity": oddity,
        "layers": 2,
        "model__n_kv_heads": 12,
    } | case


def check(oddity, case):
    recipe = check_recipe(config := tiny(**odd(oddity, **case)), ranks_of(case))
    check_module(recipe.shape, recipe.layout, config.parallelism, CPU, recipe.pipeline, config.data.document_masking)
    check_parameters_are_used(recipe.shape, CPU, recipe.max_seq_len)
    check_blank_sequences(recipe.shape, [recipe.batch], CPU)


@pytest.mark.parametrize(
    ("oddity", "case", "message"),
    [
        ("convolution", {"cp": 2}, "h.1.attn mixes tokens outside `attend`"),
        ("running_mean", {"cp": 2}, "h.1.attn mixes tokens outside `attend`"),
        ("careful_shift", {"cp": 2}, "h.1.attn mixes tokens outside `attend`"),
        ("block_shift", {"cp": 2}, "h.1 mixes tokens outside `attend`"),
        ("own_positions", {"cp": 2}, "Model.forward mixes tokens outside `attend`, or counts their positions"),
        ("convolution", MASKED, "h.1.attn mixes tokens outside `attend`, so one document"),
        ("running_mean", MASKED, "h.1.attn mixes tokens outside `attend`, so one document"),
        ("block_shift", {"tp": 2}, "h.1 mixes tokens outside attention"),
        ("bypass", {"tp": 2}, "h.1.attn is not the sum of the 2 shares"),
        ("head_gains", {"tp": 2}, "does not cover h.1.attn.gains"),
        ("root_gain", {"tp": 2}, "the parameter gain is in no part"),
        ("root_gain", {"pp": 2}, "the parameter gain is in no part"),
        ("block_gain", HALVES, "the parameter h.1.gain is in neither branch"),
        ("scalar", {"shard": 2}, "the parameter gain has no dimension"),
        ("shared", {"shard": 2}, "h.0.mlp.expand.weight and h.1.mlp.expand.weight are one parameter"),
        ("root_gain", {}, "never reads the parameter gain"),
        ("own_term", {"shard": 2, "batch": 3}, "would count the blank sequences .* or use a global batch of 4."),
        ("no_mlp", {}, "names h.1.mlp, which its module lacks"),
    ],
)
def test_what_would_be_wrong_is_refused(oddity, case, message):
    with pytest.raises(InputError, match=message):
        check(oddity, case)


ALLOWED = [
    ("convolution", {"tp": 2}),
    ("careful_shift", {"tp": 2, **MASKED}),
    ("head_gains", {"tp": 2, "split_attention": "0"}),
    ("block_gain", {"tp": 2, "pp": 2, "cuts": "layers.1"}),
    ("twice", {"cp": 2}),
    ("convolution", {"shard": 2, "batch": 5, "local": 2}),
    ("frozen", {"tp": 2, "cp": 2}),
    ("frozen", {"pp": 2, "shard": 2, "cuts": "layers.1", "tied": True, "local": 6}),
    ("frozen", {"pp": 2, "schedule": "ZBVZeroBubble", "recompute": "none", "layers": 4}),
    ("frozen", {"shard": 2, "optimizer__name": "Muon", "local": 6}),
    ("frozen", {"shard": 2, "in_backward": True, "local": 6}),
]


def test_what_is_right_is_not_refused():
    for oddity, case in [
        *ALLOWED,
        ("late_gain", {}),
        ("own_term", {"shard": 2}),
        ("kernel_gain", {}),
        ("none", {"tp": 2, "cp": 2, "pp": 2, "tied": True, **MASKED}),
    ]:
        check(oddity, case)


@pytest.mark.slow
@pytest.mark.parametrize(("oddity", "case"), ALLOWED, ids=lambda each: each if isinstance(each, str) else case_id(each))
def test_what_is_not_refused_matches_one_process(oddity, case, frozen_names):
    config = tiny(**odd(oddity, **case), steps=2)
    (reference,) = run_ranks(1, "cpu", trace, one_process(config))
    traces = run_ranks(ranks_of(case), "cpu", trace, config)
    assert (result := compare(reference, traces)).ok, str(result)
    for each in traces if oddity == "frozen" else ():
        assert not any(name.startswith(frozen_names) for name in each.gradients)
        assert all(shard.values.any() != name.startswith(frozen_names) for name, shard in each.updates.items())


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("oddity", "case", "message"),
    [
        ("root_gain", {}, "never reads the parameter gain"),
        ("detached_gain", {}, "parameter gain took no part in the loss"),
        ("convolution", {"cp": 2}, "context_parallel_degree = 1"),
        ("convolution", MASKED, "data.document_masking = false"),
    ],
)
def test_a_job_is_refused(tmp_path, oddity, case, message):
    assert message in refusal(tmp_path, **odd(oddity, **case))
    assert not any(tmp_path.glob("*.*"))


@pytest.mark.parametrize("oddity", ["none", "bypass", "convolution", "running_mean", "twice", "own_positions"])
def test_generation_uses_the_cache_only_where_that_is_right(oddity):
    shape = check_recipe(tiny(**odd(oddity)), 1).shape
    allocate(model := build_module(shape), CPU)
    torch.manual_seed(0)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, mean=weight.ndim == 1, std=0.3)
    can_cache = suits_the_cache(shape, CPU)
    assert can_cache == (oddity in ("none", "bypass"))
    prompts, generator = [[5, 9, 2, 7], [4]], TextGenerator(model, describe(shape), 101, can_cache=can_cache)
    for prompt, made in zip(prompts, generator.generate(prompts, 8, Sampling(temperature=0)), strict=True):
        assert model(torch.tensor([prompt + made]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == made


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "precision": "bfloat16", "training__ema_decay": 0.9}], ids=case_id)
def test_a_frozen_parameter_has_no_state_and_its_run_resumes(tmp_path, layout, frozen_names):
    case = odd("frozen", **layout, lr_scheduler__total_steps=4, metrics__layer_stats_freq=1)
    finish(tmp_path / "whole", **case, steps=4)
    finish(tmp_path / "parts", **case, steps=2)
    finish(tmp_path / "parts", **case, steps=4)
    before, after = tensors_at(tmp_path / "whole", 2), tensors_at(tmp_path / "whole", 4)
    assert_identical(tensors_at(tmp_path / "parts", 4), after)
    assert curve(tmp_path / "parts")[-1] == curve(tmp_path / "whole")[-1]
    for name in (name for name in after if not name.startswith(("optimizer.", "ema"))):
        is_frozen = name.startswith(frozen_names)
        assert torch.equal(before[name], after[name]) == is_frozen, name
        assert (f"optimizer.state.{name}.exp_avg" in after) != is_frozen, name
