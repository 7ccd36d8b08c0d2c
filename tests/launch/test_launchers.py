"""Jobs started as users start them."""

import contextlib
import os
import shutil
import signal
import socket
import sys
import time

import numpy as np
import psutil
import pytest

from tests.helpers import ROOT, SHARED, assert_refused, curve, flags, needs_shared, rows, run, started, torchtitan
from tests.jobs import finish, saved
from torchtitan.runtime.environment import set_defaults

SCRIPT = ROOT / "run_llama_train.sh"
SLOW_SAVE = """
import time
from torchtitan.storage.folders import LocalFolder

publish = LocalFolder.publish
LocalFolder.publish = lambda folder: (time.sleep(33), publish(folder))
"""
UNTIDY_PLUGIN = """
import atexit, os, pathlib

if "RANK" in os.environ:
    file = pathlib.Path(__file__).with_name("rank-" + os.environ["RANK"]).open("w")
    atexit.register(file.write, "written at exit")
"""
FAILS_LATE = """
import atexit, os, time

if os.environ.get("RANK") == "1":
    atexit.register(lambda: (time.sleep(5), os._exit(3)))
"""
EXITS_WITH_75 = """
import os

if "RANK" in os.environ:
    os._exit(75)
"""
WAITING_RANKS = """
import time
from torchtitan.launch.ranks import run_ranks

def wait(world):
    print("waiting", flush=True)
    time.sleep(100)

if __name__ == "__main__":
    run_ranks(2, "cpu", wait)
"""


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    dump = tmp_path_factory.mktemp("expected")
    finish(dump, layers=4)
    return curve(dump)


def read_until(process, phrase):
    assert any(phrase in line for line in process.stdout)


@pytest.mark.slow
def test_the_debug_job_s_loss_falls(tmp_path):
    result = run([SCRIPT, "--debug.seed=0"], cwd=tmp_path, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "sample:" in result.stdout and "chunked loss" in result.stdout
    (first,), *_, (last,) = curve(tmp_path / "outputs", "loss")
    assert first - last > 1


@pytest.mark.slow
@needs_shared
def test_two_ranks_learn_wikitext(tmp_path):
    data = [SHARED / "text" / "wikitext2.jsonl", SHARED / "tokenizers" / "small_tiktoken.model"]
    job = [
        "--training.dataset_path",
        data[0],
        "--model.tokenizer_path",
        data[1],
        "--model.n_layers=2",
        "--job.device=cpu",
        "--debug.seed=0",
    ]
    result = run([SCRIPT, *job], cwd=tmp_path, NGPU="2", LOG_RANK="1", timeout=900)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("step: 40") == result.stdout.count("[rank 1] step: 40") == 1
    assert rows(tmp_path / "outputs")[1]["loss"] - rows(tmp_path / "outputs")[40]["loss"] > 1


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("entry", [["train.py"], ["-m", "torchtitan.train"]], ids=" ".join)
def test_torchrun_runs_the_same_job(tmp_path, expected, entry):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=localhost"]
    result = run([*torchrun, "--nproc-per-node=2", *entry, *flags(dump=tmp_path)])
    assert result.returncode == 0, result.stderr
    assert sys.platform != "linux" or result.stderr.count("torchrun listens on every interface") == 1
    np.testing.assert_allclose(curve(tmp_path), expected, rtol=0, atol=1e-4)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("words", "variables", "phrase"),
    [
        (["--training.stpes=3"], {"NGPU": "4"}, "Did you mean training.steps?"),
        (["--training.tensor_parallel_degree=2"], {"NGPU": "3"}, "Launch 2 or 4 ranks"),
        ([], {"NGPU": "two"}, "'two' should be a whole number"),
        ([], {"NGPU": "1", "CONFIG_FILE": "no such; file.toml"}, "no such; file.toml"),
        ([], {"NGPU": "1", "NNODES": "2"}, "NODE_RANK"),
        (["--training.dataset_path=empty.txt", "--job.device=cpu"], {"NGPU": "3"}, "empty.txt is empty"),
    ],
)
def test_wrong_input_is_named_once(tmp_path, words, variables, phrase):
    (tmp_path / "empty.txt").touch()
    assert_refused(run([SCRIPT, *words], cwd=tmp_path, **variables), phrase)


