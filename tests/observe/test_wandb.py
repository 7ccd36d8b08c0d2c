"""One Weights & Biases run for all the attempts of a job, and none that ends it."""

import contextlib
import errno
import shutil
import sys
from unittest import mock

import psutil
import pytest

from tests.helpers import rows
from tests.jobs import finish, refusal
from tests.observe.wandb_server import wandb_server
from torchtitan.observe import outputs
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.metrics.wandb_run import wandb_sink
from torchtitan.observe.profiling.profiler import Profiler

WANDB = {"metrics__enable_wandb": True, "layers": 1}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("RUN_ID", "RESUME", "API_KEY"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)


@pytest.fixture
def server(monkeypatch, tmp_path):
    pytest.importorskip("wandb")
    with wandb_server() as server:
        variables = {"MODE": "online", "BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": "0" * 40}
        for name, value in variables.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


def test_which_attempts_share_an_id(tmp_path, monkeypatch):
    def run_id(resumed, in_checkpoint=None):
        dump = DumpFolder(str(tmp_path))
        dump.begin("", resumed)
        return dump.wandb_run_id(in_checkpoint)

    first = run_id(resumed=False)
    assert run_id(resumed=True) == first != run_id(resumed=False)
    assert run_id(True, in_checkpoint=first) == run_id(resumed=True) == first
    DumpFolder(str(tmp_path)).begin("", resumed=False)  # a new job, which turns W&B on only when it resumes
    assert run_id(resumed=True) != first
    monkeypatch.setenv("WANDB_RUN_ID", "mine")
    assert run_id(True, in_checkpoint=first) == "mine"


@pytest.mark.parametrize("call", [None, "init", "log", "finish"])
def test_redone_steps_get_new_rows_and_any_failure_is_one_warning(tmp_path, monkeypatch, call):
    wandb = mock.Mock(errors=mock.Mock(UsageError=KeyError, AuthenticationError=KeyError, CommError=KeyError))
    run = wandb.init.return_value
    run.resumed, run.step = True, 22  # after its first row; an earlier attempt has logged step 20
    if call:
        getattr(wandb if call == "init" else run, call).side_effect = OSError(errno.ENOSPC, "No space left")
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setenv("WANDB_MODE", "online")
    with (
        mock.patch.object(outputs, "logger") as logger,
        wandb_sink(tmp_path, "a", {"job": {"description": ""}}) as sink,
    ):
        for step in (10, 20, 30):
            sink(mock.Mock(step=step, tags=dict))
    assert logger.warning.call_count == bool(call)
    assert wandb.init.call_args.kwargs.items() >= {"id": "a", "resume": "allow"}.items()
    logged = [(each.args[0]["step"], each.kwargs["step"]) for each in run.log.call_args_list]
    assert call in ("init", "log") or logged == [(10, None), (20, 22), (30, 30)]


@pytest.mark.slow
@pytest.mark.server
def test_a_resume_continues_the_run_and_a_new_job_starts_one(tmp_path, server):
    job = WANDB | {"checkpoint__folder": tmp_path / "checkpoints", "lr_scheduler__total_steps": 9}
    finish(tmp_path / "dump", steps=4, **job)
    shutil.rmtree(tmp_path / "checkpoints" / "step-4")
    shutil.rmtree(tmp_path / "dump")  # as on another machine
    finish(tmp_path / "dump", steps=5, **job)
    ((first, history),) = server.runs.items()
    assert [row["step"] for row in history] == [1, 2, 3, 4, 3, 4, 5]
    assert history[-1]["loss_metrics/global_avg_loss"] == rows(tmp_path / "dump")[5]["loss"]
    finish(tmp_path / "dump", steps=2, checkpoint__enable=False, **WANDB)
    assert [[row["_step"] for row in rows] for name, rows in server.runs.items() if name != first] == [[1, 2]]


@pytest.mark.slow
@pytest.mark.server
def test_a_server_that_fails_leaves_an_offline_run(tmp_path, server):
    server.refuses_runs = True
    log = finish(tmp_path, steps=1, **WANDB)
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert log.count("logs offline") == 1 and b"loss_metrics/global_avg_loss" in record.read_bytes()


@pytest.mark.slow
@pytest.mark.server
def test_no_key_is_refused(tmp_path, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    assert "wandb login" in refusal(tmp_path, steps=1, **WANDB)


def helper_dies_in_step_2(world):
    begin = Profiler.step

    def step(self, number):
        for child in psutil.Process().children(recursive=True) if number == 2 else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        return begin(self, number)

    return mock.patch.object(Profiler, "step", step)


@pytest.mark.slow
def test_a_job_outlives_the_helper_process(tmp_path):
    pytest.importorskip("wandb")
    log = finish(tmp_path, helper_dies_in_step_2, **WANDB)
    assert log.count("cannot write to Weights & Biases") == 1 and len(rows(tmp_path)) == 6
