"""Under `training.bitwise`, no sum over the ranks of TP or CP is left to the back end's order."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import case_id, tiny
from tests.parallel.bits import BITWISE
from tests.parallel.cases import SPARSE
from tests.parity import Table, each
from tests.planning.plans import estimated
from torchtitan.launch.ranks import run_ranks
from torchtitan.parallel import context, ordered_sums
from torchtitan.parallel.kv_exchange import kv_exchange
from torchtitan.planning.dry_run.compat import group_of, named_arguments
from torchtitan.training.job import build_job

BY_OP = {"recompute": "selective", "selective": "op"}


def terms_of(rank, dtype):
    """Their sizes are spread so widely that each order of a sum gives other bits."""
    generator = torch.Generator().manual_seed(rank)
    return (torch.randn(2, 6, 50, generator=generator) * 8 ** torch.randn(2, 6, 50, generator=generator)).to(dtype)


def added(ranks, dtype):
    return functools.reduce(torch.add, (terms_of(rank, dtype).float() for rank in ranks)).to(dtype)


def check_each_sum(world):
    rank, group = world.rank, dist.group.WORLD
    for dtype in (torch.float32, torch.bfloat16):
        own, whole, name = terms_of(rank, dtype).requires_grad_(), added([0, 1, 2], dtype), group.group_name
        assert ordered_sums.all_reduce(own.detach(), 3, name).equal(whole)
        share = ordered_sums.SequenceExchange.apply(own, False, 3, name)
        assert share.equal(whole.chunk(3, 1)[rank])
        assert torch.autograd.grad(share, own, share)[0].equal(whole)
        gathered = ordered_sums.SequenceExchange.apply(share, True, 3, name)
        assert gathered.equal(whole)
        assert torch.autograd.grad(gathered, share, own)[0].equal(share)
    parts = terms_of(rank, torch.float32).view(3, -1)
    for method, order in {"allgather": [0, 1, 2], "alltoall": [rank, (rank + 1) % 3, (rank + 2) % 3]}.items():
        total = kv_exchange(method, group, ordered=True).sum_gradients(parts[0], lambda to, _: parts[to].clone())
        assert total.equal(added(order, torch.float32).view(3, -1)[rank])


def test_each_sum_is_in_the_order_of_the_ranks():
    for other in ([0, 2, 1], [1, 2, 0]):
        assert not added(other, torch.float32).equal(added([0, 1, 2], torch.float32))
    run_ranks(3, "cpu", check_each_sum)


class Collectives(TorchDispatchMode):
    """Notes the groups that run an all-to-all, and the dtypes that the back end reduces."""

    def __init__(self):
        super().__init__()
        self.all_to_all, self.reduced = [], set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        name, kwargs = operator.name(), kwargs or {}
        if body := (context.BODIES | ordered_sums.BODIES).get(name):
            with self:
                return body(*args, **kwargs)
        if "c10d" in name and "alltoall" in name.replace("_", ""):
            self.all_to_all.append(group_of(named_arguments(operator, args, kwargs)).group_name)
        elif "c10d" in name and "reduce" in name:
            self.reduced.add(args[0][0].dtype if isinstance(args[0], list) else args[0].dtype)
        return operator(*args, **kwargs)


def collectives_of(world, config):
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as connected:
        job = build_job(config, world)
    with Collectives() as seen:
        job.step(job.feed.next())
    return {call.kwargs["group"].group_name for call in connected.call_args_list}, seen.all_to_all, seen.reduced


CASES = [
    {"tp": 3, "model__name": "olmo2", "recompute": "none"},  # it has norms over all heads
    {"tp": 3, "model__name": "olmo2", **BY_OP},
    {"tp": 3, "split_attention": "0", "whole_logits": True, **SPARSE},
    {"cp": 3},
    {"cp": 3, "rotate": "alltoall", **BY_OP},
    {"tp": 3, "model__name": "olmo2", "compile__enable": True, "compile__backend": "aot_eager", **BY_OP},
]
TABLE = Table([BITWISE | {"steps": 2, "batch": 2, "local": 1} | case for case in CASES])


@pytest.mark.slow
def test_the_back_end_reduces_only_exact_sums_and_every_pair_is_connected_at_start_up():
    configs = [tiny(**case) for case in TABLE.cases[:4]]
    for results in run_ranks(3, "cpu", each, collectives_of, configs):
        for connected, used, reduced in results:
            assert used and set(used) <= connected
            assert {dtype for dtype in reduced if dtype.is_floating_point} == {torch.float64}
        assert len(results[1][1]) == len(results[0][1]), "op-level checkpointing repeated a sum"


@pytest.mark.slow
@pytest.mark.parametrize("case", TABLE.cases, ids=map(case_id, CASES))
def test_matches_one_process(case):
    TABLE.assert_matches(case)


@pytest.mark.slow
def test_the_estimate_counts_as_much_traffic_as_for_the_back_ends_own_sums():
    case = {"tp": 4, "cp": 4, "layers": 1}
    ordered, usual = (estimated(**case, training__bitwise=on).worst.traffic for on in (True, False))
    # The gradients of three norms are all-reduced in float64, not bfloat16.
    assert (ordered["tp"] - usual["tp"], ordered["cp"]) == (3 * 4096 * (8 - 2) * 2 * 3 // 4, usual["cp"])
