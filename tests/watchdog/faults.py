"""A plugin that makes one rank misbehave: FAULT is `kind,rank,step`. It acts in a job's first attempt alone."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time

import psutil

from torchtitan import register_dataset
from torchtitan.data.mixture import MixtureDataset
from torchtitan.errors import InputError
from torchtitan.parallel import connections
from torchtitan.progress import advance
from torchtitan.storage import retry
from torchtitan.training import job, supervisor
from torchtitan.training import metrics as records
from torchtitan.training.feed import Feed
from torchtitan.training.saving import Checkpoints
from torchtitan.training.step import TrainStep
from torchtitan.training.validation import Validation

KIND, RANK, STEP = os.environ["FAULT"].split(",")
LONG_SECONDS = 6


def refuse():
    raise InputError("the data is wrong.")


def launcher():
    """A rank's parent is the fork server."""
    return psutil.Process().parents()[1]


def freeze_node():
    """As if its power were cut: the launcher holds the store, and no connection is closed."""
    launcher().suspend()
    os.kill(os.getpid(), signal.SIGSTOP)


def stop_then_fail():
    launcher().terminate()
    time.sleep(1)
    raise RuntimeError("the device is gone")


ACTIONS = {
    "freeze": lambda: (time.sleep(0.6), os.kill(os.getpid(), signal.SIGSTOP)),
    "freeze writer": lambda: psutil.Process().children()[0].suspend(),
    "freeze node": freeze_node,
    "die": lambda: (time.sleep(0.6), os.kill(os.getpid(), signal.SIGKILL)),
    "hang": lambda: time.sleep(600),
    "raise": lambda: 1 / 0,
    "refuse": refuse,
    "stop then fail": stop_then_fail,
}
take_step, read, read_samples, open_sinks = TrainStep.__call__, Feed.next, MixtureDataset.read, records.open_sinks
reads, outages = itertools.count(1), [ConnectionError()]


def faulty_step(self, batch):
    if KIND == "lag":
        time.sleep(0.3)
    elif KIND == "slow" and self.done == 0:  # as a compiler would
        time.sleep(LONG_SECONDS)
    elif KIND in ACTIONS and self.done + 1 == int(STEP):
        ACTIONS[KIND]()
    return take_step(self, batch)


def before_first_call(owner, name, action):
    original = getattr(owner, name)

    def delayed(*arguments, **options):
        setattr(owner, name, original)
        print(f"delaying {name}", flush=True)
        action()
        return original(*arguments, **options)

    setattr(owner, name, delayed)


def compute_for(seconds):
    """In another process, as a compiler would."""
    program = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", program])


def report_progress_for(seconds):
    for _ in range(seconds * 2):
        time.sleep(0.5)
        advance()


def poll_for_ever():
    while True:
        time.sleep(0.05)


def faulty_samples(self, *arguments):
    if next(reads) == int(STEP):
        ACTIONS[KIND.removesuffix(" in a read")]()
    return read_samples(self, *arguments)


@contextlib.contextmanager
def slow_to_close(*arguments):
    with open_sinks(*arguments) as sinks:
        yield sinks
    print("delaying close", flush=True)
    time.sleep(LONG_SECONDS)


def faulty_read(self):
    if next(reads) == int(STEP):
        ACTIONS[KIND.removesuffix(" in data")]()
    return read(self)


def poems():
    """Its server is down for a while, once training has begun."""
    for number in range(10**6):
        if number == 2000 and KIND == "outage" and os.environ["RANK"] == RANK and outages:
            raise outages.pop()
        yield f"Poem {number}"


register_dataset("poems", poems)
retry.PAUSES = (LONG_SECONDS,)
if KIND == "slow":  # gloo's own timeout must not end these waits either
    supervisor.HEAD_START_SECONDS = 1
if RANK in (os.environ.get("RANK"), "all") and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
    TrainStep.__call__ = faulty_step
    if KIND.endswith(" in data"):
        Feed.next = faulty_read
    if KIND.endswith(" in a read"):
        MixtureDataset.read = faulty_samples
    if KIND.startswith("stuck in "):
        places = {
            "connecting": (connections, "_finish"),
            "compiling": (job, "_compile_now"),
            "validation": (Validation, "run"),
            "saves": (Checkpoints, "save"),
        }
        before_first_call(*places[KIND.removeprefix("stuck in ")], poll_for_ever)
    if KIND == "slow":
        before_first_call(job, "_compile_now", lambda: compute_for(int(STEP)))
        before_first_call(Validation, "run", lambda: report_progress_for(int(STEP)))
        before_first_call(Checkpoints, "save", lambda: time.sleep(LONG_SECONDS))
        records.open_sinks = slow_to_close
