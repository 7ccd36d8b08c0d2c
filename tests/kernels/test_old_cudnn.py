"""Before 9.15.1, cuDNN must get no length that 128 does not divide."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

from tests.kernels.attention_checks import assert_near, defined, unequal
from tests.kernels.cudnn_stand_in import GPU, hopper
from torchtitan.config.schema import ParallelismConfig
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.parallel.context import SequenceShard, _ContextParallel

WORK = Workload(torch.bfloat16, 16, value_dim=8)


@pytest.mark.parametrize("name", ["auto", "cudnn"])
@pytest.mark.parametrize(("version", "taken"), [(91002, [128, 256]), (91500, [128, 256]), (91501, [128, 192, 256, 37])])
def test_each_length_is_judged_as_it_comes(name, version, taken):
    with hopper(version) as calls:
        kernels = choose_kernels(GPU, name, work=WORK)
    for length in (128, 192, 256, 37):
        q, k, v, grad = unequal(16, 8, length=length)
        out, (expected, _, *grads) = kernels.attention.attend(q, k, v), defined(q, k, v, grad, None, 0)
        assert_near([out, *torch.autograd.grad(out, (q, k, v), grad)], [expected, *grads], torch.float32)
    assert [call[0] for call in calls] == taken
    assert ("sdpa at lengths that 128 does not divide" in str(kernels)) == (len(taken) < 4)


def blocks_given_to_cudnn(world, cases):
    mesh, found = init_device_mesh("cpu", (world.size,)), []
    for balancer, length in cases:
        with hopper(91002) as calls:
            backend = choose_kernels(GPU, work=WORK).attention
        settings = ParallelismConfig(context_parallel_load_balancer=balancer)
        torch.manual_seed(0)
        whole, held = unequal(16, 8, length=length), SequenceShard.of(mesh, settings).positions(length)
        q, k, v, grad = (x[:, :, held] for x in whole)
        out = _ContextParallel(mesh, settings, backend).attend(q, k, v)
        expected, _, *grads = (x[:, :, held] for x in defined(*whole, None, 0))
        assert_near([out, *torch.autograd.grad(out, (q, k, v), grad)], [expected, *grads], torch.float32)
        found.append({size for call in calls for size in call[:2]})
    return found


def test_context_parallelism_goes_by_its_smallest_block():
    cases = [("headtail", 256), ("headtail", 512), ("none", 128), ("none", 256)]
    assert run_ranks(2, "cpu", blocks_given_to_cudnn, cases) == [[set(), {128, 256}, set(), {128}]] * 2
