"""A position in a mixture as a checkpoint holds it, and which of a job's sources it knows."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchtitan.data.itinerary import Position
from torchtitan.data.tokens.cache import digest_of
from torchtitan.errors import InputError

FORMAT_VERSION = 2  # version 1 has a fingerprint only of all sources together
_MAX_GUESSES = 100_000
_COUNTS = ("quota", "drawn", "taken", "tokens")


class SavedData(NamedTuple):
    """What a checkpoint says of its data, as far as that decides how the sources are opened."""

    state: dict[str, Any]
    fingerprint: str

    def may_have_lanes(self, name: str) -> bool:
        """Whether that source may be a stream that was begun in version 1, which kept no names."""
        sources = self.state.get("sources", [])
        named = [source for source in sources if source.get("name") == name]
        return any("lanes" in source for source in named or sources)

    def is_plain_text(self, name: str) -> bool:
        """Whether that source needs no look at its first record. One that is new to the run does."""
        sources = self.state.get("sources", [])
        return not sources or any(each.get("name") == name and not each.get("conversations") for each in sources)


def joint_fingerprint(each: Sequence[str]) -> str:
    return each[0] if len(each) == 1 else digest_of(*each)


def as_saved(position: Position) -> dict[str, Any]:
    rows = zip(position.quotas, position.drawn, position.taken, position.tokens, strict=True)
    sources = [dict(zip(_COUNTS, row, strict=True)) for row in rows]
    return {"step": position.step, "window": position.window, "sources": sources}


def from_saved(saved: dict[str, Any], places: Sequence[int | None], step: int) -> Position:
    """`places` is the result of `matches`."""
    rows = [dict.fromkeys(_COUNTS, 0) if place is None else saved["sources"][place] for place in places]
    quotas, drawn, taken, tokens = (tuple(row[name] for row in rows) for name in _COUNTS)
    if [place for place in places if place is not None] != [*range(len(saved["sources"]))]:
        drawn = (0,) * len(rows)  # the turns were those of another list
    return Position(step, saved["window"], quotas, drawn, taken, tokens)


def matches(state: dict[str, Any], sources: Sequence[tuple[str, str]], fingerprint: str) -> list[int | None]:
    """For each name and fingerprint, the saved source that has the same data, if any. `fingerprint` is the state's."""
    if state.get("format_version") not in (1, FORMAT_VERSION):
        raise InputError(
            "The checkpoint's position in the data is of another version. Upgrade torchtitan, or add "
            '"dataloader" to checkpoint.exclude_from_loading to start the data afresh.'
        )
    saved, found = dict(enumerate(state["sources"])), dict[int, int]()
    if state["format_version"] == 1:
        for kept in itertools.islice(itertools.combinations(range(len(sources)), len(saved)), _MAX_GUESSES):
            if joint_fingerprint([sources[index][1] for index in kept]) == fingerprint:
                return [kept.index(index) if index in kept else None for index in range(len(sources))]
        return [None] * len(sources)
    for by_name in (True, False):  # the name decides only between sources of the same data
        for index, (name, own) in enumerate(sources):
            same = [
                at for at, old in saved.items() if old["fingerprint"] == own and (old["name"] == name or not by_name)
            ]
            if same and index not in found:
                found[index] = same[0]
                del saved[same[0]]
    return [found.get(index) for index in range(len(sources))]
