"""A plugin that holds a job after its second step, so that a test can list the sockets of its processes."""

import os
import time
from pathlib import Path

from torchtitan.training.step import TrainStep

take_step = TrainStep.__call__


def held_step(self, batch):
    if self.done == 2:
        folder = Path(os.environ["HELD"])
        (folder / f"held-{os.getpid()}").touch()
        while not (folder / "go").exists():
            time.sleep(0.05)
    return take_step(self, batch)


TrainStep.__call__ = held_step
