"""Tokenised conversations as samples by global index."""

import bisect
import copy
import functools
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.chat.fitting import NEVER, Answers, Fit, Tally, refusal
from torchtitan.data.chat.packing import pack
from torchtitan.data.epochs import Stretch
from torchtitan.data.order import samples_for, windows_for
from torchtitan.data.tokens.cache import digest_of
from torchtitan.data.tokens.corpus import Corpus, Windows
from torchtitan.data.tokens.own_tokens import OwnTokens
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import advance
from torchtitan.runtime.remembered import remembered
from torchtitan.runtime.seeds import derive_seed

# The conversations that begin within so many windows of tokens are packed together. Saved positions depend on it.
GROUP = 128
# What an epoch has left is packed from at most so many groups, which bounds a sample's cost. Likewise.
_JOINED_GROUPS = 64
_KEPT_GROUPS = 64

Span = tuple[int, int]  # a conversation's first token in the corpus, and its length in the window


class Group(NamedTuple):
    """Conversations that are packed together."""

    starts: np.ndarray  # in the corpus
    whole: np.ndarray  # their lengths
    answers: Answers

    def only(self, kept: np.ndarray) -> "Group":
        owners, ends, sizes = (column[kept[self.answers.owners]] for column in self.answers)
        return Group(self.starts[kept], self.whole[kept], Answers(kept.cumsum()[owners] - 1, ends, sizes))

    @classmethod
    def joined(cls, groups: Sequence["Group"]) -> "Group":
        starts, whole, answers = zip(*groups, strict=True)
        firsts = np.cumsum([0, *map(len, starts)])
        moved = (each._replace(owners=each.owners + first) for each, first in zip(answers, firsts, strict=False))
        return cls(
            np.concatenate(starts), np.concatenate(whole), Answers(*map(np.concatenate, zip(*moved, strict=True)))
        )


class Packing:
    """Only each group's start and number of windows are kept. A group is packed again when one of them is read."""

    def __init__(self, corpus: Corpus, window: int, together: bool = True, whole_turns: bool = True) -> None:
        """Without `together`, each conversation has a window of its own, and attention needs no mask.

        Without `whole_turns`, none is skipped and a long one is cut anywhere, as some saved positions expect.
        """
        self.corpus, self.window, self._together, self._whole_turns = corpus, window, together, whole_turns
        survey = remembered(self._name, self._survey)
        self._edges, self._ends, (filled, *counts) = survey
        self._in_empty_turns = _lost_with_empty_turns(corpus)
        self.tally = Tally(*counts).plus(Tally(lost=self._in_empty_turns))
        self.count = self._ends[-1]
        self.padding = 1 - filled / max(1, self.count * window)
        self._group = functools.lru_cache(_KEPT_GROUPS)(self._spans_in)

    def note_cuts(self) -> None:
        tally = self.tally
        if tally.cut or tally.skipped or tally.lost:
            logger.warning(
                f"{self.corpus.name} loses {tally.lost:,} assistant's tokens ({tally.lost_fraction:.1%}) at a seq_len "
                f"of {self.window - 1:,}: {tally.cut:,} of the {tally.conversations:,} conversations are longer than "
                f"that and lose their last turns, and {tally.skipped:,} have no answer that fits and are skipped."
                + (
                    f" Records with an empty turn hold {self._in_empty_turns:,} of them."
                    if self._in_empty_turns
                    else ""
                )
            )

    def refusal(self, limit: float) -> InputError:
        beyond = Counter({NEVER: self._in_empty_turns})
        for _, group in self._groups():
            beyond += group.answers.beyond(self.window)
        return refusal(self.corpus.name, self.tally, self.window, beyond, limit)

    def spans(self, index: int) -> list[Span]:
        group = bisect.bisect_right(self._ends, index) - 1
        return self._group(group)[index - self._ends[group]]

    def read(self, indices: Sequence[int]) -> Windows:
        windows = Windows.blank(len(indices), self.window)
        windows.pad(slice(None))
        for row, index in enumerate(indices):
            column = 0
            for start, length in self.spans(index):
                for whole, part in zip(windows, self.corpus.read([start], length, documents=False), strict=True):
                    whole[row, column : column + length] = part[0]
                windows.opens[row, column], column = True, column + length
        return windows

    def _name(self) -> str:
        return f"packing-{self.corpus.fingerprint()}-{self.window}-{self._together}-{self._whole_turns}"

    def _survey(self) -> list[list[int]]:
        """The groups' edges in tokens and in windows; and the tokens in all windows, followed by a `Tally`."""
        edges, ends, filled, tally = [0], [0], 0, Tally()
        for edge, group in self._groups():
            fit = self._fit(group)
            filled, tally = filled + int(fit.lengths.clip(max=self.window).sum()), tally.plus(fit.tally(slice(None)))
            edges.append(edge)
            ends.append(ends[-1] + len(self._pack(fit.lengths)))
        return [edges, ends, [filled, *tally]]

    def _groups(self) -> Iterator[tuple[int, Group]]:
        """Yields each group after the edge at which it ends."""
        held: list[int] = []
        for start in range(0, self.corpus.size, GROUP * self.window):
            if starts := self.corpus.document_starts(start, start + GROUP * self.window):
                if held:
                    yield starts[0], self._between([*held, starts[0]])
                held = starts
            advance()
        yield self.corpus.size, self._between([*held, self.corpus.size])

    def _members(self, group: int) -> Group:
        start, stop = self._edges[group : group + 2]
        return self._between([*self.corpus.document_starts(start, stop), stop])

    def _between(self, bounds: list[int]) -> Group:
        starts = np.array(bounds[:-1], np.int64)
        return Group(starts, np.diff(bounds), Answers.of(self.corpus.masks(bounds[0], bounds[-1]), starts - bounds[0]))

    def _fit(self, group: Group) -> Fit:
        fit = Fit.of(group.whole, group.answers, self.window)
        return fit if self._whole_turns else fit.cut_anywhere()

    def _pack(self, lengths: np.ndarray) -> list[list[int]]:
        places = np.flatnonzero(lengths).tolist()
        if not self._together:
            return [[place] for place in places]
        return [[places[at] for at in each] for each in pack(lengths[places].tolist(), self.window)]

    def _spans_in(self, group: int) -> list[list[Span]]:
        members = self._members(group)
        lengths = self._fit(members).lengths
        starts, sizes = members.starts.tolist(), lengths.clip(max=self.window).tolist()
        return [[(starts[at], sizes[at]) for at in each] for each in self._pack(lengths)]


