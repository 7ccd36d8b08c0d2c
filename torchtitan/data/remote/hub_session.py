"""Makes `huggingface_hub`, and so `datasets`, wait out a busy hub by our rules.

Left alone, they retry some requests in sleeps of which the watchdog knows nothing, and take the failure of others for
a missing file, or answer from a stale cache.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub

from torchtitan.data.remote.patience import Patience
from torchtitan.data.remote.transport import TIMEOUT_SECONDS
from torchtitan.errors import RunError
from torchtitan.faults import is_passing

_local = threading.local()


class _GaveUp(BaseException):
    """No `except Exception` on the way up can disguise it."""


class _Busy(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(f"the hub answers with status {response.status_code}")
        self.response = response


@contextlib.contextmanager
def patient_hub(name: str, answered: bool = False) -> Iterator[None]:
    """For the requests of this thread. `name` is what it reads."""
    session = huggingface_hub.get_session()  # of `httpx` or `requests`, by the version; both have `send`
    if "send" not in vars(session):
        session.send = functools.partial(_send, session.send)
    before, _local.patience = getattr(_local, "patience", None), Patience(name, answered)
    try:
        yield
    except _GaveUp as stop:
        raise stop.args[0] from None
    finally:
        _local.patience = before


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    if (patience := getattr(_local, "patience", None)) is None:
        return send(request, **options)
    if limits := getattr(request, "extensions", {}).get("timeout"):  # most calls set none
        request.extensions["timeout"] = {part: limit or 3 * TIMEOUT_SECONDS for part, limit in limits.items()}

    def attempt() -> Any:
        response = send(request, **options)
        if response.status_code >= 400 and is_passing(busy := _Busy(response)):
            response.close()
            raise busy
        return response

    try:
        return patience.until_done(attempt)
    except RunError as error:
        raise _GaveUp(error) from None
