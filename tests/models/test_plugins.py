"""A plugin's family is an equal: it adds keys, owns buffers and returns its own loss."""

import dataclasses
import json
import runpy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.checkpoint.foreign_models import command, refusal
from tests.helpers import ROOT, case_id, curve, flags, ranks_of, rows, tiny
from tests.jobs import finish, tensors_at
from tests.jobs import refusal as refused_job
from tests.models.in_transformers import WINDOW, make, our_traces, reload, their_trace, training_job
from torchtitan import Head, InputError, ModelShape
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.config.schema import ModelConfig
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.formula.widths import widths_of
from torchtitan.kernels.choice import choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import allocate, build_module
from torchtitan.models.families import FAMILIES
from torchtitan.models.resolve import differences, resolve_shape, shape_from
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import one_process

PLUGIN, EXAONE = ROOT / "tests" / "models" / "own_module.py", ROOT / "examples" / "exaone4.py"
OWN = {"plugins": PLUGIN, "model__name": "own", "model__z_weight": 0.05}
HELD_OUT = torch.randint(101, (4, 37), generator=torch.Generator().manual_seed(2))


@pytest.fixture(autouse=True)
def registries():
    import examples.gpt2  # noqa: F401

    for plugin in (ROOT / "examples" / "gpt2.py", PLUGIN, EXAONE):
        runpy.run_path(str(plugin))


def test_a_key_comes_from_a_file_or_a_flag_and_is_checked(tmp_path, capsys):
    (file := tmp_path / "job.toml").write_text(to_toml(tiny(**OWN)))
    assert check_recipe(load_config([f"--job.config_file={file}"]), 1).shape.z_weight == 0.05
    assert check_recipe(load_config([f"--job.config_file={file}", "--model.plain_head"]), 1).shape.plain_head
    assert load_config([f"--job.config_file={file}", "--model.no_plain_head"]).model.plain_head is False
    assert command("config", "show", f"--job.config_file={file}") == 0
    assert load_config([f"--job.config_file={file}"]).model.z_weight == 0.05
    file.with_name("shown.toml").write_text(capsys.readouterr().out)
    assert load_config([f"--job.config_file={file.with_name('shown.toml')}"]).model.z_weight == 0.05
    for wrong, phrase in (
        ({"model__z_weight": "much"}, "model.z_weight = 'much' should be a valid number"),
        ({"model__z_wieght": 1}, "Did you mean model.z_weight?"),
        ({"model__name": "llama3"}, "model.z_weight = 0.05 means nothing to a llama3"),
        ({"model__qk_norm": "head"}, "means nothing to a own"),
        ({"model__rope_scaling": "yarn"}, "means nothing to a own"),
    ):
        assert phrase in refusal(capsys, "config", "check", *flags(**OWN | wrong))


def test_a_plugin_wins_over_a_built_in_family_with_a_note():
    recipe = check_recipe(tiny(**OWN | {"model__name": "qwen3"}), 1)
    assert recipe.shape.z_weight == 0.05 and "replaces the built-in family" in "".join(recipe.notes())


def test_a_module_is_counted_as_it_is_and_not_as_a_llama():
    recipe = check_recipe(tiny(**OWN), 1)
    weights = dict(build_module(recipe.shape).named_parameters())
    matrices = sum(weight.numel() for name, weight in weights.items() if name.startswith("h.") and weight.ndim == 2)
    assert recipe.cost.parameters == sum(weight.numel() for weight in weights.values())
    assert [widths.weights * 4 for widths in widths_of(recipe).values()] == [matrices]
    assert recipe.cost.flops_per_token(36) == 6 * (matrices + 101 * 40) + 4 * 12 * 48 * 36


def test_an_older_plugins_fields_and_checkpoints_are_not_taken_for_a_built_in_familys():
    @dataclasses.dataclass(frozen=True)
    class Shape(ModelShape):
        qk_norm: bool = True

    FAMILIES["own"] = dataclasses.replace(FAMILIES["own"], shape_type=Shape)
    sizes = resolve_shape(ModelConfig(name="own"), 10).sizes()
    assert shape_from(sizes).qk_norm is True
    with pytest.raises(InputError, match="Name that plugin"):
        differences(resolve_shape(ModelConfig(name="mistral"), 10), sizes | {"family": "mistral"})


class CappedHead(Head):
    def forward(self, input, labels=None):
        return F.linear(input, self.weight).tanh()


