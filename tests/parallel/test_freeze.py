"""`training.freeze`: what trains gets the gradient that it would have had, and nothing is spent on the rest."""

import collections
import contextlib
import re
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_param_group
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import case_id, tiny
from tests.parallel.bits import bits_of, differing
from tests.parallel.cases import GLOBAL, SPARSE
from tests.parity import Table, each, reference_for, tiered
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.decoder import DecoderBlock
from torchtitan.training.job import build_job

LOWER, BLOCKS = r"tok_embeddings|layers\.[01]\.", r"tok_embeddings|layers"
HALF_A_BLOCK = LOWER + r"|layers\.2\.attention"
FOUR_STAGES = {"pp": 2, "cuts": "layers.1,layers.2,layers.3", "recompute": "none"}
EXPERTS = SPARSE | {"layers": 4}
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager"}


def frozen(pattern, **case):
    return {"training__freeze": pattern, "steps": 2} | case


QUICK = [
    frozen(LOWER, schedule="ZBVZeroBubble", tied=True, **FOUR_STAGES),
    frozen(LOWER, shard=2, local=3, recompute="full"),
    frozen(LOWER + r"|3\.moe\.router", pp=2, cuts="layers.2", recompute="full", **EXPERTS),
]
SLOW = [
    *(
        frozen(pattern, schedule=schedule, **FOUR_STAGES)
        for pattern in (HALF_A_BLOCK, BLOCKS)
        for schedule in ("Interleaved1F1B", "InterleavedZeroBubble", "LoopedBFS", "DualPipeV")
    ),
    frozen(LOWER + r"|layers\.3\.|^norm|output", schedule="ZBVZeroBubble", **FOUR_STAGES),
    frozen(LOWER, pp=2, cuts="layers.2", schedule="GPipe", local=6),
    frozen(HALF_A_BLOCK, pp=2, cuts="layers.2.feed_forward", optimizer__name="Muon"),
    frozen(BLOCKS, pp=2, model__mtp__depth=1),
    frozen(r"tok_embeddings|layers\.[0-3]\.|^norm", shard=2, local=6, model__mtp__depth=1),
    frozen(BLOCKS, shard=2, local=6, tied=True),
    frozen(BLOCKS + "|^norm", shard=2, local=6),
    frozen(LOWER, shard=2, local=3, training__enable_cpu_offload=True),
    frozen(LOWER, shard=2, local=3, in_backward=True),
    frozen(LOWER, shard=2, local=3, parallelism__fsdp_keep_unsharded="weights_and_gradients"),
    frozen(LOWER, tp=2, tied=True, recompute="selective", selective="op"),
    frozen(HALF_A_BLOCK + r"|2\.ffn_norm", tp=2),
    frozen(LOWER + r"|2\.attention_norm|2\.attention\.w[kv]", cp=2),
    frozen(LOWER + r"|2\.attention_norm|2\.attention\.w[qk]", cp=2, rotate="alltoall"),
    frozen(LOWER, shard=2, local=6, recompute="full", **COMPILED),
    frozen(LOWER, shard=2, ep=2, local=3, **EXPERTS, **GLOBAL),
    frozen(LOWER, shard=2, ep=2, local=6, recompute="full", **EXPERTS, **COMPILED),
    frozen(HALF_A_BLOCK + r"|ffn_norm|router", shard=2, ep=2, local=6, recompute="full", **EXPERTS),
    frozen(LOWER, tp=2, **EXPERTS),
    frozen(BLOCKS + "|^norm", tp=2),
    frozen(LOWER, replicate=2, shard=2, local=1),
    frozen(LOWER, shard=2, local=6, schedule="ZBVZeroBubble", **FOUR_STAGES),
]
TABLE = Table(QUICK + SLOW)


@pytest.mark.parametrize("case", tiered(TABLE.cases, QUICK.__contains__), ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)
    for rank in TABLE.results(case):
        assert rank.frozen == {name for name in rank.updates if re.search(case["training__freeze"], name)}


