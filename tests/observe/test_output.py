import contextlib
import json
import math
import re
from unittest import mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import curve, rows
from tests.jobs import finish, logged
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.observe.metrics import peak as peaks
from torchtitan.observe.metrics.peak import gpu_peak
from torchtitan.training import metrics as records

UPSTREAM_TAGS = {
    *("loss_metrics/global_avg_loss", "loss_metrics/global_max_loss", "throughput(tps)", "mfu(%)", "tflops"),
    *("grad_norm", "lr", "n_tokens_seen", "memory/num_alloc_retries", "memory/num_ooms"),
    *(f"time_metrics/{name}" for name in ("end_to_end(s)", "data_loading(s)", "data_loading(%)")),
    *(f"memory/max_{kind}({unit})" for kind in ("active", "reserved") for unit in ("GiB", "%")),
}


@pytest.fixture(scope="module")
def piped(tmp_path_factory):
    """Rank 0 of a pipeline has no loss of its own."""
    dump = tmp_path_factory.mktemp("piped")
    job = {
        "metrics__enable_tensorboard": True,
        "metrics__save_for_all_ranks": True,
        "job__save_config_file": "job.json",
    }
    return dump, finish(dump, **job, pp=2, seed=None, steps=5, metrics__log_freq=2, checkpoint__enable=False)


def test_the_summary_and_the_step_line(piped):
    dump, log = piped
    assert re.search(r"layout +pp 2\nmodel +llama3, 31,320 parameters", log)
    line = rf"step:  2  loss:  {rows(dump)[2]['loss']:.5f}  grad_norm: .*GiB.*  tps: .*  mfu: .*%  left: 0:00:\d\d\n"
    assert re.search(line, log)


def test_rows(piped):
    found = rows(piped[0])
    assert {step: row["tokens"] for step, row in found.items()} == {step: step * 12 * 36 for step in (1, 2, 4, 5)}
    assert found[1]["loss"] == pytest.approx(math.log(101), abs=1)
    for row in found.values():
        assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(12 * 36)
        assert 0 < row["mfu"] < 1 and 0 < row["goodput"] < 1 and row["peak_memory_bytes"] > 10**8


def test_tensorboard_has_upstreams_tags(piped):
    folders = sorted(piped[0].glob("tb/*/*"))
    assert [folder.name for folder in folders] == ["rank_0", "rank_1"]
    events = EventAccumulator(str(folders[0])).Reload()
    assert set(events.Tags()["scalars"]) >= UPSTREAM_TAGS
    losses = [[event.step, event.value] for event in events.Scalars("loss_metrics/global_avg_loss")]
    assert losses == curve(piped[0], "step", "loss")


def test_the_saved_configuration_repeats_the_job_and_loses_no_earlier_file(piped):
    dump, _ = piped
    first, text = curve(dump), (dump / "metrics.jsonl").read_text()
    config = load_config(["--job.config_file", str(dump / "config.toml")])
    assert json.loads((dump / "job.json").read_text())["debug"]["seed"] == config.debug.seed is not None
    run_ranks(2, "cpu", logged, config)
    assert curve(dump) == first and (dump / "metrics.1.jsonl").read_text() == text


@contextlib.contextmanager
def peak_by_rank(world):
    with mock.patch.object(records, "peak_flops", return_value=1e9 * (world.rank + 1)):
        yield


def test_mfu_is_the_jobs_throughput_over_the_peak_of_all_ranks(tmp_path):
    finish(tmp_path, peak_by_rank, shard=2, steps=1, checkpoint__enable=False)
    block = 40 * (2 * 48 + 2 * 24 + 3 * 48)
    flops = 6 * (2 * block + 101 * 40) + 12 * 2 * 48 * 36
    row = rows(tmp_path)[1]
    assert row["mfu"] == pytest.approx(row["tokens_per_second"] * flops / 3e9)


def busy_at_first(world):
    return mock.patch.object(records, "peak_flops", side_effect=[1.0, 1e15])


def test_a_peak_that_the_job_beats_is_measured_again(tmp_path):
    finish(tmp_path, busy_at_first, steps=3, checkpoint__enable=False)
    assert [mfu > 1 for (mfu,) in curve(tmp_path, "mfu")] == [True, False, False]


def test_runs_on_one_machine_share_a_peak_that_only_a_clear_gain_replaces(tmp_path, monkeypatch):
    def peak(measured, dtype=torch.float32):
        with mock.patch.object(peaks, "matmul_flops", return_value=measured):
            return peaks.peak_flops(torch.device("cpu"), dtype, 1)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert list(map(peak, (200.0, 130.0, 208.0, 250.0, 200.0))) == [200, 200, 200, 250, 250]
    (file,) = tmp_path.glob("torchtitan/peaks/*")
    assert peak(90.0, torch.bfloat16) == 90
    file.write_bytes(b"\xff")
    assert peak(100.0) == 100
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))  # which cannot be a folder
    assert peak(70.0) == 70


def test_wandb_offline(tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    finish(tmp_path, metrics__enable_wandb=True, steps=1, checkpoint__enable=False)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"loss_metrics/global_avg_loss" in record.read_bytes()


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-80GB", 312e12),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_gpu_peaks(name, peak):
    assert gpu_peak(name) == peak
