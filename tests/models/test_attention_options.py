"""The gate, the sinks and partial RoPE of attention: against their formulas, and on layouts against one process."""

import math

import pytest
import torch

from tests.helpers import case_id, tiny
from tests.kernels.attention_checks import GATE_AND_SINKS
from tests.models.sharp import sharp
from tests.parallel.bits import bits_of, differing
from tests.parallel.packed import trace_packed
from tests.parity import Table, tiered
from torchtitan.errors import InputError
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.models.families import describe
from torchtitan.models.resolve import resolve_shape
from torchtitan.models.specs.mixer import MixerInputs
from torchtitan.verify.trial import plan_trial

SMALL = GATE_AND_SINKS | {"layers": 2, "steps": 2}
ALL = SMALL | {"model__rope_fraction": 0.5, "model__head_dim": 8}
WINDOW = {"model__sliding_window": 5, "model__sliding_window_layers": "0"}
LATENT = SMALL | {"model__name": "deepseek_v3", "experts": 0, "model__n_kv_heads": 12, "model__head_dim": 8}
LATENT |= {"model__qk_rope_head_dim": 4, "model__v_head_dim": 6, "model__kv_lora_rank": 12}


def by_formula(x, weights, positions, window, yarn):
    """Twelve heads of 12 channels on six of keys. RoPE turns the first 8 channels, with a theta of 100."""

    def heads(name, count):
        return (x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]).unflatten(-1, (count, 12))

    def rotated(each):
        columns = list(each.unbind(-1))
        for pair in range(4):
            frequency, gain = 100 ** (-2 * pair / 8), 1.0
            if yarn:  # in 64 positions, no pair turns 32 times, and the fourth is the first to turn less than once
                frequency, gain = frequency * (1 - pair / 3 + pair / 3 / 4), 1 + 0.1 * math.log(4)
            angle, (a, b) = positions[..., None].double() * frequency, columns[2 * pair : 2 * pair + 2]
            columns[2 * pair] = gain * (a * angle.cos() - b * angle.sin())
            columns[2 * pair + 1] = gain * (a * angle.sin() + b * angle.cos())
        return torch.stack(columns, -1)

    group, index = torch.arange(12) // 2, torch.arange(x.size(1))
    q, k, v = rotated(heads("wq", 12)), rotated(heads("wk", 6))[:, :, group], heads("wv", 6)[:, :, group]
    age = index[:, None] - index
    seen = (age >= 0) & (age < window) & (age <= positions[..., None])
    powers = (torch.einsum("bqhc,bkhc->bhqk", q, k) / 12**0.5).exp() * seen[:, None]
    shares = powers / (weights["sinks"].exp()[:, None, None] + powers.sum(-1, keepdim=True))
    out = torch.einsum("bhqk,bkhc->bqhc", shares, v) / (1 + (-heads("wg", 12)).exp())
    return out.flatten(2) @ weights["wo.weight"].T + weights["wo.bias"]


@pytest.mark.parametrize("yarn", [False, True])
@pytest.mark.parametrize("attention", ["native", "sdpa", "reference"])
def test_a_layer_computes_its_formula(attention, yarn):
    case = ALL | WINDOW | {"model__head_dim": 12, "model__rope_fraction": 0.7, "model__attention_bias": True}
    case |= {"model__rope_theta": 100, "model__rope_scaling": "yarn" if yarn else "none"}
    case |= {"model__rope_factor": 4, "model__rope_original_length": 64} if yarn else {}
    shape, model = sharp(case, attention, masked=True)
    layer, positions = model.layers["0"].attention, torch.tensor([[*range(20)], [*range(7), 0, *range(12)]])
    x, grad = torch.randn(2, 2, 20, shape.dim)
    ours = {"x": x.requires_grad_(), **dict(layer.named_parameters())}
    plain = {name: each.detach().double().requires_grad_() for name, each in ours.items()}
    out = layer(x, MixerInputs(positions, shape.spec.layers[0].attention.position_embedding(positions)))
    expected = by_formula(plain["x"], plain, positions, 5, yarn)
    found = out, *torch.autograd.grad(out, [*ours.values()], grad)
    wanted = expected, *torch.autograd.grad(expected, [*plain.values()], grad.double())
    for name, one, other in zip(["output", *ours], found, wanted, strict=True):
        assert (one - other).abs().max() < 2e-5 * other.abs().max(), name


