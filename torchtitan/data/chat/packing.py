"""Packs a corpus of conversations into sequences, one group of them at a time."""

import base64
import bisect
import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchtitan.data.chat.fitting import NEVER, Answers, Fit, Tally, refusal
from torchtitan.data.indexed.shuffle import samples_for
from torchtitan.data.tokens.corpus import Corpus, SampleBatch
from torchtitan.data.tokens.folder_reader import manifests_of
from torchtitan.errors import InputError, count_of
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.runtime.attempt_record import cached_across_attempts
from torchtitan.storage.files import digest_of

# The conversations that begin within so many sequences of tokens are packed together. Saved positions depend on it.
GROUP = 128
_KEPT_GROUPS = 64

Span = tuple[int, int]  # a conversation's first token in the corpus, and its length in the sequence


def pack(lengths: Sequence[int], sample_len: int) -> list[list[int]]:
    """Returns each sequence's indices into `lengths`. One that is too long gets a sequence to itself.

    This is best-fit decreasing: the longest goes first, into the sequence that it leaves with the least room. The
    sequences, and the conversations in each, are then put in the order of the indices. Saved positions depend on it.
    """
    count = len(lengths)
    packed: list[list[int]] = []
    rooms: list[int] = []  # sorted; each is a sequence's free tokens times `count`, plus its number
    for index in sorted(range(count), key=lengths.__getitem__, reverse=True):
        needed = min(lengths[index], sample_len) * count
        if (at := bisect.bisect_left(rooms, needed)) < len(rooms):
            room = rooms.pop(at)
            packed[room % count].append(index)
        else:
            room = sample_len * count + len(packed)
            packed.append([index])
        bisect.insort(rooms, room - needed)
    return sorted(map(sorted, packed))


class ConversationGroup(NamedTuple):
    """Conversations that are packed together."""

    starts: np.ndarray  # in the corpus
    whole: np.ndarray  # their lengths
    answers: Answers

    def only(self, kept: np.ndarray) -> "ConversationGroup":
        owners, ends, sizes = (column[kept[self.answers.owners]] for column in self.answers)
        return ConversationGroup(self.starts[kept], self.whole[kept], Answers(kept.cumsum()[owners] - 1, ends, sizes))

    @classmethod
    def joined(cls, groups: Sequence["ConversationGroup"]) -> "ConversationGroup":
        starts, whole, answers = zip(*groups, strict=True)
        firsts = np.cumsum([0, *map(len, starts)])
        moved = (each._replace(owners=each.owners + first) for each, first in zip(answers, firsts, strict=False))
        return cls(
            np.concatenate(starts), np.concatenate(whole), Answers(*map(np.concatenate, zip(*moved, strict=True)))
        )


