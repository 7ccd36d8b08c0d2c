import json
import sys
from typing import Literal, get_args, get_origin

import jsonschema
import pytest
import tomli
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT, SHARED, needs_shared, run
from torchtitan.commands.main import run as command
from torchtitan.config.keys import KEYS, bare_type, flatten, nest, value_of
from torchtitan.config.loading import DEFAULT_FILE, load_config
from torchtitan.config.public import to_toml
from torchtitan.config.reference import json_schema, markdown_reference
from torchtitan.config.settings import NAMES
from torchtitan.config.support import UNSUPPORTED
from torchtitan.config.upstream import ALIASES
from torchtitan.data.spec import training_sources
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe, runnable_recipe

SHIPPED = sorted((ROOT / "train_configs").glob("*.toml"))
UPSTREAM = [
    SHARED / "configs" / version / f"{name}.toml"
    for version in ("2024-12", "v0.2.2")
    for name in ("debug_model", "llama3_8b", "llama3_70b", "llama3_405b")
]
NAME_FILES = ("job.config_file", "job.plugins", "experimental.custom_import")
TABLES = {"optimizer.groups", "data.sources", "validation.sources", "phases"}


@pytest.fixture
def load(tmp_path):
    def load(content, *flags):
        path = tmp_path / "job.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(["--job.config_file", str(path), *flags])

    return load


def another_value(kind, default):
    kind = bare_type(kind)
    if get_origin(kind) is Literal:
        return next((choice for choice in get_args(kind) if choice != default), default)
    if get_origin(kind) is list:
        return [another_value(get_args(kind)[0], None)]
    if kind is float:
        return 0.75 * (default or 1)
    if kind is int:
        return 7 if (default or 0) < 1000 else 77
    return {bool: not default, str: "some text"}[kind]


def as_flag(value):
    if isinstance(value, list):
        return json.dumps(value) if isinstance(value[0], list) else ",".join(map(str, value))
    return str(value)


@pytest.mark.parametrize("name", sorted(KEYS.keys() - TABLES - {"job.config_file", "format_version"}))
def test_every_key_reads_alike_under_each_name_in_a_file_and_a_flag(load, name):
    value = another_value(KEYS[name].annotation, KEYS[name].default)
    for spelling in [name, *(old for old, alias in ALIASES.items() if alias.key == name and not alias.switch)]:
        assert value_of(load(tomli_w.dumps(nest({spelling: value}))), name) == value
        assert value_of(load("", f"--{spelling.replace('_', '-')}", as_flag(value)), name) == value


def test_older_switches(load):
    config = load("[metrics]\nrank_0_only = false\n[optimizer]\nfused = false\n[float8]\nenable_float8_linear = true")
    assert config.metrics.save_for_all_ranks and config.optimizer.implementation == "foreach"
    assert config.model.converters == ["quantize.linear.float8"]


def test_flag_over_file_over_default(load):
    config = load("[training]\nbatch_size = 3\nsteps = 5", "--training.local_batch_size=4")
    assert (config.training.local_batch_size, config.training.steps, config.training.seq_len) == (4, 5, 2048)


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ("--compile.enable", True),
        ("--compile.enable False", False),
        ("--compile.no-enable", False),
        ("--training.compile=true", True),
    ],
)
def test_booleans(load, words, value):
    assert load(f"[compile]\nenable = {str(not value).lower()}", *words.split()).compile.enable is value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(load, encoding):
    config = load('[job]\r\ndescription = "é"\r\n[optimizer]\r\nname = "adamw"\r\nlr = 1\r\n'.encode(encoding))
    assert (config.job.description, config.optimizer.name, config.optimizer.lr) == ("é", "AdamW", 1.0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[training]\nsetps = 3", "Did you mean training.steps?"),
        ("[training]\nlr = 3", "Did you mean optimizer.lr?"),
        ("[trainig]\nsteps = 3", "Did you mean [training]?"),
        ("[training]\n\nsteps = ", "job.toml, line 3"),
        ("[training]\nsteps = 0", "training.steps = 0 should be greater than or equal to 1"),
        ("[training]\nsteps = true", "training.steps = true"),
        ("[training]\nbatch_size = 1.5", "training.batch_size = 1.5"),
        ("[optimizer]\nlr = nan", "optimizer.lr = nan"),
        ("[optimizer]\nimplementation = 'fast'", "'foreach' or 'for-loop'"),
        ("[optimizer.muon]\ncoefficients = [1, 2]", 'coefficients = [1, 2] should be "standard", "polar_express" or'),
        ("[training]\nbatch_size = 1\nlocal_batch_size = 2", "are one key, but disagree"),
        ("format_version = 2", "a newer torchtitan"),
        ("training = 3", "is a section"),
        pytest.param("a = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2**21, "larger than the limit", id="large"),
        (b"\xff\xff\xff", "not text"),
    ],
)
def test_a_wrong_file_is_explained(load, content, message):
    with pytest.raises(InputError) as error:
        load(content)
    assert message in str(error.value) and "job.toml" in str(error.value)


