"""`verify --as-configured` passes what is right, and fails on a planted error at each precision."""

import pytest

from scripts.gpu_check.checks import PLANTED
from tests.helpers import ROOT
from tests.parallel.cases import UNSUMMED_NORMS
from tests.verify.command import verify
from torchtitan.commands.main import run
from torchtitan.config.loading import load_config
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.verify.trial import plan_trial

PRECISIONS = {
    "float32": {},
    "bfloat16": {"precision": "bfloat16"},
    "float8": {"precision": "bfloat16", "model__converters": "float8"},
}
# A kernel that is wrong only in the precision that the job uses.
WRONG_IN_BFLOAT16 = """
import dataclasses
import torch
from torchtitan.kernels.attention import BACKENDS

right = BACKENDS["sdpa"]

def attend(q, *others):
    return right.function(q * 2 if q.dtype == torch.bfloat16 else q, *others)

BACKENDS["sdpa"] = dataclasses.replace(right, function=attend)
"""


@pytest.mark.parametrize(
    "precision", [pytest.param(name, marks=[] if name == "bfloat16" else [pytest.mark.slow]) for name in PRECISIONS]
)
def test_only_the_weight_with_the_planted_error_differs(capsys, precision):
    result = verify(capsys, "--as-configured", f"--plant-error={PLANTED[precision]}", **PRECISIONS[precision])
    assert not result["ok"] and result["precision"] == precision
    assert [each["name"] for each in result["worst"]] == ["layers.1.attention_norm.weight"]


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "rounding"), [("bfloat16", 1e-4), ("float8", 2e-2)])
def test_a_right_layout_passes_in_its_own_precision(capsys, precision, rounding):
    compiled = {"compile__enable": True, "compile__backend": "eager"}
    result = verify(capsys, "--as-configured", **PRECISIONS[precision], **compiled)
    assert result["ok"] and result["max_tensor_error"] > rounding, result


@pytest.mark.slow
def test_a_missing_reduction_shows_through_the_rounding_of_float8(capsys, tmp_path):
    (tmp_path / "broken.py").write_text(UNSUMMED_NORMS)
    result = verify(capsys, "--as-configured", **PRECISIONS["float8"], plugins=tmp_path / "broken.py")
    assert result["first_mismatch"] == "layers.0.attention_norm.weight"


@pytest.mark.slow
def test_it_sees_a_kernel_that_float32_never_reaches(capsys, tmp_path):
    (tmp_path / "broken.py").write_text(WRONG_IN_BFLOAT16)
    job = {"precision": "bfloat16", "model__attention": "sdpa", "plugins": tmp_path / "broken.py"}
    assert verify(capsys, **job)["ok"]
    assert not verify(capsys, "--as-configured", **job)["ok"]


@pytest.mark.parametrize(("name", "ranks"), [("8b", 8), ("70b", 64), ("405b", 128)])
def test_a_shipped_job_keeps_what_chooses_its_kernels(name, ranks):
    words = ["--model.attention=cudnn", "--training.mixed_precision_param=bfloat16", "--compile.enable"]
    words += ["--model.converters=float8", f"--job.config_file={ROOT}/train_configs/llama3_{name}.toml"]
    trial = plan_trial(load_config(words, ranks), ranks, 128256, on_cpu=False, as_configured=True)

    def kernels(config):
        precision = config.training.mixed_precision_param, bool(config.model.converters)
        return config.model.attention, *precision, config.compile.enable, config.debug.reference_kernels

    assert kernels(trial.layout) == ("cudnn", "bfloat16", True, True, False)
    assert kernels(trial.reference) == ("auto", "float32", False, False, True)
    recipe = runnable_recipe(trial.layout, ranks)
    assert recipe.shape.head_dim == 128 and recipe.shape.ffn_hidden_dim // recipe.layout.tp % 16 == 0
    assert recipe.shape.parameter_count < 500e6


def test_an_error_of_nothing_is_refused(capsys):
    assert run(["verify", "--ranks=2", "--plant-error=0"]) == 2
    assert "above 0" in capsys.readouterr().err
