"""Retries a server that is busy or down, after as long as it asks and in a way that the watchdog knows."""

import email.utils
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from torchtitan.errors import InputError, RunError
from torchtitan.log import logger
from torchtitan.progress import advance, pause
from torchtitan.storage.errors import is_transient, root_message

T = TypeVar("T")
PAUSES = (0.1, 1, 2, 4, 8, 15, 30, 60)  # seconds before each further attempt, unless the server says otherwise
FIRST_PAUSES = (0.1, 1)  # an address that has never answered is more likely wrong than busy
LONGEST_WAIT = 3600
_JITTER = 0.1  # or all ranks would come back at once
# As in `"api";r=0;t=55`: no requests remain, for 55 seconds.
_RATE_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")


class ServerDownError(RunError):
    """A server has not come back within the retries."""


def retry_after(headers: Mapping[str, str]) -> float:
    """Returns the seconds to wait by `Retry-After` or the hub's `RateLimit`, or 0 if the server does not say."""
    waits = [0.0, *map(float, _RATE_LIMIT.findall(headers.get("RateLimit", "")))]
    if re.fullmatch(r"\d+(\.\d*)?", after := headers.get("Retry-After", "").strip()):
        waits.append(float(after))
    elif date := email.utils.parsedate_tz(after):
        waits.append(email.utils.mktime_tz(date) - time.time())
    return max(waits)


def _headers_of(error: Exception) -> Mapping[str, str] | None:
    return getattr(getattr(error, "response", None), "headers", None)


class RetryPolicy:
    """Retries one piece of work. It gives up after two minutes and eight attempts with no progress, or after an hour.

    `name` is what is read, and `answered` says that its server has answered before.
    """

    def __init__(self, name: str, answered: bool = True) -> None:
        self._name, self._answered = name, answered
        self._attempts, self._waited = 0, 0.0

    def reset(self) -> None:
        """Call it after any progress."""
        self._attempts, self._waited, self._answered = 0, 0.0, True
        advance()

    def wait(self, error: Exception) -> None:
        """Returns when it is time for another attempt. A fault that waiting cannot mend is raised again."""
        if isinstance(error, RunError) or not is_transient(error):
            raise error
        self._answered |= _headers_of(error) is not None
        self.back_off(error)

    def back_off(self, error: Exception) -> None:
        """Sleeps before another attempt, whatever the error is, or raises if the attempts are used up."""
        pauses = PAUSES if self._answered else FIRST_PAUSES
        seconds = retry_after(_headers_of(error) or {}) or pauses[min(self._attempts, len(pauses) - 1)]
        spent = self._attempts >= len(pauses) and self._waited >= sum(pauses)
        if spent or self._waited + seconds > LONGEST_WAIT:
            why = f"after {self._attempts + 1} attempts" if spent else f"for another {seconds:,.0f} s"
            kind = ServerDownError if self._answered or is_transient(error) else InputError
            raise kind(
                f"Cannot read {self._name} {why}: {root_message(error)}. Check the address and the connection, and "
                "run the job again; or download the files and train on those."
            ) from None
        logger.warning(f"{self._name}: {root_message(error)}. Trying again in {round(seconds, 1):g} s.")
        seconds *= 1 + _JITTER * random.SystemRandom().random()
        self._attempts, self._waited = self._attempts + 1, self._waited + seconds
        pause(seconds)

    def call(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt` until it returns, and returns its result."""
        while True:
            try:
                result = attempt()
            except Exception as error:
                self.wait(error)
            else:
                self.reset()
                return result
