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
    """An executor with one thread. A task that hangs in it, as on a dead mount, does not keep the process alive."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(self._tasks,), name=name, daemon=True)
        thread.start()
        _running[thread] = self._tasks
        weakref.finalize(self, self._tasks.put, None)

    def submit(self, work: Callable[[], T]) -> "Future[T]":
        """Queues `work`. The caller may give up on it by setting the future's exception."""
        future: Future[T] = Future()
        self._tasks.put((work, future))
        return future


def _serve(tasks: "queue.SimpleQueue[Any]") -> None:
    while task := tasks.get():
        _run(*task)
        del task  # or it would stay alive, with its result, until the next one comes


def _run(work: Callable[[], T], future: "Future[T]") -> None:
    with contextlib.suppress(InvalidStateError):  # the caller has given up
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)


@atexit.register
def _let_tasks_finish() -> None:
    """Waits briefly for each thread, since one that is inside PyTorch as the interpreter ends aborts the process."""
    for thread, tasks in list(_running.items()):
        tasks.put(None)
        thread.join(_GRACE_SECONDS)
