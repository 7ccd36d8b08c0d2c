"""The script's logic. Machines are described here, so no test shows that a check passes on a GPU."""

import subprocess
import sys
import zipfile

import psutil
import pytest

from scripts.gpu_check import main
from scripts.gpu_check.checks import Check, Command, Machine, checks_for
from scripts.gpu_check.runner import run_checks, summary
from scripts.gpu_check.wheels import borrowing_environment, install
from tests.helpers import ROOT, assert_refused, run
from torchtitan.config.loading import load_config
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.verify.trial import plan_trial

SCRIPT = ROOT / "scripts" / "gpu_check.sh"
HANG = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which the rank inherits
rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
signal.signal(signal.SIGTERM, signal.SIG_DFL)
print("rank", rank.pid)
time.sleep(600)
"""


@pytest.mark.parametrize("gpus", [1, 3, 8])
def test_every_check_is_a_valid_job_on_all_the_gpus(monkeypatch, tmp_path, gpus):
    monkeypatch.chdir(ROOT)
    checks = checks_for(Machine("", gpus, 80 * 2**30, has_float8=True), tmp_path)
    commands = [command.words for check in checks for command in check.commands if command.words[0] == "torchtitan"]
    assert len(commands) >= 13
    for _, name, *words in commands:
        ranks = next(int(word.partition("=")[2]) for word in words if word.startswith("--ranks="))
        config = load_config([word for word in words if "." in word.partition("=")[0]], ranks)
        assert max(2, gpus) <= ranks < gpus + 4
        if name == "verify":
            assert "--as-configured" in words
            config = plan_trial(config, ranks, 128256, on_cpu=False, as_configured=True).layout
        runnable_recipe(config, ranks)
    assert any("--parallelism.enable_async_tensor_parallel" in words for words in commands) == (gpus == 8)


def peak_of_the_baseline(batch):
    """Counted on fake tensors, so the allocator's waste and the kernels' workspaces are left out."""
    import dataclasses

    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker

    from benchmarks.sides import SHAPES, _baseline

    with FakeTensorMode(allow_non_fake_inputs=True), MemTracker() as tracker:
        step = _baseline(dataclasses.replace(SHAPES["G"], batch=batch, device="cpu"), compiled=False)
        for _ in range(2):  # the second has the optimizer's state
            tracker.reset_mod_stats()
            step()
    return max(usage["Total"] for usage in tracker.get_tracker_snapshot("peak").values())


@pytest.mark.slow
def test_the_baseline_fits_80_gb():
    assert 30e9 < peak_of_the_baseline(Machine("", 1, 80 * 2**30).benchmark_batch) < 0.8 * 80e9


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def check(name, source, **expected):
        (tmp_path / f"{name}.py").write_text(source)
        return Check(name, "", (Command((name,), **expected),))

    return check


def test_it_goes_on_after_a_failure_and_a_hang(program):
    caught = {"status": 1, "says": "caught"}
    checks = [
        program("fails", "raise SystemExit(3)"),
        program("hangs", HANG),
        program("misses", "print('caught')", **caught),
        program("crashes", "1 / 0", **caught),
        program("catches", "raise SystemExit('caught')", **caught),
    ]
    lines = []
    outcomes = run_checks(checks, sys.executable, 600, 4, lines.append)
    assert [outcome.verdict for outcome in outcomes] == [
        *("failed with status 3", "out of time", "failed with status 0", "failed: it never said 'caught'", "passed")
    ]
    assert summary(outcomes).endswith("--only fails hangs misses crashes")
    rank = next(int(line.split()[1]) for line in lines if line.startswith("rank "))
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE


def test_a_check_for_which_no_time_is_left_is_not_passed(program):
    checks = [program("slow", "import time; time.sleep(600)"), program("fine", "")]
    outcomes = run_checks(checks, sys.executable, 0.2, 600, print)
    assert [outcome.verdict for outcome in outcomes] == ["out of time", "not run"]


@pytest.mark.parametrize(("only", "status"), [([], 1), (["--only", "fine"], 0)])
def test_the_status_and_the_file(program, monkeypatch, tmp_path, only, status):
    monkeypatch.setattr(main, "find_machine", lambda *_: Machine("1 x imagined", 1))
    monkeypatch.setattr(
        main, "checks_for", lambda *_: [program("bad", "1 / 0"), program("fine", "print('its output')")]
    )
    monkeypatch.setattr(main.signal, "signal", lambda *_: None)
    monkeypatch.setenv("TORCHTITAN_SHARE_GPUS", "0")  # so that it is restored
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "new" / "results.txt"), *only])
    assert main.main() == status
    text = (tmp_path / "new" / "results.txt").read_text()
    assert text.startswith("1 x imagined") and "its output" in text and "| fine |  | passed |" in text


@pytest.mark.slow
def test_a_folder_of_wheels_adds_to_the_running_python(tmp_path):
    with zipfile.ZipFile(tmp_path / "lacking-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("lacking.py", "import psutil")
        metadata = "Metadata-Version: 2.1\nName: lacking\nVersion: 1\nRequires-Dist: psutil\n"
        wheel.writestr("lacking-1.dist-info/METADATA", metadata)
        wheel.writestr("lacking-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("lacking-1.dist-info/RECORD", "")
    python = borrowing_environment(tmp_path / "environment")
    assert install(python, tmp_path, ["lacking"]) is None
    assert "lacking>=2" in install(python, tmp_path, ["lacking>=2"])
    assert subprocess.run([python, "-c", "import lacking"]).returncode == 0
    assert subprocess.run([sys.executable, "-c", "import lacking"], capture_output=True).returncode == 1


@pytest.mark.slow
def test_with_no_gpu_it_is_refused(tmp_path):
    assert_refused(run([SCRIPT, tmp_path / "results.txt"], CUDA_VISIBLE_DEVICES=""), "needs a GPU")
    assert_refused(run([SCRIPT, "--wheels", tmp_path / "absent"]), "is not a folder")
    assert not (tmp_path / "results.txt").exists()
