"""Compiled layouts against one process. Most cases skip code generation, which takes far longer than the rest."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.helpers import case_id, ranks_of, tiny
from tests.parity import Table, each, tiered
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace_job

COMPILED = {"compile__enable": True, "compile__backend": "aot_eager", "layers": 2, "steps": 2, "recompute": "none"}
INDUCTOR = COMPILED | {"compile__backend": "inductor"}
BY_OP = {"recompute": "selective", "selective": "op"}
AUTOGRAD = {"compile__enable_compiled_autograd": True}


def built(world, config):
    torch.compiler.reset()
    counters.clear()
    return build_job(config, world)


def trace_compiled(world, config):
    job = built(world, config)
    graphs = counters["stats"]["unique_graphs"]
    record = trace_job(job)
    assert counters["stats"]["unique_graphs"] == graphs, "a step had to compile"
    assert bool(graphs) == config.compile.enable
    assert bool(counters["compiled_autograd"]) == config.compile.enable_compiled_autograd
    assert config.compile.enable_compiled_autograd or not counters["graph_break"], counters["graph_break"]
    return record


CASES = [
    INDUCTOR | BY_OP,
    *(
        COMPILED | case
        for case in (
            {"reference": True, "tied": True, "local": 4},
            {"recompute": "full", "in_backward": True, "data__document_masking": True, "model__attention": "sdpa"},
            {"shard": 2, "recompute": "memory_budget"},
            {"shard": 2, "local": 3, **AUTOGRAD},
            {"tp": 2, **BY_OP},
            {"cp": 2, "rotate": "alltoall", "recompute": "full", "data__document_masking": True},
            {"pp": 2, "schedule": "ZBVZeroBubble", "layers": 4},
        )
    ),
]
TABLE = Table(CASES, trace_compiled)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: "tp" in case), ids=case_id)
def test_matches_one_process(case):
    TABLE.assert_matches(case)


def observe(world, config):
    """The graphs compiled, those of them found in the cache, and the bytes that forward keeps."""
    job, kept = built(world, config), {}
    graphs, hits = counters["stats"]["unique_graphs"], counters["inductor"].copy()

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        job.model.stages[0](*job.feed.next().local_batches[0])
    return graphs, (hits["fxgraph_cache_hit"], hits["fxgraph_cache_miss"]), sum(kept.values())


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(InputError, match=r"compile\.enable needs a C\+\+ compiler.*no-such-compiler"):
        run_ranks(1, "cpu", built, tiny(**INDUCTOR))


BROKEN_BACKEND = """
import torch._dynamo

@torch._dynamo.register_backend
def broken(graph, inputs):
    raise OSError("no libcuda.so")
"""


@pytest.mark.slow
@pytest.mark.parametrize("case", [{}, {"pp": 2}], ids=case_id)
def test_a_compiler_that_fails_is_named_with_its_cause(tmp_path, case):
    (tmp_path / "backend.py").write_text(BROKEN_BACKEND)
    config = tiny(**COMPILED | case | {"compile__backend": "broken", "plugins": tmp_path / "backend.py"})
    with pytest.raises(InputError, match=r"compile\.backend = 'broken' cannot run here: OSError\('no libcuda"):
        run_ranks(ranks_of(case), "cpu", built, config)


@pytest.mark.slow
def test_depth_budget_and_cache():
    blocks = COMPILED | {"compile__components": "model"}
    budget = blocks | {"recompute": "memory_budget", "activation_checkpoint__memory_budget": 0.1}
    cases = [budget, blocks, blocks | {"layers": 12}, INDUCTOR | BY_OP, INDUCTOR | BY_OP]
    (results,) = run_ranks(1, "cpu", each, observe, [tiny(**case) for case in cases])
    graphs, cache, kept = zip(*results, strict=True)
    assert graphs[:3] == (1, 1, 1)
    assert kept[0] < 0.5 * kept[1]
    assert cache[4][0] > 0 and cache[4][1] == 0


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"recompute": "memory_budget"}, "compile.enable"),
        (COMPILED | {"recompute": "memory_budget", "compile__components": "loss"}, "components"),
        (COMPILED | AUTOGRAD | {"tp": 2}, "tensor_parallel_degree"),
        (COMPILED | AUTOGRAD | {"pp": 2}, "pipeline_parallel_degree"),
        (COMPILED | AUTOGRAD | {"in_backward": True}, "early_step_in_backward"),
    ],
)
def test_what_cannot_work_is_refused(case, reason):
    with pytest.raises(InputError, match=reason):
        runnable_recipe(tiny(**case), ranks_of(case))
