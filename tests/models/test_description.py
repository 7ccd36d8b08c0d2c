"""What a model says of its parameters, mixers and stage units, and what follows from that."""

import math
import runpy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.checkpoint.foreign_models import refusal as command_refusal
from tests.helpers import ROOT, case_id, ranks_of, tiny
from tests.jobs import finish, refusal, tensors_at
from torchtitan import Init, InputError, ParamSpec
from torchtitan.checkpoint.interop.hf_config import architecture_for
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.layout.degrees import Layout
from torchtitan.models.build import allocate, build_module
from torchtitan.models.description import describe_decoder
from torchtitan.models.families import describe
from torchtitan.models.init import RowBlocks, fill
from torchtitan.models.specs.mixer import MixerInputs
from torchtitan.parallel.module_checks import check_module
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import one_process

PLUGIN, CPU = ROOT / "tests" / "models" / "new_layers.py", torch.device("cpu")
NEW = {"plugins": PLUGIN, "model__name": "new_layers", "layers": 3}
SHIFT = NEW | {"model__has_shift": True}
GPT2 = {"plugins": ROOT / "examples" / "gpt2.py", "model__name": "gpt2", "layers": 1}


@pytest.fixture(autouse=True)
def plugin():
    runpy.run_path(str(GPT2["plugins"]))
    return runpy.run_path(str(PLUGIN))


def shape_of(**case):
    return check_recipe(tiny(**case), ranks_of(case)).shape


def initialised(shape, kernels):
    allocate(model := build_module(shape, kernels), CPU)
    for name, weight in model.named_parameters():
        fill(weight, name, describe(shape).params[name].init, seed=0)
    return model


def test_an_initialiser_is_a_function_of_seed_name_and_position():
    def values(function, name="w", seed=0):
        fill(weight := torch.empty(700, 300), name, Init(function=function), seed)
        return weight

    assert torch.equal(values(lambda uniform, index: index).flatten(), torch.arange(700 * 300.0))

    def log_uniform(uniform, index):
        return 0.001 * np.exp(uniform * math.log(100))

    first = values(log_uniform)
    assert first.min() >= 0.001 and first.max() <= 0.1 and first.median().item() == pytest.approx(0.01, rel=0.02)
    assert not torch.equal(first, values(log_uniform, seed=1)) and not torch.equal(first, values(log_uniform, "v"))
    blocks = RowBlocks("w", first.shape, Init(function=log_uniform), 0)
    blocks.generate(tops := blocks.touching(range(300, 301)), alone := blocks.buffer(1, "cpu"))
    assert tops.start > 0 and torch.equal(alone, first[tops.start :][: blocks.height])


