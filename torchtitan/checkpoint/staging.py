"""A copy of the state in memory that is allocated once, and that a process of its own writes out."""

import contextlib
import itertools
import mmap
import os
import resource
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

from torchtitan.checkpoint.format.index import Written
from torchtitan.checkpoint.format.writer import write_parts
from torchtitan.checkpoint.tensors import TensorShard, TensorShards
from torchtitan.errors import RunError
from torchtitan.progress import advance, last_advance
from torchtitan.runtime.processes import die_with_parent, stop_signals_blocked
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder

_ALIGNMENT = 64
_RELAY_SECONDS = 0.2
_TOUCH_BYTES = 2**28
_CANNOT = 'checkpoint.async_mode = "async_with_pinned_mem" cannot set its buffer up'


class _Slot(NamedTuple):
    shape: torch.Size
    box: tuple[range, ...]
    dtype: torch.dtype
    offset: int

    def view(self, memory: mmap.mmap) -> TensorShard:
        sizes = torch.Size(map(len, self.box))
        values = torch.frombuffer(memory, dtype=self.dtype, count=sizes.numel(), offset=self.offset)
        return TensorShard(self.shape, self.box, values.view(sizes))


def _anonymous_file(size: int) -> int:
    """Not in /dev/shm, which containers keep small and where a killed job would leave it behind."""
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
    def __init__(self, parts: TensorShards) -> None:
        """Takes room for `parts`, and starts now, so that the first save waits for neither."""
        parts = {name: part for name, part in parts.items() if part.values.numel()}
        sizes = (-(-part.values.nbytes // _ALIGNMENT) * _ALIGNMENT for part in parts.values())
        *offsets, total = itertools.accumulate(sizes, initial=0)
        self._slots = {
            name: _Slot(part.shape, part.box, part.values.dtype, offset)
            for (name, part), offset in zip(parts.items(), offsets, strict=True)
        }
        self._pinned = any(part.values.is_cuda for part in parts.values())
        with reported_as(RunError, _CANNOT), contextlib.ExitStack() as temporary:
            descriptor = _anonymous_file(total + _ALIGNMENT)
            temporary.callback(os.close, descriptor)
            memory = mmap.mmap(descriptor, 0)
            ours, theirs = map(temporary.enter_context, socket.socketpair())
            self._process = _start(descriptor, theirs.fileno())

            self._staged = {name: slot.view(memory).values for name, slot in self._slots.items()}
            self._whole = torch.frombuffer(memory, dtype=torch.uint8)
            for piece in self._whole.split(_TOUCH_BYTES):
                piece.zero_()  # takes the page faults now
                advance()
            if self._pinned:
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(self._whole.data_ptr(), len(memory), 0))
            self._connection = Connection(ours.detach())  # had anything failed, closing it would end the process

    def stage(self, parts: TensorShards) -> None:
        for name, staged in self._staged.items():
            staged.copy_(parts[name].values, non_blocking=True)
            advance()
        if self._pinned:
            torch.cuda.synchronize()

    def write(self, folder: Folder, index: int) -> Written:
        try:
            self._connection.send((folder, index, self._slots))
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
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._whole.data_ptr())


def _start(*descriptors: int) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-P", "-m", __name__, *map(str, (os.getpid(), *descriptors))]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    # A scheduler signals every process of a job, and this one has the last save to write.
    with stop_signals_blocked():
        return subprocess.Popen(command, pass_fds=descriptors, env=os.environ | variables, stdin=subprocess.DEVNULL)


def _serve(parent: int, memory: mmap.mmap, connection: Connection) -> None:
    die_with_parent()
    thread = ThreadPoolExecutor(1)
    # A request may still be in the pipe from a rank that was killed while this process was starting.
    while connection.poll(None) and os.getppid() == parent:
        slots: Mapping[str, _Slot]
        folder, index, slots = connection.recv()
        parts, relayed = {name: slot.view(memory) for name, slot in slots.items()}, last_advance()
        writing = thread.submit(write_parts, folder, index, parts)
        # The watchdog is in the rank's process. It hears of progress, and of nothing while a write is stuck.
        while not wait([writing], _RELAY_SECONDS).done:
            if relayed != (relayed := last_advance()):
                connection.send(None)
        error = writing.exception()
        connection.send(str(getattr(error, "strerror", None) or error) if error else writing.result())


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):  # its rank has died
        _serve(int(sys.argv[1]), mmap.mmap(int(sys.argv[2]), 0), Connection(int(sys.argv[3])))
