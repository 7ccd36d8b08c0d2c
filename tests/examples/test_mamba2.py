"""`examples/mamba2.py`, which shows that a new kind of layer needs nothing but the package's public names."""

import ast
import dataclasses
import json
import sys

import pytest
import torch

import torchtitan
from tests.checkpoint.foreign_models import command, refusal
from tests.helpers import ROOT, case_id, flags, ranks_of, tiny
from tests.jobs import finish
from tests.models.recurrent_checks import assert_continuations_score_as_each_alone, assert_resumes_bit_for_bit
from tests.parallel.packed import trace_packed
from tests.parity import Table, against_one_process, tiered
from torchtitan import InputError, MixerInputs, SequencePieces
from torchtitan.config.loading import load_config
from torchtitan.config.plugins import import_plugins
from torchtitan.evaluation.generation.decoding import TextGenerator
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.formula.device import ACCELERATORS
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.kernels.choice import choose_kernels
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import allocate, build_module
from torchtitan.models.families import FAMILIES, describe
from torchtitan.models.layers.cache import GenerationCache
from torchtitan.planning.estimate import estimate
from torchtitan.planning.search import HEADROOM
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.trial import plan_trial

EXAMPLE, CPU = ROOT / "examples" / "mamba2.py", torch.device("cpu")
MAMBA = {
    "plugins": EXAMPLE,
    "model__name": "mamba2",
    "model__dim": 24,
    "model__mamba_head_dim": 8,
    "model__mamba_state_dim": 4,
    "model__attention_layers": "[1]",
    "layers": 3,
}
GROUPED, BARE = {"model__mamba_groups": 2}, {"model__mamba_mlp": False}


@pytest.fixture(scope="module", autouse=True)
def plugin():
    import_plugins([str(EXAMPLE)])
    return sys.modules[FAMILIES["mamba2"].shape_type.__module__]


def test_it_uses_only_public_names_and_the_package_does_not_know_it():
    imports = [node for node in ast.walk(ast.parse(EXAMPLE.read_text())) if isinstance(node, ast.ImportFrom)]
    (ours,) = [node for node in imports if node.module.startswith("torchtitan")]
    assert ours.module == "torchtitan" and {name.name for name in ours.names} <= set(torchtitan.__all__)
    assert not [path for path in (ROOT / "torchtitan").rglob("*.py") if "mamba" in path.read_text().lower()]


def randomise(module):
    """Makes the state matter: its inputs are large, and it decays slowly."""
    torch.manual_seed(0)
    for name, weight in module.named_parameters():
        torch.nn.init.normal_(weight, mean=-3 if name.endswith("A_log") else weight.ndim == 1, std=0.3)
    return module


@pytest.mark.parametrize("groups", [1, 2])
def test_the_layer_gives_the_output_and_gradients_of_transformers_on_each_document_alone(plugin, groups):
    modeling = pytest.importorskip("transformers.models.mamba2.modeling_mamba2")
    ours = randomise(plugin.Mamba2(6, 8, groups, 4, 1e-5).module(24, choose_kernels(CPU), 0.0))
    config = modeling.Mamba2Config(
        hidden_size=24, num_heads=6, head_dim=8, n_groups=groups, state_size=4, chunk_size=16
    )
    theirs = modeling.Mamba2Mixer(config, 0)
    parts = {name: [name] for name in ("A_log", "D", "dt_bias", "norm.weight")} | {"out_proj.weight": ["wo.weight"]}
    parts["in_proj.weight"] = [f"w{name}.weight" for name in ("z", "x", "b", "c", "dt")]
    parts |= {f"conv1d.{kind}": [f"conv_{name}.{kind}" for name in "xbc"] for kind in ("weight", "bias")}

    def joined(read):
        return {
            name: torch.cat([read(ours.get_parameter(part)) for part in parts[name]]).view_as(weight)
            for name, weight in theirs.named_parameters()
        }

    theirs.load_state_dict(joined(lambda weight: weight.detach()))
    lengths = [150, 1, 41, 2, 70]  # the fourth starts on a chunk's edge
    x, cotangent = torch.randn(2, 2, sum(lengths), 24)
    x_ours, x_theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    found = ours(x_ours, MixerInputs(torch.cat([torch.arange(length) for length in lengths])[None]))
    expected = torch.cat([theirs(document) for document in x_theirs.split(lengths, 1)], 1)
    torch.autograd.backward([found, expected], [cotangent, cotangent])
    found = joined(lambda weight: weight.grad) | {"output": found, "input": x_ours.grad}
    expected = {name: each.grad for name, each in theirs.named_parameters()} | {
        "output": expected,
        "input": x_theirs.grad,
    }
    for name, tensor in expected.items():
        assert (found[name] - tensor).abs().max() < 1e-4 * tensor.abs().max(), name