@pytest.mark.parametrize("wrong", [{"role": "gain"}, {"tp_dim": 1}, {"lr_scale": -1.0}], ids=str)
def test_a_wrong_param_spec_is_refused(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        ParamSpec((4,), Init(), **wrong)


def test_a_frozen_parameter_gets_no_gradient_under_either_of_its_names():
    shape = shape_of(**NEW, tied=True, model__frozen_prefix="tok_embeddings")
    description, tokens = describe(shape), torch.arange(12).view(2, 6)
    assert description.tied == {"output.weight": "tok_embeddings.weight"}
    assert not description.params["output.weight"].trainable and "output.weight" not in description.unique_params
    (model := initialised(shape, choose_kernels(CPU)))(tokens, None, tokens).backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == ["tok_embeddings.weight"]


def test_a_hand_written_module_answers_as_a_family_of_specs_does():
    description = describe(shape_of(**GPT2, tied=True))
    assert description.cost.units == describe(shape_of(layers=1)).cost.units
    assert description.tied == {"lm_head.weight": "wte.weight"}
    expected = {
        "wpe.weight": ("embedding", 0, "tok_embeddings"),
        "h.0.ln_1.weight": ("norm", None, "layers.0.attention"),
        "h.0.attn.query.weight": ("matrix", 0, "layers.0.attention"),
        "h.0.attn.query.bias": ("bias", 0, "layers.0.attention"),
        "h.0.mlp.project.weight": ("matrix", 1, "layers.0.feed_forward"),
        "h.0.mlp.project.bias": ("bias", None, "layers.0.feed_forward"),
        "ln_f.weight": ("norm", None, "norm"),
        "lm_head.weight": ("head", 0, "output"),
    }
    for name, facts in expected.items():
        assert (description.params[name].role, description.params[name].tp_dim, description.unit_of(name).name) == facts


def test_a_layer_may_be_a_mixer_alone_which_learns_where_documents_start():
    shape = shape_of(**SHIFT)
    assert [unit.name for unit in describe(shape).units if unit.layer == 1] == ["layers.1.attention"]
    model = initialised(shape, choose_kernels(CPU, work=Workload(document_masking=True)))
    assert describe(shape).cost.parameters == sum(weight.numel() for weight in model.parameters())
    tokens, positions = torch.arange(9)[None], torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
    torch.testing.assert_close(model(tokens, positions)[:, 4:], model(tokens[:, 4:]))


def test_a_mixer_that_reads_across_documents_is_refused_under_a_mask(monkeypatch):
    job = shape_of(**SHIFT), Layout(), tiny().parallelism, CPU
    check_module(*job, document_masking=True)
    monkeypatch.setattr(MixerInputs, "document_starts", property(lambda self: torch.arange(32)[None] == 0))
    check_module(*job)
    with pytest.raises(InputError, match=r"layers\.1\.attention mixes tokens"):
        check_module(*job, document_masking=True)


def test_a_mixer_is_refused_by_name_where_it_has_no_rule():
    for degree, rule in (("tp", "tensor"), ("cp", "context")):
        with pytest.raises(InputError, match=f"the Shift of layer 1 has no rule for {rule} parallelism"):
            shape_of(**SHIFT, **{degree: 2})
    shape = shape_of(**SHIFT, tp=2, split_attention="0,2")
    with pytest.raises(InputError, match="the Shift of layer 1 has no rule for the cache"):
        describe(shape).check_cache("")
    with pytest.raises(InputError, match="is a new_layers with Shift layers"):
        architecture_for(shape)
    assert not describe(shape).supports_prefix_trees and describe(shape_of(**NEW)).supports_prefix_trees


@pytest.mark.parametrize(("degree", "rule"), [("tp", "tensor"), ("cp", "context")])
def test_training_without_a_rule_ends_with_status_2(tmp_path, degree, rule):
    assert f"the Shift of layer 1 has no rule for {rule} parallelism" in refusal(tmp_path, **SHIFT, **{degree: 2})


def test_a_mixers_buffer_is_saved_and_generating_without_a_rule_ends_with_status_2(tmp_path, capsys):
    finish(tmp_path, **SHIFT, steps=2, dataset="sample", model__vocab_size=None)
    assert tensors_at(tmp_path, 2)["layers.1.attention.share"].std() > 0.1
    words = f"--checkpoint={tmp_path}/checkpoint/step-2", f"--job.plugins={PLUGIN}", "--job.device=cpu", "--prompt=The"
    assert "the Shift of layer 1 has no rule for the cache" in command_refusal(capsys, "generate", *words)


def test_a_mixers_buffer_has_values_that_follow_the_seed():
    first, again, other = (build_module(shape_of(**SHIFT), seed=seed).layers["1"].attention for seed in (0, 0, 1))
    assert torch.equal(first.share, again.share) and not torch.equal(first.share, other.share)
    assert all(weight.is_meta for weight in first.parameters())


@pytest.mark.parametrize(("case", "is_unknown"), [(NEW, False), (SHIFT, True), (GPT2, True)])
def test_only_a_mixer_that_says_so_goes_without_the_safeguards(case, is_unknown):
    recipe = check_recipe(tiny(**case, precision="bfloat16", recompute="none"), 1)
    assert recipe.needs_fsdp == recipe.description.may_draw_random_numbers == is_unknown


def test_a_changed_role_leaves_a_linear_a_linear(monkeypatch):
    shape = shape_of(**NEW)
    monkeypatch.setattr(type(shape), "configure_parameter", lambda self, name, param: replace(param, role="other"))
    description = describe(shape, depth_init=False)  # which nothing has read yet
    unit = description.unit_of("layers.0.feed_forward")
    assert description.params_of(unit)["w2.weight"].role == "other"
    assert set(description.linears(unit, 0)) == {"w1", "w3"} and description.linears(unit, 1) == ("w2",)


@pytest.mark.parametrize("change", [{"shape": (3, 3)}, {"tp_dim": 1}, {"routed": True}, {"tied_to": "w"}], ids=str)
def test_configure_parameter_cannot_change_how_the_module_is_built(monkeypatch, change):
    shape = shape_of(**NEW)
    monkeypatch.setattr(
        type(shape),
        "configure_parameter",
        lambda self, name, param: replace(param, **change) if "wq" in name else param,
    )
    describe_decoder.cache_clear()
    with pytest.raises(InputError, match=f"cannot change `{next(iter(change))}` of layers.0.attention.wq.weight"):
        build_module(shape)


@pytest.mark.parametrize("tied_to", ["gain", "layers.1.attention.gain", None])
def test_a_tie_in_a_mixer_is_refused_whether_declared_or_not(monkeypatch, tied_to):
    shape = shape_of(**SHIFT)
    mixer = type(shape.spec.layers[1].attention)
    tensors, build = mixer.tensors, mixer.module

    def with_twin(*args):
        params = tensors(*args)
        return params | {"twin": replace(params["gain"], tied_to=tied_to)}

    def build_with_twin(*args):
        module = build(*args)
        module.twin = module.gain
        return module

    monkeypatch.setattr(mixer, "tensors", with_twin)
    monkeypatch.setattr(mixer, "module", build_with_twin)
    describe_decoder.cache_clear()
    with pytest.raises(InputError, match=r"layers.1.attention.twin is tied to another parameter"):
        build_module(shape)


def test_a_projection_norm_in_a_hand_written_mlp_spans_the_ranks():
    config = tiny(plugins=PLUGIN.with_name("normed_mlp.py"), model__name="normed_mlp", layers=1, tp=2, steps=1)
    (reference,) = run_ranks(1, "cpu", trace, one_process(config))
    assert (result := compare(reference, run_ranks(2, "cpu", trace, config))).ok, str(result)


def test_an_export_is_refused_for_experts_that_no_architecture_has():
    with pytest.raises(InputError, match="cannot be written for Hugging Face"):
        architecture_for(shape_of(**NEW, experts=4, model__mlp_kind="ungated"))


def test_a_module_that_differs_from_its_spec_is_refused(monkeypatch):
    shape = shape_of(**SHIFT)
    mixer = type(shape.spec.layers[1].attention)
    build = mixer.module
    monkeypatch.setattr(mixer, "module", lambda self, dim, kernels, dropout: build(self, dim + 1, kernels, dropout))
    with pytest.raises(InputError, match=r"layers.1.attention.gain is \[40\] in the spec's tensors, but \[41\]"):
        build_module(shape)


def plain_experts(moe, x, kind):
    """Runs every expert on every token, with the activations as their papers give them."""
    weights, choices = moe.router(x, moe.expert_bias, moe.expert_counts, None)
    experts = moe.experts
    gate = torch.einsum("bsd,ehd->bseh", x, experts.w1) + experts.w1_bias
    if kind == "ungated":
        hidden = F.relu(gate) ** 2
    else:
        gate, up = gate.clamp(max=0.1), torch.einsum("bsd,ehd->bseh", x, experts.w3) + experts.w3_bias
        hidden = (up.clamp(-0.1, 0.1) + 1) * gate * torch.sigmoid(1.702 * gate)
    outputs = torch.einsum("bseh,edh->bsed", hidden, experts.w2) + moe.output_bias
    return (outputs.take_along_dim(choices[..., None], dim=2) * weights[..., None]).sum(2)


@pytest.mark.parametrize("kind", ["ungated", "clamped"])
@pytest.mark.parametrize("path", ["fast", "recomputed", "not native", "reference"])
def test_other_kinds_of_experts_follow_their_definitions(kind, path):
    torch.manual_seed(0)
    work = Workload(separate_projections=path == "recomputed")
    kernels = choose_kernels(CPU, reference=path == "reference", work=work)
    kernels = replace(kernels, native_experts=False) if path == "not native" else kernels
    moe = initialised(shape_of(**NEW, experts=4, model__mlp_kind=kind), kernels).layers["0"].moe
    moe.expert_bias[2] = -9  # so that this one gets no token
    x, grad = torch.randn(2, 30, 40, requires_grad=True), torch.randn(2, 30, 40)
    leaves = [x, *moe.parameters()]
    found, expected = ([out, *torch.autograd.grad(out, leaves, grad)] for out in (moe(x), plain_experts(moe, x, kind)))
    for one, other in zip(found, expected, strict=True):
        assert (one - other).abs().max() <= 1e-5 * other.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"experts": 4, "model__mlp_kind": "ungated", "tp": 2, "model__moe__n_shared_experts": 1},
        {"experts": 4, "model__mlp_kind": "clamped", "ep": 2, "shard": 2},
        {"model__has_shift": True, "model__mlp_kind": "ungated", "tp": 2, "split_attention": "0,2", "pp": 2},
    ],
    ids=case_id,
)
def test_new_layers_match_one_process(case):
    config = tiny(**NEW, **case, steps=2)
    (reference,) = run_ranks(1, "cpu", trace, one_process(config))
    traces = run_ranks(ranks_of(case), "cpu", trace, config, None, reference.routing)
    assert (result := compare(reference, traces)).ok, str(result)
