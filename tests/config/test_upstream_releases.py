"""The files and flags of PyTorch's torchtitan, from v0.1.0 to v0.2.2."""

import math

import jsonschema
import pytest
import tomli
import tomli_w

from tests.helpers import ROOT, rows
from tests.jobs import logged
from torchtitan import InputError, make_config
from torchtitan.config.keys import KEYS, flatten, nest, value_of
from torchtitan.config.loading import load_config
from torchtitan.config.reference import json_schema
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe, without_absent_tokenizer

KEY_COUNTS = {"v0.1.0": 102, "v0.2.0": 132, "v0.2.1": 147, "v0.2.2": 149}
AC = "activation_checkpoint"


def file_of(release):
    return ROOT / "tests" / "config" / "releases" / f"{release}.toml"


def dotted(table, prefix=""):
    for name, value in table.items():
        yield from dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def defaults_of(release):
    return dict(dotted(tomli.loads(file_of(release).read_text())))


@pytest.fixture
def load(tmp_path):
    def load(values, *flags):
        (tmp_path / "job.toml").write_text(tomli_w.dumps(nest(values)))
        return load_config([f"--job.config_file={tmp_path / 'job.toml'}", *flags])

    return load


def as_upstream_flag(name, value):
    if isinstance(value, bool):
        section, _, leaf = name.rpartition(".")
        return [f"--{name if value else f'{section}.no_{leaf}'}".replace("_", "-")]
    return [f"--{name}", ",".join(value) if isinstance(value, list) else str(value)]


@pytest.mark.parametrize("release", KEY_COUNTS)
def test_a_release_s_defaults_mean_the_same_in_a_file_as_flags_and_from_python(load, tmp_path, release):
    defaults = defaults_of(release)
    assert len(defaults) == KEY_COUNTS[release]
    given = {name: value for name, value in defaults.items() if value != "None"}
    jsonschema.validate(nest(given), json_schema())
    config = load(given)
    for ranks in (1, 8):
        runnable_recipe(config, ranks)
    assert flatten(load(defaults)) == flatten(config)
    words = [word for item in defaults.items() if item[0] != "job.config_file" for word in as_upstream_flag(*item)]
    assert flatten(load({}, *words)) == flatten(config)
    dumped = {name: given.get(name) for name in defaults}  # as its `job.save_config_file` has them
    assert flatten(make_config(dumped, file=tmp_path / "job.toml")) == flatten(config)


@pytest.mark.parametrize(
    "release", [pytest.param(name, marks=[pytest.mark.slow] * (name != "v0.2.2")) for name in KEY_COUNTS]
)
def test_a_release_s_defaults_train(tmp_path, release):
    shorter = ["--training.steps=2", "--training.seq_len=16", "--model.n_layers=2", f"--job.dump_folder={tmp_path}"]
    (ran,) = run_ranks(1, "cpu", logged, load_config([f"--job.config_file={file_of(release)}", *shorter]))
    assert ran.status == 0, ran.error
    assert ran.log.count("is torchtitan's default and is not here") == 1
    assert rows(tmp_path)[1]["loss"] == pytest.approx(math.log(2256), abs=1)


def test_only_the_debug_model_does_without_the_default_tokenizer(tmp_path, monkeypatch):
    def tokenizer(*flags):
        config = load_config(["--model.hf_assets_path=./tests/assets/tokenizer", *flags])
        return without_absent_tokenizer(config).model.tokenizer_path

    monkeypatch.chdir(tmp_path)
    assert tokenizer() is None
    assert tokenizer("--model.flavor=8B") and tokenizer("--model.tokenizer_path=mistyped")
    (tmp_path / "tests" / "assets" / "tokenizer").mkdir(parents=True)
    assert tokenizer()


