"""Large jobs, reduced to small models by flags alone, as a user would try them before booking GPUs."""

import pytest

from tests.helpers import ROOT, curve, run, started
from torchtitan.runtime.processes import kill_tree

SMALL = f"""--job.device cpu --model.dim 64 --model.n_layers 2 --model.n_heads 4 --model.n_kv_heads 2
--model.ffn_hidden_dim 128 --model.vocab_size 2304 --model.tokenizer_path {ROOT}/torchtitan/data/assets/tokenizer.model
--training.dataset sample --training.seq_len 64 --training.steps 9 --lr_scheduler.warmup_steps 2 --optimizer.lr 3e-3
--checkpoint.interval 3 --metrics.log_freq 1 --debug.seed 0"""


@pytest.mark.slow
def test_it_trains_on_8_ranks_is_killed_and_resumes_on_its_curve(tmp_path):
    variables = {"NGPU": "8", "CONFIG_FILE": str(ROOT / "train_configs" / "llama3_8b.toml")}
    whole, killed = ([ROOT / "run_llama_train.sh", *SMALL.split(), f"--job.dump_folder={tmp_path / n}"] for n in "ab")
    result = run(whole, timeout=900, **variables)
    assert result.returncode == 0 and "native attention" in result.stdout, result.stdout + result.stderr

    with started(killed, **variables) as job:
        assert any("step:" in line and (tmp_path / "b" / "checkpoint" / "step-3").exists() for line in job.stdout)
        kill_tree(job.pid)
    result = run(killed, timeout=900, **variables)
    assert result.returncode == 0 and "Resuming from" in result.stdout and "step:" in result.stdout, result.stdout
    assert curve(tmp_path / "b") == curve(tmp_path / "a")
    (first,), *_, (last,) = curve(tmp_path / "b", "loss")
    assert last < first


@pytest.mark.slow
def test_the_sparse_job_trains_on_8_ranks(tmp_path):
    variables = {"NGPU": "8", "CONFIG_FILE": str(ROOT / "train_configs" / "qwen3_30b_a3b.toml")}
    smaller = ["--model.head_dim=16", "--model.moe.n_experts=16", "--model.moe.hidden_dim=32", "--training.steps=5"]
    smaller += ["--training.global_batch_size=32", f"--job.dump_folder={tmp_path}"]
    result = run([ROOT / "run_llama_train.sh", *SMALL.split(), *smaller], timeout=900, **variables)
    assert result.returncode == 0 and "native attention" in result.stdout, result.stdout + result.stderr
    (first,), *_, (last,) = curve(tmp_path, "loss")
    assert last < first
