"""What the promise rests on, beyond the table of layouts: weights, token counts and the checks."""

import json

import numpy as np
import pytest
import torch

from tests.helpers import case_id, flags, ranks_of, tiny
from tests.parallel.cases import UNSUMMED_NORMS
from tests.parity import Table, against_one_process
from torchtitan.commands.main import run
from torchtitan.errors import RunError
from torchtitan.kernels.loss import IGNORE
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.shards import local, local_box
from torchtitan.training.feed import Batch
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace, trace_job


def batch_of(feed, tokens, labels, world):
    """Makes a batch of this rank's whole sequences, each of which is one document."""
    share = feed._share
    own = int((labels[:, share.columns] != IGNORE).sum())
    return Batch(feed._local_batches(share, tokens, None, labels), world.sum([own])[0] // feed._copies, own, share.own)


def lopsided(world, config):
    """Sample i keeps only its first 3i labels, so that accumulation steps, ranks and shares differ in their counts."""
    job = build_job(config, world)
    count = config.training.global_batch_size // job.meshes.dp.size()
    own = torch.arange(count) + count * job.meshes.dp.get_local_rank()
    generator = torch.Generator().manual_seed(0)

    def next_batch():
        windows = torch.randint(101, (config.training.global_batch_size, 37), generator=generator)[own]
        labels = windows[:, 1:].masked_fill(torch.arange(36) >= 3 * own[:, None], IGNORE)
        return batch_of(job.feed, windows[:, :-1].numpy(), labels.numpy(), world)

    job.feed.next = next_batch
    return trace_job(job)


UNEQUAL = Table([{"shard": 2, "local": 2}, {"cp": 2, "balancer": "none"}, {"pp": 2, "local": 4}, {"tp": 2}], lopsided)


@pytest.mark.parametrize("case", UNEQUAL.cases, ids=case_id)
def test_unequal_token_counts_match_one_process(case):
    UNEQUAL.assert_matches(case)


def weights(world, config):
    job = build_job(config, world)

    def shards():
        return {name: (local_box(weight), local(weight).numpy().copy()) for name, weight in job.model.weights.items()}

    before = shards()
    trace_job(job)
    return before, shards()


@pytest.mark.slow
def test_weights_start_alike_on_every_layout_and_replicas_stay_bit_equal():
    # This vocabulary spans several of the blocks in which weights are initialised.
    job = {"model__vocab_size": 4001, "layers": 2, "steps": 5}
    ((whole, _),) = run_ranks(1, "cpu", weights, tiny(**job))
    for layout in ({"replicate": 2, "tp": 2}, {"pp": 2, "shard": 3}):
        ranks = run_ranks(ranks_of(layout), "cpu", weights, tiny(**job, **layout))
        trained = {}
        for before, after in ranks:
            for name, (box, values) in before.items():
                assert np.array_equal(values, whole[name][1][np.ix_(*box)]), name
                assert np.array_equal(trained.setdefault((name, box), after[name][1]), after[name][1]), name
        assert {name for name, _ in trained} == set(whole)


BFLOAT16 = Table(
    [
        {"precision": "bfloat16", **case}
        for case in ({"replicate": 2}, {"tp": 2}, {"cp": 2}, {"pp": 2, "schedule": "ZBVZeroBubble", "tied": True})
    ]
)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("case", BFLOAT16.cases, ids=case_id)
def test_bfloat16_stays_within_its_rounding(case):
    result = against_one_process(tiny(**{**case, "precision": "float32"}), BFLOAT16.results(case))
    assert 1e-4 < result.max_grad_error < 2e-2 and result.max_loss_error < 2e-2


def gradients_alive(world, config):
    job, counts = build_job(config, world), []
    job.optimizer.observers.append(
        lambda *_: counts.append(sum(w.grad is not None for w in job.model.weights.values()))
    )
    job.step(job.feed.next())
    return max(counts), len(job.model.weights)


def test_the_optimizer_in_backward_frees_each_gradient():
    ((alive, weights),) = run_ranks(1, "cpu", gradients_alive, tiny(in_backward=True))
    assert alive < weights / 4


UNSPLIT_MLP = """
from torchtitan.parallel import tensor
import torchtitan.parallel.sharding_check  # first, so that it keeps the right `is_split`
tensor.is_split = lambda unit, settings: unit.kind != "mlp"
"""


def verify(capsys, *words):
    status = run(["verify", "--json", *words])
    return status, json.loads(capsys.readouterr().out)


def test_verify_finds_wrong_gradients_behind_a_right_loss(tmp_path, capsys):
    (tmp_path / "broken.py").write_text(UNSUMMED_NORMS)
    status, result = verify(capsys, "--ranks=2", *flags(tp=2, lr=0, plugins=tmp_path / "broken.py"))
    assert (status, result["ok"], result["first_mismatch"]) == (1, False, "layers.0.attention_norm.weight")
    assert result["max_loss_error"] < 1e-5


@pytest.mark.slow
def test_verify_shrinks_a_large_job_and_says_so(capsys):
    job = "--model.flavor=8B --model.n_layers=3 --model.vocab_size=128257 --model.dropout=0.1 --training.seq_len=8192"
    layout = "--parallelism.tensor_parallel_degree=2 --parallelism.pipeline_parallel_degree=2"
    status, result = verify(capsys, "--ranks=4", "--job.device=cpu", *job.split(), *layout.split())
    assert (status, result["ok"]) == (0, True) and 0 < result["max_grad_error"] < 1e-5
    assert {"model.dim: 4096 to 64", "model.vocab_size: 128257 to 513"} <= set(result["changes"])
    assert not any("dropout" in change for change in result["changes"])


def test_start_up_names_parameters_that_are_not_sharded(tmp_path):
    (tmp_path / "broken.py").write_text(UNSPLIT_MLP)
    job = {"tp": 2, "plugins": tmp_path / "broken.py", "steps": 1}
    with pytest.raises(RunError, match=r"layers.0.feed_forward.w1.weight \(in 1 parts, not 2\)"):
        run_ranks(2, "cpu", trace, tiny(**job))
    run_ranks(2, "cpu", trace, tiny(**job, parallelism__sharding_tolerance=1))


def overwritten_methods(world, config):
    job = build_job(config, world)
    job.step(job.feed.next())
    job.validation.run()
    modules = [module for stage in job.model.stages for module in stage.modules()]
    return [
        name
        for each in (job.model.runner, *modules)
        for name in vars(each)
        if callable(getattr(type(each), name, None))
    ]


@pytest.mark.slow
def test_no_method_of_a_built_in_model_is_overwritten():
    case = {"tp": 2, "cp": 2, "model__name": "gemma3", "model__attention_bias": True, "dropout": 0.1, "local": 6}
    case |= {"recompute": "full", "parallelism__fsdp_keep_unsharded": "weights", "validation__enable": True}
    config = tiny(**case, validation__dataset="synthetic", validation__steps=1)
    assert run_ranks(4, "cpu", overwritten_methods, config) == [[]] * 4
