"""Parameters that do not train, on each layout against one process."""

import dataclasses
import re

import pytest
import torch

from tests.helpers import case_id, rows, tiny
from tests.jobs import assert_identical, finish, refusal, tensors_at
from tests.parallel.cases import CUSTOM, SPARSE, custom_family  # noqa: F401
from tests.parity import Table, against_one_process, tiered
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.shards import local
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace_job

LOWER, UPPER = r"tok_embeddings|layers\.0\.", r"layers\.1\.|^norm|^output"
SOME = r"wq|w2|ffn_norm|tok_embeddings"
TWO_STAGES = {"pp": 2, "cuts": "layers.1", "local": 6}
FOUR_STAGES = {"pp": 2, "layers": 4, "cuts": "layers.1,layers.2,layers.3", "recompute": "none"}


def frozen(pattern, **case):
    return CUSTOM | {"model__frozen": pattern, "steps": 2} | case


QUICK = [frozen(LOWER, tied=True, **TWO_STAGES), frozen(SOME, tp=2), frozen(LOWER, shard=2, local=3)]
SLOW = [
    frozen(UPPER, **TWO_STAGES),
    frozen(UPPER, tied=True, optimizer__name="Muon", **TWO_STAGES),
    frozen(LOWER, in_backward=True, **TWO_STAGES),
    frozen(r"tok_embeddings|layers\.[02]\.", schedule="ZBVZeroBubble", tied=True, **FOUR_STAGES),
    frozen(r"tok_embeddings|layers\.[01]\.", schedule="Interleaved1F1B", **FOUR_STAGES),
    frozen(SOME, cp=2, tied=True, recompute="full"),
    frozen(SOME, replicate=2, local=3, optimizer__name="Muon"),
    frozen(LOWER, tied=True, shard=2, **TWO_STAGES),
    SPARSE | frozen(LOWER + r"|experts\.w1", shard=2, ep=2, local=6),
    SPARSE | frozen(LOWER + r"|router", **TWO_STAGES),
]


def checked_trace(world, config, routing=None):
    job = build_job(config, world)
    record = trace_job(job, routing=routing)
    for name, weight in job.model.weights.items():
        is_frozen = bool(re.search(job.recipe.shape.frozen, name))
        assert (name in record.frozen, name not in record.gradients) == (is_frozen, is_frozen), name
        assert weight.grad is None and bool(job.optimizer.state[name]) != is_frozen, name
        assert record.updates[name].values.any() != is_frozen or not local(weight).numel(), name
    return record


TABLE = Table(QUICK + SLOW, checked_trace)


@pytest.mark.parametrize("case", tiered(TABLE.cases, QUICK.__contains__), ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)


def test_the_norm_leaves_them_out_and_verify_sees_one_that_moves():
    first, second = TABLE.results(case := QUICK[2])
    squares = sum(
        (shard.values.astype(float) ** 2).sum() for rank in (first, second) for shard in rank.gradients.values()
    )
    assert first.grad_norms[0] == pytest.approx(squares**0.5, rel=1e-5)
    update = first.updates["layers.0.ffn_norm.weight"]
    decayed = first.updates | {"layers.0.ffn_norm.weight": update._replace(values=update.values - 1e-7)}
    result = against_one_process(tiny(**case), [dataclasses.replace(first, updates=decayed), second], checked_trace)
    assert not result.ok and result.first_mismatch == "layers.0.ffn_norm.weight"


@pytest.mark.slow
def test_a_run_with_a_frozen_stage_resumes_and_measures_its_layers(tmp_path):
    case = frozen(LOWER, tied=True, **TWO_STAGES, lr_scheduler__total_steps=4, training__ema_decay=0.9)
    case |= {"metrics__layer_stats_freq": 1, "metrics__log_freq": 1}
    finish(tmp_path / "whole", **case | {"steps": 4})
    finish(tmp_path / "parts", **case)
    finish(tmp_path / "parts", **case | {"steps": 4})
    before, after = tensors_at(tmp_path / "whole", 2), tensors_at(tmp_path / "whole", 4)
    assert_identical(tensors_at(tmp_path / "parts", 4), after)
    for name in (name for name in after if not name.startswith(("optimizer.", "ema."))):
        is_frozen = bool(re.search(LOWER, name))
        assert torch.equal(before[name], after[name]) == is_frozen, name
        assert (f"optimizer.state.{name}.exp_avg" in after) != is_frozen, name
    row = rows(tmp_path / "whole")[4]
    assert row["layers/0/weight_norm"] > 0 == row["layers/0/grad_norm"] == row["layers/0/update_norm"]
    assert row["layers/1/update_norm"] > 0


def test_a_weight_that_thaws_on_a_resume_starts_its_state_and_the_others_keep_theirs(tmp_path):
    finish(tmp_path, **frozen(LOWER))
    thawed = frozen("nothing", steps=3, checkpoint__accept_changes="model")
    assert "as when that weight was frozen" in refusal(tmp_path, **thawed)
    assert "starts from zero for 10 weights" in finish(
        tmp_path, **thawed | {"checkpoint__accept_changes": "model,optimizer"}
    )
    saved = tensors_at(tmp_path, 3)
    assert [saved[f"optimizer.state.layers.{layer}.ffn_norm.weight.step"].item() for layer in (0, 1)] == [1, 3]


def test_a_model_with_nothing_to_train_is_refused(tmp_path):
    assert "has no parameter that trains" in refusal(tmp_path, **frozen("."))


def updates_of(world, configs):
    return [trace_job(build_job(config, world)).updates for config in configs]


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
def test_multipliers_compose_with_optimizer_groups(custom_family, optimizer):  # noqa: F811
    lr_scale, decay_scale = custom_family["LR_SCALE"], custom_family["DECAY_SCALE"]
    job = CUSTOM | {"steps": 2, "optimizer__name": optimizer, "optimizer__weight_decay": 0.5}
    group = "{{match='{}', lr_scale={}, weight_decay={}}}".format
    by_hand = [group("wq", 2 * lr_scale, 0.25 * decay_scale), group("ffn_norm", lr_scale, 0.5 * decay_scale)]
    configs = [
        tiny(**job, model__scaled="wq|ffn_norm", optimizer__groups=f"[{group('wq', 2.0, 0.25)}]"),
        tiny(**job, optimizer__groups=f"[{', '.join(by_hand)}]"),
    ]
    ((found, expected),) = run_ranks(1, "cpu", updates_of, configs)
    for name, update in expected.items():
        assert (found[name].values == update.values).all(), name
