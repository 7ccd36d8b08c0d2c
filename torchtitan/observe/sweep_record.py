"""A sweep's folder: `sweep.json` lists its trials, and each trial that has ended has a `result.json` in its folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from torchtitan.errors import InputError
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import exists, write_atomically
from torchtitan.storage.text import read_small_text

SWEEP_VERSION = 1  # of both files
SWEEP, RESULT, BEST, TRIALS = "sweep.json", "result.json", "best.toml", "trials"
SEED = "debug.seed"
_MAX_BYTES = 2**28

Stored = TypeVar("Stored", bound=BaseModel)


class TrialInfo(BaseModel, frozen=True):
    """What is known of a trial before it runs."""

    index: int
    name: str  # of its folder in `trials/`
    settings: dict[str, Any]  # the swept keys, with no secret
    parameters: int  # all of them, as in `run.json`
    active_parameters: int  # without the experts that a token does not go to
    embedding_parameters: int  # of the input embedding
    head_parameters: int  # of the output matrix, or 0 if it is tied to the embedding
    steps: int
    tokens: int
    flops: float


class TrialResult(BaseModel, frozen=True):
    format_version: int = SWEEP_VERSION
    loss: float | None  # None if the trial diverged
    loss_kind: Literal["held_out", "training"]
    bits_per_byte: float | None = None
    held_out: str | None = None  # a digest of the held-out sets' tokens, sequence length and masking
    step: int  # its last


class SweepInfo(BaseModel, frozen=True):
    format_version: int = SWEEP_VERSION
    checked: str  # a digest of the input with which every trial has passed its checks
    trials: list[TrialInfo]


@dataclass(frozen=True)
class Trial:
    info: TrialInfo
    folder: Path
    result: TrialResult | None  # None until it has ended

    @property
    def loss(self) -> float | None:
        return self.result.loss if self.result else None

    @property
    def diverged(self) -> bool:
        return self.result is not None and self.result.loss is None

    @property
    def status(self) -> Literal["finished", "diverged", "unfinished"]:
        return "unfinished" if self.result is None else "diverged" if self.diverged else "finished"


def is_sweep(folder: Path) -> bool:
    return (folder / SWEEP).is_file()


def read_sweep(folder: Path) -> list[Trial]:
    """Returns the trials that `torchtitan sweep` last checked for this folder, and none with earlier settings."""
    if (info := read_sweep_info(folder)) is None:
        raise InputError(f"{folder} has no {SWEEP}. Name the job.dump_folder of a sweep.")
    return [read_trial(folder, each) for each in info.trials]


def read_sweep_info(folder: Path) -> SweepInfo | None:
    return _read(folder / SWEEP, SweepInfo, "Move it away, and run `torchtitan sweep` again.")


def read_trial(sweep_folder: Path, info: TrialInfo) -> Trial:
    folder = sweep_folder / TRIALS / info.name
    return Trial(info, folder, _read(folder / RESULT, TrialResult, "Move it away, and the trial runs again."))


def write_stored(path: Path, content: BaseModel) -> None:
    write_atomically(path, f"{content.model_dump_json(indent=1)}\n".encode(), concurrent=True, durable=True)


def _read(path: Path, kind: type[Stored], advice: str) -> Stored | None:
    with reported_as(InputError, f"Cannot read {path}", catching=OSError):
        if not exists(str(path)):
            return None
    text = read_small_text(path, "the file", _MAX_BYTES)
    try:
        document = json.loads(text)
        if document["format_version"] <= SWEEP_VERSION:
            return kind.model_validate(document)
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or no sweep wrote it. {advice}") from None
    raise InputError(f"A newer torchtitan wrote {path}. Use that version, or another job.dump_folder.")
