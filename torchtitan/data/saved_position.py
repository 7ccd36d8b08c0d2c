"""A position in a mixture as a checkpoint holds it, and which of a job's sources it knows.

The state is a JSON object with these keys:

    format_version, step
    window      the `sample_len`
    order       the settings that decided the order of samples
    sources     an entry for each: its counts, name, fingerprint and seed_index, and the result of `Source.state`.
                `resolved_steps` has those of `data.skip_steps` whose data the source's own `omitted` names
    unskipped   the step, length and counts of the run that skips nothing, if this one has skipped steps
    dropped     the entries of sources that the job once had, in case they return
    listings    the files of remote sources, and marks for those sources that are read as an earlier release did

The counts are fields of `MixturePosition` under the keys that checkpoints have always had: `drawn` is
`samples_at_weights`, `taken` is `next_sample`, and `passed` is `realignment_tokens`.

Only the `migrate` modules read the earlier versions and the marks, which they turn into `SourceOverrides`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torchtitan.data.schedule import MixturePosition, index_and_shift
from torchtitan.data.source import Source
from torchtitan.storage.files import digest_of

FORMAT_VERSION = 6


class SavedData(NamedTuple):
    """What a checkpoint says of its data, as far as that decides how the sources are opened."""

    state: dict[str, Any]
    fingerprint: str
    tokenizer_files: Mapping[str, str] | None = None
    takes_late_files: bool = True  # False only to show the steps that were trained without them

    def is_plain_text(self, name: str) -> bool:
        """Whether that source needs no look at its first record. One that is new to the run does."""
        entries = self.state.get("sources", [])
        return not entries or any(entry.get("name") == name and not entry.get("conversations") for entry in entries)


class SavedMatch(NamedTuple):
    """A saved position, matched to the job's sources."""

    state: dict[str, Any]  # as if it had never dropped the sources that now return
    places: list[int | None]  # for each of the job's sources, the index of its entry, or None if it has none
    dropped: list[dict[str, Any]]  # the entries of the sources that the job no longer has

    @property
    def entries(self) -> list[dict[str, Any] | None]:
        return [None if place is None else self.state["sources"][place] for place in self.places]

    def position(self, step: int) -> MixturePosition:
        return self._from_json(self.state, step)

    def unskipped_position(self, step: int) -> MixturePosition:
        return self._from_json(self.state.get("unskipped", self.state), step)

    def _from_json(self, saved: Mapping[str, Any], step: int) -> MixturePosition:
        def counts(name: str) -> tuple[int, ...]:
            return tuple(0 if place is None else saved["sources"][place].get(name, 0) for place in self.places)

        # The turns that the sources have had mean nothing in another list of them.
        is_same_list = [place for place in self.places if place is not None] == [*range(len(saved["sources"]))]
        return MixturePosition(
            step=step,
            sample_len=saved["window"],
            quotas=counts("quota"),
            samples_at_weights=counts("drawn") if is_same_list else (0,) * len(self.places),
            next_sample=counts("taken"),
            tokens=counts("tokens"),
            shifts=counts("shift"),
            realignment_tokens=counts("passed"),
        )


def position_to_json(position: MixturePosition) -> dict[str, Any]:
    entries = []
    for source, quota in enumerate(position.quotas):
        entry = {
            "quota": quota,
            "drawn": position.samples_at_weights[source],
            "taken": position.next_sample[source],
            "tokens": position.tokens[source],
        }
        rare = {"shift": position.shifts[source], "passed": position.realignment_tokens[source]}
        entries.append(entry | {name: count for name, count in rare.items() if count})
    return {"step": position.step, "window": position.sample_len, "sources": entries}


def joint_fingerprint(fingerprints: Sequence[str]) -> str:
    return fingerprints[0] if len(fingerprints) == 1 else digest_of(*fingerprints)


def match_sources(state: dict[str, Any], sources: Sequence[Source]) -> SavedMatch:
    """Finds the entry with the same data for each source, among the saved ones and then the dropped ones."""
    entries, dropped = state["sources"], list(state.get("dropped", []))
    places, returning = _places_of(entries, sources), list[dict[str, Any]]()
    for source in sources:
        old = next((entry for entry in dropped if source.is_known_as(entry["fingerprint"])), None)
        if old and places[source.index] is None:
            dropped.remove(old)
            places[source.index] = len(entries) + len(returning)
            returning.append(_at_length(old, state["window"], source.counts_in_tokens))
    state = state | {"sources": entries + returning}
    if unskipped := state.get("unskipped"):
        state["unskipped"] = unskipped | {"sources": unskipped["sources"] + returning}
    dropped += [entry | {"window": state["window"]} for place, entry in enumerate(entries) if place not in places]
    names = {source.name for source in sources}
    return SavedMatch(state, places, [entry for entry in dropped if entry["name"] not in names])


def _places_of(entries: Sequence[Mapping[str, Any]], sources: Sequence[Source]) -> list[int | None]:
    unmatched, places = dict(enumerate(entries)), list[int | None]([None] * len(sources))
    for by_name in (True, False):  # the name decides only between sources of the same data
        for source in (source for source in sources if places[source.index] is None):
            for place, entry in unmatched.items():
                if source.is_known_as(entry["fingerprint"]) and (entry["name"] == source.name or not by_name):
                    places[source.index] = place
                    del unmatched[place]
                    break
    return places


def _at_length(entry: dict[str, Any], sample_len: int, counts_in_tokens: bool) -> dict[str, Any]:
    """Returns a dropped source's entry with its samples numbered for the run's present length."""
    next_sample, shift = entry["taken"], 0
    if counts_in_tokens:
        next_sample, shift = index_and_shift(next_sample * entry["window"] + entry.get("shift", 0), sample_len)
    return entry | {"quota": 0, "drawn": 0, "taken": next_sample, "shift": shift}
