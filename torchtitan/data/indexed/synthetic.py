"""The dataset `synthetic`: random tokens, which need no files."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchtitan.data.indexed.source import IndexedSource
from torchtitan.data.schedule import MixturePosition, SampleSchedule
from torchtitan.data.source import SourceMetrics
from torchtitan.data.tokens.corpus import SampleBatch
from torchtitan.runtime.keyed_seeds import keyed_generator

_SYNTHETIC_DOCUMENTS = 3  # in a sample, on average


class SyntheticSource(IndexedSource):
    def __init__(self, name: str, index: int, vocab_size: int) -> None:
        super().__init__(name, index, "synthetic")
        self._vocab_size, self._seed = vocab_size, 0

    @property
    def description(self) -> str:
        return "synthetic tokens"

    def read_samples(self, samples: range, position: MixturePosition, mark_documents: bool) -> SampleBatch:
        return synthetic_batch(samples, position.sample_len, self._vocab_size, self._seed, mark_documents)

    def state(self, position: MixturePosition) -> dict[str, Any]:
        return {}

    def restore(self, saved: Mapping[str, Any], seed: int, schedule: SampleSchedule, position: MixturePosition) -> None:
        self._seed = seed

    def metrics(self, position: MixturePosition) -> SourceMetrics:
        return SourceMetrics()


def synthetic_batch(samples: range, sample_len: int, vocab_size: int, seed: int, mark_documents: bool) -> SampleBatch:
    """Returns random tokens. Low ids are the more common, as in text, so that there is something to learn."""
    batch = SampleBatch.blank(len(samples), sample_len)
    for row, index in enumerate(samples):
        generator = keyed_generator(seed, "sample", index)
        ranks = ((vocab_size + 1) ** generator.random(sample_len)).astype(np.int64)
        batch.tokens[row] = ranks.clip(max=vocab_size) - 1
        if mark_documents:
            batch.opens[row] = generator.random(sample_len) < _SYNTHETIC_DOCUMENTS / sample_len
    return batch
