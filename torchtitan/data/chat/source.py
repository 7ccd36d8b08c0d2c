"""Tokenised conversations as samples by global index."""

import bisect
import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.chat.fitting import Tally
from torchtitan.data.chat.groups import Packing, Remainder
from torchtitan.data.indexed.epochs import LengthPhase
from torchtitan.data.indexed.shuffle import windows_for
from torchtitan.data.tokens.corpus import Corpus, Windows
from torchtitan.data.tokens.token_file import Origin
from torchtitan.log import logger
from torchtitan.runtime.seeds import derive_seed


class EpochPart(NamedTuple):
    """The samples of one epoch at one length."""

    first: int  # the index of its first sample
    epoch: int
    packing: Packing
    seed: int | None
    earlier: tuple[tuple[int, int], ...] = ()  # each of the epoch's earlier lengths, and the samples taken at it
    done: float = 0.0  # the share of the epoch that those make

    def epochs(self, index: int) -> float:
        if not self.earlier:
            return (self.epoch * self.packing.count + index - self.first) / self.packing.count
        return self.epoch + 1 - (1 - self.done) * (1 - (index - self.first) / max(1, self.packing.count))

    def followed(self, taken: int, window: int, kind: type[Remainder] = Remainder) -> "EpochPart":
        """Returns the rest of its epoch at another length."""
        packing = kind(self.packing, taken, self.epoch, self.seed, window)
        seed = None if self.seed is None else derive_seed(self.seed, "rest")
        earlier, done = (*self.earlier, (self.packing.window, taken)), self.epochs(self.first + taken) - self.epoch
        return EpochPart(self.first + taken, self.epoch, packing, seed, earlier, done)


