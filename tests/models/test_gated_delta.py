"""The Gated DeltaNet layer on one process."""

import dataclasses

import pytest
import torch

from tests.helpers import tiny
from tests.models.gated_delta_checks import (
    CPU,
    DIM,
    HYBRID,
    assert_close,
    drawn,
    each_alone,
    layer_of,
    packed,
    positions_of,
    randomise,
    results,
    unpacked,
)
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.kernels import short_convolution
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.delta_rule import chunked
from torchtitan.models.build import allocate, build_module
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import FAMILIES, describe
from torchtitan.models.init import fill
from torchtitan.models.layers.cache import GenerationCache
from torchtitan.models.resolve import resolve_shape
from torchtitan.models.specs.decoder import LayerSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.recipe.notes import job_notes
from torchtitan.recipe.resolve import check_recipe

SPEC = GatedDeltaSpec(n_key_heads=2, n_value_heads=4, key_dim=8, value_dim=6)
# Documents start inside chunks of 16 and on their edges, and some are shorter than the convolution.
ROWS = [[37, 1, 10, 2, 1, 1, 18], [16, 3, 51], [70]]


@pytest.mark.parametrize("blocks", ["one block", "many blocks"])
@pytest.mark.parametrize(
    "changes",
    [{}, {"negative_eigenvalues": True, "n_value_heads": 2, "conv_size": 1}, {"n_value_heads": 6, "key_dim": 32}],
    ids=str,
)
def test_packed_chunks_give_the_recurrence_on_each_document_alone(changes, blocks, monkeypatch):
    if blocks == "many blocks":
        monkeypatch.setitem(chunked._BLOCK_ELEMENTS, "cpu", 2500)
        monkeypatch.setitem(short_convolution._BLOCK_ELEMENTS, "cpu", 1)
    spec, tensors = dataclasses.replace(SPEC, **changes), drawn(3, 70, DIM)
    fast, plain = layer_of(spec), layer_of(spec, "reference")
    expected = results(each_alone(unpacked(plain), ROWS), plain, *tensors)
    assert_close(results(packed(fast, positions_of(ROWS)), fast, *tensors), expected, 1e-12)
    assert_close(results(packed(plain, positions_of(ROWS)), plain, *tensors), expected, 1e-12)


def test_a_packed_model_gives_the_loss_and_gradients_of_each_document_alone():
    shape = check_recipe(tiny(**HYBRID), 1).shape
    allocate(model := build_module(shape, choose_kernels(CPU, work=Workload(document_masking=True))), CPU)
    tokens, labels = torch.randint(101, (2, 3, 70), generator=torch.Generator().manual_seed(0))
    weights = dict(randomise(model).named_parameters())

    def loss_and_gradients(loss):
        return dict(zip(weights, torch.autograd.grad(loss, [*weights.values()]), strict=True), loss=loss)

    sizes = [size for row in ROWS for size in row]
    documents = zip(tokens.view(1, -1).split(sizes, 1), labels.view(1, -1).split(sizes, 1), strict=True)
    expected = loss_and_gradients(sum(model(text, labels=targets) for text, targets in documents))
    assert_close(loss_and_gradients(model(tokens, positions_of(ROWS), labels)), expected, 1e-4)


@pytest.mark.parametrize(("width", "length"), [(4, 70), (4, 2), (4, 1), (1, 70), (9, 70)])
def test_the_convolution_takes_short_pieces_strided_inputs_and_a_strided_gradient(width, length):
    x, cotangent = drawn(5, length, 4).transpose(1, 3)
    before, weight = drawn(4, width, 5)
    leaves = [each.requires_grad_() for each in (x, before[:, 1:], weight[0].T)]
    whole = positions_of([*ROWS, [1] * 70]) + torch.tensor([[0], [1], [9], [0]])
    whole[1, 16:] -= 1  # two rows go on from what precedes them

    def output_and_gradients(plain):
        output = short_convolution.convolved_silu(*leaves, whole[:, :length], plain)
        return output, *torch.autograd.grad(output, leaves, cotangent)

    torch.testing.assert_close(*map(output_and_gradients, (False, True)), rtol=1e-12, atol=1e-12)