class Packing:
    """All of a corpus's conversations as sequences of one length.

    Only each group's start and number of sequences are kept. A group is packed again when one of them is read.
    """

    def __init__(
        self,
        corpus: Corpus,
        sample_len: int,
        together: bool = True,
        whole_turns: bool = True,
        packing_indexes: dict[str, Any] | None = None,
    ) -> None:
        """Without `together`, each conversation has a sequence of its own, and attention needs no mask.

        Without `whole_turns`, none is skipped and a long one is cut anywhere. The loss then leaves out the answer
        that is cut.
        `packing_indexes` has the result of `_build_index` for each packing so far, and gains this one's.
        """
        self.corpus, self.sample_len, self._together, self.whole_turns = corpus, sample_len, together, whole_turns
        self._packing_indexes = {} if packing_indexes is None else packing_indexes
        if (name := self._name()) not in self._packing_indexes:
            self._packing_indexes[name] = cached_across_attempts(self._name, self._build_index)
        self._edges, self._ends, (filled, *counts) = self._packing_indexes[name]
        self._in_empty_turns = _lost_with_empty_turns(corpus)
        self.tally = Tally(*counts).plus(Tally(lost=self._in_empty_turns))
        self.count = self._ends[-1]
        self.padding = 1 - filled / max(1, self.count * sample_len)
        self._group = functools.lru_cache(_KEPT_GROUPS)(self._spans_in)

    def log_lost_tokens(self) -> None:
        tally = self.tally
        if not (tally.cut or tally.skipped or tally.lost):
            return
        lost = count_of(tally.lost, "assistant's token")
        cut = "is longer than that and loses its" if tally.cut == 1 else "are longer than that and lose their"
        skipped = "has no answer that fits and is" if tally.skipped == 1 else "have no answer that fits and are"
        empty = f" Records with an empty turn hold {self._in_empty_turns:,} of them." if self._in_empty_turns else ""
        logger.warning(
            f"{self.corpus.name} loses {lost} ({tally.lost_fraction:.1%}) at a seq_len of {self.sample_len - 1:,}: "
            f"{tally.cut:,} of the {count_of(tally.conversations, 'conversation')} {cut} last turns, and "
            f"{tally.skipped:,} {skipped} skipped.{empty}"
        )

    def refusal(self, limit: float) -> InputError:
        beyond = Counter({NEVER: self._in_empty_turns})
        for _, group in self._groups():
            beyond += group.answers.beyond(self.sample_len)
        return refusal(self.corpus.name, self.tally, self.sample_len, beyond, limit)

    def spans(self, index: int) -> list[Span]:
        """Returns the conversations in the sequence with that index."""
        group = bisect.bisect_right(self._ends, index) - 1
        return self._group(group)[index - self._ends[group]]

    def read(self, indices: Sequence[int]) -> SampleBatch:
        batch = SampleBatch.blank(len(indices), self.sample_len)
        batch.pad(slice(None))
        for row, index in enumerate(indices):
            column = 0
            for start, length in self.spans(index):
                batch.put(row, column, self.corpus.read([start], length, documents=False))
                batch.opens[row, column], column = True, column + length
            if not self.whole_turns and self._ends_within_answer(start + length):
                batch.masked[row, np.flatnonzero(batch.masked[row])[-1] :] = True
        return batch

    def _ends_within_answer(self, stop: int) -> bool:
        """Whether the token at `stop` counts. A conversation's first never does, so the one before it was then cut."""
        return stop < self.corpus.size and not self.corpus.masks(stop, stop + 1)[0]

    def _name(self) -> str:
        return f"packing-{self.corpus.fingerprint}-{self.sample_len}-{self._together}-{self.whole_turns}"

    def _build_index(self) -> list[list[int]]:
        """Reads the corpus. Returns the groups' edges in tokens and sequences, and the filled tokens with a `Tally`."""
        edges, ends, filled, tally = [0], [0], 0, Tally()
        for edge, group in self._groups():
            fit = self._fit(group)
            filled, tally = (
                filled + int(fit.lengths.clip(max=self.sample_len).sum()),
                tally.plus(fit.tally(slice(None))),
            )
            edges.append(edge)
            ends.append(ends[-1] + len(self._pack(fit.lengths)))
        return [edges, ends, [filled, *tally]]

    def _groups(self) -> Iterator[tuple[int, ConversationGroup]]:
        """Yields each group after the edge at which it ends."""
        held: list[int] = []
        for start in range(0, self.corpus.size, GROUP * self.sample_len):
            if starts := self.corpus.document_starts(start, start + GROUP * self.sample_len):
                if held:
                    yield starts[0], self._between([*held, starts[0]])
                held = starts
            advance()
        yield self.corpus.size, self._between([*held, self.corpus.size])

    def _start_of(self, group: int) -> int:
        """Returns where it begins in the corpus."""
        return self._edges[group]

    def _members(self, group: int) -> ConversationGroup:
        start, stop = self._edges[group : group + 2]
        return self._between([*self.corpus.document_starts(start, stop), stop])

    def _between(self, bounds: list[int]) -> ConversationGroup:
        starts = np.array(bounds[:-1], np.int64)
        return ConversationGroup(
            starts, np.diff(bounds), Answers.of(self.corpus.masks(bounds[0], bounds[-1]), starts - bounds[0])
        )

    def _fit(self, group: ConversationGroup) -> Fit:
        fit = Fit.of(group.whole, group.answers, self.sample_len)
        return fit if self.whole_turns else fit.at_whole_length()

    def _pack(self, lengths: np.ndarray) -> list[list[int]]:
        places = np.flatnonzero(lengths).tolist()
        if not self._together:
            return [[place] for place in places]
        return [[places[at] for at in each] for each in pack(lengths[places].tolist(), self.sample_len)]

    def _spans_in(self, group: int) -> list[list[Span]]:
        members = self._members(group)
        lengths = self._fit(members).lengths
        starts, sizes = members.starts.tolist(), lengths.clip(max=self.sample_len).tolist()
        return [[(starts[at], sizes[at]) for at in each] for each in self._pack(lengths)]


