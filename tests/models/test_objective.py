"""A further term of the objective, with a count of its own, against a plain backward pass over the whole batch."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import case_id, ranks_of, tiny
from tests.parallel.cases import CUSTOM, custom_family  # noqa: F401
from tests.parity import each
from torchtitan import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.layers.router import PADDING
from torchtitan.models.objective import HiddenStateLoss, LossTerm, Objective, TokenCounts
from torchtitan.training.job import build_job
from torchtitan.verify.comparison import Trace, TracedShard, compare
from torchtitan.verify.trace import trace_job

JOB = CUSTOM | {"steps": 1, "training__z_loss_weight": 0.01}
VALIDATED = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}
LAUNCHES = [
    [{"shard": 2, "local": 2}, {"pp": 2, "local": 4, **VALIDATED}],
    pytest.param(
        [
            {"tp": 2, "local": 6},
            {"cp": 2, "recompute": "full"},
            {"pp": 2, "cuts": "output", "local": 6},
            {"pp": 2, "schedule": "ZBVZeroBubble", "cuts": "layers.0,layers.1,norm", "recompute": "none"},
        ],
        marks=pytest.mark.slow,
    ),
]


def plain_step(world, config, weight):
    """Returns the trace and the two further terms' values, with no code of the objective's."""
    job, hidden = build_job(config, world), []
    model, (tokens, positions, labels) = job.model.stages[0], job.feed.next().local_batches[0]
    model.norm.register_forward_hook(lambda module, inputs, output: hidden.append(output))
    logits = model(tokens, positions)
    loss, z_loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten()), 0.01 * logits.logsumexp(-1).square().mean()
    counted = (tokens % 3 == 0) & (labels % 2 == 0)
    assert 0 < counted.sum() < labels.numel() / 2 and len(set(counted.sum(1).tolist())) > 1
    probe = weight * (hidden[0][..., 0] - labels / 100)[counted].square().mean()
    (loss + z_loss + probe).backward()
    grads = {name: each.grad for name, each in model.named_parameters()}
    norm = torch.cat([grad.flatten() for grad in grads.values()]).norm().item()
    shards = {name: TracedShard(tuple(map(range, grad.shape)), grad.numpy()) for name, grad in grads.items()}
    return Trace([loss.item()], [norm], shards), {"z_loss": z_loss.item(), "loss/probe": probe.item()}


def traced_step(world, config):
    job, results = build_job(config, world), []

    def step(batch):
        results.append(job.step(batch))
        return results[-1]

    if config.validation.enable:  # it must add nothing to the step
        job.validation.run()
    return trace_job(dataclasses.replace(job, step=step)), results[0].figures()


@pytest.mark.parametrize("layouts", LAUNCHES, ids=["accumulation-dp-pp", "tp-cp-stages"])
def test_a_term_with_its_own_count_matches_a_plain_backward_pass(custom_family, layouts):  # noqa: F811
    plain = tiny(**JOB | {"training__z_loss_weight": 0}, reference=True)
    ((reference, values),) = run_ranks(1, "cpu", plain_step, plain, custom_family["PROBE_WEIGHT"])
    configs = [tiny(**JOB, **layout, model__probe=True) for layout in layouts]
    by_rank = run_ranks(ranks_of(layouts[0]), "cpu", each, traced_step, configs)
    for layout, results in zip(layouts, zip(*by_rank, strict=True), strict=True):
        result = compare(reference, [trace for trace, _ in results])
        assert result.ok, f"{case_id(layout)}\n{result}"
        assert [metrics for _, metrics in results] == [pytest.approx(values, rel=1e-5)] * 2


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [("loss", ("labels",), "already has a term named 'loss'"), ("mine", ("teacher",), "reads the field 'teacher'")],
)
def test_a_repeated_name_or_an_unknown_field_is_refused(name, fields, message):
    term = LossTerm()
    term.name, term.fields = name, fields
    with pytest.raises(InputError, match=message):
        Objective(mock.Mock(), torch.device("cpu"), ("tokens", "labels")).add(term)


def test_a_hidden_state_loss_sees_padding_as_any_ignored_label():
    labels, mesh = torch.tensor([[5, -100, PADDING]]), mock.Mock(size=lambda: 1, get_local_rank=lambda: 0)
    term, balancer = HiddenStateLoss(), LossTerm()
    term.name, balancer.name, balancer.begin = "probe", "balance", mock.Mock()
    term.count, term.summed, balancer.count = (mock.Mock(return_value=torch.ones(())) for _ in range(3))
    objective = Objective(mock.Mock(tp=mesh, dp_cp=mesh), torch.device("cpu"), ("labels",))
    objective.add_hidden_state_losses([term], [], [])
    objective.add(balancer)
    objective.begin([mock.Mock(labels=labels)], TokenCounts(labels=1, local_labels=1, tokens=3, is_masked=True))
    term.add_to(torch.zeros(1, 3, 4), {"labels": labels})
    assert term.count.call_args.args[0].tolist() == term.summed.call_args.args[1].tolist() == [[5, -100, -100]]
    assert balancer.count.call_args.args[0].tolist() == [[5, -100, PADDING]]
