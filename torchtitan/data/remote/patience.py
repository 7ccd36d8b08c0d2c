"""Waits out a server that is busy or down, for as long as it asks and in a way that the watchdog knows."""

import email.utils
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

from torchtitan.errors import RunError
from torchtitan.faults import is_passing, root_gist
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import advance, pause

T = TypeVar("T")
PAUSES = (0.1, 1, 2, 4, 8, 15, 30, 60)  # seconds before each further attempt, unless the server says otherwise
FIRST_PAUSES = (0.1, 1)  # an address that has never answered is more likely wrong than busy
LONGEST_WAIT = 3600
_JITTER = 0.1  # or all ranks would come back at once
# As in `"api";r=0;t=55`: no requests remain, for 55 seconds.
_RATE_LIMIT = re.compile(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})")


class ServerDownError(RunError):
    """It was waited for in vain."""


def asked_wait(headers: Mapping[str, str]) -> float:
    """In seconds, by `Retry-After` or the hub's `RateLimit`. Zero if the server does not say."""
    waits = [0.0, *map(float, _RATE_LIMIT.findall(headers.get("RateLimit", "")))]
    if re.fullmatch(r"\d+(\.\d*)?", after := headers.get("Retry-After", "").strip()):
        waits.append(float(after))
    elif date := email.utils.parsedate_tz(after):
        waits.append(email.utils.mktime_tz(date) - time.time())
    return max(waits)


class Patience:
    """For one piece of work. It runs out after two minutes and eight attempts with no progress, or after an hour."""

    def __init__(self, name: str, answered: bool = True) -> None:
        self._name, self._answered = name, answered
        self._attempts, self._waited = 0, 0.0

    def renew(self) -> None:
        self._attempts, self._waited, self._answered = 0, 0.0, True
        advance()

    def wait(self, error: Exception) -> None:
        """Returns when it is time for another attempt. A fault that waiting cannot mend is raised again."""
        if isinstance(error, RunError) or not is_passing(error):
            raise error
        headers = getattr(getattr(error, "response", None), "headers", None)
        self._answered |= headers is not None
        pauses = PAUSES if self._answered else FIRST_PAUSES
        seconds = asked_wait(headers or {}) or pauses[min(self._attempts, len(pauses) - 1)]
        spent = self._attempts >= len(pauses) and self._waited >= sum(pauses)
        if spent or self._waited + seconds > LONGEST_WAIT:
            why = f"after {self._attempts + 1} attempts" if spent else f"for another {seconds:,.0f} s"
            raise ServerDownError(
                f"Cannot read {self._name} {why}: {root_gist(error)}. Check the address and the connection, and "
                "run the job again; or download the files and train on those."
            ) from None
        logger.warning(f"{self._name}: {root_gist(error)}. Trying again in {round(seconds, 1):g} s.")
        seconds *= 1 + _JITTER * random.SystemRandom().random()
        self._attempts, self._waited = self._attempts + 1, self._waited + seconds
        pause(seconds)

    def until_done(self, attempt: Callable[[], T]) -> T:
        while True:
            try:
                result = attempt()
            except Exception as error:
                self.wait(error)
            else:
                self.renew()
                return result
