import json

import pytest

from tests.helpers import ROOT, SHARED, case_id, flags, needs_shared, ranks_of, rows, run, torchtitan
from tests.kernels.attention_checks import GATE_AND_SINKS
from tests.planning.plans import H100, JOB, estimated, job
from torchtitan.config.loading import load_config
from torchtitan.errors import RunError
from torchtitan.formula.compute_time import Efficiency
from torchtitan.formula.memory_model import worst_footprint
from torchtitan.formula.time_model import step_time
from torchtitan.planning.approximations import load_config_and_device
from torchtitan.planning.estimate import estimate
from torchtitan.planning.search import HEADROOM
from torchtitan.recipe.resolve import check_recipe

DIM, BLOCK, EMBEDDING, TOKENS = 4096, 218_112_000, 32000 * 4096, 4096
PARAMETERS = 4 * BLOCK + 2 * EMBEDDING + DIM

CASES = [
    {"precision": "float32"},
    {"shard": 4},
    {"shard": 64, "recompute": "full"},
    {"shard": 8, "local": 4, "recompute": "selective", "selective": "op"},
    {"replicate": 2, "shard": 4, "batch": 24, "recompute": "selective", "selective": "2", "layers": 2},
    {"shard": 2, "tp": 4, "local": 4, "compile__enable": True},
    {"cp": 4, "seq_len": 32768},
    {"pp": 2, "shard": 2, "local": 4},
    {"pp": 2, "tp": 2, "local": 4, "schedule": "Interleaved1F1B", "recompute": "full"},
    {"shard": 4, "training__enable_cpu_offload": True},
    {"pp": 2, "local": 4, "schedule": "InterleavedZeroBubble"},
    {"pp": 2, "shard": 2, "local": 4, "schedule": "ZBVZeroBubble"},
    {"cp": 32, "seq_len": 2**18, "recompute": "selective", "selective": "op", "layers": 3},
    {"cp": 8, "seq_len": 2**19, "model__n_kv_heads": 32, "rotate": "alltoall", "recompute": "full", "layers": 2},
    {"cp": 2, "local": 8, "model__attention": "reference", "layers": 2},
    {"shard": 2, "optimizer__groups": "[{match='feed_forward', offload_state=true}]"},
    {"layers": 3},
]
SIZES_OF_8B = {
    "model__flavor": "debugmodel",
    "model__dim": 4096,
    "model__n_heads": 32,
    "shard": 64,
    "layers": 8,
    "local": 4,
}
OTHER_FAMILIES = [
    SIZES_OF_8B | {"model__name": "gemma3", "model__sliding_window": 1024},
    SIZES_OF_8B | {"model__name": "olmo2", "tp": 2},
    SIZES_OF_8B | {"model__name": "qwen3", "model__n_kv_heads": 8},
    SIZES_OF_8B | GATE_AND_SINKS | {"model__rope_fraction": 0.25},
    SIZES_OF_8B | GATE_AND_SINKS | {"tp": 2, "cp": 2, "local": 16, "recompute": "selective", "selective": "op"},
    SIZES_OF_8B | {"model__name": "gpt2", "plugins": ROOT / "examples" / "gpt2.py", "seq_len": 1024, "local": 16},
]
MUON = {"optimizer__name": "Muon", "layers": 2}
AVERAGED = {"training__ema_decay": 0.99, "metrics__layer_stats_freq": 50}
WITH_MUON = [
    MUON | AVERAGED | {"shard": 2, "seq_len": 256, "layers": 8},
    MUON | {"shard": 4, "seq_len": 256, "layers": 8, "recompute": "full"},
    MUON | {"seq_len": 256, "precision": "float32"},
    MUON | {"replicate": 2, "shard": 128, "tp": 2, "seq_len": 256},
    MUON | {"shard": 2, "layers": 4, "optimizer__groups": "[{match='feed_forward|output', offload_state=true}]"},
]
ALONE = [
    {"layers": 8, "seq_len": 256},
    {"layers": 8, "seq_len": 256, "batch": 2},
    {"seq_len": 256, "tied": True},
    {"local": 4, "recompute": "full"},
    {"local": 4, "batch": 8, "recompute": "selective", "selective": "op"},
    {"local": 2, "recompute": "selective", "selective": "2", "compile__enable": True},
    {"reshard": "always"},
]
LOWER = {"training__freeze": r"tok_embeddings|layers\.[01]\.", "local": 4}
FROZEN = [
    LOWER | {"shard": 4, "training__ema_decay": 0.9},
    LOWER,
    LOWER | {"shard": 8, "recompute": "full"},
    LOWER | {"pp": 2, "shard": 2},
    {"training__freeze": "feed_forward|output|tok_embeddings", "shard": 8, "local": 4},
    {"training__freeze": "layers|tok_embeddings", "local": 8},
    {"lora__rank": 64, "shard": 4, "local": 4},
    {"lora__rank": 16, "lora__targets": "wq,wv", "local": 4},
    {"lora__rank": 16, "tp": 2, "pp": 2, "local": 4},
]
KEEP = "parallelism__fsdp_keep_unsharded"
KEEPING = [
    case | {KEEP: kept}
    for case in (
        {"shard": 4, "batch": 20, "layers": 2},
        {"shard": 8, "tp": 2, "batch": 16, "recompute": "full"},
        {"pp": 2, "shard": 2, "local": 2, "batch": 16, "layers": 2},
    )
    for kept in ("weights", "weights_and_gradients")
]
ALSO_COMPILED = [case for case in CASES[1:10] + KEEPING[2:4] if "compile__enable" not in case]


