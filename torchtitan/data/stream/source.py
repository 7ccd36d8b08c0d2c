"""A source that is tokenised as it is read: one endless sequence of tokens, and the job's position in it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.schedule import MixturePosition, SampleSchedule, consecutive_runs
from torchtitan.data.source import ReadRequest, Source, SourceMetrics, epochs_from
from torchtitan.data.stream.assignment import AssignmentKey, ShardAssigner
from torchtitan.data.stream.chat_schedule import ChatSchedule
from torchtitan.data.stream.consumed import ConsumedRecords
from torchtitan.data.stream.loader import StreamRead, StreamRequest, StreamSkip
from torchtitan.data.stream.readers import BlockReport
from torchtitan.data.stream.schedule import Shuffle, StreamPosition, StreamSchedule
from torchtitan.data.stream.text_schedule import TextSchedule
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.storage.files import digest_of
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.lost_text import describe_loss

READERS = 64  # one for each node of 512 GPUs, and as many as one process keeps open


def stream_fingerprint(text: ShardedText, tokenizer: Tokenizer, chat: ChatEncoder | None = None) -> str:
    template = [chat.position_fingerprint] if chat else []
    return digest_of("stream", text.identity, tokenizer.text_fingerprint, *template)


class StreamSource(Source):
    """One stream's schedule and position, which are the same on every rank. `StreamLoader` runs its readers."""

    text: ShardedText
    schedule: StreamSchedule
    position: StreamPosition  # after the tokens that were trained on. The mixture moves it, and the schedule runs ahead

    def __init__(
        self, name: str, index: int, text: ShardedText, chat: ChatEncoder | None, tokenizer: Tokenizer, data: DataConfig
    ) -> None:
        super().__init__(name, index, stream_fingerprint(text, tokenizer, chat))
        self.text, self.chat, self._settings = text, chat, data
        self.holds_conversations = chat is not None

    @property
    def description(self) -> str:
        kind = "a stream of conversations" if self.chat else "a stream"
        readers = self.position.assignment_key.readers
        said = f", {self.text.fim.rearrangement.settings.description}" if self.text.fim else ""
        return f"{self.name}: {kind} (shards: {len(self.text.sizes):,}, readers: {readers:,}){said}"

    @property
    def epochs(self) -> float:
        """The epochs completed, measured in tokens once those have been counted, and until then in finished shards."""
        at, assigner = self.position, self.schedule.assigner
        if at.epoch_tokens:
            return at.epoch + min(1.0, (at.before + at.token) / at.epoch_tokens)
        finished = len(assigner.finished(at.epoch))
        for (cursor, _), shards in zip(at.readers, assigner.assignment(at.epoch).shards, strict=False):
            finished += len(shards) if cursor.epoch > at.epoch else cursor.shards_done
        return at.epoch + finished / len(self.text.sizes)

    def read(self, request: ReadRequest) -> None:
        step, own = request.samples, request.own
        start, stop = request.before.next_sample[self.index], step.after.next_sample[self.index]
        if start == stop:
            return
        slots, reads = np.flatnonzero(step.sources == self.index), list[StreamRequest]()
        for samples in [*consecutive_runs(step.indices[slots]), range(stop, stop)]:
            reads += skips_for(request.schedule, self.index, range(start, samples.start), step.after.sample_len)
            if samples:
                reads.append(StreamRead(slots[: len(samples)]))
            start, slots = samples.stop, slots[len(samples) :]
        request.stream_reads[self.index] = reads
        if self.holds_conversations:
            request.batch.pad(step.sources[own.start : own.stop] == self.index)

    def add(self, block: BlockReport) -> None:
        """Schedules a reader's next block. The text that the tokenizer has lost is logged whenever it doubles."""
        self.schedule.add(block)
        before = self._lost_bytes
        self._text_bytes += block.text_bytes
        self._lost_bytes += block.lost_bytes
        if self._lost_bytes.bit_length() > before.bit_length():
            said = describe_loss(self._lost_bytes, self._text_bytes, conversations=self.chat is not None)
            logger.warning(f"{self.name}, as far as this launch has read: {said}")

    def check_refusal(self, sample_len: int) -> None:
        """Stops a stream that was found to lose too much. It is called before a step, so there is one to save."""
        at = self.schedule.position
        if (
            at.refusal
            and at.judged[0] == sample_len
            and at.judged_tally.lost_fraction > self._settings.max_lost_fraction
        ):
            raise InputError(at.refusal)

    def state(self, position: MixturePosition) -> dict[str, Any]:
        saved = self.position.to_json()
        for name, by_epoch in (("consumed", self._consumed_json), ("omitted", self._omitted_json)):
            if still_needed := epochs_from(saved["epoch"], by_epoch):
                saved[name] = still_needed
        return {"stream": saved}

    def awaits_late_files(self, position: MixturePosition) -> bool:
        return bool(self.position.assignment_key.shards)

    def restore(self, saved: Mapping[str, Any], seed: int, schedule: SampleSchedule, position: MixturePosition) -> None:
        self.start_from(saved.get("stream", {}), seed)

    def start_from(self, saved: Mapping[str, Any], seed: int) -> None:
        """Goes on from a `StreamPosition` as JSON values, or from the beginning if `saved` is empty."""
        name, text, data = self.name, self.text, self._settings
        order = seed if data.shuffle else None
        readers = min(len(text.sizes), data.stream_readers or (READERS if data.shuffle else 1))
        key, shuffle = AssignmentKey(order, readers), Shuffle(order, data.shuffle_buffer)
        saved = dict(saved)
        self._consumed_json: dict[str, Any] = saved.pop("consumed", {})
        self._omitted_json: dict[str, Any] = saved.pop("omitted", {})  # by epoch, each shard with its records
        self.omitted = {
            (int(epoch), shard): set(records)
            for epoch, shards in self._omitted_json.items()
            for shard, records in shards
        }
        if saved.get("token") or saved.get("before"):
            start = StreamPosition.from_json(saved)
        else:  # nothing of its epoch has been taken, so the present settings apply at once
            counts = {name: saved[name] for name in ("epoch", "skipped", "cut", "unanswered", "lost") if name in saved}
            start = StreamPosition(key, shuffle, **counts)
        consumed = {int(epoch): ConsumedRecords.from_json(each) for epoch, each in self._consumed_json.items()}
        assigner = ShardAssigner(text.sizes, key, {start.epoch: start.assignment_key}, consumed)
        if self.chat:
            self.schedule = ChatSchedule(name, assigner, shuffle, start, data.max_lost_fraction)
        else:
            self.schedule = TextSchedule(name, assigner, shuffle, start)
        self.position = start
        self._text_bytes = self._lost_bytes = 0  # of the blocks that this launch has read

    def metrics(self, position: MixturePosition) -> SourceMetrics:
        at, epochs = self.position, self.epochs
        # This tally includes the whole of the present buffer, whose losses the position counts only as it reaches them.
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


def skips_for(schedule: SampleSchedule, source: int, samples: range, sample_len: int) -> list[StreamRequest]:
    """Returns the requests with which a stream skips those samples."""
    runs = schedule.by_length(source, samples, sample_len)
    return [StreamSkip(len(run), length) for run, length in runs]
