"""Options on any family: what they compute, where they export to, and what is refused."""

import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.checkpoint.foreign_models import command, refusal
from tests.helpers import case_id, curve, flags, tiny
from tests.jobs import finish
from tests.jobs import refusal as refused_job
from tests.models.in_transformers import reload
from tests.parity import Table, tiered
from torchtitan.checkpoint.open import open_checkpoint
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.kernels.choice import choose_kernels
from torchtitan.models.build import allocate, build_module
from torchtitan.models.resolve import resolve_shape
from torchtitan.recipe.resolve import check_recipe
from torchtitan.runtime.world import single_process_world
from torchtitan.storage.folders import open_folder
from torchtitan.verify.trial import plan_trial

CPU = torch.device("cpu")
WINDOW, HEAD, FULL = {"model__sliding_window": 5}, {"model__qk_norm": "head"}, {"model__qk_norm": "full"}
BIAS, MASKED = {"model__attention_bias": True}, {"data__document_masking": True}
GEMMA = {"model__name": "gemma3", "model__sliding_window_layers": "0,2", "model__logit_softcap": 3} | WINDOW
COMPILED = {"compile__enable": True, "compile__backend": "aot_eager", "layers": 3, "steps": 2}

CASES = [
    GEMMA | MASKED | {"cp": 3, "rotate": "alltoall"},
    WINDOW | FULL | BIAS | {"tp": 3},
    WINDOW | MASKED | {"cp": 3, "balancer": "none", "model__attention": "sdpa"},
    WINDOW | MASKED | {"cp": 2, "model__attention": "reference"},
    GEMMA | COMPILED | {"tp": 2},
    FULL | BIAS | COMPILED | {"tp": 2, "model__name": "olmo2"},
    {"model__name": "smollm3", "pp": 2, "schedule": "Interleaved1F1B"} | WINDOW,
    {"model__name": "qwen2", "shard": 2, "in_backward": True},
    {"model__name": "qwen3", "shard": 2, "training__enable_cpu_offload": True},
]
TABLE = Table(CASES)


@pytest.mark.parametrize("case", tiered(CASES, lambda case: case in CASES[1:3]), ids=case_id)
def test_from_scratch_it_matches_one_process(case):
    TABLE.assert_matches(case)


@pytest.mark.parametrize("attention", ["native", "sdpa", "reference"])
@given(st.integers(1, 700), st.integers(1, 400), st.integers(0, 699), st.booleans())
@pytest.mark.filterwarnings("error")
def test_a_query_sees_its_window_within_its_document(attention, length, window, second, masked):
    """With equal scores, and values that count the keys, the output is the mean key that a query sees."""
    backend = choose_kernels(CPU, attention).attention
    backend = type(backend)(**vars(backend) | {"document_masking": masked})
    index = torch.arange(length)
    begins = (index >= second) * second * masked
    values = torch.stack([index.float(), torch.ones(length)], dim=1).repeat(1, 4)[None, None]
    mean_key = backend.attend(values * 0, values * 0, values, (index - begins)[None], window)[0, 0, :, 0]
    torch.testing.assert_close(mean_key, (torch.maximum(begins, index - window + 1) + index) / 2, rtol=1e-5, atol=1e-3)


def test_sdpa_leaves_out_the_keys_that_a_window_hides():
    from torchtitan.kernels.backends import sdpa

    q, starts = torch.zeros(1, 1, 2048, 8), (torch.arange(2048) - 99).clamp(min=0)[None]
    widths = [keys.stop - keys.start for _, keys, _ in sdpa._slabs(q, q, starts, True)]
    assert widths == [256, *[256 + 99] * 7]


EXPORTS = [
    (WINDOW, "Mistral"),
    (HEAD, "Qwen3"),
    (BIAS, "Llama"),
    (HEAD | BIAS | WINDOW | {"model__sliding_window_layers": "1"}, "Qwen3"),
    (BIAS | WINDOW, "SmolLM3"),
    ({"model__dim": 40}, "Mistral"),  # LlamaConfig refuses a width that the heads do not divide
    ({"model__rope_scaling": "yarn", "model__rope_original_length": 16}, "Llama"),
    ({"model__name": "qwen2", "model__attention_bias": False}, "Llama"),
    ({"model__name": "qwen3", "model__qk_norm": "none"} | WINDOW, "Mistral"),
    ({"model__name": "gemma3", "model__sliding_window": 0}, "Gemma3"),
    (GEMMA, "Gemma3"),
    ({"model__name": "olmo2"} | WINDOW, "Olmo3"),
]