def test_the_layer_gives_the_output_and_gradients_of_transformers_on_each_document_alone():
    modeling = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    sizes = {"num_key_heads": 2, "num_value_heads": 4, "key_head_dim": 8, "value_head_dim": 6}
    config = modeling.Qwen3_5TextConfig(hidden_size=DIM, **{f"linear_{name}": size for name, size in sizes.items()})
    ours, theirs = layer_of(SPEC, dtype=torch.float32), modeling.Qwen3_5GatedDeltaNet(config, 0)
    parts = {name: [name] for name in ("A_log", "dt_bias", "norm.weight")} | {"out_proj.weight": ["wo.weight"]}
    parts |= {f"in_proj_{names}.weight": [f"w{name}.weight" for name in names] for names in ("qkv", "z", "a", "b")}
    parts["conv1d.weight"] = [f"conv_{name}.weight" for name in "qkv"]

    def joined(tensors):
        return {name: torch.cat([tensors[part] for part in names]) for name, names in parts.items()}

    theirs.load_state_dict(joined(ours.state_dict()))
    tensors = drawn(3, 70, DIM, dtype=torch.float32)
    found = results(packed(ours, positions_of(ROWS)), ours, *tensors)
    expected = results(each_alone(theirs, ROWS), theirs, *tensors)
    assert_close(joined(found) | {name: found[name] for name in ("output", "input")}, expected, 2e-5)


def against_float64(spec, x, cotangent, dtype, tolerance, a_log=None):
    fast, plain = layer_of(spec, dtype=dtype), layer_of(spec, "reference")
    if a_log is not None:
        fast.A_log.data.fill_(a_log)
    plain.load_state_dict(fast.state_dict())
    found = results(unpacked(fast), fast, x.to(dtype), cotangent.to(dtype))
    assert_close(found, results(unpacked(plain), plain, x, cotangent), tolerance)


def test_a_fast_decay_keeps_the_digits_of_its_own_small_gradient():
    """A head keeps about e^-20 of its state at each token, as some of Qwen's do at the start."""
    against_float64(SPEC, *drawn(2, 70, DIM), torch.float32, 2e-4, a_log=2.7)


def test_one_token_over_and_over_stays_accurate():
    """Equal keys with a beta near 2 give the triangular system whose powers are largest."""
    x, cotangent = drawn(1, 128, DIM)
    spec = dataclasses.replace(SPEC, key_dim=64, negative_eigenvalues=True)
    against_float64(spec, 4 * x[:, :1].expand_as(x), cotangent, torch.float32, 1e-3, a_log=-8)


def test_bfloat16_stays_near_the_recurrence():
    against_float64(SPEC, *drawn(2, 200, DIM), torch.bfloat16, 0.05)


def test_what_backward_keeps_is_linear_in_the_length_and_is_what_the_cost_says():
    spec = GatedDeltaSpec(2, 4, 32, 32)
    layer, cost = layer_of(spec, dtype=torch.bfloat16), spec.cost(DIM)

    def kept(length):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            unpacked(layer)(torch.zeros(1, length, DIM, dtype=torch.bfloat16, requires_grad=True))
        return sum(storages.values())

    short, double, long = map(kept, (64, 128, 640))
    assert long - short == 9 * (double - short)
    if layer.pointwise.use_native:
        counted = 2 * (cost.activations + DIM) + 4 * cost.float32_activations
        assert (double - short) / 64 == pytest.approx(counted, rel=0.03)


@pytest.fixture(scope="module")
def generator():
    shape = check_recipe(tiny(**HYBRID), 1).shape
    allocate(model := build_module(shape, choose_kernels(CPU)), CPU)
    return TextGenerator(randomise(model).eval(), describe(shape), 101)


@pytest.mark.parametrize("multiple", [1, 3], ids=["plain", "padded as for tp 3"])
def test_generation_from_the_state_equals_rereading_each_prompt_alone(generator, multiple):
    prompts, greedy = [list(range(37)), [3], [40, 41], [9, 8, 7, 6, 5]], Sampling(temperature=0)
    expected = [generator.generate([prompt], 10, greedy, cache=False)[0] for prompt in prompts]
    assert dataclasses.replace(generator, multiple=multiple).generate(prompts, 10, greedy) == expected
    assert all(len(set(row)) > 3 for row in expected)


