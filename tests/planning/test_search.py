import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from benchmarks import plan_speed
from tests.helpers import ROOT, SHARED, flags, needs_shared
from tests.planning.plans import planned
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.formula.auto import resolve_auto
from torchtitan.formula.compute_time import Efficiency
from torchtitan.formula.device import ACCELERATORS
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.formula.time_model import step_time
from torchtitan.formula.work import microbatch_size
from torchtitan.planning.assumptions import debug_length_notes
from torchtitan.planning.devices import read_device
from torchtitan.planning.search import Search
from torchtitan.recipe.resolve import check_recipe

H100 = ACCELERATORS["h100"]
BITWISE = {"training__bitwise": True}
FLOAT8 = {"model__converters": "float8", "seq_len": 48}


def shipped(size):
    return f"--job.config_file={ROOT / 'train_configs' / f'llama3_{size}.toml'}"


def test_405b_has_layouts_on_512_cards_best_first(capsys):
    layouts = planned(capsys, 512, shipped("405b"))["layouts"]
    rates = [layout["tokens_per_second"] for layout in layouts]
    assert len(rates) == 5 and rates == sorted(rates, reverse=True)
    for layout in layouts:
        assert check_recipe(load_config([shipped("405b"), *layout["flags"]]), 512).batch.global_size == 256
        assert layout["peak_memory_bytes"] < H100.capacity
        assert layout["seconds_to_finish"] == pytest.approx(3000 * 256 * 8192 / layout["tokens_per_second"])


@pytest.mark.slow
def test_when_nothing_fits_it_names_the_fewest_ranks_that_would(capsys):
    document = planned(capsys, 8, shipped("405b"))
    needed = document["ranks_needed"]
    assert document["layouts"] == [] and needed * H100.capacity > 16 * 405e9
    assert planned(capsys, needed, shipped("405b"))["layouts"]
    assert not planned(capsys, needed - 8, shipped("405b"))["layouts"]


def test_too_many_ranks_for_the_batch_are_told_a_smaller_count(capsys):
    job = [shipped("8b"), "--training.seq_len=128"]
    needed = planned(capsys, 2**14, *job)["ranks_needed"]
    assert needed < 2**14 and planned(capsys, needed, *job)["layouts"]


def test_more_ranks_on_one_cpu_are_never_the_advice(capsys):
    assert run(["plan", "--ranks=2", "--device=cpu", shipped("405b")]) == 0
    assert "more ranks would only divide this machine's memory" in capsys.readouterr().out


def test_offloaded_moments_let_a_larger_model_fit(capsys):
    job = [shipped("8b"), "--model.n_layers=24"]
    assert not planned(capsys, 1, *job)["layouts"]
    assert planned(capsys, 1, *job, "--optimizer.groups=[{match='.', offload_state=true}]")["layouts"]


@settings(max_examples=20)
@example(ranks=4, batch=1, given=FLOAT8)
@given(
    ranks=st.sampled_from([1, 2, 3, 4, 6, 8, 12]),
    batch=st.sampled_from([1, 6, 8, 12]),
    given=st.sampled_from(
        [{}, {"pp": 2, "microbatches": 2, "cuts": "layers.1"}, {"tp": 5}, {"tied": True}, FLOAT8, BITWISE]
    ),
)
def test_the_flags_give_the_very_job_that_was_judged(ranks, batch, given):
    words = flags(batch=batch, **given)
    for candidate in Search(load_config(words), ranks, H100).best(ranks):
        recipe = resolve_auto(check_recipe(load_config([*words, *candidate.flags]), ranks), H100)
        assert recipe == candidate.recipe and recipe.batch.global_size == batch
        assert worst_footprint(recipe, H100).peak(H100) == candidate.peak


def test_a_degree_need_not_divide_the_batch_and_its_blank_sequences_take_time():
    def alone(batch):
        job = flags({"model.flavor": "8B", "model.vocab_size": 32000, "training.seq_len": 2048}, batch=batch)
        return next(each for each in Search(load_config(job), 7, H100).best(7) if each.recipe.layout.dp_shard == 7)

    short, full = alone(8), alone(14)
    assert short.recipe.batch.blank_share == pytest.approx(6 / 14) and short.time == full.time
    assert short.tokens_per_second == pytest.approx(full.tokens_per_second * 8 / 14)


def test_a_bitwise_plan_keeps_the_recipe_and_says_so(capsys):
    words = flags(tp=2, batch=6, local=2, training__bitwise_microbatch_size=2, **BITWISE)
    document = planned(capsys, 8, "--top=100", *words)
    recipes = [check_recipe(load_config([*words, *layout["flags"]]), 8) for layout in document["layouts"]]
    assert {(recipe.layout.tp, recipe.layout.cp, microbatch_size(recipe)) for recipe in recipes} == {(2, 1, 2)}
    assert {recipe.layout.dp for recipe in recipes} == {1, 2}
    assert "TP degree of 2, CP degree of 1 and microbatch of 2" in document["notes"][0]
    assert run(["plan", "--ranks=8", "--device=h100", *words, "--optimizer.early_step_in_backward"]) == 2