@pytest.mark.parametrize(
    "case",
    [
        *(*CASES, KEEPING[0]),
        *(pytest.param(case, marks=pytest.mark.slow) for case in KEEPING[1:] + OTHER_FAMILIES + WITH_MUON + ALONE),
        *(pytest.param(case, marks=pytest.mark.slow) for case in FROZEN),
        *(pytest.param(case | {"compile__enable": True}, marks=pytest.mark.slow) for case in ALSO_COMPILED),
    ],
    ids=case_id,
)
def test_the_formula_agrees_with_the_dry_run(case):
    formula = worst_footprint(check_recipe(job(**case), ranks_of(case)), H100)
    assert HEADROOM < formula.tensors / estimated(**case).worst.tensors < 1.12


def test_fsdp_holds_and_sends_what_theory_says():
    worst = estimated(shard=4).worst
    assert worst.memory["parameters"] == PARAMETERS
    assert worst.memory["optimizer"] == pytest.approx(2 * PARAMETERS, rel=1e-6)
    # The output stays gathered for its backward pass; the rest is gathered twice. Gradients go in float32.
    gathered = 2 * (2 * PARAMETERS - EMBEDDING - DIM)
    assert worst.traffic == {
        "dp_shard": (gathered + 4 * PARAMETERS) * 3 // 4,
        "pp": 0,
        "dp_replicate": 0,
        "cp": 0,
        "tp": 0,
    }


def test_frozen_layers_have_no_state_and_no_second_gather_and_take_less_time():
    worst, trained = estimated(**FROZEN[0]).worst, 2 * BLOCK + EMBEDDING + DIM
    assert worst.memory["parameters"] == PARAMETERS
    assert worst.memory["optimizer"] == pytest.approx(3 * trained, rel=1e-6)
    assert worst.traffic["dp_shard"] == (2 * (PARAMETERS + 2 * BLOCK) + 4 * trained) * 3 // 4
    frozen, whole = (check_recipe(job(**LOWER | more), 1) for more in ({}, {"training__freeze": None}))
    share = step_time(frozen, H100).total / step_time(whole, H100).total
    assert share == pytest.approx(frozen.flops_per_token(0, 1) / whole.flops_per_token(0, 1), rel=0.1)