class ConversationSource:
    """The `Samples` of a corpus of conversations. Each epoch has the same windows, in a new order.

    Indices go on counting when the length changes, and the conversations that the epoch has left are packed anew.
    """

    def __init__(self, corpus: Corpus, window: int, seed: int | None) -> None:
        self.corpus, self.size, self._seed, self._window = corpus, corpus.size, seed, window
        self.fingerprint = corpus.fingerprint()
        self._packings: dict[int, Packing] = {}
        self._whole_turns = True
        self._checked: set[int] = set()
        # The part with which each stretch begins, as far as it has been needed. With none, each length is alone.
        self._parts, self._stretches = list[EpochPart](), list[LengthPhase]()
        self._check(window)
        self.description = self._describe()

    def _whole(self, window: int) -> Packing:
        if window not in self._packings:
            self._packings[window] = self._pack_all(window)
        return self._packings[window]

    def _pack_all(self, window: int) -> Packing:
        return Packing(self.corpus, window, whole_turns=self._whole_turns)

    def _check(self, window: int) -> None:
        if window not in self._checked:
            if not (packing := self._whole(window)).count:
                raise packing.refusal(0.0)
            packing.note_cuts()
            self._checked.add(window)

    @property
    def packing(self) -> Packing:
        return self._packings[self._window]

    def _describe(self) -> str:
        packing = self.packing
        return (
            f"{self.corpus.name}: {packing.tally.conversations:,} conversations of {self.size:,} tokens, "
            f"{packing.count:,} samples an epoch, {packing.padding:.1%} padding"
        )

    def check_losses(self, limit: float, windows: Sequence[int]) -> None:
        """Refuses the shortest of those lengths if it loses more than that share of the tokens that would count."""
        if windows and (packing := self._packings[min(windows)]).tally.lost_fraction > limit:
            raise packing.refusal(limit)

    def lost_tokens(self, index: int, window: int) -> int:
        """Returns those of the epoch that was last read, if its present length lasts to its end."""
        return self._last_read(index, window).packing.tally.lost

    def tally(self, index: int, window: int) -> Tally:
        """Returns that of the packing that was last read."""
        return self._last_read(index, window).packing.tally

    def state(self, index: int, window: int) -> dict[str, Any]:
        state: dict[str, Any] = {"whole_turns": self._whole_turns}
        if self._parts and index:
            part = self._last_read(index, window)
            packings = [*map(list, part.earlier), [part.packing.window, index - part.first]]
            state["epoch"] = {"number": part.epoch, "packings": packings}
        return state

    def restore(self, saved: Mapping[str, Any]) -> None:
        """A position counts samples, so a run keeps the packing that it began with. `saved` is empty in a new run."""
        whole_turns = saved.get("whole_turns", not saved)
        if whole_turns == self._whole_turns:
            return
        if not whole_turns and any(each.tally.cut or each.tally.skipped for each in self._packings.values()):
            logger.warning(
                f"{self.corpus.name} was begun by a release that cut long conversations in mid-turn and skipped none. "
                "This run keeps its samples instead."
            )
        self._whole_turns = whole_turns
        for window in self._packings:
            self._packings[window] = self._pack_all(window)
        self.description = self._describe()

    def plan(self, stretches: Sequence[LengthPhase] | None, saved: Mapping[str, Any], seed: int) -> None:
        """Goes on from the first of `stretches`, where `saved` was the result of `state`. Their starts are indices."""
        self._seed, self._parts, self._stretches = None if self._seed is None else seed, [], []
        if stretches is None:
            return
        part, ends = self._begun(stretches[0].start, saved), [each.start for each in stretches[1:]]
        used = [each for each, end in itertools.zip_longest(stretches, ends) if end != each.start]
        self._parts, self._stretches = [part], [LengthPhase(part.packing.window, part.first), *used]

    def pack_up_to(self, index: int, window: int) -> None:
        """Packs what each change of length before that sample leaves of its epoch, so that no step waits for it."""
        self._last_read(index, window)

    def _begun(self, index: int, saved: Mapping[str, Any]) -> EpochPart:
        epoch, packings = 0, [(self._window, 0)]
        if "epoch" in saved:
            epoch, packings = saved["epoch"]["number"], saved["epoch"]["packings"]
        elif index and (count := self._whole(saved["window"]).count):
            epoch, packings = index // count, [(saved["window"], index % count)]
        (window, taken), *later = packings
        part = EpochPart(index - sum(count for _, count in packings), epoch, self._whole(window), self._seed)
        for window, count in later:
            part, taken = part.followed(taken, window), count
        return part

    def _part_at(self, index: int, window: int) -> EpochPart:
        """Returns the part that holds that sample. `window` decides only where there is no plan."""
        if not self._parts:
            return self._rolled(EpochPart(0, 0, self._packings.get(window, self.packing), self._seed), index)
        place = max(0, bisect.bisect(self._stretches, index, key=lambda each: each.start) - 1)
        for later, start in self._stretches[len(self._parts) : place + 1]:
            self._check(later)
            part = self._rolled(self._parts[-1], start)
            if start == part.first and not part.earlier:
                part = part._replace(packing=self._whole(later))
            elif later != part.packing.window:
                part = part.followed(start - part.first, later)
            self._parts.append(part)
        return self._rolled(self._parts[place], index)

    def _rolled(self, part: EpochPart, index: int) -> EpochPart:
        """Returns the part that holds that sample if the length stays."""
        if (beyond := index - part.first - part.packing.count) < 0:
            return part
        whole = self._whole(part.packing.window)
        epochs, taken = divmod(beyond, whole.count)
        return EpochPart(index - taken, part.epoch + 1 + epochs, whole, self._seed)

    def _last_read(self, index: int, window: int) -> EpochPart:
        return self._part_at(index - 1, window)

    def resized(self, window: int, seed: int, shift: int = 0) -> "ConversationSource":
        self._check(window)
        other = copy.copy(self)
        other._window, other._seed = window, None if self._seed is None else seed
        return other

    def _windows(self, samples: range) -> Iterator[tuple[Packing, list[int]]]:
        while samples:
            first, epoch, packing, seed, *_ = self._part_at(samples.start, self._window)
            own = samples[: first + packing.count - samples.start]
            start = epoch * packing.count + own.start - first
            yield packing, windows_for(range(start, start + len(own)), packing.count, seed).tolist()
            samples = samples[len(own) :]

    def read(self, samples: range, documents: bool = False) -> Windows:
        """Conversations are kept apart whatever `documents` is."""
        parts = [packing.read(indices) for packing, indices in self._windows(samples)]
        return Windows(*map(np.concatenate, zip(*parts, strict=True)))

    def epochs(self, index: int, window: int) -> float:
        return self._last_read(index, window).epochs(index)

    def origins(self, sample: int) -> list[Origin]:
        ((packing, (index,)),) = self._windows(range(sample, sample + 1))
        return [origin for span in packing.spans(index) for origin in self.corpus.origins(*span)]
