"""Writes a rank's staging buffer from a process of its own, so that a save does not hold the training process's GIL."""

import contextlib
import os
import resource
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection

import torch

from torchtitan.checkpoint.format.index import WrittenFiles
from torchtitan.checkpoint.format.writer import write_shards
from torchtitan.checkpoint.staging import StagingBuffer, StagingLayout, map_memory
from torchtitan.checkpoint.tensors import TensorShards
from torchtitan.errors import RunError
from torchtitan.progress import advance, last_advance
from torchtitan.runtime.processes import die_with_parent, stop_signals_blocked
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder

_RELAY_SECONDS = 0.2
_TOUCH_BYTES = 2**28
_CANNOT = 'checkpoint.async_mode = "async_with_pinned_mem" cannot set its buffer up'


def _anonymous_file(size: int) -> int:
    """Avoids /dev/shm, which containers keep small and where a killed job would leave the file behind."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit != resource.RLIM_INFINITY and size > limit:
        raise RunError(
            f"{_CANNOT}: it is a file of {size:,} bytes, as large as this rank's file in a checkpoint, and files are "
            f"limited to {limit:,}. Raise the limit with `ulimit -f`."
        )
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("checkpoint")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


class WriterProcess:
    def __init__(self, shards: TensorShards) -> None:
        """Takes room for `shards`, and starts now, so that the first save waits for neither."""
        self._layout = StagingLayout(shards)
        self._on_gpu = any(shard.values.is_cuda for shard in shards.values())
        with reported_as(RunError, _CANNOT), contextlib.ExitStack() as temporary:
            descriptor = _anonymous_file(self._layout.size + 1)
            temporary.callback(os.close, descriptor)
            memory = map_memory(self._layout.size, descriptor)
            ours, theirs = map(temporary.enter_context, socket.socketpair())
            self._process = _start(descriptor, theirs.fileno())
            for piece in memory.split(_TOUCH_BYTES):
                piece.zero_()  # takes the page faults now
                advance()
            self._buffer = StagingBuffer(self._layout, memory, pin=self._on_gpu)
            self._connection = Connection(ours.detach())  # had anything failed, closing it would end the process

    def stage(self, shards: TensorShards) -> None:
        self._buffer.fill(shards)
        if self._on_gpu:
            torch.cuda.synchronize()

    def write(self, folder: Folder, index: int) -> WrittenFiles:
        try:
            self._connection.send((folder, index, self._layout))
            while (outcome := self._connection.recv()) is None:
                advance()
        except (EOFError, ConnectionError):
            raise OSError(f"the process that writes it ended with status {self._process.wait()}") from None
        if isinstance(outcome, str):
            raise OSError(outcome)
        return outcome

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._buffer.close()


def _start(*descriptors: int) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", __name__, *map(str, (os.getpid(), *descriptors))]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    # A scheduler signals every process of a job, and this one has the last save to write.
    with stop_signals_blocked():
        return subprocess.Popen(command, pass_fds=descriptors, env=os.environ | variables, stdin=subprocess.DEVNULL)


def _serve(parent: int, descriptor: int, connection: Connection) -> None:
    die_with_parent()
    memory, thread = map_memory(os.fstat(descriptor).st_size - 1, descriptor), ThreadPoolExecutor(1)
    # A request may still be in the pipe from a rank that was killed while this process was starting.
    while connection.poll(None) and os.getppid() == parent:
        folder, index, layout = connection.recv()
        shards, relayed = StagingBuffer(layout, memory).shards, last_advance()
        writing = thread.submit(write_shards, folder, index, shards)
        # The watchdog is in the rank's process. It hears of progress, and of nothing while a write is stuck.
        while not wait([writing], _RELAY_SECONDS).done:
            if (advanced := last_advance()) != relayed:
                relayed = advanced
                connection.send(None)
        error = writing.exception()
        connection.send(str(getattr(error, "strerror", None) or error) if error else writing.result())


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # its rank has died
        _serve(int(sys.argv[1]), int(sys.argv[2]), Connection(int(sys.argv[3])))
