"""All that a checkpoint holds besides tensors. It is JSON, so reading it runs no code."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from torchtitan.models.specs.decoder import HEAD

STATE = "state.json"
AUDITED_STEP = "audited_step"  # in the row of a job with audits: the last step that has passed one
NEXT_LR = "lr_scheduler.next_lr"  # among the settings of a foreign checkpoint, which records no schedule


@dataclass(frozen=True)
class Progress:
    """The schedule and every generator are functions of the seed and these counts."""

    step: int
    scheduled: int
    tokens: int
    guard: dict[str, Any] | None = None
    dataset: str | None = None  # the fingerprint of what `data` is a position in
    data: dict[str, Any] | None = None
    row: dict[str, Any] | None = None  # of `metrics.jsonl`, in case the job dies before it writes this step's
    excluded: Sequence[str] = ()  # what an earlier load of this run has left out
    ema_shares: float = 0.0  # the sum of the steps' shares in the weights' running average; 0 if there is none
    longest: int = 0  # of the sequences of the phases so far
    rewarmup: dict[str, Any] | None = None  # the fields of a `Rewarmup`; since version 4


@dataclass(frozen=True)
class Base:
    """The frozen weights that a checkpoint's adapters belong to."""

    digest: str  # of them in float32, without any buffers
    location: str  # where they were when it was saved: an absolute path, a URL, or a hub id with its commit
    is_initial: bool = False  # whether they are those of the run's `checkpoint.initial_load_path`


def base_folder_name(digest: str) -> str:
    """Names the folder beside a job's steps that holds its copy of a base, as `step-0`."""
    return f"base-{digest}"


def is_copy_of_base(location: str, digest: str) -> bool:
    return location.endswith(f"/{base_folder_name(digest)}/step-0")


@dataclass(frozen=True)
class Adapters:
    rank: int
    alpha: float
    weights: Sequence[str]  # the names of the adapted matrices
    base: Base | None  # None if the tensors include the base's, as in a snapshot of a job that saves nothing

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> "Adapters":
        return cls(**{**document, "base": document["base"] and Base(**document["base"])})


@dataclass(frozen=True)
class State:
    sizes: Mapping[str, Any]  # the fields of `ModelShape`; of a foreign checkpoint, those that show
    tokenizer: Mapping[str, str] = field(default_factory=dict)  # its files
    settings: Mapping[str, Any] = field(default_factory=dict)  # the run's configuration, by dotted key
    progress: Progress | None = None  # None: these are initial weights
    # What the model that this one came from says of its use; see `interop/hints.py`. Empty if it began here.
    hints: Mapping[str, Any] = field(default_factory=dict)
    platform: Mapping[str, str] = field(default_factory=dict)  # the hardware, kernels and versions; since version 3
    adapters: Adapters | None = None  # those of LoRA; since version 4

    @property
    def trained_length(self) -> int | None:
        return (self.progress and self.progress.longest) or self.settings.get("training.seq_len")

    @property
    def merged_sizes(self) -> Mapping[str, Any]:
        """The sizes once any adapters are merged. An adapted head is then no longer the embedding."""
        is_untied = self.adapters and HEAD in self.adapters.weights
        return {**self.sizes, "tie_embeddings": False} if is_untied else self.sizes

    @property
    def audited_step(self) -> int | None:
        return (self.progress.row or {}).get(AUDITED_STEP) if self.progress else None

    def files(self, inline: bool = False) -> dict[str, bytes]:
        """The tokenizer keeps its own files, so that the folder serves as a `model.tokenizer_path`.

        With `inline`, they stand in the JSON instead, and leave their names to an export's.
        """
        progress = self.progress and vars(self.progress)
        document = {**vars(self), "tokenizer": (dict if inline else list)(self.tokenizer), "progress": progress}
        document["adapters"] = self.adapters and asdict(self.adapters)
        texts = {**({} if inline else self.tokenizer), STATE: json.dumps(document, indent=1)}
        return {name: text.encode() for name, text in texts.items()}

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> "State":
        document = json.loads(files[STATE])
        tokenizer = document["tokenizer"]
        if isinstance(tokenizer, list):
            tokenizer = {name: files[name].decode() for name in tokenizer}
        return cls._from_document(document, tokenizer)

    @classmethod
    def without_tokenizer(cls, content: bytes) -> "State":
        """Reads a state from the content of `state.json`, without the tokenizer's files."""
        return cls._from_document(json.loads(content), {})

    @classmethod
    def _from_document(cls, document: Mapping[str, Any], tokenizer: Mapping[str, str]) -> "State":
        progress = Progress(**document["progress"]) if document["progress"] else None
        hints, platform = document.get("hints", {}), document.get("platform", {})
        adapters = Adapters.from_document(document["adapters"]) if document.get("adapters") else None
        return cls(document["sizes"], tokenizer, document["settings"], progress, hints, platform, adapters)
