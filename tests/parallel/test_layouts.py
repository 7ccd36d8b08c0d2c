"""Each layout against one process: every gradient, and six clipped steps of loss, gradient norm and updates."""

import itertools
import random
from pathlib import Path

import pytest

from tests.helpers import case_id, ranks_of, tiny
from tests.parity import Table, tiered
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.verify.comparison import GRADIENT_TOLERANCE, compare

DIMENSIONS = ["pp", "replicate", "shard", "cp", "tp"]
SCHEDULES = ["GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"]
RECOMPUTE = [
    {"recompute": "full"},
    {"recompute": "selective", "selective": 2},
    {"recompute": "selective", "selective": "op"},
]
INTERLEAVED, V_SHAPED = (Path(__file__).with_name(name) for name in ("interleaved.csv", "v_shaped.csv"))


def random_layouts(count, seed):
    chance, found = random.Random(seed), []
    while len(found) < count:
        case = {name: degree for name in DIMENSIONS if (degree := chance.choice([1, 1, 2, 2, 3])) > 1}
        case |= chance.choice([{}, *RECOMPUTE]) | {"layers": 6, "local": chance.choice([2, 4, 12])}
        case |= {name: True for name in ("tied", "in_backward") if chance.random() < 0.3}
        if "pp" in case:
            case["schedule"] = chance.choice(SCHEDULES)
        if "cp" in case:
            case |= {
                "rotate": chance.choice(["allgather", "alltoall"]),
                "balancer": chance.choice(["headtail", "none"]),
            }
        try:
            runnable_recipe(tiny(**case), ranks_of(case))
        except InputError:
            continue
        if 6 <= ranks_of(case) <= 12:
            found.append(case)
    return found


CASES = [
    # One rank: the tuned kernels, accumulation and activation checkpointing.
    {},
    {"local": 4},
    {"local": 5, "tied": True},
    {"optimizer__implementation": "foreach"},
    {"model__norm_type": "layernorm", "tp": 2},
    {"model__norm_type": "np_layernorm", "shard": 2},
    *RECOMPUTE,
    # Each dimension alone, and every pair.
    *({name: degree} for name in DIMENSIONS for degree in (2, 3)),
    *({first: 2, second: 2} for first, second in itertools.combinations(DIMENSIONS, 2)),
    *({name: 2, "tied": True, "local": 3} for name in DIMENSIONS),
    *({name: 2, **mode} for name in ("shard", "tp", "cp", "pp") for mode in RECOMPUTE),
    {"replicate": 2, "shard": 3, "local": 1},
    {"shard": 3, "tp": 2, "tied": True},
    {"shard": 2, "tp": 3},
    {"shard": 2, "reshard": "never"},
    # Tensor parallelism.
    {"tp": 2, "whole_logits": True},
    {"tp": 3, "reference": True},
    {"tp": 2, "split_attention": "0,3", "split_mlp": "1,3"},
    {"tp": 2, "shard": 2, "split_attention": "", "split_mlp": "2", "recompute": "full"},
    # Context parallelism.
    *({"cp": cp, "rotate": "alltoall"} for cp in (2, 3)),
    *({"cp": 3, "rotate": rotate, "balancer": "none"} for rotate in ("allgather", "alltoall")),
    *({"cp": 2, "rotate": "alltoall", **mode} for mode in RECOMPUTE),
    {"cp": 3, "rotate": "alltoall", "reference": True},
    # Pipelines.
    *({"pp": 2, "shard": 2, "schedule": schedule} for schedule in SCHEDULES),
    *({"pp": 2, "schedule": schedule, "tied": True, "local": 4} for schedule in SCHEDULES),
    *({"pp": 3, "schedule": schedule, "layers": 6} for schedule in SCHEDULES),
    *({"pp": 2, "shard": 2, "csv": table, "tied": True} for table in (INTERLEAVED, V_SHAPED)),
    *({"pp": 2, "shard": 2, "schedule": "ZBVZeroBubble", **mode} for mode in RECOMPUTE),
    *({"pp": 2, name: 2, "schedule": "ZBVZeroBubble", "tied": True} for name in ("tp", "cp", "replicate")),
    {"pp": 2, "schedule": "InterleavedZeroBubble", "layers": 8, "cuts": ",".join(f"layers.{n}" for n in range(1, 8))},
    *({"pp": 2, "schedule": name, "microbatches": 1} for name in SCHEDULES if name not in ("1F1B", "DualPipeV")),
    {"pp": 2, "tp": 2, "cuts": "layers.1.feed_forward", "recompute": "full"},
    {"pp": 3, "cuts": "layers.0,norm"},
    {"pp": 2, "parallelism__module_fqns_per_model_part": '[["tok_embeddings","layers","norm"],["output"]]'},
    {"pp": 2, "shard": 2, "reshard": "always"},
    # The optimizer in backward.
    *({"in_backward": True, "local": 4, **mode} for mode in ({}, *RECOMPUTE)),
    *({"in_backward": True, "local": 3, "tied": True, name: 2} for name in DIMENSIONS),
    {"in_backward": True, "pp": 2, "tp": 2, "schedule": "DualPipeV", "local": 6},
    *random_layouts(8, seed=2026),
]
# One of each kind. They take three launches.
QUICK = [
    {},
    {"local": 5, "tied": True},
    {"in_backward": True, "local": 4, "recompute": "full"},
    {"tp": 2, "split_attention": "0,3", "split_mlp": "1,3"},
    {"cp": 2, "rotate": "alltoall", "recompute": "selective", "selective": "op"},
    {"shard": 2, "tied": True, "local": 3},
    {"pp": 2, "schedule": "ZBVZeroBubble", "tied": True, "local": 4},
    {"pp": 2, "schedule": "InterleavedZeroBubble", "tied": True, "local": 4},
    {"cp": 2, "tp": 2},
    {"replicate": 2, "shard": 2},
    {"pp": 2, "shard": 2, "schedule": "1F1B"},
]
assert all(case in CASES for case in QUICK)
TABLE = Table(CASES)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in QUICK), ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)
    TABLE.assert_quiet(case)


def test_a_weight_pass_of_its_own_accumulates_in_float32():
    """Two schedules sum the same bfloat16 gradients of 12 microbatches."""
    job = {"pp": 2, "precision": "bfloat16", "reference": True, "recompute": "none", "steps": 1}
    job |= {"cuts": "layers.1,layers.2,layers.3"}
    cases = [job | {"schedule": name} for name in ("Interleaved1F1B", "InterleavedZeroBubble")]
    whole, split = map(Table(cases).results, cases)
    for expected, found in zip(whole, split, strict=True):
        assert compare(expected, [found]).max_grad_error < GRADIENT_TOLERANCE