def test_an_unset_global_batch_comes_from_the_given_layout(capsys):
    assert planned(capsys, 8, *flags(batch=None, local=3, tp=2))["global_batch_size"] == 12


@needs_shared
@pytest.mark.parametrize("version", ["2024-12", "v0.2.2"])
@pytest.mark.parametrize(
    ("name", "ranks"), [("debug_model", 2), ("llama3_8b", 8), ("llama3_70b", 32), ("llama3_405b", 128)]
)
def test_torchtitans_files_can_be_planned(capsys, version, name, ranks):
    file = f"--job.config_file={SHARED / 'configs' / version / f'{name}.toml'}"
    best = planned(capsys, ranks, file, device="h200")["layouts"][0]
    check_recipe(load_config([file, *best["flags"]]), ranks)


@pytest.mark.slow
def test_a_slow_network_favours_a_pipeline(capsys, tmp_path):
    (tmp_path / "ethernet.toml").write_text('like = "h100"\nbetween_hosts_gb_per_second = 0.5')
    fast, slow = (planned(capsys, 64, shipped("70b"), device=device) for device in ("h100", tmp_path / "ethernet.toml"))

    def without_pipeline(layouts):
        rates = [layout["tokens_per_second"] for layout in layouts if layout["degrees"]["pp"] == 1]
        return max(rates, default=0) / layouts[0]["tokens_per_second"]

    assert without_pipeline(fast["layouts"]) > 0.99 and without_pipeline(slow["layouts"]) < 0.5


def test_with_memory_to_spare_and_few_microbatches_a_zero_bubble_schedule_wins():
    def schedules(**case):
        job = flags({"model.flavor": "8B", "model.vocab_size": 32000, "training.seq_len": 2048}, batch=4, **case)
        layouts = Search(load_config(job), 4, H100).best(4)
        return [found.recipe.pipeline.schedule for found in layouts if found.recipe.layout.pp == 4]

    assert "ZeroBubble" in schedules()[0]
    assert schedules(compile__enable=True) == ["Interleaved1F1B"]


@pytest.mark.parametrize(
    ("case", "barred"),
    [
        ({"model__attention": "cudnn"}, set()),
        ({"compile__enable": True, "compile__enable_compiled_autograd": True}, {"tp", "pp"}),
    ],
    ids=["cudnn", "compiled autograd"],
)
def test_no_layout_is_offered_that_the_other_keys_rule_out(capsys, case, barred):
    layouts = planned(capsys, 4, "--top=100", *flags(**case))["layouts"]
    raised = {name for layout in layouts for name, degree in layout["degrees"].items() if degree > 1}
    assert raised == {"pp", "dp_replicate", "dp_shard", "cp", "tp"} - barred


def test_float8_on_a_card_without_it_is_noted(capsys):
    job = flags(**FLOAT8)
    assert "A100 has no float8" in planned(capsys, 2, *job, device="a100")["notes"][0]
    assert not planned(capsys, 2, *job)["notes"]


@pytest.mark.parametrize("command", ["plan", "estimate"])
@pytest.mark.parametrize(("attention", "device"), [("native", "h100"), ("flex", "cpu")])
def test_a_back_end_of_another_device_is_refused(capsys, command, attention, device):
    assert run([command, "--ranks=2", f"--device={device}", *flags(model__attention=attention)]) == 2
    assert f"model.attention = '{attention}' cannot run on" in capsys.readouterr().err


def test_the_bubble_is_the_textbooks():
    def share(**case):
        time = step_time(check_recipe(load_config([shipped("70b"), *flags({}, pp=4, local=16, **case)]), 32), H100)
        return time.bubble / (time.total - time.bubble)

    assert share() == pytest.approx(3 / 16, rel=0.03)
    assert share(schedule="Interleaved1F1B") == pytest.approx(3 / 32, rel=0.03)


@pytest.mark.parametrize("run", plan_speed.RUNS, ids=lambda run: f"{run.flavor}-{run.ranks}-{run.layout}")
def test_the_speed_is_near_the_published(run):
    tolerance = 0.01 if run.sets else 0.25 if "CP" in run.layout else 0.1
    assert plan_speed.predicted(run, Efficiency()) == pytest.approx(run.published, rel=tolerance)


@pytest.mark.parametrize("run", plan_speed.CEILINGS, ids=lambda run: run.trainer)
def test_a_sparse_run_with_kernels_that_we_lack_is_not_beaten_in_its_layout(run):
    assert run.published / 2 < plan_speed.in_their_layout(run) < run.published


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("run", plan_speed.CEILINGS, ids=lambda run: run.trainer)
def test_nor_is_it_beaten_in_our_best_layout(run):
    assert run.published / 2 < plan_speed.in_our_best_layout(run) < run.published


