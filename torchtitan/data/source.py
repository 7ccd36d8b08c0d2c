"""The interface between the mixture and every kind of source."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torchtitan.config.schema import Config
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.contents import Contents
from torchtitan.data.schedule import MixturePosition, SampleSchedule, StepSamples
from torchtitan.data.tokens.corpus import Corpus, SampleBatch
from torchtitan.data.tokens.token_file import Origin
from torchtitan.layout.timeline import StepPlan

if TYPE_CHECKING:
    from torchtitan.data.stream.loader import StreamRequest
    from torchtitan.data.stream.migrate import Version1Shards


@dataclass
class ReadRequest:
    """One step as one rank reads it. The sources fill in the last two fields."""

    schedule: SampleSchedule
    before: MixturePosition
    samples: StepSamples  # of the whole step
    own: range  # the slots that this rank trains on
    mark_documents: bool  # whether `SampleBatch.opens` is needed for plain text
    batch: SampleBatch  # a row for each of `own`
    stream_reads: dict[int, list["StreamRequest"]] = field(default_factory=dict)  # by the source's index


class SourceMetrics(NamedTuple):
    """A stream counts what it has left out so far. Any other source counts what its present epoch leaves out."""

    epochs: float | None = None  # completed, or None for an endless source
    size: int = 0  # the tokens of an epoch, or 0 while that is unknown
    empty_records: int = 0
    skipped_conversations: int = 0  # those with no answer that fits, or with an empty turn
    cut_conversations: int = 0  # those that lose their last turns
    lost_tokens: int = 0  # those that the loss would have counted

    @property
    def skipped_records(self) -> int:
        return self.empty_records + self.skipped_conversations


class DocumentSteps(NamedTuple):
    """Where a document's parts lie in the epoch, since a shuffle scatters them."""

    document: Origin
    samples: int
    steps: list[int]  # those that hold them, from the nearest checkpoint on; empty if they are too many


@dataclass
class InheritedData:
    """How the resumed checkpoint knows a source, where that differs from how the job has opened it."""

    fingerprint: str | None = None  # the one that the checkpoint holds
    earlier: Corpus | ShardedText | None = None  # the data that its position counts in, if the source now has other
    late_files: Sequence[str] = ()  # the source's last files, which the run did not begin with
    version_1: "Version1Shards | None" = None


class Source(ABC):
    """One entry of `data.sources`, as an endless sequence of samples.

    The mixture owns the position, and passes it in. A source finds its own counts there under its `index`.
    """

    corpus: Corpus | None = None  # its tokens, if they are in files or in the cache
    text: ShardedText | None = None  # its documents, if they are tokenised as they are read
    holds_conversations = False
    counts_in_tokens = False  # whether its position is a token's offset, which each length divides anew

    def __init__(self, name: str, index: int, fingerprint: str) -> None:
        self.name, self.index = name, index
        self.fingerprint = fingerprint  # differs if a saved position would name other samples
        self.seed_index = index  # its index when it joined the run, which decides its order of samples
        self.contents: Contents | None = None  # of its local files, once the job has looked at them
        self.inherited = InheritedData()
        self.packing_indexes: dict[str, Any] = {}  # of conversations; one rank builds them for all

    @property
    @abstractmethod
    def description(self) -> str: ...

    @property
    def data(self) -> Corpus | ShardedText | None:
        """What it reads from, or None if it makes its tokens up."""
        return self.corpus or self.text

    @property
    def known_fingerprint(self) -> str:
        """The fingerprint by which the checkpoint that the job resumes knows it."""
        return self.inherited.fingerprint or self.fingerprint

    def is_known_as(self, fingerprint: str) -> bool:
        """Whether that is its fingerprint in the resumed checkpoint, or in one that this job has saved since."""
        return fingerprint in (self.known_fingerprint, self.fingerprint)

    @property
    def is_masked(self) -> bool:
        """Whether the loss may leave out some of its tokens."""
        return self.holds_conversations or bool(self.corpus and self.corpus.has_loss_masks)

    @abstractmethod
    def read(self, request: ReadRequest) -> None:
        """Fills this source's rows of `request.batch`.

        A stream's tokens lie on other ranks, so it adds what it needs to `request.stream_reads`, and the mixture then
        fetches that for all streams at once.
        """

    @abstractmethod
    def state(self, position: MixturePosition) -> dict[str, Any]:
        """Returns what a checkpoint must hold besides the position's counts, as JSON values."""

    @abstractmethod
    def restore(self, saved: Mapping[str, Any], seed: int, schedule: SampleSchedule, position: MixturePosition) -> None:
        """Goes on from `position`. `saved` is its entry in the checkpoint, or is empty if it starts afresh."""

    @abstractmethod
    def metrics(self, position: MixturePosition) -> SourceMetrics:
        """Returns its figures at that position. A stream knows only those of the position that it has reached."""

    def awaits_late_files(self, position: MixturePosition) -> bool:
        """Whether the epoch at that position was begun without `inherited.late_files`."""
        return False

    def check_lengths(self, phases: Sequence[StepPlan]) -> None:  # noqa: B027 (most sources suit any length)
        """Raises `InputError` if it has no sample for one of the phases that read it."""

    def check_lost_tokens(self, config: Config, schedule: SampleSchedule, end: MixturePosition) -> None:  # noqa: B027
        """Raises `InputError` if a job that starts this source and stops at `end` would lose too many of its tokens.

        A stream cannot know that in advance, and checks itself as it is read.
        """

    def prepare(self, end: MixturePosition) -> None:  # noqa: B027
        """Does the slow work for all samples up to `end` now, so that no step waits for it."""

    def origins(self, sample: int, position: MixturePosition) -> list[Origin]:
        """Returns the documents in a sample of the step that ends at `position`. A stream's loader traces its own."""
        return []

    def steps_of_documents(
        self, sample: int, schedule: SampleSchedule, position: MixturePosition
    ) -> list[DocumentSteps]:
        """Returns where else that sample's documents are read, if its documents are cut into several samples."""
        return []


def epochs_from(first: int, by_epoch: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries that a checkpoint still needs, of a JSON object whose keys are the numbers of epochs."""
    return {epoch: value for epoch, value in by_epoch.items() if int(epoch) >= first}
