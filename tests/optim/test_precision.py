import pytest
import torch

from tests.helpers import ranks_of, tiny
from torchtitan.kernels.choice import choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.decoder import Decoder
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.runtime.shards import local
from torchtitan.training.job import build_job

COUNT = 256


def worst_error(world, config):
    job, grads = build_job(config, world), {}
    exact = Decoder(job.recipe.shape.spec, choose_kernels(world.device, reference=True)).double()
    parts = world.all_gather({name: local(weight).detach() for name, weight in job.model.weights.items()})
    exact.load_state_dict({name: weight for part in parts for name, weight in part.items()})
    batch = job.feed.next()
    # Equal terms are the worst case for a short sum: its rounding errors do not cancel.
    first = LocalBatch(*(part[:1] for part in batch.local_batches[0]))
    repeated = LocalBatch(*torch.stack(first).repeat(1, job.recipe.batch.local_batch_size, 1))
    job.optimizer.observers.append(lambda name, grad: grads.update({name: grad.clone()}))
    job.step(batch._replace(local_batches=[repeated] * len(batch.local_batches)))
    (exact(*first) / first.labels.numel()).backward()
    expected = {name: exact.get_parameter(name).grad for name in job.model.weights}
    return max(((grads[name] - grad).norm() / grad.norm()).item() for name, grad in expected.items())


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("kind", ["passes", "1F1B", "weights last"])
def test_256_microbatches_in_bfloat16_sum_as_in_float64(tmp_path, kind):
    table = tmp_path / "table.csv"
    rows = [[f"{stage}{action}{index}" for action in "FIW" for index in range(COUNT)] for stage in range(3)]
    table.write_text("\n".join(map(",".join, rows)))
    piped = {"pp": 3, "layers": 3, "local": COUNT}  # FSDP alone widens the first stage's sums, and the last's
    case = {"passes": {"layers": 1, "local": 1}, "1F1B": piped, "weights last": piped | {"csv": table}}[kind]
    config = tiny(precision="bfloat16", batch=COUNT, **case)
    assert max(run_ranks(ranks_of(case), "cpu", worst_error, config)) < 0.015
