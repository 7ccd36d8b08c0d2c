import json
import re
import runpy
import sys

import pytest
import torch

from tests.checkpoint.foreign_models import command, refusal
from tests.helpers import ROOT, assert_refused, case_id, curve, flags, ranks_of, run, tiny, torchtitan
from tests.parity import Table
from torchtitan.launch.ranks import run_ranks
from torchtitan.models.build import build_module
from torchtitan.recipe.resolve import check_recipe
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace

EXAMPLES = ROOT / "examples"
GPT2 = {"plugins": EXAMPLES / "gpt2.py", "model__name": "gpt2"}


def own_loop(world):
    """The ranks here have a process group already."""
    with pytest.MonkeyPatch.context() as patch:
        lines = []
        patch.setattr(torch.distributed, "init_process_group", lambda *_: None)
        patch.setattr(torch.distributed, "destroy_process_group", lambda: None)
        runpy.run_path(str(EXAMPLES / "own_loop.py"), {"print": lines.append}, "__main__")
    return [float(re.search(r"loss (\S+)", line)[1]) for line in lines]


def test_the_hand_written_loop_learns_alike_sharded_or_not():
    alone = own_loop(None)
    assert alone[-1] < alone[0] / 2
    assert run_ranks(2, "cpu", own_loop)[0] == pytest.approx(alone, abs=1e-3)


@pytest.mark.slow
def test_the_sweep_runs_from_python(tmp_path):
    result = run([sys.executable, EXAMPLES / "job_from_python.py", tmp_path])
    assert result.stdout.endswith("best learning rate: 0.003\n"), result.stderr


@pytest.mark.slow
def test_gpt2_passes_verify_under_fsdp_tp_and_pp():
    layout = ["--parallelism.tensor_parallel_degree=2", "--parallelism.pipeline_parallel_degree=2", "--job.device=cpu"]
    small = ["--model.dim=32", "--training.seq_len=16"]
    result = torchtitan("verify", "--ranks=8", "--json", "--job.config_file=examples/gpt2.toml", *layout, *small)
    assert result.returncode == 0 and json.loads(result.stdout)["ok"], result.stdout + result.stderr


@pytest.fixture(scope="module")
def gpt2_reference():
    return run_ranks(1, "cpu", trace, tiny(**GPT2, reference=True))[0]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    "case",
    [{"cp": 2}, {"pp": 2, "cuts": "layers.1.feed_forward"}, {"tp": 2, "split_attention": "0", "split_mlp": "1,2"}],
    ids=case_id,
)
def test_gpt2_suits_the_other_layouts(case, gpt2_reference):
    config = tiny(**GPT2, **case)
    assert compare(gpt2_reference, run_ranks(ranks_of(case), "cpu", trace, config)).ok


@pytest.mark.slow
def test_gpt2_trains_with_dropout_and_generates(tmp_path, capsys):
    job = {**GPT2, "model__vocab_size": None, "tied": True, "checkpoint__enable": True, "steps": 2, "lr": 0.1}
    for rate in (0, 0.5):
        assert command("train", *flags(**job, dropout=rate, dump=tmp_path / str(rate))) == 0
    assert curve(tmp_path / "0", "loss") != curve(tmp_path / "0.5", "loss")

    step = tmp_path / "0.5" / "checkpoint" / "step-2"
    words = [
        "generate",
        "--checkpoint",
        step,
        "--prompt=a",
        "--prompt=b c d",
        "--seed=0",
        "--max-new-tokens=8",
        "--json",
    ]
    assert_refused(torchtitan(*words), "gpt2", "job.plugins")  # a checkpoint does not say what code to run
    words += [f"--job.plugins={GPT2['plugins']}", "--training.mixed_precision_param=float32"]
    capsys.readouterr()
    made = [
        command(*words, *more) or json.loads(capsys.readouterr().out)["samples"]
        for more in (["--ranks=2"], ["--no-cache"])
    ]
    assert made[0] == made[1] and made[0][0]["token_ids"]
    assert "only 1024 positions" in refusal(capsys, *words, "--max-new-tokens=1024")
    assert "has a module of its own" in refusal(capsys, "checkpoint", "export", step, tmp_path / "out")


def test_gpt2_counts_its_parameters_and_refuses_what_it_cannot_do(capsys):
    shape = check_recipe(tiny(**GPT2), 1).shape
    model = build_module(shape)
    assert shape.parameter_count == sum(weight.numel() for weight in model.parameters())
    assert "only 1024 positions" in refusal(capsys, "config", "check", *flags(**GPT2, seq_len=2048))
    assert "means nothing to a gpt2" in refusal(capsys, "config", "check", *flags(**GPT2, model__rope_theta=5))


@pytest.mark.slow
def test_a_plugin_that_fails_shows_its_own_traceback(tmp_path):
    (tmp_path / "broken.py").write_text("import math\n\nmath.sqrt(-1)\n")
    result = torchtitan("train", *flags(plugins=tmp_path / "broken.py", model__name="mine", dump=tmp_path))
    assert result.returncode == 1 and 'broken.py", line 3' in result.stderr and "Traceback" in result.stderr


def test_the_custom_attention_trains_as_the_reference_does():
    case = {"plugins": EXAMPLES / "blockwise_attention.py", "model__attention": "blockwise", "tp": 2, "seq_len": 72}
    Table([case]).assert_matches(case)
