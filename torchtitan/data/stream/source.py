"""A stream as a source of the mixture."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.schedule import MixturePosition, SampleSchedule, consecutive_runs
from torchtitan.data.source import ReadRequest, Source, SourceMetrics
from torchtitan.data.stream.loader import StreamRead, StreamRequest, StreamSkip
from torchtitan.data.stream.stream import Stream, stream_fingerprint
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder


class StreamSource(Source):
    """Text or conversations that are tokenised as they are read. `restore` makes the `Stream` that orders them."""

    text: ShardedText
    stream: Stream

    def __init__(
        self, name: str, index: int, text: ShardedText, chat: ChatEncoder | None, tokenizer: Tokenizer, data: DataConfig
    ) -> None:
        super().__init__(name, index, stream_fingerprint(text, tokenizer, chat))
        self.text, self._chat, self._settings = text, chat, data
        self.holds_conversations = chat is not None

    @property
    def description(self) -> str:
        return self.stream.description

    def read(self, request: ReadRequest) -> None:
        step, own = request.samples, request.own
        start, stop = request.before.taken[self.index], step.after.taken[self.index]
        if start == stop:
            return
        slots, reads = np.flatnonzero(step.sources == self.index), list[StreamRequest]()
        for samples in [*consecutive_runs(step.indices[slots]), range(stop, stop)]:
            reads += skips_for(request.schedule, self.index, range(start, samples.start), step.after.window)
            if samples:
                reads.append(StreamRead(slots[: len(samples)]))
            start, slots = samples.stop, slots[len(samples) :]
        request.stream_reads[self.index] = reads
        if self.holds_conversations:
            request.windows.pad(step.sources[own.start : own.stop] == self.index)

    def state(self, position: MixturePosition) -> dict[str, Any]:
        return self.stream.state()

    def restore(self, saved: Mapping[str, Any], seed: int, schedule: SampleSchedule, position: MixturePosition) -> None:
        start = saved.get("stream")
        self.stream = Stream(self.name, self.text, self._settings, seed, start, self._chat)

    def metrics(self, position: MixturePosition) -> SourceMetrics:
        at, epochs = self.stream.position, self.stream.epochs
        # This tally includes the whole of the present buffer, whose losses the position counts only as it passes them.
        judged = at.judged_tally
        return SourceMetrics(
            epochs=epochs,
            # How many samples conversations fill is known only once all have been packed and taken.
            size=0 if self.holds_conversations and epochs < 1 else at.epoch_tokens,
            empty_records=at.skipped,
            skipped_conversations=max(at.unanswered, judged.skipped),
            cut_conversations=max(at.cut, judged.cut),
            lost_tokens=max(at.lost, judged.lost),
        )


def skips_for(schedule: SampleSchedule, source: int, samples: range, window: int) -> list[StreamRequest]:
    """Returns the requests with which a stream passes over those samples."""
    runs = schedule.by_length(source, samples, window)
    return [StreamSkip(len(run), length) for run, length in runs]
