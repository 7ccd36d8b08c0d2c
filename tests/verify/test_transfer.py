"""`verify --transfer` passes CompleteP on every family, and names the tensor for each rule that is taken out."""

import functools
import json
import xml.etree.ElementTree as ElementTree

import pytest

from tests.helpers import ROOT
from tests.verify.missing_rules import check_all
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.families import FAMILIES
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.transfer.curves import Curve
from torchtitan.verify.transfer.plan import plan_transfer
from torchtitan.verify.trial import plan_trial

COMPLETEP = "--model.parametrization=completep --model.base_dim=128 --model.base_n_layers=2"
MUON, TIED, SPARSE = "--optimizer.name=Muon", "--model.tie_embeddings=true", "--model.moe.n_experts=8"
MORE_HEADS = "--model.n_heads=8 --model.n_kv_heads=8"  # without it, the heads grow in size

RIGHT = [
    *(f"--model.name={name}" for name in FAMILIES),
    *(f"--model.name={name} --model.mtp.depth=1" for name in ("gemma3", "qwen3_next")),
    *(f"--model.name={name} {MORE_HEADS} {MUON}" for name in FAMILIES),
    f"--model.name=deepseek_v3 --model.flavor=671B {TIED}",
    f"--model.name=qwen3_5 --model.flavor=2B {MUON}",
    f"--job.config_file={ROOT}/examples/mamba2.toml",
]
# The rule, the job, and what must be among the faults: a name's end, the measure, the axis and whether it grows.
WRONG = [
    ("matrix init", "", "wv.weight", "initial value", "width", True),
    ("matrix lr", "", "w1.weight", "update", "width", True),
    ("muon lr", MUON, "w1.weight", "update", "width", True),
    ("muon lr as adam's", MUON, "w1.weight", "update", "width", False),
    ("expert init", SPARSE, "experts.w1", "initial value", "width", True),
    ("expert lr", SPARSE, "experts.w2", "update", "width", True),
    ("expert's own fan-in", "--model.name=olmoe", "experts.w2", "update", "width", False),
    ("router init", SPARSE, "router.gate.weight", "initial value", "width", True),
    ("router lr", SPARSE, "router.gate.weight", "update", "width", True),
    ("head init", "", "output.weight", "initial value", "width", True),
    ("head lr", "", "output.weight", "update", "width", True),
    ("embedding lr", "", "tok_embeddings.weight", "update", "width", False),
    ("embedding epsilon", "", "tok_embeddings.weight", "epsilon", "width", True),
    ("matrix epsilon", "", "w1.weight", "epsilon", "width", True),
    ("matrix epsilon", "", "w1.weight", "epsilon", "depth", True),
    ("norm epsilon", "", "the norms in the layers", "epsilon", "depth", True),
    ("decay", "", "wv.weight", "decay", "width", False),
    ("branches", "", "w2.weight", "update", "depth", True),
    ("branches", "--model.name=gemma3", "ffn_post_norm.weight", "update", "depth", True),
    ("scores", "", "wq.weight", "update", "width", True),
    ("scores", "--model.qk_norm=head", "q_norm.weight", "update", "width", True),
    ("tied logits", TIED, "output.weight", "update", "width", True),
    ("embedding scale", "--model.name=gemma3", "tok_embeddings.weight", "update", "width", True),
    ("init by the base's depth", "", "wo.weight", "initial value", "depth", False),
]


@functools.cache
def results(cases):
    """Runs the cases in one launch, at two widths and two depths."""
    words = [(rule, f"{COMPLETEP} {job}".split()) for rule, job in cases]
    return dict(zip(cases, run_ranks(1, "cpu", check_all, words, (1, 4))[0], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("job", RIGHT, ids=lambda job: job.replace(str(ROOT), ""))
def test_each_family_passes(job):
    result = results(tuple((None, each) for each in RIGHT))[None, job]
    assert result.ok, "\n".join(result.lines())
    assert len(result.panels()) == 10


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "job", "name", "measure", "axis", "grows"), WRONG)
def test_a_missing_rule_is_named(rule, job, name, measure, axis, grows):
    faults = results(tuple(dict.fromkeys(case[:2] for case in WRONG)))[rule, job].faults
    found = [(each.measure, each.axis, each.exponent > 0) for each in faults if each.name.endswith(name)]
    assert (measure, axis, grows) in found


def test_a_clusters_file_passes_with_a_plot_and_fails_under_the_standard_rules(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    words = ["verify", "--transfer", f"--job.config_file={ROOT}/train_configs/llama3_8b.toml"]
    words += [f"--job.dump_folder={tmp_path}"]
    assert run([*words, *COMPLETEP.split(), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["ok"] and not result["faults"] and result["growing"] == ["dim", "n_heads", "ffn_hidden_dim"]
    assert ElementTree.parse(result["output"]).getroot().tag.endswith("svg")

    assert run(words) == 1
    verdict = capsys.readouterr().out.splitlines()[-1]
    assert verdict.startswith("MISMATCH: the update of ") and " grows, as " in verdict
    assert verdict.split()[4] in (tmp_path / "transfer.svg").read_text()


def test_the_small_models_have_each_kind_of_layer_and_the_jobs_groups(tmp_path):
    file = tmp_path / "job.toml"
    file.write_text('[[optimizer.groups]]\nmatch = "layers.3.moe.router"\nlr_scale = 0.5\n')
    words = [f"--job.config_file={file}", "--model.name=deepseek_v3", "--model.flavor=671B", *COMPLETEP.split()[:2]]
    plan = plan_transfer(check_recipe(load_config(words), 1))
    assert list(plan.axes) == ["width"] and "model.base_n_layers is unset" in str(plan)
    small = plan.jobs[512, 2]
    assert small.names["layers.1.moe.experts.w1"] == "layers.3.moe.experts.w1"
    assert "layers.0.feed_forward.w1.weight" in small.names
    assert [group.match for group in small.config.optimizer.groups] == [r"^(layers\.1\.moe\.router\.gate\.weight)$"]


@pytest.mark.parametrize("value", [0.0, float("nan"), float("inf")])
def test_a_value_with_no_logarithm_is_a_fault(value):
    curve = Curve("w", "update", "width", [64, 128], [1.0, value])
    assert curve.excess > 0 and json.dumps(curve.as_json(), allow_nan=False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "needs --ranks"),
        (["--transfer", "--bitwise"], "--bitwise is for a layout"),
        (["--transfer", f"--job.plugins={ROOT}/examples/gpt2.py", "--model.name=gpt2"], "hand-written"),
    ],
)
def test_what_it_cannot_check_is_refused(capsys, words, message):
    assert run(["verify", *words]) == 2
    assert message in capsys.readouterr().err


def test_the_small_model_of_a_layouts_check_is_wider_than_its_base():
    words = [f"--job.config_file={ROOT}/train_configs/llama3_8b.toml", *COMPLETEP.split(), "--model.base_dim=2048"]
    params = check_recipe(plan_trial(load_config(words, 2), 2, 1000, on_cpu=True).layout, 2).description.params
    assert {params[f"layers.0.{name}.weight"].lr_scale for name in ("attention.wq", "feed_forward.w1")} == {1 / 2}
    assert params["layers.0.feed_forward.w2.weight"].lr_scale == 1 / 2 / 16