# A piece of context parallelism holds more than one chunk, and ends inside the last.
PACKED = MAMBA | {"data__document_masking": True, "seq_len": 288, "batch": 4, "local": 4, "steps": 2}
CASES = [
    PACKED | case
    for case in (
        {"cp": 2},
        {"tp": 2},
        {"pp": 2, **BARE},
        {"tp": 2, **GROUPED, "recompute": "full"},
        {"cp": 2, "recompute": "selective", "selective": "op", "balancer": "none"},
        {"cp": 2, "tp": 2, "recompute": "full"},
        {"cp": 2, "tp": 2, "compile__enable": True, "compile__backend": "aot_eager"},
        {"cp": 2, "pp": 2, "schedule": "ZBVZeroBubble", "cuts": "layers.1,layers.2,norm"},
    )
]
TABLE = Table(CASES, trace_packed)


@pytest.mark.parametrize(
    "case",
    tiered(CASES, lambda case: case in CASES[:2]),
    ids=lambda case: case_id({key: value for key, value in case.items() if (key, value) not in PACKED.items()}),
)
def test_packed_documents_match_one_process(case):
    TABLE.assert_matches(case)


def trace_with_a_lost_gradient(world, config):
    fold = SequencePieces._fold

    def broken(self, transitions, additions, reverse):
        states = fold(self, transitions, additions, reverse)
        return torch.zeros_like(states) if reverse and additions.ndim > 4 else states  # the halo stays right

    SequencePieces._fold = broken
    return trace_packed(world, config)


@pytest.mark.slow
def test_the_comparison_would_notice_a_state_whose_gradient_stays_on_its_rank():
    config = tiny(**CASES[0])
    assert not against_one_process(config, run_ranks(2, "cpu", trace_with_a_lost_gradient, config), trace_packed).ok


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ({"tp": 4}, "does not divide the model's 6 Mamba-2 heads. Use 1, 2, 3 or 6."),
        ({"tp": 3, **GROUPED}, "does not divide the model's 2 Mamba-2 groups. Use 1 or 2."),
        ({"model__mamba_groups": 4}, "should divide the mixer's 48 channels"),
        ({"model__attention_layers": "[3]"}, "names layer 3"),
    ],
)
def test_sizes_that_do_not_divide_are_refused(case, message):
    with pytest.raises(InputError, match=message):
        check_recipe(tiny(**MAMBA | case), ranks_of(case))


@pytest.mark.parametrize("flag", ["--parallelism.tensor_parallel_degree=4", "--model.mamba_groups=4"])
def test_verify_shrinks_the_model_only_as_far_as_its_mixer_allows(flag):
    config = load_config([f"--job.plugins={EXAMPLE}", "--model.name=mamba2", "--model.flavor=370M", flag], 4)
    assert plan_trial(config, 4, 512, on_cpu=True).layout.model.dim == 128


@pytest.fixture(scope="module")
def generator():
    shape = check_recipe(tiny(**MAMBA), 1).shape
    allocate(model := build_module(shape, choose_kernels(CPU)), CPU)
    return TextGenerator(randomise(model).eval(), describe(shape), 101)


@pytest.mark.parametrize("multiple", [1, 3], ids=["plain", "padded as for tp 3"])
def test_generation_from_the_state_equals_rereading_each_prompt_alone(generator, multiple):
    prompts, greedy = [list(range(70)), [3], [40, 41], [9, 8, 7, 6, 5]], Sampling(temperature=0)
    expected = [generator.generate([prompt], 12, greedy, cache=False)[0] for prompt in prompts]
    assert dataclasses.replace(generator, multiple=multiple).generate(prompts, 12, greedy) == expected
    assert all(len(set(row)) > 3 for row in expected)