@pytest.mark.parametrize("name", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_the_users_allocator_setting_stands_under_either_name(monkeypatch, name):
    monkeypatch.setattr(os, "environ", {name: "max_split_size_mb:64"})
    set_defaults()
    assert [value for key, value in os.environ.items() if "ALLOC" in key] == ["max_split_size_mb:64"]


@pytest.mark.slow
def test_a_save_after_sigterm_outlasts_torchruns_30_seconds(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_SAVE)
    job = flags(
        dump=tmp_path, steps=10**6, checkpoint__enable=True, checkpoint__interval=10**6, plugins=tmp_path / "slow.py"
    )
    with started([SCRIPT, *job], NGPU="2") as launcher:
        read_until(launcher, "step:  2")
        launcher.terminate()
        time.sleep(1)
        launcher.send_signal(signal.SIGINT)  # an impatient user
        output, _ = launcher.communicate(timeout=200)
    assert launcher.returncode == 0 and "Traceback" not in output, output
    assert saved(tmp_path) == [f"step-{max(rows(tmp_path))}"]


@pytest.mark.slow
def test_ctrl_c_during_start_up_ends_the_job_quietly(tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('loading', flush=True)\ntime.sleep(200)")
    with started([SCRIPT, *flags(dump=tmp_path, plugins=tmp_path / "slow.py")], NGPU="2") as launcher:
        read_until(launcher, "loading")
        launcher.send_signal(signal.SIGINT)
        output, _ = launcher.communicate(timeout=100)
    assert launcher.returncode == 128 + signal.SIGINT and "Traceback" not in output and "error" not in output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
def test_a_killed_launcher_leaves_no_process_and_no_claim(tmp_path):
    job = {"checkpoint__enable": True, "checkpoint__interval": 1, "checkpoint__keep_latest_k": 1, "layers": 2}
    words = flags(**job, dump=tmp_path, steps=10**6, checkpoint__async_mode="async_with_pinned_mem")
    with started([SCRIPT, *words], NGPU="2") as launcher:
        read_until(launcher, "Saved")
        family = psutil.Process(launcher.pid).children(recursive=True)
        launcher.kill()
    _, alive = psutil.wait_procs(family, timeout=5)
    assert len(family) >= 4 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
    assert "Resuming from" in finish(tmp_path, **job, steps=max(rows(tmp_path)) + 2)


@pytest.mark.slow
def test_forked_ranks_end_with_a_caller_that_is_killed(tmp_path):
    (tmp_path / "caller.py").write_text(WAITING_RANKS)
    with started([sys.executable, tmp_path / "caller.py"]) as caller:
        read_until(caller, "waiting")
        family = psutil.Process(caller.pid).children(recursive=True)
    _, alive = psutil.wait_procs(family, timeout=10)
    assert len(family) >= 3 and all(process.status() == psutil.STATUS_ZOMBIE for process in alive)


def job_with_plugin(folder, source):
    (folder / "plugin.py").write_text(source)
    return flags(dump=folder / "run", layers=1, steps=1, plugins=folder / "plugin.py")


@pytest.mark.slow
def test_a_forked_rank_runs_exit_handlers_and_flushes_open_files(tmp_path):
    result = torchtitan("train", "--ranks=1", "--max-restarts=1", *job_with_plugin(tmp_path, UNTIDY_PLUGIN))
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "rank-0").read_text() == "written at exit"


@pytest.mark.slow
def test_without_snapshots_status_75_is_a_failure_like_any_other(tmp_path):
    result = torchtitan(
        "train", "--ranks=1", "--max-restarts=1", *job_with_plugin(tmp_path, EXITS_WITH_75), timeout=100
    )
    assert result.returncode == 1 and "ended with status 75" in result.stderr, result.stderr


@pytest.mark.slow
@pytest.mark.server
def test_a_rank_that_fails_after_another_node_has_finished_is_reported(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options = ["--ranks=1", "--nodes=2", f"--rendezvous=127.0.0.1:{free.getsockname()[1]}"]
    command = [sys.executable, "-m", "torchtitan", "train", *options, *job_with_plugin(tmp_path, FAILS_LATE)]
    with started([*command, "--node-rank=0"]), started([*command, "--node-rank=1"]) as second:
        output, _ = second.communicate(timeout=200)
    assert second.returncode == 1 and "ended with status 3" in output, output


@pytest.fixture
def two_nodes():
    names = [f"titan{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or run(["ip", "netns", "add", names[0]]).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    try:
        steps = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
        for number, name in enumerate(names, 1):
            steps += [f"-n {name} addr add 10.77.0.{number}/24 dev wire"]
            steps += [f"-n {name} link set {device} up" for device in ("lo", "wire")]
        if any(run(["ip", *step.split()]).returncode for step in steps):
            pytest.skip("cannot join two network namespaces")
        yield names
    finally:
        for name in names:
            run(["ip", "netns", "delete", name])


@pytest.mark.slow
@pytest.mark.server
def test_two_nodes_train_as_one_process(tmp_path, expected, two_nodes):
    job = flags(dump=tmp_path, pp=2, tp=2, checkpoint__enable=True)
    shared = {"NGPU": "2", "NNODES": "2", "RDZV_ENDPOINT": "10.77.0.1:29500"}
    with contextlib.ExitStack() as stack:
        nodes = [
            stack.enter_context(started(["ip", "netns", "exec", name, SCRIPT, *job], **shared, NODE_RANK=str(index)))
            for index, name in enumerate(two_nodes)
        ]
        for node in nodes:
            output, _ = node.communicate(timeout=300)
            assert node.returncode == 0, output
    np.testing.assert_allclose(curve(tmp_path), expected, rtol=0, atol=1e-4)
    assert saved(tmp_path) == ["step-6"]
