"""The three ways to save: synchronously, from a thread, or from a process."""

import contextlib
import functools
import threading
from collections.abc import Callable

from torchtitan.checkpoint.commit import Committer, Save
from torchtitan.checkpoint.format.index import Written
from torchtitan.checkpoint.format.writer import write_parts
from torchtitan.checkpoint.staging import WriterProcess
from torchtitan.checkpoint.tensors import TensorShards, copied_to_host
from torchtitan.errors import RunError
from torchtitan.storage.folders import Folder


class Saver:
    def __init__(self, mode: str, commit: Committer, parts: TensorShards) -> None:
        """`parts` are like those of every whole save to come."""
        self._mode, self._commit = mode, commit
        self._process = WriterProcess(parts) if mode == "async_with_pinned_mem" else None
        self._thread: threading.Thread | None = None
        self._failure: Exception | None = None

    @property
    def failed(self) -> bool:
        """Every rank's becomes true, though not at the same moment."""
        return self._failure is not None

    @property
    def has_only_failed(self) -> bool:
        return self._commit.has_only_failed

    def save(self, save: Save, parts: TensorShards) -> None:
        """Returns once the tensors may change again."""
        self.wait()
        # Only the last save is of weights alone, and then there is no step to overlap.
        if self._mode == "disabled" or save.kind != "whole":
            self._commit(save, functools.partial(write_parts, parts=parts))
        elif self._process:
            self._process.stage(parts)
            self._in_background(save, self._process.write)
        else:
            self._in_background(save, functools.partial(write_parts, parts=copied_to_host(parts)))

    def _in_background(self, save: Save, write: Callable[[Folder, int], Written]) -> None:
        def work() -> None:
            try:
                self._commit(save, write)
            except Exception as error:
                self._failure = error

        # A daemon: after a crash it could wait for a rank that will never answer.
        self._thread = threading.Thread(target=work, name="checkpoint", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        if self._failure:
            raise self._failure

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self.wait()
            elif isinstance(error, RunError):  # all ranks raise those together, so the save can still finish
                with contextlib.suppress(RunError):
                    self.wait()
        finally:
            if self._process:
                self._process.close()