def test_a_stage_takes_more_of_the_layers_that_have_no_backward_pass():
    lower_half = {"training__freeze": r"tok_embeddings|layers\.[0-5]\.", "layers": 12, "pp": 2, "local": 4}
    assert check_recipe(job(**lower_half), 2).pipeline.stages[1][0] == "layers.8.attention"


def test_muon_keeps_one_value_for_a_matrix_element_and_sends_it_there_and_back():
    worst, matrices = estimated(**MUON, shard=2).worst, 2 * (BLOCK - 2 * DIM)
    assert worst.memory["optimizer"] == pytest.approx(4 * (matrices + 2 * 2 * EMBEDDING) / 2, rel=1e-3)
    # Half of a rank's shard belongs to the other's matrices, and travels in bfloat16.
    assert worst.traffic["optimizer"] == 2 * 2 * matrices // 4


@pytest.mark.slow
def test_a_running_average_is_one_more_copy_of_the_shard():
    plain, averaged = estimated(shard=4).worst, estimated(shard=4, training__ema_decay=0.99).worst
    assert averaged.memory["optimizer"] - plain.memory["optimizer"] == PARAMETERS


def test_muons_time_shrinks_with_the_ranks_until_each_has_one_matrix():
    def added(ranks):
        recipes = (check_recipe(job(shard=ranks, layers=32, optimizer__name=name), ranks) for name in ("Muon", "AdamW"))
        muon, adamw = (step_time(recipe, H100).compute for recipe in recipes)
        return muon - adamw

    largest = 5 * 2 * DIM**2 * (2 * 14336 + DIM) / (989e12 * Efficiency.matmul)
    assert added(2) == pytest.approx(4 * added(8)) and added(2) > 32 * 3 * largest / 2
    assert added(512) == pytest.approx(largest, rel=0.1)


def test_replicas_meet_once_a_step_and_shards_once_an_accumulation_step():
    traffic, parameters = estimated(**CASES[4]).worst.traffic, PARAMETERS - 2 * BLOCK
    assert traffic["dp_replicate"] == parameters
    assert traffic["dp_shard"] == 3 * (2 * (2 * parameters - EMBEDDING - DIM) + 4 * parameters) * 3 // 4


@pytest.mark.parametrize(("index", "reductions"), [(0, 5), pytest.param(1, 1, marks=pytest.mark.slow)])
def test_what_stays_unsharded_travels_once(index, reductions):
    parameters = PARAMETERS - 2 * BLOCK
    assert estimated(**KEEPING[index]).worst.traffic["dp_shard"] == (2 + 4 * reductions) * parameters * 3 // 4


def loss_bytes(ranks):
    """The all-reduce of the step's loss and of each rank's own."""
    return 2 * 4 * (1 + ranks) * (ranks - 1) // ranks


def test_tensor_context_and_pipeline_traffic_is_what_theory_says():
    # Each sublayer gathers and scatters the sequence, forward and backward; each end of the model does one of the two.
    assert estimated(**CASES[5]).worst.traffic["tp"] == pytest.approx(
        (4 * 8 + 4) * 4 * TOKENS * DIM * 2 * 3 / 4, rel=0.01
    )
    assert estimated(**CASES[6]).worst.traffic["cp"] == 4 * 32768 * 2 * 1024 * (2 + 2 + 4) * 3 // 4 + loss_bytes(4)
    stages = estimated(**CASES[7]).footprints
    assert [stage.rank for stage in stages] == [0, 2]
    assert [stage.traffic["pp"] for stage in stages] == pytest.approx([4 * TOKENS * DIM * 2] * 2, abs=100)


def test_op_level_checkpointing_keeps_one_attention_result_and_gathers_once():
    """However many ranks share the sequence."""
    worst, tokens = estimated(**CASES[12]).worst, 2**18 // 32
    assert worst.traffic["cp"] == 3 * 2**18 * 2 * 1024 * (2 + 2 + 4) * 31 // 32 + loss_bytes(32)
    assert worst.memory["activations"] < 3 * 16 * tokens * DIM * 2  # with head-tail, 16 would be the partial results


