"""Tells the user each source's tokens, the epochs that the job takes of it, and what is left out and why."""

from torchtitan.config.schema import Config
from torchtitan.data.chat.fitting import Tally
from torchtitan.data.chat.source import ConversationSource
from torchtitan.data.mixture import MixtureDataset
from torchtitan.data.stream.stream import Stream
from torchtitan.data.tokens.excluded import CorpusWithExclusions
from torchtitan.data.tokens.own_tokens import TokenFolder
from torchtitan.log import logger


class Accounts:
    def __init__(self, mixture: MixtureDataset, config: Config) -> None:
        self._blend, self._steps, self._share = mixture, config.training.steps, config.validation.split
        self._skips_steps = bool(config.data.skip_steps)
        self._logged = dict.fromkeys(mixture.streams, (0, 0))  # a stream's skipped records and lost tokens
        self._counted: set[int] = set()  # the streams whose size has been logged

    def metrics(self) -> dict[str, float]:
        """Skipped records and lost tokens are those so far in a stream, and otherwise those of each epoch."""
        figures: dict[str, float] = {}
        for index, source in enumerate(self._blend.sources):
            own: dict[str, float] = {"tokens": self._blend.position.tokens[index]}
            if (epochs := self._blend.epochs(index)) is not None:
                own |= {
                    "epochs": epochs,
                    "skipped_records": self._skipped(index),
                    "lost_tokens": self._lost(index),
                }
            if isinstance(source.samples, Stream) and source.samples.chat:
                own["cut_conversations"] = self._too_long(index)[1]
            figures |= {f"data/{source.name}/{name}": value for name, value in own.items()}
        return figures

    def note_sources(self) -> None:
        """Before the first step, once the position is restored."""
        mixture = self._blend
        end = mixture.schedule.after(mixture.position, max(mixture.position.step, self._steps))
        for index, source in enumerate(mixture.sources):
            if source.corpus:
                logger.info(
                    f"{source.name} has {source.corpus.size:,} tokens. By its last step, the job takes "
                    f"{mixture.epochs(index, end) or 0.0:.3g} epochs of it. {self._left_out(index, 'of each epoch')}"
                )
            elif isinstance(source.samples, Stream) and not self._epoch_tokens(index):
                logger.info(
                    f"{source.name} is a stream, of which the job takes {end.tokens[index]:,} tokens. Its size and "
                    "what is left out are counted as it is read."
                )
        self.note_streams()

    def note_streams(self) -> None:
        """After each step's samples. It logs a stream's size once that is known, and each count when it doubles."""
        mixture = self._blend
        for index, stream in mixture.streams.items():
            counts = self._skipped(index), self._lost(index)
            if index not in self._counted and (size := self._epoch_tokens(index)):
                self._counted.add(index)
                logger.info(
                    f"{stream.name} has {size:,} tokens. By its last step, the job takes about "
                    f"{self._stream_epochs(index):.3g} epochs of it. {self._left_out(index, 'so far')}"
                )
            elif any(now.bit_length() > old.bit_length() for now, old in zip(counts, self._logged[index], strict=True)):
                logger.warning(f"{stream.name}, after {stream.epochs:.3g} epochs. {self._left_out(index, 'so far')}")
            self._logged[index] = counts

    def _epoch_tokens(self, index: int) -> int:
        stream = self._blend.sources[index].samples
        # How many samples conversations fill is known only once all have been packed and taken.
        if not isinstance(stream, Stream) or (stream.chat and stream.epochs < 1):
            return 0
        return stream.position.epoch_tokens

    def _stream_epochs(self, index: int) -> float:
        """At the rate so far, which allows for padding and for what is left out."""
        mixture = self._blend
        end = mixture.schedule.after(mixture.position, max(mixture.position.step, self._steps))
        return mixture.streams[index].epochs * end.tokens[index] / max(1, mixture.position.tokens[index])

    def _empty_records(self, index: int) -> int:
        source = self._blend.sources[index]
        if isinstance(source.samples, Stream):
            return source.samples.position.skipped if isinstance(source.samples, Stream) else source.samples.skipped
        files = source.corpus.files if source.corpus else []
        return sum(file.manifest.skipped for file in files if isinstance(file, TokenFolder))

    def _too_long(self, index: int) -> tuple[int, int]:
        """The conversations that are skipped for want of an answer that fits, and those that lose their last turns."""
        samples = self._blend.sources[index].samples
        if isinstance(samples, Stream):
            at, judged = samples.position, _judged(samples)
            return max(at.unanswered, judged.skipped), max(at.cut, judged.cut)
        if isinstance(samples, ConversationSource):
            tally = samples.tally(self._blend.position.taken[index], self._blend.position.window)
            return tally.skipped, tally.cut
        return 0, 0

    def _skipped(self, index: int) -> int:
        return self._empty_records(index) + self._too_long(index)[0]

    def _lost(self, index: int) -> int:
        samples = self._blend.sources[index].samples
        return max(self._blend.lost_tokens(index), _judged(samples).lost if isinstance(samples, Stream) else 0)

    def _left_out(self, index: int, when: str) -> str:
        corpus, (unanswered, cut) = self._blend.sources[index].corpus, self._too_long(index)
        is_chat = index in self._blend.conversations
        counts = {
            "empty records": self._empty_records(index),
            "conversations with no answer that fits, or with an empty turn": unanswered,
            "conversations' last turns, which do not fit a sample": cut,
            "assistant's tokens in those" if is_chat else "tokens that fill no sample": self._lost(index),
        }
        if isinstance(corpus, CorpusWithExclusions):
            counts["tokens of held-out files"] = sum(map(len, corpus.excluded))
        parts = [f"{count:,} {what}" for what, count in counts.items() if count]
        if self._share:
            parts.append(f"the share of {self._share:g} that validation.split holds out")
        if self._skips_steps:
            parts.append("once, its samples in data.skip_steps")
        if corpus and corpus.has_loss_masks:
            parts.append("from the loss, the tokens that its masks mark")
        return f"Left out {when}: {'; '.join(parts) or 'nothing'}."


def _judged(stream: Stream) -> Tally:
    """It includes the whole of the present buffer, whose losses the position counts only as it passes them."""
    return Tally(*stream.position.judged[2:])