@given(st.sampled_from([name for name in NAMES if name not in NAME_FILES]), st.data())
def test_no_flag_ends_in_a_traceback(name, data):
    text = data.draw(st.text(max_size=12) | st.integers(-3, 40).map(str) | st.floats().map(str))
    try:
        config = load_config([f"--{name}={text}"])
        check_recipe(config, 2)
    except InputError:
        return
    assert flatten(type(config).model_validate(tomli.loads(to_toml(config)))) == flatten(config)


@needs_shared
@pytest.mark.parametrize("path", UPSTREAM, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_upstream_files_pass_the_check_and_the_json_schema(path):
    assert command(["config", "check", "--ranks", "64", "--job.config_file", str(path)]) == 0
    jsonschema.validate(tomli.loads(path.read_text()), json_schema())


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped_files_can_run(path):
    ranks = {"llama3_70b": 64, "llama3_405b": 128, "llama3_405b_pipeline": 512}.get(path.stem, 8)
    assert not runnable_recipe(load_config(["--job.config_file", str(path)]), ranks).notes()


def test_the_packaged_debug_job_is_the_shipped_one():
    assert DEFAULT_FILE.read_text() == (ROOT / "train_configs" / "debug_model.toml").read_text()


def test_show_prints_a_file_that_means_the_same(load, capsys):
    assert command(["config", "show", "--job.description", 'a "b"\n[c]', "--training.batch_size", "2"]) == 0
    config = load(capsys.readouterr().out)
    assert (config.job.description, config.training.local_batch_size) == ('a "b"\n[c]', 2)


@pytest.mark.parametrize("entry", UNSUPPORTED, ids=lambda entry: entry.key)
def test_what_this_version_cannot_do_passes_the_check_but_not_a_run(entry, capsys):
    name = entry.key
    for value in entry.values or [another_value(KEYS[name].annotation, KEYS[name].default)]:
        words = [f"--{name}={as_flag(value)}", *["--model.moe.n_experts=4"] * bool(entry.sparse)]
        words += [f"--{entry.given}"] * bool(entry.given)
        assert command(["config", "check", *words]) == 0
        assert entry.reason in capsys.readouterr().out
        with pytest.raises(InputError, match=f"does not support {name} = .*(?i:{value})") as refusal:
            runnable_recipe(load_config(words), 1)
        assert entry.reason in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "guess"),
    [
        ("training.seq_length", "training.seq_len"),
        ("trainig.setps", "training.steps"),
        ("model.num_layers", "model.n_layers"),
        ("model.dmi", "model.dim"),
        ("metrics.wandb", "metrics.enable_wandb"),
        ("checkpoint.enabled", "checkpoint.enable"),
        ("optimizer.steps", "training.steps or validation.steps"),
        ("seed", "debug.seed"),
        ("training.z_loss", "training.z_loss_weight"),
        ("training.kl_loss", None),
        ("training.max_steps", None),
        ("training.enable", None),
        ("model.attention_kernel_size", None),
        ("model.n_experts", "model.moe.n_experts"),
        ("model.n_adapters", None),
        ("metrics.enable_mlflow", None),
        ("lr_scheduler.warmup_samples", None),
        ("parallelism.sequence_parallel_degree", None),
        ("ema.enable", None),
    ],
)
def test_only_a_misspelt_or_misplaced_key_gets_a_suggestion(name, guess):
    with pytest.raises(InputError) as error:
        load_config([f"--{name}=1"])
    assert str(error.value).endswith(f"Did you mean {guess}?" if guess else "lists the keys.")


def test_a_key_with_no_effect_says_so():
    notes = check_recipe(load_config(["--checkpoint.interval=3", "--parallelism.disable_loss_parallel"]), 1).notes()
    assert notes == [
        "parallelism.disable_loss_parallel: no effect, since the tensor-parallel degree is 1.",
        "checkpoint.interval: no effect, since checkpoint.enable is not true.",
    ]


def test_an_empty_dataset_lets_a_shipped_file_read_ones_own():
    words = ["--training.dataset=", "--training.dataset_path=mine.txt", "--data.text_field=body"]
    config = load_config([f"--job.config_file={ROOT}/train_configs/llama3_8b.toml", *words])
    assert [(choice.name, choice.path) for choice in training_sources(config)] == [(None, "mine.txt")]
    assert check_recipe(config, 8).notes() == [
        "data.text_field: no effect, since the data has no columns to choose from."
    ]


def test_the_check_imports_no_torch():
    code = "import sys; from torchtitan.commands.main import run; run(['config', 'check']); print(*sys.modules)"
    output = run([sys.executable, "-c", code]).stdout
    assert "is valid" in output and not {"torch", "numpy", "tiktoken"} & set(output.split())


def test_the_key_reference_is_current():
    assert (ROOT / "docs" / "keys.md").read_text() == markdown_reference() + "\n", "run its first line's command"
