"""The errors that end a command with a message instead of a traceback."""

import difflib
import json
import re
from collections.abc import Iterable

from torchtitan.redaction import public_values, without_secrets


class RunError(Exception):
    """The run cannot go on, for a reason that the message gives in full. The message holds no URL's secret."""

    status = 1

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(each) if isinstance(each, str) else each for each in arguments))


class InputError(RunError, ValueError):
    """The user's input is wrong. The message names the file or key, the value and the fix."""

    status = 2


class NonRetryableError(RunError):
    """A restart would fail in the same way, even if a step later."""


class Diverged(NonRetryableError):
    """Too many steps in a row were skipped for their loss or gradients."""


class StartAgain(RunError):
    """A choice that `auto` made has failed before the first step was done. The job can run with `changes`."""

    def __init__(self, reason: str, changes: dict[str, str | bool]) -> None:
        super().__init__(reason, changes)
        self.reason, self.changes = reason, changes
        self._settings = ", ".join(f"{name} = {json.dumps(value)}" for name, value in changes.items())

    def __str__(self) -> str:
        return f"{self.reason} Set {self._settings}."

    @property
    def announcement(self) -> str:
        return f"{self.reason} The job starts again with {self._settings}."


def count_of(count: int, singular: str, plural: str | None = None) -> str:
    """Returns `1 file` or `1,024 files`."""
    return f"1 {singular}" if count == 1 else f"{count:,} {plural or singular + 's'}"


def either(options: Iterable[object]) -> str:
    """Lists the options as in `1, 2 or 4`."""
    words = [str(option) for option in options]
    return " or ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Returns the name that `word` misspells or shortens. A guess that merely looks alike would mislead."""
    near = [name for name in known if _could_mean(word, name)]
    return next(iter(difflib.get_close_matches(word, near, n=1, cutoff=0)), None)


def _could_mean(given: str, name: str) -> bool:
    """Compares only the words in which the two differ, since names of one kind share most of theirs."""
    ours, theirs = re.split(r"[_.]", given.lower()), re.split(r"[_.]", name.lower())
    extra, lacking = "".join(w for w in ours if w not in theirs), "".join(w for w in theirs if w not in ours)
    if not extra:
        shortens = 2 * len(ours) >= len(theirs) and "_".join(ours) in "_".join(theirs)
        return shortens or not lacking
    shorter, longer = sorted((extra, lacking), key=len)
    if shorter and longer.startswith(shorter) and len(ours) == len(theirs) and (len(shorter) > 2 or len(ours) > 1):
        return True  # as `len` for `length`, or `n` for `num`
    return sorted(extra) == sorted(lacking) or difflib.SequenceMatcher(None, extra, lacking).ratio() >= 0.75


def shown(value: object, limit: int = 80) -> str:
    """Formats a user's value with no secrets, short enough for one line of a message."""
    text = str(value).lower() if isinstance(value, bool) else without_secrets(repr(public_values(value)))
    return text if len(text) <= limit else text[: limit - 3] + "..."
