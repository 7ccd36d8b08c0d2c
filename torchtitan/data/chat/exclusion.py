"""A source of conversations with excluded files: held-out ones, in which a resumed run's position still counts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchtitan.data.chat.packing import ConversationGroup, Packing, Remainder
from torchtitan.data.chat.source import ConversationSource, EpochPart, PackingRule
from torchtitan.data.schedule import MixturePosition
from torchtitan.storage.files import digest_of


class _FilteredRemainder(Remainder):
    def _name(self) -> str:
        return f"packing-{digest_of(super()._name(), self.corpus.excluded)}"

    def _left_in(self, group: int) -> ConversationGroup:
        left = super()._left_in(group)
        edges = np.array([edge for tokens in self.corpus.excluded for edge in (tokens.start, tokens.stop)])
        return left.only(edges.searchsorted(left.starts, "right") % 2 == 0)


class FilteredConversationSource(ConversationSource):
    """What the epoch has left is packed anew without the excluded conversations, as at a change of length."""

    _resumed_epoch = 0
    _unfiltered = 0  # how many of that epoch's packings have the excluded conversations

    def _pack_all(self, sample_len: int, rule: PackingRule) -> Packing:
        return _FilteredRemainder(
            super()._pack_all(sample_len, rule), samples_done=0, epoch=0, seed=None, sample_len=sample_len
        )

    def _saved_samples_an_epoch(self, sample_len: int) -> int:
        return super()._pack_all(sample_len, self._resumed_rule).count

    def _resumed_part(self, index: int, saved: Mapping[str, Any]) -> EpochPart:
        if not index or saved.get("unfiltered") == 0:
            return super()._resumed_part(index, saved)
        epoch, packings = self._saved_epoch(index, saved)
        self._resumed_epoch, self._unfiltered = epoch, saved.get("unfiltered", len(packings))
        if self._unfiltered == len(packings):
            packings.append((packings[-1][0], 0))
        (sample_len, samples_done), *later = packings
        first = index - sum(count for _, count in packings)
        part = EpochPart(first, epoch, super()._pack_all(sample_len, self._resumed_rule), self._seed)
        for number, (sample_len, count) in enumerate(later, 1):
            kind = _FilteredRemainder if number == self._unfiltered else Remainder
            part, samples_done = part.rest(samples_done, sample_len, kind), count
        return part

    def state(self, position: MixturePosition) -> dict[str, Any]:
        state = super().state(position)
        is_resumed = "epoch" in state and state["epoch"]["number"] == self._resumed_epoch
        return state | {"unfiltered": self._unfiltered if is_resumed else 0}
