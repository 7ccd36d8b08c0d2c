"""`run.json`: a run's identity, its model's size, and the software and settings that made each part of its curve."""

import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from torchtitan import __version__
from torchtitan.errors import InputError
from torchtitan.text_files import read_small_text

FORMAT_VERSION = 1
_MAX_BYTES = 2**26
_PACKAGES = ("torch", "numpy", "datasets", "tiktoken", "tokenizers", "torchdata", "torchao", "triton")


class HeldOutSet(BaseModel, frozen=True):
    """Two losses compare if their sets are equal in all of this."""

    fingerprint: str
    tokens: int
    seq_len: int
    vocab_size: int
    document_masking: bool


class Launch(BaseModel):
    first_step: int
    versions: dict[str, str]
    held_out: dict[str, HeldOutSet] = {}
    previous_settings: dict[str, Any] = {}  # of the keys that this launch changed


class RunInfo(BaseModel):
    format_version: int = FORMAT_VERSION
    run_id: str
    versions: dict[str, str]
    parameters: int
    active_parameters: int
    flops_per_token: float
    launches: list[Launch]  # the first, and each resume that differed from the launch before it
    ancestors: dict[str, int] = {}  # the runs whose rows this one begins with, each with the last such step
    tensorboard: list[str] = []  # its folders of events

    def continuing(self, earlier: "RunInfo") -> "RunInfo":
        """This launch's information, joined to that of the steps before it."""
        (launch,) = self.launches
        launches = [each for each in earlier.launches if each.first_step < launch.first_step]
        if not launches or launch.previous_settings or not _alike(launch, launches[-1]):
            launches.append(launch)
        done = launch.first_step - 1
        ancestors = {run_id: min(step, done) for run_id, step in earlier.ancestors.items()}
        if earlier.run_id != self.run_id:
            return self.model_copy(update={"launches": launches, "ancestors": ancestors | {earlier.run_id: done}})
        folders = [*earlier.tensorboard, *self.tensorboard]
        return self.model_copy(update={"launches": launches, "ancestors": ancestors, "tensorboard": folders})


def _alike(first: Launch, second: Launch) -> bool:
    return first.versions == second.versions and first.held_out == second.held_out


def installed_versions() -> dict[str, str]:
    versions = {"torchtitan": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        if found := next(iter(importlib.metadata.distributions(name=name)), None):
            versions[name] = found.version
    return versions


def read_run_info(path: Path) -> RunInfo | None:
    """Returns None if there is no such file, or if no run wrote it."""
    try:
        document = json.loads(read_small_text(path, "the file", _MAX_BYTES))
        if not ("run_id" in document and document["format_version"] > FORMAT_VERSION):
            return RunInfo.model_validate(document)
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    raise InputError(f"A newer torchtitan wrote {path}. Use that version, or another job.dump_folder.")