def test_latent_attention_has_a_gate_and_sinks():
    shape, model = sharp(LATENT)
    layer, positions, x = model.layers["0"].attention, torch.arange(1)[None], torch.randn(3, 1, shape.dim)
    latent, k_rotary = layer.wkv_a(x).split([12, 4], -1)
    k_plain, v = layer.wkv_b(layer.kv_norm(latent.contiguous())).unflatten(-1, (12, -1)).split([4, 6], -1)
    k = torch.cat([k_plain, k_rotary[:, :, None].expand(-1, -1, 12, -1)], -1)
    score = (layer.wq(x).unflatten(-1, (12, -1)) * k).sum(-1) / 8**0.5  # a lone token has one, and no rotation
    expected = layer.wo((v * torch.sigmoid(score - layer.sinks)[..., None]).flatten(2) * layer.wg(x).sigmoid())
    found = layer(x, MixerInputs(positions, shape.spec.layers[0].attention.position_embedding(positions)))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("case", [ALL | WINDOW, LATENT | WINDOW], ids=["grouped", "latent"])
@pytest.mark.parametrize("prompts", [[[5, 9, 2, 77, 31, 8, 8], [3], [40, 41, 42]], [[5, 9]]], ids=["unequal", "one"])
def test_generation_from_the_cache_is_that_of_the_forward_pass(case, prompts):
    shape, model = sharp(case)
    generator = TextGenerator(model.eval(), describe(shape), vocab_size=101)
    for prompt, made in zip(prompts, generator.generate(prompts, 20, Sampling(temperature=0)), strict=True):
        assert model(torch.tensor([prompt + made]))[0, len(prompt) - 1 : -1].argmax(-1).tolist() == made


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        (LATENT | {"model__rope_fraction": 0.5}, "model.rope_fraction = 0.5 means nothing to latent attention"),
        ({"model__rope_fraction": 0.75}, "leaves RoPE 3 of a head's 4 channels"),
        ({"model__rope_fraction": 0.1}, "leaves RoPE 0 of a head's 4 channels"),
    ],
)
def test_a_fraction_that_rope_cannot_rotate_is_refused(case, phrase):
    with pytest.raises(InputError, match=phrase):
        describe(resolve_shape(tiny(**case).model))


@pytest.mark.parametrize(("fraction", "rotated"), [(0.25, 2), (0.375, 4), (0.0625, 2), (1.0, 8)])
def test_verify_leaves_rope_whole_pairs_of_a_smaller_head(fraction, rotated):
    config = tiny(model__dim=2048, model__head_dim=128, model__rope_fraction=fraction)
    trial = plan_trial(config, 1, 101, on_cpu=True)
    assert resolve_shape(trial.layout.model).spec.layers[0].attention.rope_dim == rotated


def test_the_gate_is_a_matrix_and_the_sinks_are_not():
    plain, full = (describe(resolve_shape(tiny(**ALL | off).model)) for off in (dict.fromkeys(GATE_AND_SINKS), {}))
    added = {name.split(".", 2)[2]: each.is_matrix for name, each in full.params.items() if name not in plain.params}
    assert added == {"attention.wg.weight": True, "attention.sinks": False}
    assert full.cost.parameters - plain.cost.parameters == 2 * (96 * 40 + 12)
    assert full.flops_per_token(36) - plain.flops_per_token(36) == 2 * 6 * 96 * 40


MASKED, BY_OP = {"data__document_masking": True}, {"recompute": "selective", "selective": "op"}
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager"}
CASES = [
    ALL | WINDOW | MASKED | BY_OP | {"cp": 2},
    ALL | {"tp": 2, "model__attention_bias": True, "model__qk_norm": "head"},
    ALL | WINDOW | {"cp": 2, "rotate": "alltoall", "model__attention": "sdpa", "recompute": "full"},
    ALL | MASKED | {"pp": 2, "schedule": "InterleavedZeroBubble", "layers": 4},
    ALL | {"shard": 2, "optimizer__name": "Muon", "model__attention": "sdpa"} | BY_OP,
    ALL | WINDOW | MASKED | COMPILED | BY_OP | {"cp": 2},
    ALL | WINDOW | COMPILED | {"tp": 2, "model__name": "gemma3", "recompute": "full"},
    LATENT | MASKED | {"tp": 2, "cp": 2, "rotate": "alltoall"},
    ALL | WINDOW | MASKED | {"cp": 2, "pp": 2, "schedule": "ZBVZeroBubble", "layers": 4},
]
TABLE = Table(CASES, trace_packed)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in CASES[:2]), ids=case_id)
def test_a_layout_matches_one_process(case):
    TABLE.assert_matches(case)


@pytest.mark.slow
def test_the_bitwise_mode_keeps_the_bits():
    recipe = ALL | WINDOW | {"precision": "bfloat16", "optimizer__name": "Muon"}
    alone, *others, split, more = bits_of(
        recipe,
        recipe | BY_OP | {"shard": 2, "threads": 3},
        recipe | {"pp": 2, "recompute": "full"},
        recipe | {"cp": 2},
        recipe | {"cp": 2, "threads": 2, "local": 2} | BY_OP,
    )
    assert alone["layers.1.attention.sinks"].all()
    assert [differing(found, alone) for found in others] == [[], []] and not differing(more, split)
