"""Tells the user each source's tokens, the epochs that the job takes of it, and what is left out and why."""

from collections.abc import Sequence

from torchtitan.config.schema import Config
from torchtitan.data.mixture import MixtureDataset
from torchtitan.data.source import Source, SourceMetrics
from torchtitan.errors import count_of
from torchtitan.log import logger


class DataReport:
    def __init__(self, mixture: MixtureDataset, config: Config) -> None:
        self._mixture, self._config = mixture, config
        self._logged = dict.fromkeys(mixture.streams, SourceMetrics())  # each stream's figures at the step before
        self._sized: set[int] = set()  # the streams whose size has been logged

    def metrics(self) -> dict[str, float]:
        """Returns each source's figures by their names in a row of metrics."""
        position, row = self._mixture.position, dict[str, float]()
        for source in self._mixture.sources:
            figures = source.metrics(position)
            own: dict[str, float] = {"tokens": position.tokens[source.index]}
            if figures.epochs is not None:
                own["epochs"] = figures.epochs
                own["skipped_records"] = figures.skipped_records
                own["lost_tokens"] = figures.lost_tokens
            if source.text and source.holds_conversations:
                own["cut_conversations"] = figures.cut_conversations
            if source.inherited.late_files:
                own["unread_files"] = len(self._unread_files(source))
            row |= {f"data/{source.name}/{name}": value for name, value in own.items()}
        return row

    def log_sources(self) -> None:
        """Logs what is known before the first step. Call it once the position is restored."""
        end = self._mixture.end_position()
        for source in self._mixture.sources:
            figures = source.metrics(self._mixture.position)
            if source.corpus:
                logger.info(
                    f"{source.name} has {figures.size:,} tokens. By its last step, the job takes "
                    f"{source.metrics(end).epochs:.3g} epochs of it. {self._left_out(source, figures, 'of each epoch')}"
                )
            elif source.text and not figures.size:
                logger.info(
                    f"{source.name} is a stream, of which the job takes {end.tokens[source.index]:,} tokens. Its size "
                    "and what is left out are counted as it is read."
                )
            if files := self._unread_files(source):
                logger.warning(
                    f"This run began without {count_of(len(files), 'file')} of {source.name}, such as {files[0]}. The "
                    "epoch under way keeps its order, and every later epoch has all files."
                )
        self.log_streams()

    def log_streams(self) -> None:
        """Logs a stream's size once that is known, and its losses whenever they double. Call it after each step."""
        position = self._mixture.position
        for index, before in self._logged.items():
            source = self._mixture.sources[index]
            self._logged[index] = now = source.metrics(position)
            if now.size and index not in self._sized:
                self._sized.add(index)
                # The rate so far allows for padding and for what is left out.
                epochs = (now.epochs or 0) * self._mixture.end_position().tokens[index] / max(1, position.tokens[index])
                logger.info(
                    f"{source.name} has {now.size:,} tokens. By its last step, the job takes about {epochs:.3g} epochs "
                    f"of it. {self._left_out(source, now, 'so far')}"
                )
            elif _doubled(before.skipped_records, now.skipped_records) or _doubled(before.lost_tokens, now.lost_tokens):
                logger.warning(f"{source.name}, after {now.epochs:.3g} epochs. {self._left_out(source, now, 'so far')}")

    def _unread_files(self, source: Source) -> Sequence[str]:
        late = source.inherited.late_files
        return late if late and source.awaits_late_files(self._mixture.position) else ()

    def _left_out(self, source: Source, figures: SourceMetrics, when: str) -> str:
        lost, parts = figures.lost_tokens, []
        if figures.empty_records:
            parts.append(count_of(figures.empty_records, "empty record"))
        if skipped := figures.skipped_conversations:
            parts.append(f"{count_of(skipped, 'conversation')} with no answer that fits, or with an empty turn")
        if cut := figures.cut_conversations:
            parts.append(f"the last turns of {count_of(cut, 'conversation')}, which do not fit a sample")
        if lost and source.holds_conversations:
            parts.append(count_of(lost, "assistant's token") + " in those")
        elif lost:
            parts.append(count_of(lost, "token that fills no sample", "tokens that fill no sample"))
        if source.corpus and source.corpus.excluded:
            parts.append(f"{count_of(sum(map(len, source.corpus.excluded)), 'token')} of held-out files")
        if unread := self._unread_files(source):
            parts.append(f"until the next epoch, {count_of(len(unread), 'file')} that the run did not begin with")
        if share := self._config.validation.split:
            parts.append(f"the share of {share:g} that validation.split holds out")
        if self._config.data.skip_steps:
            parts.append("once, its samples in data.skip_steps")
        if source.corpus and source.corpus.has_loss_masks:
            parts.append("from the loss, the tokens that its masks mark")
        return f"Left out {when}: {'; '.join(parts) or 'nothing'}."


def _doubled(before: int, now: int) -> bool:
    """Whether a count has passed a power of two."""
    return now.bit_length() > before.bit_length()
