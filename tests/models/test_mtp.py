"""Multi-token prediction on one process, against `transformers`' layers on each document alone."""

from dataclasses import asdict, replace
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers import tiny
from tests.models.mtp_jobs import MTP, VALIDATED, chats, packed
from tests.models.plain_mtp import PlainMTP
from tests.parity import each
from torchtitan.errors import InputError
from torchtitan.kernels.loss import IGNORE
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.init import Init, fill
from torchtitan.models.multi_token import shift_for_depths
from torchtitan.models.specs.decoder import DecoderSpec
from torchtitan.recipe.resolve import check_recipe
from torchtitan.training.job import build_job

SMALL = MTP | {"model__n_heads": 4, "model__n_kv_heads": 2, "batch": 3, "local": 2}
Z_LOSS = {"training__z_loss_weight": 0.05}
CASES = {
    "whole rows": lambda folder: {},
    "one depth, tied": lambda folder: {"model__mtp__depth": 1, "tied": True, **Z_LOSS},
    "reference kernels": lambda folder: {"reference": True, **Z_LOSS},
    "documents": lambda folder: packed(folder, [1, 2, 3, 4, 9, 20]),
    "conversations": chats,
    "no target at depth 2": lambda folder: packed(folder, [1, 2, 3]),
    "no target at all": lambda folder: packed(folder, [1, 2]) | {"reference": True},
    "rows shorter than the depth": lambda folder: {"seq_len": 2, "model__mtp__depth": 3},
}
EMPTY_DEPTHS = {"no target at depth 2": 1, "no target at all": 2, "rows shorter than the depth": 2}