def test_real_tensors_that_the_machine_cannot_hold_get_one_message():
    with pytest.raises(RunError, match="disable_fake_mode off"):
        estimate(
            job(layers=1, model__vocab_size=2**24, model__dim=2**22, memory_estimation__disable_fake_mode=True), 1, H100
        )


def test_offloaded_state_counts_on_the_host():
    worst = estimated(**CASES[9]).worst
    assert worst.memory["parameters"] == worst.memory["optimizer"] == 0
    assert worst.host_memory == pytest.approx(4 * PARAMETERS, rel=0.01)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("case", [{"shard": 2, "tp": 2}, {"pp": 2}], ids=case_id)
def test_real_tensors_give_the_figures_of_fake_ones(case):
    fake, real = (
        estimate(
            load_config(flags(memory_estimation__disable_fake_mode=real, layers=2, batch=2, **case)),
            ranks_of(case),
            H100,
        ).worst
        for real in (False, True)
    )
    assert real.tensors == pytest.approx(fake.tensors, rel=0.01) and real.traffic == fake.traffic


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("version", ["2024-12", "v0.2.2"])
def test_torchtitans_largest_file_needs_no_tokenizer_data_compiler_or_float8(version):
    path = SHARED / "configs" / version / "llama3_405b.toml"
    config, device = load_config_and_device([f"--job.config_file={path}", "--model.n_layers=1"], 16, "h100")
    result = estimate(config, 16, device)
    assert result.recipe.shape.vocab_size == 128_256 and len(result.notes) == 4


def test_a_family_from_a_plugin_can_be_estimated():
    config, device = load_config_and_device(
        [f"--job.config_file={ROOT / 'examples' / 'gpt2.toml'}", "--model.n_layers=1"], 1, "h100"
    )
    result = estimate(config, 1, device)
    assert result.worst.memory["parameters"] == 4 * result.recipe.shape.parameter_count


@pytest.mark.slow
def test_on_a_cpu_it_is_near_the_resident_size_of_the_real_job(tmp_path):
    job = ["--ranks=1", *flags(model__dim=512, model__vocab_size=32000, layers=1, steps=2, batch=2, dump=tmp_path)]
    estimate = json.loads(torchtitan("estimate", "--json", "--device=cpu", *job).stdout)
    assert torchtitan("train", *job).returncode == 0
    assert estimate["peak_memory_bytes"] == pytest.approx(rows(tmp_path)[2]["peak_memory_bytes"], rel=0.15)


@pytest.mark.slow
def test_the_script_exits_with_0_when_the_job_does_not_fit(tmp_path):
    (tmp_path / "torchao.py").write_text("raise ImportError")
    absent = {"data": tmp_path / "absent", "model__tokenizer_path": tmp_path / "absent", "model__converters": "float8"}
    command = [ROOT / "scripts/estimate/run_memory_estimation.sh", "--json", *flags(JOB, layers=1, local=256, **absent)]
    result = run(command, cwd=tmp_path, NGPU="2", NNODES="2", DEVICE="a100")
    assert result.returncode == 0, result.stderr
    document = json.loads(result.stdout)
    assert (document["fits"], document["ranks"], document["device"]) == (False, 4, "A100")
    assert document["peak_memory_bytes"] == sum(document["memory_bytes"].values()) > document["capacity_bytes"]


@pytest.mark.slow
def test_a_training_launch_estimates_instead_when_asked(tmp_path):
    result = torchtitan("train", "--ranks", 4, "--memory_estimation.enabled", *flags(dump=tmp_path / "out", layers=1))
    assert result.returncode == 0, result.stderr
    assert "dp_shard 4" in result.stdout and "It fits" in result.stdout
    assert not (tmp_path / "out").exists()
