"""A full disk or a closed pipe never ends a run for the sake of a log."""

import contextlib
import importlib.util
import json
import os
import pty
import resource
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import ROOT, curve, environment, flags, rows, run
from tests.jobs import finish, refusal
from torchtitan.observe import outputs
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.observe.outputs import AppendOnlyFile, BestEffortOutput
from torchtitan.observe.profiling.profiler import Profiler
from torchtitan.training.start import claim_record

EVERY_LOG = {
    "checkpoint__enable": False,
    "metrics__enable_tensorboard": True,
    "profiling__enable_profiling": True,
    "profiling__enable_memory_snapshot": True,
    "profiling__profile_freq": 2,
}
TRAIN = [sys.executable, "-m", "torchtitan", "train"]


@contextlib.contextmanager
def files_of_at_most(size):
    """As on a full disk, a write stops part of the way. Python ignores the signal that comes with it."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextlib.contextmanager
def full_from_step_2_to_5(world):
    begin, limit = Profiler.step, contextlib.ExitStack()

    def step(self, number):
        if number == 2:
            limit.enter_context(files_of_at_most(1500))
        if number == 6:
            limit.close()
        return begin(self, number)

    with mock.patch.object(Profiler, "step", step), limit:
        yield


def test_each_log_warns_once_and_goes_on_when_there_is_room(tmp_path):
    log = finish(tmp_path, full_from_step_2_to_5, **EVERY_LOG)
    warnings = [line for line in log.splitlines() if line.startswith("warning: cannot write")]
    assert len(warnings) == 4
    for name in ("metrics.jsonl", "TensorBoard", "traces", "snapshots"):
        assert sum(name in line for line in warnings) == 1, warnings
    assert list(rows(tmp_path)) == [1, 2, 3, 4, 5, 6]
    events = EventAccumulator(str(next(tmp_path.glob("tb/*")))).Reload().Scalars("loss_metrics/global_avg_loss")
    assert [[event.step, event.value] for event in events] == curve(tmp_path, "step", "loss")
    announced = {line.removeprefix("Wrote ").removesuffix(".") for line in log.splitlines() if line.startswith("Wrote")}
    assert announced == {str(path) for path in tmp_path.glob("*/iteration_*/*")}
    assert len(announced) == 2 and all("iteration_6" in path for path in announced)


def test_no_half_record_is_left_and_the_backlog_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_BACKLOG_BYTES", 12)
    file = AppendOnlyFile(tmp_path / "log", BestEffortOutput("the log"))
    with files_of_at_most(8), mock.patch.object(outputs, "logger"):
        for number in range(5):
            file.append(b"row %d\n" % number)
            assert (tmp_path / "log").read_bytes() == b"row 0\n"
    file.append(b"row 5\n")
    assert (tmp_path / "log").read_bytes() == b"row 0\nrow 1\nrow 2\nrow 5\n"


def test_a_restart_on_a_full_disk_keeps_the_earlier_configuration_until_it_can_write_its_own(tmp_path):
    DumpFolder(str(tmp_path)).begin("old = 1", resumed=False)
    dump = DumpFolder(str(tmp_path))
    with contextlib.ExitStack() as stack, mock.patch.object(outputs.logger, "warning") as warning:
        with files_of_at_most(0):
            stack.enter_context(claim_record(dump))
            dump.begin("new = 1", resumed=True)
            dump.append_row({"step": 1})
        assert dump.saved_config() == "old = 1" and warning.call_count == 1
    assert dump.saved_config() == "new = 1" and dump.last_row() == {"step": 1}


@pytest.mark.slow
@pytest.mark.parametrize("key", ["metrics__save_tb_folder", "profiling__save_traces_folder"])
def test_a_wrong_folder_is_still_refused(tmp_path, key):
    (tmp_path / "file").touch()
    assert "Not a directory" in refusal(tmp_path, **EVERY_LOG, **{key: "file/folder"})


@contextlib.contextmanager
def lost_console(kind):
    """A descriptor to which nothing can be written."""
    if kind == "full disk":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        other_end, descriptor = os.pipe() if kind == "closed pipe" else pty.openpty()
        os.close(other_end)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def with_console(kind, command, both=False):
    variables = {name: value for name, value in environment().items() if name != "PYTHONUNBUFFERED"}
    with lost_console(kind) as console:
        errors = console if both else subprocess.PIPE
        return subprocess.run(command, cwd=ROOT, env=variables, stdout=console, stderr=errors, text=True, timeout=300)


@pytest.mark.parametrize("both", [False, True], ids=["output", "output and error"])
@pytest.mark.parametrize("kind", ["closed pipe", "hung-up terminal", "full disk"])
def test_a_lost_console_costs_one_warning_and_not_the_status(kind, both):
    code = (
        "import sys; from torchtitan import log; from torchtitan.runtime import console\n"
        "console.ignore_stdout_errors(); log.start_logging(0)\n"
        "for _ in range(3): log.logger.info('step'); print('from a plugin', end='')\n"
        "print('done', file=sys.stderr)"
    )
    result = with_console(kind, [sys.executable, "-c", code], both)
    assert result.returncode == 0
    assert both or [line.partition(":")[0] for line in result.stderr.splitlines()] == ["warning", "done"]


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("closed pipe", 1),
        pytest.param("closed pipe", 2, marks=pytest.mark.slow),
        pytest.param("hung-up terminal", 2, marks=pytest.mark.slow),
        pytest.param("full disk", 1, marks=pytest.mark.slow),
    ],
)
def test_a_job_outlives_its_console(tmp_path, kind, ranks):
    result = with_console(kind, [*TRAIN, f"--ranks={ranks}", *flags(dump=tmp_path, layers=1, steps=3)])
    assert result.returncode == 0 and list(rows(tmp_path)) == [1, 2, 3]
    assert result.stderr.startswith("warning: cannot write the log") and result.stderr.count("\n") == 1, result.stderr


@pytest.mark.parametrize(("kind", "status", "lines"), [("closed pipe", 141, 0), ("full disk", 1, 1)])
def test_a_command_whose_output_is_its_result_fails_without_it(kind, status, lines):
    result = with_console(kind, [sys.executable, "-m", "torchtitan", "config", "check"])
    assert (result.returncode, result.stderr.count("\n")) == (status, lines), result.stderr


def on_a_small_disk(folder, free_pages, command):
    """With a file system on `folder` that only this command sees."""
    mount = 'mount -t tmpfs -o size=256k none "$0" && head -c $((4096 * (64 - $1))) /dev/zero > "$0/filler"'
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mount} && shift && "$@"', folder, free_pages]
    if not shutil.which("unshare") or run([*private, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    result = run([*private, *command])
    assert result.returncode == 0 and "Traceback" not in result.stdout + result.stderr, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("free_pages", [0, 8])
def test_a_job_on_a_full_disk(tmp_path, monkeypatch, free_pages):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONFIG_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    job = EVERY_LOG | {"metrics__enable_wandb": bool(importlib.util.find_spec("wandb"))}
    log = on_a_small_disk(tmp_path, free_pages, [*TRAIN, *flags(dump=tmp_path / "run", steps=12, **job)])
    assert "step: 12" in log and "Wrote" not in log and log.count("warning: cannot write traces") == 1


@pytest.mark.slow
@pytest.mark.parametrize("free_pages", [0, 12], ids=["before the first worker", "after it"])
def test_with_no_shared_memory_the_rank_reads_the_same_samples_itself(tmp_path, free_pages):
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": f"line {n}. " * 9}) + "\n" for n in range(200)))
    job = {"dataset": None, "data": tmp_path / "text.jsonl", "data__streaming": True, "model__vocab_size": None}
    job |= {"training__dataloader__num_workers": 2, "layers": 2, "steps": 3, "checkpoint__enable": False}
    log = on_a_small_disk("/dev/shm", free_pages, [*TRAIN, *flags(dump=tmp_path / "full", **job)])
    assert log.count("cannot start loader workers") == 1
    finish(tmp_path / "roomy", **job)
    assert curve(tmp_path / "full", "loss") == curve(tmp_path / "roomy", "loss")
