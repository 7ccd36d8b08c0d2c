"""A plugin that turns snapshots off in every other window of steps.

A machine's speed drifts by more than snapshots cost, so two runs in a row could not show that cost.
"""

from unittest import mock

from benchmarks.chaos.speed import WINDOW
from torchtitan.training.snapshots import Snapshots

_due = Snapshots.due


def _in_even_windows(snapshots: Snapshots, step: int) -> bool:
    return step // WINDOW % 2 == 0 and _due(snapshots, step)


mock.patch.object(Snapshots, "due", _in_even_windows).start()
