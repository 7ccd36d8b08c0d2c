"""Distillation against a plain loop over two `transformers` models: both losses, every gradient, and the updates."""

import functools
import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import case_id, ranks_of
from tests.models.in_transformers import (
    MODELS,
    SPARSE_MODELS,
    STEPS,
    compare_on,
    make,
    reload,
    their_trace,
    training_job,
)
from tests.models.mtp_jobs import chats
from torchtitan.launch.ranks import run_ranks
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.resume import resume_job
from torchtitan.training.start import find_start

LARGER = {"hidden_size": 32, "num_hidden_layers": 3}


class Pair(NamedTuple):
    student: str
    teacher: str
    student_fields: dict
    teacher_fields: dict
    weight: float
    temperature: float
    z_loss: float = 0.0


PAIRS = {
    # Both cap their logits, and the teacher has more padding. No degree divides either vocabulary.
    "capped": Pair(
        "gemma3_text", "gemma3_text", {}, LARGER | {"vocab_size": 131, "final_logit_softcapping": 1.5}, 0.7, 2
    ),
    # The student's padding fills the whole second shard, and TP does not divide the teacher's heads.
    "padded": Pair("qwen2", "olmo2", {"vocab_size": 210}, LARGER | {"num_key_value_heads": 1}, 0.4, 1, z_loss=0.01),
    "sparse teacher": Pair("mistral", "deepseek_v3", {}, {"vocab_size": 104}, 1.0, 1),
    "both sparse": Pair("mixtral", "gpt_oss", {"vocab_size": 112}, LARGER, 0.5, 0.7),
    "hybrid teacher": Pair("olmo2", "qwen3_5_text", {}, LARGER, 0.5, 1),
}


def summed_losses(pair, student, teacher, tokens, labels):
    """Returns the cross-entropy, the divergence and the z-loss, each summed over the tokens that have a label."""
    counted = labels >= 0
    logits = student(tokens).logits[counted]
    with torch.no_grad():
        theirs = teacher(tokens, use_cache=False).logits[counted]
    shared = min(logits.size(1), theirs.size(1))
    log_q, log_p = (F.log_softmax(each[:, :shared] / pair.temperature, -1) for each in (logits, theirs))
    divergence = F.kl_div(log_q, log_p, log_target=True, reduction="sum")
    cross_entropy = F.cross_entropy(logits, labels[counted], reduction="sum")
    return torch.stack([cross_entropy, divergence, logits.logsumexp(1).square().sum()])


def plain_trace(home, pair, pieces_of=lambda batch: [(batch[:, :-1], batch[:, 1:])]):
    teacher = reload(home / "teacher")

    def losses_of(student, batch, record):
        pieces = pieces_of(batch)
        count = sum(int((labels >= 0).sum()) for _, labels in pieces)
        loss, divergence, z_loss = sum(summed_losses(pair, student, teacher, *piece) for piece in pieces) / count
        record.distillation_losses.append(divergence.item())
        return loss, (1 - pair.weight) * loss + pair.weight * pair.temperature**2 * divergence + pair.z_loss * z_loss

    return their_trace(home, losses_of=losses_of)


def make_pair(home, pair):
    usual = MODELS | SPARSE_MODELS
    make(home / "model", pair.student, **usual[pair.student] | pair.student_fields)
    make(home / "teacher", pair.teacher, **usual[pair.teacher] | pair.teacher_fields)


def job(home, pair, **layout):
    keys = {"teacher": home / "teacher", "weight": pair.weight, "temperature": pair.temperature}
    settings = {f"distillation__{name}": value for name, value in keys.items()}
    if pair.student in SPARSE_MODELS:  # the plain loop has no balancing loss
        settings["model__moe__aux_loss_weight"] = 0
    return training_job(home, **settings, training__z_loss_weight=pair.z_loss, **layout)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @functools.cache
    def prepare(name):
        make_pair(home := tmp_path_factory.mktemp("pair"), PAIRS[name])
        return home, plain_trace(home, PAIRS[name])

    return prepare


