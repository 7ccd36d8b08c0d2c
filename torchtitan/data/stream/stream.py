"""A streamed source: one endless sequence of tokens, and the job's position in it."""

import functools
from typing import Any

from torchtitan.config.schema import DataConfig
from torchtitan.data.chat.fitting import Tally
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.stream.assignment import AssignmentKey
from torchtitan.data.stream.chat_schedule import ChatSchedule
from torchtitan.data.stream.readers import BlockReport
from torchtitan.data.stream.schedule import Shuffle, StreamPosition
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


class Stream:
    def __init__(
        self,
        name: str,
        fingerprint: str,
        text: ShardedText,
        data: DataConfig,
        seed: int,
        saved: dict[str, Any] | None = None,
        chat: ChatEncoder | None = None,
    ) -> None:
        self.name, self.fingerprint, self.text, self.chat = name, fingerprint, text, chat
        self._limit = data.max_lost_fraction
        order = seed if data.shuffle else None
        readers = min(len(text.sizes), data.stream_readers or (READERS if data.shuffle else 1))
        position = StreamPosition.from_json(saved) if saved else None
        kind = functools.partial(ChatSchedule, max_lost_fraction=data.max_lost_fraction) if chat else TextSchedule
        self.schedule = kind(
            name, text.sizes, AssignmentKey(order, readers), Shuffle(order, data.shuffle_buffer), position
        )
        # After the tokens that were trained on, while the schedule is a step ahead. The caller moves it on.
        self.position = self.schedule.position
        self._text_bytes = self._lost_bytes = 0  # of the blocks that this launch has read

    def add(self, block: BlockReport) -> None:
        """Schedules a reader's next block. The text that the tokenizer has lost is logged whenever it doubles."""
        self.schedule.add(block)
        before = self._lost_bytes
        self._text_bytes += block.text_bytes
        self._lost_bytes += block.lost_bytes
        if self._lost_bytes.bit_length() > before.bit_length():
            said = describe_loss(self._lost_bytes, self._text_bytes, conversations=self.chat is not None)
            logger.warning(f"{self.name}, as far as this launch has read: {said}")

    @property
    def description(self) -> str:
        kind = "a stream of conversations" if self.chat else "a stream"
        return f"{self.name}: {kind} (shards: {len(self.text.sizes):,}, readers: {self.position.deal.readers:,})"

    @property
    def epochs(self) -> float:
        """By its tokens once they have been counted, and until then by its finished shards."""
        at = self.position
        if at.epoch_tokens:
            return at.epoch + min(1.0, (at.before + at.token) / at.epoch_tokens)
        hands = zip(at.readers, self.schedule.dealer.hands(0).shards, strict=False)
        return sum(len(hand) if cursor.epoch else cursor.turn for (cursor, _), hand in hands) / len(self.text.sizes)

    @property
    def skipped(self) -> int:
        return self.position.skipped + self.position.unanswered

    def check_losses(self, window: int) -> None:
        """Stops a stream that was found to lose too much. It is called before a step, so there is one to save."""
        at = self.schedule.position
        if at.refusal and at.judged[0] == window and Tally(*at.judged[2:]).lost_fraction > self._limit:
            raise InputError(at.refusal)

    def state(self) -> dict[str, Any]:
        return {"stream": self.position.to_json()}