class Remainder(Packing):
    """What an epoch has left after `samples_done` samples of another packing, packed for a new length.

    That includes the conversations that the other length had to skip. Its edges count the other packing's groups.
    Those that begin within `GROUP` sequences are joined, however little they have left, which bounds a sample's cost.
    """

    def __init__(self, before: Packing, samples_done: int, epoch: int, seed: int | None, sample_len: int) -> None:
        self._before, self._samples_done, self._epoch, self._seed = before, samples_done, epoch, seed
        super().__init__(
            before.corpus, sample_len, whole_turns=before.whole_turns, packing_indexes=before._packing_indexes
        )

    def _name(self) -> str:
        return "packing-" + digest_of(
            self._before._name(), self._samples_done, self._epoch, str(self._seed), self.sample_len
        )

    def _build_index(self) -> list[list[int]]:
        """Returns the same as `Packing._build_index`, with the lost tokens of the whole epoch in the tally."""
        self._lost_earlier = self._before.tally.lost - self._before._in_empty_turns
        edges, ends, (filled, *counts) = super()._build_index()
        return [edges, ends, [filled, *Tally(*counts).plus(Tally(lost=self._lost_earlier))]]

    def _groups(self) -> Iterator[tuple[int, ConversationGroup]]:
        groups, span = range(len(self._before._edges) - 1), GROUP * self.sample_len
        for _, joined in itertools.groupby(groups, lambda group: self._before._start_of(group) // span):
            members = [*joined]
            left = ConversationGroup.joined([self._left_in(group) for group in members])
            self._lost_earlier -= int(self._before._fit(left).lost.sum())
            yield members[-1] + 1, left
            advance()

    def _start_of(self, group: int) -> int:
        return self._before._start_of(self._edges[group])

    def _members(self, group: int) -> ConversationGroup:
        return ConversationGroup.joined([self._left_in(each) for each in range(*self._edges[group : group + 2])])

    def _left_in(self, group: int) -> ConversationGroup:
        """Returns the conversations of the other packing's group that no sample has taken."""
        before = self._before
        members = before._members(group)
        samples = samples_for(range(*before._ends[group : group + 2]), self._epoch, before.count, self._seed)
        is_left = np.ones(len(members.starts), bool)
        for places, sample in zip(before._pack(before._fit(members).lengths), samples.tolist(), strict=True):
            if sample - self._epoch * before.count < self._samples_done:
                is_left[places] = False
        return members.only(is_left)


class PackingWithout(Remainder):
    """Another packing's conversations, less some. `omitted` is the `flags_to_text` of a flag for each one."""

    def __init__(self, before: Packing, omitted: str) -> None:
        starts = np.array(before.corpus.document_starts(0, before.corpus.size))
        bits = np.frombuffer(zlib.decompress(base64.b64decode(omitted)), np.uint8)
        self._omitted, self._starts = digest_of(omitted), starts[np.unpackbits(bits, count=len(starts)) > 0]
        self.omitted_share = len(self._starts) / len(starts)
        super().__init__(before, samples_done=0, epoch=0, seed=None, sample_len=before.sample_len)

    def _name(self) -> str:
        return f"packing-{digest_of(super()._name(), self._omitted)}"

    def _left_in(self, group: int) -> ConversationGroup:
        left = super()._left_in(group)
        return left.only(self._starts.searchsorted(left.starts) == self._starts.searchsorted(left.starts, "right"))


def flags_to_text(flags: np.ndarray) -> str:
    """Returns booleans as text for a checkpoint, at little more than a bit for each."""
    return base64.b64encode(zlib.compress(np.packbits(flags).tobytes())).decode()


def _lost_with_empty_turns(corpus: Corpus) -> int:
    """Returns the answers' tokens in records that were never stored. A side of a split has its share of them."""
    manifests = manifests_of(corpus)
    return sum(each.lost for each in manifests) * corpus.size // max(1, sum(each.tokens for each in manifests))