LAUNCHES = {
    "one rank": [("capped", {}), ("padded", {}), ("capped", {"reference": True}), ("padded", {"reference": True})],
    "two ranks": [("capped", {"tp": 2}), ("padded", {"tp": 2}), ("capped", {"pp": 2})],
    "layouts": [
        ("capped", {"cp": 2}),
        ("capped", {"shard": 2, "local": 1, "training__enable_cpu_offload": True}),
        ("padded", {"replicate": 2, "recompute": "full"}),
        ("padded", {"tp": 2, "whole_logits": True}),
        ("padded", {"pp": 2, "schedule": "ZBVZeroBubble", "recompute": "none"}),
        ("capped", {"pp": 2, "schedule": "Interleaved1F1B", "local": 2}),
        ("hybrid teacher", {"cp": 2}),
        ("hybrid teacher", {"tp": 2}),
    ],
    "experts": [
        ("sparse teacher", {"shard": 2, "ep": 2}),
        ("sparse teacher", {"tp": 2}),
        ("both sparse", {"tp": 2, "ep": 2}),
        ("both sparse", {"pp": 2}),
    ],
    "uneven": [("capped", {"shard": 3}), ("padded", {"pp": 3})],
    "eight ranks": [("both sparse", {"pp": 2, "cp": 2, "tp": 2, "ep": 4})],
}


@pytest.mark.parametrize(
    "launch",
    [pytest.param(name, marks=[] if name in ("one rank", "two ranks") else [pytest.mark.slow]) for name in LAUNCHES],
)
def test_each_layout_distils_as_a_plain_loop_does(launch, prepared):
    cases = LAUNCHES[launch]
    configs = [job(prepared(name)[0], PAIRS[name], **layout) for name, layout in cases]
    references = [prepared(name)[1] for name, _ in cases]
    assert all(len(each.distillation_losses) == STEPS and min(each.distillation_losses) > 0.01 for each in references)
    results = compare_on(ranks_of(cases[0][1]), references, configs)
    failed = [
        f"{name} {case_id(layout)}\n{each}" for (name, layout), each in zip(cases, results, strict=True) if not each.ok
    ]
    assert not failed, "\n".join(failed)


def conversations_of(world, config):
    """Returns each step's conversations, which the plain loop reads one at a time."""
    feed, steps = resume_job(config, find_start(config, world), world)[0].feed, []
    for _ in range(STEPS):
        steps.append([])
        for batch in feed.next().local_batches:
            for tokens, positions, labels in zip(*(field.tolist() for field in batch), strict=True):
                starts = [at for at, position in enumerate(positions) if position == 0]
                for start, stop in itertools.pairwise([*starts, len(tokens)]):
                    steps[-1].append(([tokens[start:stop]], [labels[start:stop]]))
    return steps


@pytest.mark.slow
def test_conversations_are_distilled_apart_and_only_where_they_have_labels(tmp_path):
    keys = chats(tmp_path)
    size = load_tokenizer(keys["model__tokenizer_path"]).vocab_size
    pair = Pair("qwen2", "mixtral", {"vocab_size": size}, LARGER | {"vocab_size": size + 30}, 0.6, 1.5)
    make_pair(tmp_path, pair)
    (steps,) = run_ranks(1, "cpu", conversations_of, job(tmp_path, pair, **keys))
    labels = [label for _, (row,) in steps[0] for label in row]
    assert len(steps[0]) > 4 and 0 < sum(label >= 0 for label in labels) < 0.8 * len(labels)
    pieces = iter([[tuple(map(torch.tensor, piece)) for piece in step if max(piece[1][0]) >= 0] for step in steps])
    expected = plain_trace(tmp_path, pair, lambda batch: next(pieces))
    layouts = [{"tp": 2, "ep": 2}, {"cp": 2}, {"pp": 2}]
    for result in compare_on(2, [expected] * len(layouts), [job(tmp_path, pair, **keys, **each) for each in layouts]):
        assert result.ok, str(result)