@pytest.mark.parametrize(("case", "architecture"), EXPORTS, ids=str)
def test_an_export_picks_the_architecture_with_the_same_function(tmp_path, case, architecture):
    case = {"model__dim": 48, "layers": 3, "steps": 2, "lr": 0.1, "training__max_norm": 0} | case
    saving = {"checkpoint__enable": True, "checkpoint__last_save_in_hf": True, "dump": tmp_path}
    assert command("train", *flags(**case, **saving)) == 0
    theirs, step = reload(tmp_path / "checkpoint" / "step-2"), open_folder(str(tmp_path / "checkpoint" / "step-2"))
    model = build_module(resolve_shape(tiny(**case).model))
    allocate(model, CPU)
    source = open_checkpoint(step, tiny().model, single_process_world()).tensors
    source.read({name: TensorShard.of(weight) for name, weight in model.named_parameters()})
    tokens = torch.randint(101, (2, 30))
    assert type(theirs).__name__ == f"{architecture}ForCausalLM"
    with torch.no_grad():
        torch.testing.assert_close(model(tokens), theirs(tokens).logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        (FULL | BIAS, "llama3 with model.qk_norm = 'full'."),
        ({"model__name": "olmo2", "model__attention_gate": True}, "olmo2 with model.attention_gate = true."),
        ({"model__name": "gemma3", "model__dim": 48, "model__qk_norm": "none"}, "model.qk_norm = 'none'"),
        ({"model__name": "gemma3"}, "12 heads, which do not divide its width of 40"),
    ],
    ids=str,
)
def test_an_export_names_the_option_that_no_architecture_has(tmp_path, capsys, case, phrase):
    words = flags(**case, checkpoint__enable=True, checkpoint__last_save_in_hf=True, dump=tmp_path)
    assert phrase in refusal(capsys, "train", *words)


@pytest.mark.parametrize(
    ("case", "phrase"),
    [
        ({"model__logit_softcap": 30}, "model.logit_softcap = 30.0 means nothing to a llama3"),
        ({"model__name": "qwen3", "model__nope_layers": "1"}, "It is an option of smollm3"),
        ({"model__name": "gemma3", "model__norm_type": "layernorm"}, "model.norm_type"),
        (WINDOW | {"model__sliding_window_layers": "4"}, "names layer 4. Use 0 to 3"),
        (WINDOW | {"model__attention": "cudnn"}, "cannot honour model.sliding_window"),
        ({"model__name": "mistral", "model__attention": "cudnn"}, "cannot honour model.sliding_window"),
        ({"model__name": "gemma3", "tp": 4}, "does not divide the model's 6 key-value heads. Use 1, 2, 3 or 6"),
        ({"model__name": "qwen3", "model__flavor": "80B-A3B"}, "is not a qwen3"),
    ],
    ids=str,
)
def test_what_a_family_cannot_do_is_refused(capsys, case, phrase):
    assert phrase in refusal(capsys, "config", "check", *flags(**case))


def test_a_window_that_no_layer_has_is_noted():
    (note,) = check_recipe(tiny(model__name="smollm3", layers=3, **WINDOW), 1).notes()
    assert "model.sliding_window: no effect" in note


def test_a_resume_repeats_the_curve_and_notices_a_new_window(tmp_path):
    case = GEMMA | {"layers": 3, "steps": 4}
    finish(tmp_path / "whole", **case)
    finish(tmp_path / "parts", **case | {"steps": 2, "lr_scheduler__total_steps": 4})
    assert "sliding_window is 6, not 5" in refused_job(tmp_path / "parts", **case | {"model__sliding_window": 6})
    finish(tmp_path / "parts", **case)
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")


def test_a_job_takes_its_family_from_the_checkpoint_unless_it_names_another(tmp_path, capsys):
    finish(tmp_path / "first", **GEMMA | {"layers": 3, "steps": 2})
    start = f"--checkpoint.initial_load_path={tmp_path / 'first' / 'checkpoint' / 'step-2'}"
    words = [start, f"--job.dump_folder={tmp_path / 'second'}", "--training.dataset=synthetic", "--training.steps=1"]
    assert command("train", *words, "--training.seq_len=16", "--checkpoint.enable") == 0
    sizes = [
        json.loads(next(tmp_path.glob(f"{run}/*/*/state.json")).read_text())["sizes"] for run in ("first", "second")
    ]
    assert sizes[0] == sizes[1] and sizes[1]["family"] == "gemma3"
    assert "model.name is 'qwen3', not 'gemma3'" in refusal(capsys, "train", *words, "--model.name=qwen3")


def test_verify_keeps_a_window_shorter_than_its_sequence():
    job = tiny(model__name="gemma3", model__flavor="1B", seq_len=8192)
    assert 1 < (trial := plan_trial(job, 1, 0, on_cpu=True).layout).model.sliding_window < trial.training.seq_len / 2


def test_windows_count_in_the_flops_and_in_the_pipelines_balance():
    case = {"layers": 8, "seq_len": 4096, "pp": 2, "local": 2, "batch": 2}
    plain = check_recipe(tiny(**case), 2)
    windowed = check_recipe(tiny(**case, **WINDOW, model__sliding_window_layers="0,1,2,3"), 2)
    saved = plain.cost.flops_per_token(4096) - windowed.cost.flops_per_token(4096)
    assert saved == 4 * 12 * 48 * (4096 - 5)
    assert [recipe.pipeline.stages[1][0] for recipe in (plain, windowed)] == [
        "layers.4.attention",
        "layers.6.attention",
    ]
    assert list(itertools.chain(*windowed.pipeline.stages)) == list(itertools.chain(*plain.pipeline.stages))