@pytest.mark.parametrize("head", [Head, CappedHead])
def test_generation_reads_the_last_position_of_any_head(head):
    recipe, cpu = check_recipe(tiny(plugins=PLUGIN, model__name="gpt2", layers=1), 1), torch.device("cpu")
    model = build_module(recipe.shape)
    model.lm_head = head(40, 101, choose_kernels(cpu))
    allocate(model, cpu)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    (made,) = TextGenerator(model, recipe.description, 101).generate([[5, 9, 2]], 6, Sampling(temperature=0))
    assert model(torch.tensor([[5, 9, 2, *made]]))[0, 2:-1].argmax(-1).tolist() == made


def restored(dump, step, case):
    model = build_module(check_recipe(tiny(**case), 1).shape)
    allocate(model, torch.device("cpu"))
    model.load_state_dict({name: t for name, t in tensors_at(dump, step).items() if not name.startswith("optimizer.")})
    return model.eval()


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    "layout",
    [{"pp": 2}, {"tp": 2, "model__plain_head": True}, {"checkpoint__async_mode": "async_with_pinned_mem"}],
    ids=case_id,
)
def test_it_is_validated_saved_and_resumed(tmp_path, capsys, layout):
    np.save(tmp_path / "held_out.npy", HELD_OUT.flatten().numpy())
    case = OWN | {"layers": 2, "validation__enable": True, "validation__dataset_path": tmp_path / "held_out.npy"}
    case |= {"lr_scheduler__total_steps": 4, **layout}
    assert "differs between ranks" not in finish(tmp_path / "whole", **case, steps=4)
    finish(tmp_path / "parts", **case, steps=2)
    assert "z_weight is 0.1, not 0.05" in refused_job(tmp_path / "parts", **case | {"model__z_weight": 0.1}, steps=4)
    finish(tmp_path / "parts", **case, steps=4)
    assert curve(tmp_path / "parts")[-1] == curve(tmp_path / "whole")[-1]

    model = restored(tmp_path / "parts", 4, {name: value for name, value in case.items() if name not in ("pp", "tp")})
    assert model.calls == 2 * tensors_at(tmp_path / "parts", 2)["calls"] > 0
    with torch.no_grad():
        logits, labels = model(HELD_OUT[:, :-1], torch.arange(36)[None]), HELD_OUT[:, 1:]
    loss, row = F.cross_entropy(logits.flatten(0, 1), labels.flatten()).item(), rows(tmp_path / "parts")[4]
    assert row["val_loss"] == pytest.approx(loss, abs=1e-5) and row["loss"] > loss + 0.5
    assert row["val_accuracy"] == pytest.approx((logits.argmax(-1) == labels).float().mean().item())

    words = ["--checkpoint", tmp_path / "parts" / "checkpoint" / "step-4", f"--job.plugins={PLUGIN}", "--json"]
    capsys.readouterr()
    assert command("eval", *words, "--data", tmp_path / "held_out.npy", "--training.mixed_precision_param=float32") == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.slow
def test_a_buffer_that_differs_between_stages_is_reported(tmp_path):
    uneven = {"pp": 2, "steps": 2, "model__counts_logits": True}
    assert "The buffer calls differs between ranks" in finish(tmp_path, **OWN, **uneven)


@pytest.mark.slow
def test_its_layouts_match_one_process():
    case = OWN | {"tp": 2, "pp": 2, "cp": 2, "model__plain_head": True}
    (reference,) = run_ranks(1, "cpu", trace, one_process(tiny(**case)))
    assert (result := compare(reference, run_ranks(ranks_of(case), "cpu", trace, tiny(**case)))).ok, str(result)


def test_the_manuals_family_of_specs_follows_transformers_and_exports(tmp_path):
    theirs = make(tmp_path / "model", "exaone4", sliding_window=WINDOW, sliding_window_pattern=2)
    reference, job = their_trace(tmp_path), training_job(tmp_path, plugins=EXAONE, tp=2)
    result = compare(reference, [traces[0] for traces in run_ranks(2, "cpu", our_traces, [job])])
    assert result.ok, str(result)
    assert command("checkpoint", "export", tmp_path / "model", tmp_path / "out", f"--job.plugins={EXAONE}") == 0
    assert torch.equal(reload(tmp_path / "out")(HELD_OUT).logits, theirs(HELD_OUT).logits)
    shape = check_recipe(tiny(plugins=EXAONE, model__name="exaone4", model__full_attention_every=2), 1).shape
    assert [layer.attention.window for layer in shape.spec.layers] == [64, None, 64, None]
