"""Reads `data.skip_steps`."""

import re
from collections.abc import Iterable

from torchtitan.errors import InputError, shown

MAX_SKIPPED = 100_000
_RANGE = re.compile(r"\s*([0-9]{1,13})\s*(?:[-\N{EN DASH}]\s*([0-9]{1,13})\s*)?")


def skipped_steps(entries: Iterable[int | str]) -> list[range]:
    """Returns the skipped steps as ranges in order, with those that touch joined."""
    spans: list[range] = []
    for span in sorted(map(_span, entries), key=lambda span: span.start):
        if spans and span.start <= spans[-1].stop:
            span = range(spans[-1].start, max(spans.pop().stop, span.stop))
        spans.append(span)
    if (count := sum(map(len, spans))) > MAX_SKIPPED:
        raise InputError(f"data.skip_steps names {count:,} steps, more than the limit of {MAX_SKIPPED:,}.")
    return spans


def _span(entry: int | str) -> range:
    found = _RANGE.fullmatch(str(entry))
    span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
    if not span or not span.start:
        raise InputError(
            f'data.skip_steps has {shown(entry)}. An entry is a step from 1, or a rising range such as "120-125".'
        )
    return span


def as_entry(span: range) -> str:
    return str(span.start) if len(span) == 1 else f'"{span.start}-{span[-1]}"'