def test_what_trains_gets_the_gradient_that_it_would_have_had_and_a_frozen_router_keeps_its_bias():
    case = QUICK[2]
    found, expected = reference_for(tiny(**case)), reference_for(tiny(**case | {"training__freeze": None}))
    assert found.gradients.keys() == expected.gradients.keys() - found.frozen
    for name, gradient in found.gradients.items():
        assert (gradient.values == expected.gradients[name].values).all(), name
    assert found.routing.losses[:2] == expected.routing.losses[:2]
    assert [found.routing.buffers[f"layers.{layer}.moe.expert_bias"].any() for layer in range(4)] == [0, 0, 1, 0]
    assert found.routing.buffers["layers.0.moe.expert_counts"].sum() == 12 * 36 * 3


def spent_in_a_step(world, config):
    """Counts the blocks that run, the parts that are gathered and reduced, and the tensors that are sent."""
    job, counts = build_job(config, world), collections.Counter()
    job.step(job.feed.next())

    def counted(owner, name, kind):
        function = getattr(owner, name)

        def counting(*args, **kwargs):
            counts[kind] += 1
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, counting)

    with contextlib.ExitStack() as stack:
        stack.enter_context(counted(_fsdp_param_group, "foreach_all_gather", "gathers"))
        stack.enter_context(counted(_fsdp_param_group, "foreach_reduce", "reductions"))
        stack.enter_context(counted(dist.P2POp, "__init__", "transfers"))
        for stage in job.model.stages:
            for block in (module for module in stage.modules() if isinstance(module, DecoderBlock)):
                block.ffn_norm.register_forward_hook(lambda *_: counts.update(["blocks"]))
        job.step(job.feed.next())
    return counts


def test_nothing_is_recomputed_gathered_or_sent_for_a_backward_pass_below_what_trains():
    sharded, piped = {"shard": 2, "local": 6, "recompute": "full"}, {"pp": 2, "cuts": "layers.2", "microbatches": 3}
    cases = [frozen(LOWER, **sharded), frozen(LOWER, ep=2, **sharded, **EXPERTS), frozen(LOWER, **piped)]
    for dense, sparse, pipeline in run_ranks(2, "cpu", each, spent_in_a_step, [tiny(**case) for case in cases]):
        # Forward gathers the embedding, four blocks, the head and the root. Backward gathers two blocks again.
        assert dense == {"blocks": 4 + 2, "gathers": 7 + 2, "reductions": 2 + 2}
        assert sparse["blocks"] == 4 + 2 and sparse["reductions"] == 2 + 2 + 2
        assert pipeline["transfers"] == 3


def counted_flops(world, config):
    job = build_job(config, world)
    with FlopCounterMode(display=False) as counter:
        job.step(job.feed.next())
    return counter.get_total_flops() / (12 * 36), job.recipe.flops_per_token(0, 1)


def test_mfu_counts_what_is_computed():
    patterns = [LOWER, HALF_A_BLOCK, BLOCKS, r"layers\.[01]\.", "wq|w2|output"]
    configs = [tiny(**frozen(pattern, reference=True, recompute="none")) for pattern in patterns]
    for pattern, (counted, stated) in zip(patterns, run_ranks(1, "cpu", each, counted_flops, configs)[0], strict=True):
        assert counted == stated, pattern


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"tied": True}, SPARSE], ids=["dense", "sparse"])
def test_the_bitwise_mode_gives_the_same_bits(model):
    case = model | frozen(LOWER + r"|3\.attention\.wq", layers=4, local=2, training__ema_decay=0.9)
    layouts = [
        {"shard": 2, "ep": 2 if "experts" in model else 1},
        {"schedule": "ZBVZeroBubble", **FOUR_STAGES, "local": 6},
    ]
    expected, *others = bits_of(case, *(case | layout for layout in layouts))
    assert "average of layers.2.ffn_norm.weight" in expected and "average of layers.1.ffn_norm.weight" not in expected
    for found in others:
        assert not differing(found, expected)
