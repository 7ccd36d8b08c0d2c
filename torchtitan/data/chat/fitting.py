"""What of each conversation fits a sample, and what the loss loses by that. No answer is ever cut."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from torchtitan.errors import InputError

NEVER = 2**62  # the end of answers that no length brings back, since their conversation has an empty turn


class Answers(NamedTuple):
    """The runs of tokens that count, in order."""

    owners: np.ndarray  # the number of each one's conversation
    ends: np.ndarray  # from the start of that conversation
    sizes: np.ndarray

    @classmethod
    def of(cls, masked: np.ndarray, starts: np.ndarray) -> "Answers":
        """Finds them in conversations end to end. The first token of each is masked, so no run spans two."""
        edges = np.flatnonzero(np.diff(masked, prepend=True, append=True))
        begins, ends = edges[::2], edges[1::2]
        owners = starts.searchsorted(begins, "right") - 1
        return cls(owners, ends - starts[owners], ends - begins)

    def beyond(self, sample_len: int) -> Counter[int]:
        """Returns the tokens that are lost at that length, by the length that would keep them."""
        lost, late = Counter[int](), self.ends > sample_len
        for end, size in zip(self.ends[late].tolist(), self.sizes[late].tolist(), strict=True):
            lost[end] += size
        return lost


class Tally(NamedTuple):
    conversations: int = 0
    cut: int = 0  # those that lose their last turns
    skipped: int = 0  # those with no answer that fits
    kept: int = 0  # tokens that count
    lost: int = 0  # tokens that would count

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(self, other, strict=True)))

    @property
    def lost_fraction(self) -> float:
        return self.lost / max(1, self.kept + self.lost)


class Fit(NamedTuple):
    """What of each conversation fits a sample. Each array has a number for each conversation."""

    whole: np.ndarray  # its length
    lengths: np.ndarray  # in a sample; 0 if it is skipped
    kept: np.ndarray
    lost: np.ndarray

    @classmethod
    def of(cls, whole: np.ndarray, answers: Answers, sample_len: int) -> "Fit":
        """A conversation that is too long ends with its last answer that fits."""
        fits, lengths = answers.ends <= sample_len, np.zeros(len(whole), np.int64)
        np.maximum.at(lengths, answers.owners[fits], answers.ends[fits])
        kept, lost = (
            np.bincount(answers.owners[each], answers.sizes[each], len(whole)).astype(np.int64)
            for each in (fits, ~fits)
        )
        return cls(whole, np.where((lengths > 0) & (whole <= sample_len), whole, lengths), kept, lost)

    def at_whole_length(self) -> "Fit":
        """Returns the fit without `whole_turns`: every conversation has a place, and a long one fills a sample."""
        return self._replace(lengths=self.whole)

    def tally(self, chosen: np.ndarray | slice) -> Tally:
        whole, lengths, kept, lost = (column[chosen] for column in self)
        counts = (lengths > 0) & (lengths < whole), lengths == 0, kept, lost
        return Tally(len(whole), *(int(each.sum()) for each in counts))


def refusal(name: str, tally: Tally, sample_len: int, beyond: Mapping[int, int], limit: float) -> InputError:
    """Returns the error for a source that loses too much. `beyond` sums `Answers.beyond` over the conversations."""
    if not tally.kept and not tally.lost:
        return InputError(f"{name} has no answer to learn from, so no token would count. Give it assistant's turns.")
    total = tally.kept + tally.lost
    if tally.kept:
        problem = (
            f"{name} loses {tally.lost:,} of its {total:,} assistant's tokens ({tally.lost_fraction:.1%}) at a "
            f"seq_len of {sample_len - 1:,}, which is more than data.max_lost_fraction = {limit:g}"
        )
    else:
        problem = f"{name} has no answer that fits a seq_len of {sample_len - 1:,}, so no token would count"
    needed, lost = NEVER, sum(beyond.values())
    allowed = limit * total * (lost / tally.lost)  # a resumed stream knows the lengths of only some
    for end in sorted(beyond):
        if (lost := lost - beyond[end]) <= allowed:
            needed = end
            break
    if needed == NEVER and not tally.kept:
        needed = max((end for end in beyond if end < NEVER), default=NEVER)
    fix = f"A seq_len of {needed - 1:,} would do" if needed < NEVER else "Mend the records that have an empty turn"
    accept = ". Or raise data.max_lost_fraction to train without those tokens" if tally.kept else ""
    return InputError(f"{problem}. {fix}{accept}.")
