"""What the tests of checkpoints do to a job, and how they see what it has changed."""

import contextlib
import os
from unittest import mock

from torchtitan.training.feed import Feed


@contextlib.contextmanager
def signal_during(step, number, world):
    """Sends it to the last rank alone, in the middle of that step of this attempt."""
    calls, original = iter(range(1, 10**6)), Feed.next

    def next_batch(feed):
        if next(calls) == step and world.rank == world.size - 1:
            os.kill(os.getpid(), number)
        return original(feed)

    with mock.patch.object(Feed, "next", next_batch):
        yield


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip(path, position=0.5, bit=0):
    content = bytearray(path.read_bytes())
    content[int(position * (len(content) - 1))] ^= 1 << bit
    path.write_bytes(content)
