"""A position in a mixture as a checkpoint holds it, and which of a job's sources it knows."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torchtitan.data.schedule import MixturePosition, numbered
from torchtitan.data.spec import OLD_FILES
from torchtitan.errors import InputError
from torchtitan.storage.files import digest_of

# Version 1 has a fingerprint only of all sources together. Versions 1 and 2 may count in the files of `old_files.py`.
# Versions 1 to 3 shuffle each length by itself, so their epochs have one pool of windows.
FORMAT_VERSION = 4
_MAX_GUESSES = 100_000
_COUNTS = ("quota", "drawn", "taken", "tokens")
_RARE_COUNTS = ("shift", "passed")  # left out where they are 0


class SavedData(NamedTuple):
    """What a checkpoint says of its data, as far as that decides how the sources are opened."""

    state: dict[str, Any]
    fingerprint: str

    def may_have_lanes(self, name: str) -> bool:
        """Whether that source may be a stream that was begun in version 1, which kept no names."""
        sources = self.state.get("sources", [])
        named = [source for source in sources if source.get("name") == name]
        return any("lanes" in source for source in named or sources)

    @property
    def may_have_old_files(self) -> bool:
        return self.state.get("format_version") in (1, 2) or OLD_FILES in self.state.get("listings", {}).values()

    def may_know(self, fingerprint: str) -> bool:
        """Version 1 cannot rule a single source out."""
        return any(each.get("fingerprint", fingerprint) == fingerprint for each in self.state.get("sources", []))

    def is_plain_text(self, name: str) -> bool:
        """Whether that source needs no look at its first record. One that is new to the run does."""
        sources = self.state.get("sources", [])
        return not sources or any(each.get("name") == name and not each.get("conversations") for each in sources)


def reshuffles(state: dict[str, Any]) -> bool:
    """Whether the run that saved it gave each length an order of its own."""
    return state.get("format_version", 1) < 4 or state.get("reshuffles", False)


def joint_fingerprint(each: Sequence[str]) -> str:
    return each[0] if len(each) == 1 else digest_of(*each)


def as_saved(position: MixturePosition) -> dict[str, Any]:
    rows = zip(position.quotas, position.drawn, position.taken, position.tokens, strict=True)
    sources = [dict(zip(_COUNTS, row, strict=True)) for row in rows]
    for source, *counts in zip(sources, position.shifts, position.passed, strict=True):
        source |= {name: count for name, count in zip(_RARE_COUNTS, counts, strict=True) if count}
    return {"step": position.step, "window": position.window, "sources": sources}


def from_saved(saved: dict[str, Any], places: Sequence[int | None], step: int) -> MixturePosition:
    """`places` is the result of `matches`."""
    rows = [dict.fromkeys(_COUNTS, 0) if place is None else saved["sources"][place] for place in places]
    quotas, drawn, taken, tokens = (tuple(row[name] for row in rows) for name in _COUNTS)
    shifts, passed = (tuple(row.get(name, 0) for row in rows) for name in _RARE_COUNTS)
    if [place for place in places if place is not None] != [*range(len(saved["sources"]))]:
        drawn = (0,) * len(rows)  # the turns were those of another list
    return MixturePosition(step, saved["window"], quotas, drawn, taken, tokens, shifts, passed)


def with_returning(
    state: dict[str, Any], sources: Sequence[tuple[str, str]], windowed: Sequence[bool], fingerprint: str
) -> dict[str, Any]:
    """The state as if it had never dropped those of `sources` that it once had."""
    if not state.get("dropped"):
        return state
    dropped, returning = list(state["dropped"]), []
    for (_, own), place, is_windowed in zip(sources, matches(state, sources, fingerprint), windowed, strict=True):
        if place is None and (old := next((each for each in dropped if each["fingerprint"] == own), None)):
            dropped.remove(old)
            offset = old["taken"] * old["window"] + old.get("shift", 0)
            taken, shift = numbered(offset, state["window"]) if is_windowed else (old["taken"], 0)
            returning.append(old | {"quota": 0, "drawn": 0, "taken": taken, "shift": shift})
    state = state | {"sources": state["sources"] + returning, "dropped": dropped}
    if unskipped := state.get("unskipped"):
        state["unskipped"] = unskipped | {"sources": unskipped["sources"] + returning}
    return state


def dropped_from(state: dict[str, Any], places: Sequence[int | None], names: Sequence[str]) -> list[dict[str, Any]]:
    """The saved sources that the job no longer has, kept in case they return. `places` is the result of `matches`."""
    gone = [each | {"window": state["window"]} for at, each in enumerate(state["sources"]) if at not in places]
    known = [each for each in gone if "fingerprint" in each and "lanes" not in each]
    return [each for each in [*state.get("dropped", []), *known] if each["name"] not in names]


def matches(state: dict[str, Any], sources: Sequence[tuple[str, str]], fingerprint: str) -> list[int | None]:
    """For each name and fingerprint, the saved source that has the same data, if any. `fingerprint` is the state's."""
    if state.get("format_version") not in range(1, FORMAT_VERSION + 1):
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
