"""A plugin that makes a recovering job suffer. MISHAPS lists `[what, where, rank, step]`; each strikes once, in turn.

Unlike `faults.py`, it is imported before the ranks are forked, so it asks for the rank only when it strikes.
"""

import contextlib
import errno
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import torch

from torchtitan.checkpoint import saver
from torchtitan.checkpoint.snapshots.file import SnapshotFile
from torchtitan.checkpoint.snapshots.folder import FILE
from torchtitan.checkpoint.snapshots.writer import SnapshotWriter
from torchtitan.errors import InputError
from torchtitan.runtime.environment import LAUNCHER
from torchtitan.training import resume
from torchtitan.training.step import TrainStep

MISHAPS, STRUCK = json.loads(os.environ["MISHAPS"]), Path(os.environ["STRUCK"])
writers = []


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def launcher():
    return psutil.Process().parent().parent()


def spoil(count, change):
    """Of this rank's newest files."""
    files = Path(os.environ[LAUNCHER]).glob(f"*.rank-{os.environ['RANK']}-*")
    for file in sorted(files, key=lambda file: int(FILE.fullmatch(file.name)[1]))[-count:]:
        file.write_bytes(change(file.read_bytes()))
    die()


def flipped(content):
    return content[:100] + bytes([content[100] ^ 1]) + content[101:]


def freeze_node():
    for process in (launcher(), psutil.Process()):
        process.suspend()


def lose_nodes(*ranks):
    """At once, before any survivor has noticed."""
    for process in [psutil.Process(int((STRUCK / f"launcher-{rank}").read_text())) for rank in ranks]:
        process.kill()
    time.sleep(60)


def stop_when_frozen():
    subprocess.Popen(["sh", "-c", f"sleep 1; kill {launcher().pid}"])
    os.kill(os.getpid(), signal.SIGSTOP)


def refuse():
    raise InputError("This node's data is wrong.")


def full_disk(*arguments, **options):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fill_snapshot_folder():
    with contextlib.suppress(OSError), Path(os.environ[LAUNCHER]).with_name("filler").open("wb", buffering=0) as file:
        for _ in range(64):  # the test has mounted a smaller one
            file.write(bytes(2**20))


ACTIONS = {
    "die": die,
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": lambda: time.sleep(600),
    "raise": lambda: 1 / 0,
    "damage": lambda: spoil(1, flipped),
    "damage both": lambda: spoil(2, flipped),
    "cut": lambda: spoil(1, lambda content: content[:-9]),
    "lose node": lambda: lose_nodes(os.environ["RANK"]),
    "lose nodes 2 and 1": lambda: lose_nodes(2, 1),
    "freeze node": freeze_node,
    "stop and freeze": stop_when_frozen,
    "refuse": refuse,
    "fill": fill_snapshot_folder,
    "stop": lambda: (launcher().terminate(), time.sleep(0.5)),
}


def strike(where, step):
    turn = len(list(STRUCK.glob("mishap-*")))
    if turn < len(MISHAPS) and MISHAPS[turn][1:] == [where, int(os.environ["RANK"]), step]:
        if where == "step" and writers:  # so that it is known which snapshot the job goes back to
            writers[-1].wait()
        (STRUCK / f"mishap-{turn}").touch()
        ACTIONS[MISHAPS[turn][0]]()


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (action(*arguments), original(*arguments))[1])


def before_step(step, batch):
    (STRUCK / f"launcher-{os.environ['RANK']}").write_text(str(launcher().pid))
    strike("step", step.done + 1)
    if os.environ["WORLD_SIZE"] == os.environ.get("DAWDLES_ON") and not (STRUCK / "hurry").exists():
        time.sleep(1)


def late_copy(self, other, non_blocking=False):
    """The snapshot's thread then reads its tensors only after a step would have changed them."""
    if non_blocking and self.ndim == 1 and not slept:
        slept.append(time.sleep(0.3))
    return copy(self, other, non_blocking)


copy, slept = torch.Tensor.copy_, []
before(TrainStep, "__call__", before_step)
before(SnapshotWriter, "take", lambda writer, *_: (writers.append(writer), slept.clear()))
before(SnapshotFile, "seal", lambda slot, name, tail: strike("snapshot", int(FILE.fullmatch(name)[1])))
before(resume, "_load_tensors", lambda job, start, *_: strike("recovery", start.step))
if "LATE_COPIES" in os.environ:
    torch.Tensor.copy_ = late_copy
if "FULL_DISK" in os.environ:
    saver.write_shards = full_disk
