"""A thread for work that overlaps the step."""

import atexit
import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

T = TypeVar("T")
_GRACE_SECONDS = 3
_running: "weakref.WeakKeyDictionary[threading.Thread, queue.SimpleQueue[Any]]" = weakref.WeakKeyDictionary()


class BackgroundThread:
    """As an executor with one thread, but a task that hangs, as on a dead mount, does not keep the process alive."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(self._tasks,), name=name, daemon=True)
        thread.start()
        _running[thread] = self._tasks
        weakref.finalize(self, self._tasks.put, None)

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        """The caller may give up on it, by setting the future's exception."""
        future: Future[T] = Future()
        self._tasks.put((work, future))
        return future


def _serve(tasks: "queue.SimpleQueue[Any]") -> None:
    while _run(tasks.get()):
        pass


def _run(task: Any) -> bool:
    if task:
        work, future = task
        with contextlib.suppress(InvalidStateError):
            try:
                result = work()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
    return bool(task)


@atexit.register
def _let_tasks_finish() -> None:
    """A thread that is inside PyTorch when the interpreter ends aborts the process."""
    for thread, tasks in list(_running.items()):
        tasks.put(None)
        thread.join(_GRACE_SECONDS)