def test_generation_keeps_one_size_for_any_length(generator):
    for length in (1, 200):
        cache = GenerationCache(length, torch.tensor([length]))
        with torch.no_grad():
            generator.model(torch.zeros(1, length, dtype=torch.int64), cache=cache)
        assert [tensor.untyped_storage().nbytes() // 4 for tensor in cache[0].state] == [3 * (24 + 24 + 72), 72 * 4]


def initial(spec, name):
    param = spec.tensors(DIM, 0.02)[name]
    fill(values := torch.empty(param.shape), name, param.init, seed=0)
    return values


def test_a_family_chooses_the_initial_decay_without_changing_the_function():
    olmo = GatedDeltaSpec(1, 4096, 4, 4)
    qwen = dataclasses.replace(olmo, init="qwen")
    rates, steps = initial(qwen, "A_log").exp(), torch.nn.functional.softplus(initial(olmo, "dt_bias"))
    assert 0.01 <= rates.min() < 0.1 and 15.9 < rates.max() <= 16
    assert [steps.min(), steps.median(), steps.max()] == pytest.approx([0.001, 0.01, 0.1], rel=0.1)
    assert (initial(qwen, "dt_bias") == 1).all() and qwen == olmo


def test_the_optimizer_and_the_initial_values_know_each_parameter():
    params = check_recipe(tiny(**HYBRID), 1).description.params
    own = {name.split(".")[3]: param for name, param in params.items() if name.startswith("layers.2.attention.")}
    assert {name for name, param in own.items() if param.is_matrix} == {f"w{name}" for name in "qkvzabo"}
    assert {name for name, param in own.items() if not param.decay_scale} == {"A_log", "dt_bias"}
    assert own["wo"].init.std == pytest.approx(0.02 / 6**0.5)  # it shrinks with the depth, as attention's does


def test_the_flops_of_a_token_do_not_grow_with_the_length():
    cost = SPEC.cost(DIM)
    weights, state, convolved = DIM * (2 * 16 + 3 * 24 + 2 * 4), 4 * 8 * 6, 2 * 16 + 24
    assert cost.flops_per_token(8) == cost.flops_per_token(2**20) == 6 * (weights + 3 * state + 4 * convolved)


@pytest.mark.parametrize(
    ("case", "ranks", "message"),
    [
        ({"tp": 2, "model__linear_key_heads": 3}, 2, "divide the model's 3 Gated DeltaNet key heads. Use 1 or 3."),
        ({"model__linear_value_heads": 8}, 1, "multiple of the 6 key heads of Gated DeltaNet. Use 6 or 12,"),
        ({"model__linear_value_heads": 4}, 1, "Use 6, or change model.linear_key_heads"),
        ({"model__linear_attention_layers": "[3]"}, 1, "names layer 3"),
        ({"model__linear_attention": "fla", "cp": 2}, 2, "needs their transitions in float32"),
        ({"model__linear_attention": "fla", "training__bitwise": True}, 1, "its kernels are chosen by timing"),
    ],
)
def test_what_cannot_work_is_refused(case, ranks, message):
    with pytest.raises(InputError, match=message):
        check_recipe(tiny(**HYBRID | case), ranks)


def test_a_back_end_with_no_layer_gets_a_note():
    note = "model.linear_attention: no effect, since no layer has Gated DeltaNet."
    assert note in job_notes(check_recipe(tiny(model__linear_attention="chunked"), 1))
    assert note not in job_notes(check_recipe(tiny(**HYBRID, model__linear_attention="chunked"), 1))


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.has_specs])
def test_every_family_takes_recurrent_layers_a_gate_and_sinks(name):
    model = ModelConfig(name=name, linear_attention_layers=[1], attention_gate=True, attention_sinks=True)
    first, second, *rest = (layer.attention for layer in resolve_shape(model, 64).spec.layers)
    assert isinstance(second, GatedDeltaSpec)
    assert all(attention.gate and attention.sinks for attention in (first, *rest))


def test_a_family_that_makes_its_own_layers_refuses_recurrent_ones():
    class OwnLayers(DecoderShape):
        def layer(self, index):
            return LayerSpec(self.attention(index), self.feed_forward(index), self.norm())

    sizes = dataclasses.asdict(resolve_shape(ModelConfig(linear_attention_layers=[1]), 64))
    with pytest.raises(InputError, match="names layer 1, where a llama3 has a mixer of its own"):
        OwnLayers(**sizes).check()


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        (
            {"linear_attention_layers": [0], "sliding_window": 8, "sliding_window_layers": [0, 1]},
            "model.sliding_window_layers: no effect on layer 0, which has Gated DeltaNet.",
        ),
        (
            {"name": "smollm3", "linear_attention_layers": [0], "nope_layers": [0]},
            "model.nope_layers: no effect on layer 0, which has Gated DeltaNet.",
        ),
        (
            {"name": "qwen3_5"},
            "the keys of attention and RoPE: no effect, since every layer has Gated DeltaNet. For a hybrid, list "
            "fewer layers in model.linear_attention_layers.",
        ),
        (
            {"name": "olmo3", "sliding_window": 0, "rope_local_theta": 5.0},
            "model.rope_local_theta: no effect, since no layer has a window.",
        ),
        (
            {"name": "olmo3", "rope_scaling": "yarn"},
            "model.rope_scaling: no effect, since it applies only to layers without a window.",
        ),
    ],
)
def test_an_option_of_attention_that_reaches_no_layer_gets_a_note(keys, note):
    assert resolve_shape(ModelConfig(n_layers=2, **keys), 64).notes() == [note]