class Remainder(Packing):
    """The conversations that an epoch has left after `taken` samples of another packing, packed for a new length.

    They include those that the other length had to skip. Its edges count the other packing's groups.
    """

    def __init__(self, before: Packing, taken: int, epoch: int, seed: int | None, window: int) -> None:
        self._before, self._taken, self._epoch, self._seed = before, taken, epoch, seed
        super().__init__(before.corpus, window, whole_turns=before._whole_turns)

    def _name(self) -> str:
        return "packing-" + digest_of(self._before._name(), self._taken, self._epoch, str(self._seed), self.window)

    def _survey(self) -> list[list[int]]:
        """Its tally's lost tokens are those of the whole epoch."""
        self._lost_earlier = self._before.tally.lost - self._before._in_empty_turns
        edges, ends, (filled, *counts) = super()._survey()
        return [edges, ends, [filled, *Tally(*counts).plus(Tally(lost=self._lost_earlier))]]

    def _groups(self) -> Iterator[tuple[int, Group]]:
        held, tokens, count = [], 0, len(self._before._edges) - 1
        for group in range(count):
            held.append(left := self._left_in(group))
            tokens += int(left.whole.sum())
            self._lost_earlier -= int(self._before._fit(left).lost.sum())
            if tokens >= GROUP * self.window or len(held) == _JOINED_GROUPS or group + 1 == count:
                yield group + 1, Group.joined(held)
                held, tokens = [], 0
            advance()

    def _members(self, group: int) -> Group:
        return Group.joined([self._left_in(each) for each in range(*self._edges[group : group + 2])])

    def _left_in(self, group: int) -> Group:
        before = self._before
        members = before._members(group)
        samples = samples_for(range(*before._ends[group : group + 2]), self._epoch, before.count, self._seed)
        is_left = np.ones(len(members.starts), bool)
        for places, sample in zip(before._pack(before._fit(members).lengths), samples.tolist(), strict=True):
            if sample - self._epoch * before.count < self._taken:
                is_left[places] = False
        return members.only(is_left)


def _lost_with_empty_turns(corpus: Corpus) -> int:
    """Such records were never stored. A side of `validation.split` has its share of them."""
    manifests = [file.manifest for file in corpus.files if isinstance(file, OwnTokens)]
    return sum(each.lost for each in manifests) * corpus.size // max(1, sum(each.tokens for each in manifests))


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


class Conversations:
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
        self._parts, self._stretches = list[EpochPart](), list[Stretch]()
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

    def plan(self, stretches: Sequence[Stretch] | None, saved: Mapping[str, Any], seed: int) -> None:
        """Goes on from the first of `stretches`, where `saved` was the result of `state`. Their starts are indices."""
        self._seed, self._parts, self._stretches = None if self._seed is None else seed, [], []
        if stretches is None:
            return
        part, ends = self._begun(stretches[0].start, saved), [each.start for each in stretches[1:]]
        used = [each for each, end in itertools.zip_longest(stretches, ends) if end != each.start]
        self._parts, self._stretches = [part], [Stretch(part.packing.window, part.first), *used]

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

    def resized(self, window: int, seed: int, shift: int = 0) -> "Conversations":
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
