"""Makes `huggingface_hub`, and so `datasets`, retry a busy hub by our `RetryPolicy`.

Left alone, they retry some requests in sleeps of which the watchdog knows nothing, and take the failure of others for
a missing file, or answer from a stale cache.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import huggingface_hub

from torchtitan.errors import RunError
from torchtitan.storage.errors import is_transient
from torchtitan.storage.retry import RetryPolicy
from torchtitan.storage.transport import TIMEOUT_SECONDS

_local = threading.local()


class _GaveUp(BaseException):
    """Carries our error past every `except Exception` in the libraries, which would disguise it."""


class _HubBusy(Exception):
    def __init__(self, response: Any) -> None:
        super().__init__(f"the hub answers with status {response.status_code}")
        self.response = response


@contextlib.contextmanager
def retrying_hub_requests(name: str, answered: bool = False) -> Iterator[None]:
    """Applies to the requests of this thread during the block. `name` is what it reads."""
    session = huggingface_hub.get_session()  # of `httpx` or `requests`, by the version; both have `send`
    if "send" not in vars(session):
        session.send = functools.partial(_send, session.send)
    before, _local.retry = getattr(_local, "retry", None), RetryPolicy(name, answered)
    try:
        yield
    except _GaveUp as stop:
        raise stop.args[0] from None
    finally:
        _local.retry = before


def _send(send: Callable[..., Any], request: Any, **options: Any) -> Any:
    if (retry := getattr(_local, "retry", None)) is None:
        return send(request, **options)
    if limits := getattr(request, "extensions", {}).get("timeout"):  # most calls set none
        request.extensions["timeout"] = {part: limit or 3 * TIMEOUT_SECONDS for part, limit in limits.items()}

    def attempt() -> Any:
        response = send(request, **options)
        if response.status_code >= 400 and is_transient(busy := _HubBusy(response)):
            response.close()
            raise busy
        return response

    try:
        return retry.call(attempt)
    except RunError as error:
        raise _GaveUp(error) from None
