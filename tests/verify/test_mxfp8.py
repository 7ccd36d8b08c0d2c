import pytest

from tests.helpers import ROOT
from tests.parallel.cases import mx, needs_torchao
from tests.verify.command import verify
from torchtitan.config.loading import load_config
from torchtitan.verify.trial import plan_trial

pytestmark = needs_torchao


@pytest.mark.slow
def test_cpu_ranks_emulate_it(capsys):
    case = mx(emulate=False, mxfp8_dim1_cast_kernel_choice="torch") | {"precision": "bfloat16", "compile__enable": True}
    result = verify(capsys, "--as-configured", **case)
    assert result["ok"] and result["max_tensor_error"] > 2e-2, result


def test_a_smaller_job_keeps_sizes_that_it_can_run():
    config = load_config([f"--job.config_file={ROOT}/train_configs/llama3_70b.toml", "--model.converters=mx"])
    trial = plan_trial(config, 64, 128256, on_cpu=False, as_configured=True).layout
    tp = trial.parallelism.tensor_parallel_degree
    assert trial.training.seq_len % (128 * tp) == trial.model.ffn_hidden_dim % (128 * tp) == trial.model.dim % 128 == 0