def test_mfu_and_gpu_hours_follow_from_the_speed(capsys):
    words = [shipped("8b"), "--model.converters=float8", "--training.global_batch_size=2", "--top=1"]
    (best,) = planned(capsys, 2, *words, device="b200")["layouts"]
    # Six FLOPs for each weight outside the embedding, and attention in full. The peak is bfloat16's even in float8.
    flops = 6 * 7_504_658_432 + 12 * 32 * 4096 * 8192
    assert best["mfu"] == pytest.approx(best["tokens_per_second"] * flops / (2 * 2250e12), rel=1e-3)
    assert best["gpu_hours"] == pytest.approx(2 * best["seconds_to_finish"] / 3600)
    assert run(["plan", "--ranks=2", "--device=b200", *words]) == 0
    text = capsys.readouterr().out
    assert f"{best['mfu']:.1%} MFU" in text and f"{best['gpu_hours']:.2f} GPU-hours" in text


def test_with_no_file_a_real_model_gets_usual_sizes_and_flags_that_launch_them(capsys):
    model = ["--model.name=llama2", "--model.flavor=271M"]
    document = planned(capsys, 1, *model)
    recipe = check_recipe(load_config([*model, *document["layouts"][0]["flags"]]), 1, 32000)
    training = recipe.config.training
    assert (training.seq_len, training.global_batch_size) == (4096, 1024) and training.steps == document["steps"]
    assert training.steps * 2**22 == pytest.approx(20 * recipe.cost.parameters, rel=0.25)
    assert "assumes sequences of 4,096 tokens; 1,024 sequences a step" in document["notes"][0]


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ([], (256, 8, 40)),
        (["--model.dim=2048", "--training.seq_len=1024", "--training.steps=7"], (1024, 4096, 7)),
        (["--model.flavor=8B", "--training.seq_len=64", "--training.batch_size=2", "--training.steps=7"], (64, 2, 7)),
    ],
    ids=["a toy", "a batch alone", "all given"],
)
def test_only_what_a_real_model_leaves_open_is_assumed(capsys, words, sizes):
    document = planned(capsys, 1, *words, device="b200")
    assert (document["seq_len"], document["global_batch_size"], document["steps"]) == sizes


def test_estimate_says_that_a_real_model_has_the_debug_jobs_length():
    words = ["--model.flavor=8B", "--model.vocab_size=32000"]
    assert "sequences of 256 tokens" in debug_length_notes(load_config(words), words)[0]
    for other in ([], [*words, "--training.seq_len=256"], [*words, shipped("8b")]):
        assert not debug_length_notes(load_config(other), other)


@pytest.mark.parametrize(("case", "compiled"), [({}, True), ({"reference": True}, False)], ids=["plain", "reference"])
def test_the_job_is_planned_as_auto_would_run_it(capsys, case, compiled):
    left_open, chosen = (flags(compile__enable=value, job__device="auto", **case) for value in ("auto", compiled))
    (best,) = planned(capsys, 1, *left_open)["layouts"]
    assert best["compiled"] == compiled and [best] == planned(capsys, 1, *chosen)["layouts"]
    assert run(["plan", "--ranks=1", "--device=h100", *left_open]) == 0
    assert f'compile.enable = "auto" chose {str(compiled).lower()}, since' in capsys.readouterr().out


@pytest.mark.parametrize("command", ["plan", "estimate"])
def test_an_unknown_device_lists_the_known_ones(capsys, command):
    assert run([command, "--ranks=8", "--device=h1000"]) == 2
    assert "cpu, a100, h100, h200, b200, gb200 or a TOML file" in capsys.readouterr().err


def test_a_device_file_reads_as_an_editor_saves_it(tmp_path):
    (tmp_path / "card.toml").write_text('like = "H100"\nmemory_gib = 94\n', encoding="utf-8-sig", newline="\r\n")
    assert read_device(tmp_path / "card.toml") == H100.model_copy(update={"name": "card", "memory_gib": 94})


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("memory_gib = 24", "bfloat16_tflops is missing"),
        ('like = "h100"\nmemory_gb = 24', "Did you mean memory_gib?"),
        ('like = "h100"\nmemory_gib = nan', "memory_gib = nan should be"),
        ('like = "h100"\nper_host = 0', "per_host = 0 should be"),
        ('like = "gb200"\nper_host = 16', "nvlink_domain = 72 should be a multiple of per_host, 16"),
        ('like = "v100"', "a100, h100, h200, b200 or gb200"),
        ("memory_gib =", "line 1"),
        ("a = " + "[" * 5000, "card.toml"),
        ("per_host = " + "9" * 5000, "card.toml"),
    ],
    ids=lambda value: value[:24],
)
def test_a_wrong_device_file_is_refused_by_key(tmp_path, capsys, text, phrase):
    (tmp_path / "card.toml").write_text(text)
    assert run(["plan", "--ranks=8", f"--device={tmp_path / 'card.toml'}"]) == 2
    assert phrase in capsys.readouterr().err
