"""The padding after conversations takes no part in balancing the experts."""

import pytest
import torch

from tests.chats import conversations, save_chats, save_tokenizer
from tests.data.corpora import on_text
from tests.helpers import case_id, ranks_of, tiny
from torchtitan.launch.ranks import run_ranks
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.training.job import build_job
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import one_process

CHATS = conversations(2, words=(1, 3), turns=(1, 1))


@pytest.fixture
def job(tmp_path):
    save_tokenizer(tmp_path / "tokenizer", "chatml")
    save_chats(tmp_path / "chats.jsonl", CHATS)
    keys = {"model__tokenizer_path": tmp_path / "tokenizer", "experts": 4, "model__moe__z_loss_weight": 0.01}
    return on_text(data=tmp_path / "chats.jsonl", layers=2, batch=2, local=2, steps=2, **keys)


def first_steps(world, configs):
    found = []
    for config in configs:
        job, gradients = build_job(config, world), {}
        job.optimizer.observers.append(lambda name, gradient, kept=gradients: kept.update({name: gradient.clone()}))
        figures = job.step(job.feed.next()).figures()
        routed = dict(job.model.buffers())["layers.0.moe.expert_counts"].sum().item()
        found.append((figures["aux_loss"], figures["router_z_loss"], gradients))
        tokens = sum(len(ChatEncoder(job.tokenizer).encode({"messages": chat}).ids) for chat in CHATS)
        assert routed == 2 * 2 * tokens  # two rows, and two experts for each token
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-6)


def test_more_padding_changes_no_loss_count_or_gradient(job):
    run_ranks(1, "cpu", first_steps, [tiny(**job | {"seq_len": length}) for length in (120, 240)])


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp": 2, "cp": 2}, {"pp": 2, "shard": 2, "batch": 4}], ids=case_id)
def test_no_layout_changes_that(job, layout):
    config = tiny(**job | layout, seq_len=120)
    (reference,) = run_ranks(1, "cpu", trace, one_process(config))
    result = compare(reference, run_ranks(ranks_of(layout), "cpu", trace, config, None, reference.routing))
    assert result.ok, str(result)