@pytest.mark.parametrize(
    ("old", "value", "key", "meaning"),
    [
        ("lr_scheduler.lr_min", 0.1, "lr_scheduler.min_lr_factor", 0.1),
        ("checkpoint.initial_load_model_weights_only", False, "checkpoint.initial_load_model_only", False),
        ("checkpoint.last_save_model_weights_only", True, "checkpoint.last_save_model_only", True),
        ("float8.recipe_name", "rowwise", "quantize.linear.float8.recipe_name", "rowwise"),
        ("float8.filter_fqns", "wk,output", "quantize.linear.float8.filter_fqns", ["wk", "output"]),
        ("float8.emulate", True, "quantize.linear.float8.emulate", True),
        ("mx.use_fp8_dim1_cast_triton_kernel", False, "quantize.linear.mx.mxfp8_dim1_cast_kernel_choice", "torch"),
        ("parallelism.enable_compiled_autograd", True, "compile.enable_compiled_autograd", True),
        ("training.debug_moe_force_load_balance", True, "debug.moe_force_load_balance", True),
        ("experimental.custom_import", "my.model", "job.plugins", ["my.model"]),
    ],
)
def test_an_older_name(load, old, value, key, meaning):
    assert value_of(load({old: value}), key) == meaning != KEYS[key].default


@pytest.mark.parametrize(
    ("name", "value", "key"),
    [
        ("model.tokenizer_path", "mine", "model.tokenizer_path"),
        ("job.plugins", ["mine"], "job.plugins"),
        ("job.custom_config_module", "mine", "job.custom_config_module"),
        ("experimental.custom_args_module", "mine", "job.custom_config_module"),
    ],
)
def test_a_spelt_out_default_gives_way_to_the_key_s_other_name(load, name, value, key):
    values = defaults_of("v0.2.2") | {name: value}
    assert value_of(load(values), key) == value_of(load(dict(reversed(values.items()))), key) == value


@pytest.mark.parametrize(
    ("name", "value", "others", "reason"),
    [
        (f"{AC}.early_stop", False, {f"{AC}.mode": "none"}, "nothing is recomputed"),
        (f"{AC}.determinism_check", "none", {"compile.enable": True}, "the compiler plans"),
        (f"{AC}.debug", True, {f"{AC}.selective_ac_option": "op"}, "cannot list operators"),
        (f"{AC}.per_op_sac_force_recompute_mm_shapes_by_fqns", ["wq"], {f"{AC}.mode": "full"}, "not by operator"),
        (f"{AC}.visualize_memory_budget_pareto", True, {}, "not memory_budget"),
        ("checkpoint.enable_ft_dataloader_checkpoints", False, {"checkpoint.enable": True}, "fault_tolerance.enable"),
        ("checkpoint.initial_load_in_hf_quantized", True, {"checkpoint.enable": True}, "initial_load_path is unset"),
        ("comm.save_traces_folder", "traces", {"comm.trace_buf_size": 0}, "trace_buf_size is 0"),
        ("fault_tolerance.semi_sync_method", "diloco", {}, "fault_tolerance.enable is off"),
        ("parallelism.expert_parallel_comm_backend", "deepep", {}, "mixture of experts"),
        ("parallelism.pipeline_parallel_expert_parallel_overlap", False, {}, "mixture of experts"),
        ("profiling.profiler_warmup", 30, {}, "profiling is off"),
        ("quantize.grouped_mm.float8.fqns", "experts", {"model.converters": "float8"}, "mixture of experts"),
        ("quantize.linear.mx.recipe_name", "mxfp4", {"model.converters": "float8"}, "MXFP8"),
        ("quantize.linear.float8.force_recompute_fp8_weight_in_bwd", True, {"model.converters": "float8"}, "torchao"),
        ("training.gc_freq", 3, {"training.gc_debug": True}, "after every step"),
    ],
)
def test_a_key_that_changes_no_result_is_accepted_with_a_note(load, name, value, others, reason):
    (note,) = [note for note in runnable_recipe(load({name: value, **others}), 1).notes() if name in note]
    assert "no effect" in note and reason in note


def test_a_module_s_own_keys_are_refused_with_the_reason(load):
    with pytest.raises(InputError, match=r"unknown section \[mine\].* job.custom_config_module = 'my.args': a module"):
        load({"job.custom_config_module": "my.args", "mine.rate": 3})


def test_a_profile_must_fit_into_its_cycle(load):
    profile = {"profiling.enable_profiling": True, "profiling.profiler_warmup": 3}
    runnable_recipe(load(profile, "--profiling.profile_freq=4"), 1)
    with pytest.raises(InputError, match=r"profile_freq = 3 steps\. Raise it to 4"):
        runnable_recipe(load(profile, "--profiling.profile_freq=3"), 1)
