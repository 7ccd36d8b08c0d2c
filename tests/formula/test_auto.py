"""What `auto` chooses. The devices are described, so none is needed."""

import pytest
from hypothesis import given, strategies

from tests.helpers import ROOT, flags, ranks_of, tiny
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.errors import InputError
from torchtitan.formula.auto import resolve_auto
from torchtitan.formula.device import GIB, DeviceMemory, HostMemory
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.summary import describe

GPU, CPU = DeviceMemory(memory_gib=79.1), HostMemory(memory_gib=16.0, overhead_gib=0.5)
LEAST_TO_MOST = [("none", "2"), *(("selective", option) for option in ("8", "4", "op", "2")), ("full", "2")]
PLUGIN = {"plugins": ROOT / "examples" / "gpt2.py", "model__name": "gpt2"}


def recipe_of(**case):
    return check_recipe(tiny(**{"recompute": "auto", "job__device": "auto"} | case), ranks_of(case))


def shipped(name, ranks, *more):
    return check_recipe(load_config([f"--job.config_file={ROOT}/train_configs/{name}.toml", *more], ranks), ranks)


def recomputation(recipe):
    return recipe.config.activation_checkpoint.mode, recipe.config.activation_checkpoint.selective_ac_option


def written(tmp_path, text, *words):
    (file := tmp_path / "job.toml").write_text(text)
    return load_config([f"--job.config_file={file}", *words])


def test_both_are_the_default_and_survive_being_written_out(tmp_path):
    config = written(tmp_path, to_toml(written(tmp_path, "")))
    assert (config.compile.enable, config.activation_checkpoint.mode) == ("auto", "auto")


@pytest.mark.parametrize(
    ("words", "value"),
    [
        (["--compile.enable"], True),
        (["--compile.no_enable"], False),
        (["--training.compile", "false"], False),
        (["--compile.enable", "AUTO"], "auto"),
    ],
)
def test_the_flags_of_compile(words, value):
    assert load_config(words).compile.enable == value


def test_another_value_is_refused_with_the_three_that_are_right():
    with pytest.raises(InputError, match=r"compile\.enable = 'yes please' should be true, false or \"auto\""):
        load_config(["--compile.enable=yes please"])


@pytest.mark.parametrize("option", ["2", "op"])
def test_an_option_with_no_mode_means_selective(tmp_path, option):
    in_file = written(tmp_path, f'[activation_checkpoint]\nselective_ac_option = "{option}"')
    as_flag = written(tmp_path, "", f"--activation_checkpoint.selective_ac_option={option}")
    for config in (in_file, as_flag, replace(in_file, {"debug.seed": 1})):
        assert recomputation(resolve_auto(check_recipe(config, 1), GPU)) == ("selective", option)


def test_a_value_that_is_set_is_obeyed():
    recipe = resolve_auto(shipped("llama3_405b", 128, "--activation_checkpoint.mode=none"), GPU)
    assert recomputation(recipe)[0] == "none" and not recipe.reasons
    assert resolve_auto(recipe_of(compile__enable=False), GPU).config.compile.enable is False
    assert resolve_auto(recipe_of(compile__enable=True, dropout=0.1), CPU).config.compile.enable is True


@pytest.mark.parametrize(
    ("case", "device", "reason"),
    [
        ({}, CPU, "CPU"),
        ({"dropout": 0.1, **PLUGIN}, GPU, "dropout"),
        ({"reference": True}, GPU, "reference_kernels"),
        ({"tp": 2, "compile__enable_compiled_autograd": True}, GPU, "enable_compiled_autograd"),
        ({"pp": 2, "schedule": "ZBVZeroBubble"}, GPU, "bubble"),
        (
            {
                "plugins": ROOT / "examples" / "gpt2.py",
                "model__name": "gpt2",
                "model__n_kv_heads": None,
                "model__head_dim": None,
                "model__n_heads": 4,
            },
            GPU,
            "plugin",
        ),
    ],
)
def test_it_stays_eager_and_says_why(case, device, reason):
    recipe = resolve_auto(recipe_of(**case), device)
    assert recipe.config.compile.enable is False and reason in describe(recipe)["compile"]


@pytest.mark.parametrize(
    "case", [{}, {"pp": 2, "schedule": "ZBVZeroBubble", "recompute": "full"}, {"experts": 4}, {"dropout": 0.1}]
)
def test_a_gpu_compiles_unless_its_compiler_is_broken(case):
    assert resolve_auto(recipe_of(**case), GPU).config.compile.enable is True
    recipe = resolve_auto(recipe_of(**case), GPU, compiler_fault="no Triton")
    assert recipe.config.compile.enable is False and "no Triton" in describe(recipe)["compile"]


def test_a_setting_that_needs_the_compiler_is_refused_without_one():
    recipe = recipe_of(tp=2, parallelism__enable_async_tensor_parallel=True)
    assert resolve_auto(recipe, GPU).config.compile.enable is True
    with pytest.raises(InputError, match=r"no Triton.*enable_async_tensor_parallel needs a compiled model"):
        resolve_auto(recipe, GPU, compiler_fault="no Triton")