def first_step(world, config):
    """Starts from weights at which attention is far from uniform, and the norms' gains differ."""
    job, gradients = build_job(config, world), {}
    for name, weight in job.model.weights.items():
        fill(weight, name, Init(std=0.15, mean=float(weight.ndim == 1)), seed=1)
    weights = {name: weight.detach().numpy().copy() for name, weight in job.model.weights.items()}
    job.optimizer.observers.append(lambda name, gradient: gradients.update({name: gradient.numpy().copy()}))
    with mock.patch.object(job.feed.mixture, "advance", wraps=job.feed.mixture.advance) as advance:
        result = job.step(job.feed.next())
    figures = {"loss": result.loss.item(), **result.figures()}
    return job.recipe.shape, weights, advance.call_args.args[0].batch, figures, gradients


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    configs = [tiny(**SMALL | case(tmp_path_factory.mktemp("data"))) for case in CASES.values()]
    return dict(zip(CASES, zip(configs, run_ranks(1, "cpu", each, first_step, configs)[0], strict=True), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_the_losses_and_every_gradient_are_those_of_each_document_alone(name, outcomes):
    config, (shape, weights, samples, figures, gradients) = outcomes[name]
    loss, mtp_loss, targets, expected = PlainMTP(shape, weights).step(samples, config.training.z_loss_weight)
    assert targets.count(0) == EMPTY_DEPTHS.get(name, 0)
    assert (figures["loss"], figures["mtp_loss"]) == pytest.approx((loss, mtp_loss), abs=1e-5)
    assert gradients.keys() == expected.keys()
    largest = max(each.abs().max() for each in expected.values())
    for weight, gradient in expected.items():
        assert np.abs(gradients[weight] - gradient.numpy()).max() <= 1e-5 * largest, weight


def test_a_depth_reads_and_predicts_nothing_beyond_its_document():
    sample, opens = np.array([[10, 11, 12, 20, 30, 31, 32, 40]]), np.array([[1, 0, 0, 1, 1, 0, 0, 1]], bool)
    tokens, labels = shift_for_depths(sample[:, :-1], sample[:, 1:], opens, depth=1, padding=-7)
    assert tokens.tolist() == [[11, 12, 12, 20, 31, 32, 32]]
    assert labels.tolist() == [[12, IGNORE, -7, -7, 32, IGNORE, -7]]


def balanced_step(world, config):
    """With even scores, each layer's auxiliary loss is its weight, if it is divided by that layer's own tokens."""
    job = build_job(config, world)
    for name, weight in job.model.weights.items():
        weight.data.mul_("router" not in name)
    figures = job.step(batch := job.feed.next()).figures()
    positions = torch.cat([part.positions for part in batch.without_blanks()]).numpy()
    return figures, positions, {name: buffer.tolist() for name, buffer in job.model.buffers()}


def test_a_sparse_depth_is_balanced_over_its_own_tokens(tmp_path):
    sparse = SMALL | {"experts": 4, "model__moe__aux_loss_weight": 0.5, "model__moe__bias_update_rate": 0.25}
    configs = [tiny(**sparse | packed(tmp_path, lengths)) for lengths in ([1, 2, 5], [1])]
    (figures, positions, buffers), (without_tokens, *_) = run_ranks(1, "cpu", each, balanced_step, configs)[0]
    assert figures["aux_loss"] == pytest.approx(4 * 0.5)
    for layer, shift in {1: 0, 2: 1, 3: 2}.items():
        routed = (positions >= shift).sum()
        assert buffers[f"layers.{layer}.moe.expert_counts"] == [routed, routed, 0, 0]
        assert buffers[f"layers.{layer}.moe.expert_bias"] == [-0.25, -0.25, 0.25, 0.25]
    assert without_tokens["aux_loss"] == pytest.approx(2 * 0.5) and np.isfinite([*without_tokens.values()]).all()


SIZES = [(2, 0), (3, 0), (2, 2)]


def counted_work(world, config):
    job = build_job(config, world)
    with FlopCounterMode(display=False) as scoring:
        held_out = job.validation.run().figures()
    with FlopCounterMode(display=False) as training:
        loss = job.step(job.feed.next()).loss.item()
    claimed = job.model.description.flops_per_token(config.training.seq_len) * job.step.tokens
    return (loss, held_out, scoring.get_total_flops()), training.get_total_flops(), claimed


@pytest.fixture(scope="module")
def work():
    """What `counted_work` returns, by the numbers of layers and depths."""
    case = SMALL | VALIDATED | {"reference": True, "local": 3}
    configs = {(n, depth): tiny(**case | {"layers": n, "model__mtp__depth": depth}) for n, depth in SIZES}
    return dict(zip(configs, run_ranks(1, "cpu", each, counted_work, list(configs.values()))[0], strict=True))


def test_the_depths_count_in_mfu_and_leave_the_trunk_and_its_scoring_alone(work):
    (without, *_), (with_depths, counted, claimed) = work[2, 0], work[2, 2]
    assert with_depths == without and counted == claimed


def test_a_depth_computes_one_block_with_its_projection_and_one_loss(work):
    config, flops = tiny(**SMALL), {sizes: counted for sizes, (_, counted, _) in work.items()}
    dim, tokens = config.model.dim, config.training.global_batch_size * config.training.seq_len
    block, projection_and_loss = flops[3, 0] - flops[2, 0], 6 * tokens * dim * (2 * dim + config.model.vocab_size)
    assert flops[2, 2] - flops[2, 0] == 2 * (block + projection_and_loss)


def test_a_family_that_writes_its_own_decoder_gets_the_depths():
    class Own(DecoderShape):
        def decoder(self):
            layers = (self.layer(0), replace(self.layer(1), pre_norm=None, post_norm=self.norm()))
            return DecoderSpec(self.dim, self.vocab_size, layers, self.norm())

    shape = check_recipe(tiny(**MTP), 1).shape
    spec = Own(**asdict(shape)).spec
    assert spec.mtp_layers == (spec.layers[1],) * 2 != shape.spec.mtp_layers


def test_a_hybrids_depth_has_attention():
    spec = check_recipe(tiny(**MTP, model__linear_attention_layers="1"), 1).shape.spec
    assert spec.mtp_layers == (spec.layers[0],) * 2


def test_the_automatic_cuts_count_the_depths_and_their_losses():
    def layers_of_first_stage(depth):
        recipe = check_recipe(tiny(pp=2, layers=12, model__mtp__depth=depth, model__vocab_size=200), 2)
        return sum(unit.endswith(".attention") for unit in recipe.pipeline.stages[0])

    assert [layers_of_first_stage(depth) for depth in (0, 2, 4)] == [6, 8, 10]


@pytest.mark.parametrize("cut", ["layers.2.feed_forward", "layers.3", "output"])
def test_a_cut_between_a_depth_and_the_output_layer_is_refused(cut):
    with pytest.raises(InputError, match=r"belongs to multi-token prediction.*at layers\.2 or earlier"):
        check_recipe(tiny(**MTP, pp=2, cuts=cut), 2)


def test_a_weight_with_no_depth_gets_a_note():
    assert "model.mtp.loss_weight: no effect" in "".join(check_recipe(tiny(model__mtp__loss_weight=0.3), 1).notes())