def test_the_state_has_one_size_for_any_length(generator):
    for length in (1, 200):
        cache = GenerationCache(length, torch.tensor([length]))
        with torch.no_grad():
            generator.model(torch.zeros(1, length, dtype=torch.int64), cache=cache)
        assert [tensor.untyped_storage().nbytes() // 4 for tensor in cache[0].state] == [3 * (48 + 2 * 4), 48 * 4]


@pytest.mark.slow
def test_tasks_score_continuations_of_one_context_as_each_alone():
    assert_continuations_score_as_each_alone(MAMBA)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    job = MAMBA | {"steps": 4, "dataset": "sample", "model__vocab_size": None, "data__document_masking": True}
    finish(dump := tmp_path_factory.mktemp("mamba2"), **job)
    return dump, job


@pytest.mark.slow
def test_it_resumes_bit_for_bit(trained, tmp_path):
    assert_resumes_bit_for_bit(*trained, tmp_path)


def generating(dump):
    prompts = [f"--prompt={text}" for text in ("The", "A longer prompt than the first")]
    exact = ["--training.mixed_precision_param=float32", "--job.device=cpu", "--seed=1", "--max-new-tokens=8", "--json"]
    return "generate", f"--checkpoint={dump}/checkpoint/step-4", f"--job.plugins={EXAMPLE}", *prompts, *exact


@pytest.mark.slow
def test_the_command_generates_the_same_under_tensor_parallelism_and_without_the_cache(trained, capfd):
    samples = []
    for way in ("--ranks=2", "--no-cache"):
        capfd.readouterr()
        assert command(*generating(trained[0]), way) == 0
        samples.append(json.loads(capfd.readouterr().out)["samples"])
    assert samples[0] == samples[1]


@pytest.mark.slow
def test_a_mixer_with_no_rule_for_the_cache_is_refused_by_name(trained, plugin, monkeypatch, capsys):
    monkeypatch.setattr(plugin.Mamba2, "supports_cache", False)
    error = refusal(capsys, *generating(trained[0]))
    assert "the Mamba2 of layer 0 has no rule for the cache. Generate with --no-cache" in error
    assert command(*generating(trained[0]), "--no-cache") == 0


@pytest.mark.slow
def test_verify_passes_on_the_example_job(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    job = flags({"job.config_file": "examples/mamba2.toml"}, cp=2, dump=tmp_path, dataset="synthetic")
    small = flags({"model.attention_layers": "[1]", "model.vocab_size": 256}, layers=2, local=2, seq_len=64)
    assert command("verify", "--ranks=2", *job, *small) == 0


# The widths of a model of 8B parameters, with few layers, since a dry run's time grows with them.
LARGE = {"model__dim": 4096, "model__n_heads": 32, "model__n_kv_heads": 8, "model__head_dim": 128}
LARGE |= {"model__ffn_hidden_dim": 14336, "model__mamba_head_dim": 64, "model__mamba_state_dim": 128}
LARGE = MAMBA | LARGE | {"seq_len": 1024, "local": 16, "batch": None, "precision": "bfloat16", "compile__enable": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {"shard": 8, "recompute": "none"},
        {"tp": 2, "cp": 2, "recompute": "full", **BARE},
        {"shard": 8, "recompute": "selective", "selective": "op", "model__mamba_groups": 8},
    ],
    ids=case_id,
)
def test_the_formula_agrees_with_the_dry_run(case):
    config, device = tiny(**LARGE | case), ACCELERATORS["h100"]
    formula = worst_footprint(check_recipe(config, ranks_of(case)), device)
    measured = estimate(config, ranks_of(case), device).worst
    assert HEADROOM < formula.tensors / measured.tensors < 1.12, (formula.memory, measured.memory)


def test_plan_offers_only_degrees_that_the_mixer_has_a_rule_for(plugin, monkeypatch, capsys):
    def context_degrees():
        job = flags(**LARGE | {"batch": 2, "local": 1})
        assert command("plan", "--json", "--ranks=4", "--device=h100", *job) == 0
        layouts = json.loads(capsys.readouterr().out)["layouts"]
        return {flag[-1] for layout in layouts for flag in layout["flags"] if "context_parallel_degree" in flag}

    assert {"1", "2"} <= context_degrees()
    monkeypatch.setattr(plugin.Mamba2, "supports_context_parallel", False)
    assert context_degrees() == {"1"}