@given(strategies.floats(10, 200), strategies.booleans(), strategies.sampled_from(["llama3_8b", "olmoe_1b_7b"]))
def test_it_recomputes_the_least_that_leaves_the_margin(gib, on_cpu, name):
    device, share = (HostMemory(memory_gib=gib), 0.75) if on_cpu else (DeviceMemory(memory_gib=gib), 0.9)
    chosen = resolve_auto(shipped(name, 8, "--training.local_batch_size=2"), device)

    def fits(mode, option):
        changes = {"activation_checkpoint.mode": mode, "activation_checkpoint.selective_ac_option": option}
        recipe = check_recipe(replace(chosen.config, changes), 8)
        return worst_footprint(recipe, device).peak(device) <= share * gib * GIB

    assert recomputation(chosen) == next((each for each in LEAST_TO_MOST if fits(*each)), ("full", "2"))


def test_a_later_phase_has_to_fit_too():
    longer = "--phases=[{start_step=900, seq_len=32768}]"
    assert recomputation(resolve_auto(shipped("llama3_8b", 8), GPU))[0] == "none"
    assert recomputation(resolve_auto(shipped("llama3_8b", 8, longer, "--training.steps=5"), GPU))[0] == "full"


def test_it_does_not_recompute_other_dropout_masks():
    case, small = {"dropout": 0.1, "activation_checkpoint__preserve_rng_state": False}, DeviceMemory(memory_gib=1e-4)
    assert recomputation(resolve_auto(recipe_of(**case), small))[0] == "full"
    assert recomputation(resolve_auto(recipe_of(**case, **PLUGIN), small))[0] == "none"
    with pytest.raises(InputError, match="preserve_rng_state = false could give a plugin's module other dropout masks"):
        recipe_of(**case, **PLUGIN, recompute="full")


@pytest.mark.parametrize(
    ("ranks", "change", "device", "is_kept"),
    [
        (2, {}, GPU, True),
        (2, {"steps": 100, "lr": 1e-5, "shard": 2}, GPU, True),
        (4, {}, GPU, False),
        (2, {"tp": 2}, GPU, False),
        (2, {"seq_len": 72}, GPU, False),
        (2, {}, CPU, False),
    ],
)
def test_a_resume_keeps_its_choices_on_the_same_layout_alone(ranks, change, device, is_kept):
    earlier = check_recipe(tiny(recompute="selective", selective="op", compile__enable=False), 2).settings_on("cuda")
    config = load_config(flags(recompute="auto", job__device="auto", **change))
    recipe = resolve_auto(check_recipe(config, ranks), device, earlier)
    assert recomputation(recipe) == (("selective", "op") if is_kept else ("none", "2"))
    assert recipe.config.compile.enable is (not is_kept and device is GPU)


def test_a_resume_on_a_gpu_that_is_too_small_for_its_choice_chooses_again():
    recipe = shipped("llama3_8b", 8, "--training.local_batch_size=2")
    earlier = resolve_auto(recipe, DeviceMemory(memory_gib=140.0)).settings_on("cuda")
    assert recomputation(resolve_auto(recipe, DeviceMemory(memory_gib=100.0), earlier))[0] == "none"
    assert recomputation(resolve_auto(recipe, GPU, earlier)) == ("selective", "op")


def test_a_resume_on_the_reference_kernels_is_eager():
    earlier = resolve_auto(recipe_of(), GPU).settings_on("cuda")
    assert resolve_auto(recipe_of(reference=True), GPU, earlier).config.compile.enable is False


@pytest.mark.parametrize(
    ("name", "ranks", "mode"),
    [
        ("llama3_1b", 1, "none"),
        ("llama3_8b", 8, "none"),
        ("llama3_8b_float8", 8, "none"),
        ("llama3_70b", 64, "selective"),
        ("llama3_405b", 128, "full"),
        ("llama3_405b_pipeline", 512, "full"),
        ("recipe_1b", 8, "none"),
        ("smollm2_135m", 8, "none"),
        ("olmoe_1b_7b", 8, "none"),
        ("deepseek_v3_16b", 8, "none"),
        ("qwen3_30b_a3b", 32, "selective"),
        ("deepseek_v3_671b", 512, "full"),
        ("qwen3_5_9b", 8, "selective"),
        ("qwen3_5_35b_a3b", 32, "selective"),
        ("gpt_oss_20b", 16, "none"),
    ],
)
def test_each_shipped_job_compiles_and_fits_an_h100(name, ranks, mode):
    recipe = resolve_auto(shipped(name, ranks, "--job.device=cuda"), GPU)
    assert recipe.config.compile.enable is True and recomputation(recipe)[0] == mode
    assert "that fits" in recipe.reasons["activation_checkpoint.mode"]


@pytest.mark.parametrize("device", [GPU, CPU])
@pytest.mark.parametrize("layout", [{}, {"shard": 2}, {"pp": 2, "schedule": "ZBVZeroBubble"}], ids=str)
def test_a_bitwise_job_compiles_nothing_that_would_change_its_bits(device, layout):
    recipe = recipe_of(training__bitwise=True, **layout)
    compiled_before = recipe.settings_on("cpu" if device.is_cpu else "cuda") | {"compile.enable": True}
    for recorded in (None, compiled_before):
        chosen = resolve_auto(recipe, device, recorded).config.compile
        assert not chosen.is_on if device.is_cpu else (chosen.is_on, chosen.components) == (True, [])
