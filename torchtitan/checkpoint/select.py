"""Chooses among checkpoints: the one that a job resumes from, and the one that a run's folder stands for.

It needs no torch, so a launcher expects the very checkpoint that its ranks then load.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, Protocol, TypeVar

import tomli

from torchtitan.checkpoint.format.manifest import Damaged, raise_damage, read_checked, read_manifest, wrong_sizes
from torchtitan.checkpoint.migrate import migrate_state
from torchtitan.checkpoint.state import STATE, State
from torchtitan.checkpoint.store import CheckpointStore, owner_of
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError, either
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, LocalFolder, open_folder

_CONFIG = "config.toml"


class NoGoodCheckpoint(RunError):
    """Every checkpoint that the job could resume from is damaged."""


class SelectableCheckpoint(Protocol):
    """`select_checkpoint` needs no more of a checkpoint than this."""

    @property
    def state(self) -> State: ...

    @property
    def has_optimizer(self) -> bool: ...


T = TypeVar("T", bound=SelectableCheckpoint)


@dataclass(frozen=True)
class SelectedCheckpoint(Generic[T]):
    step: int
    checkpoint: T
    damaged: Mapping[int, str]  # the newer steps that were skipped for damage, with their faults
    weights_only: Sequence[int]  # those that were skipped because training cannot go on from them


@dataclass(frozen=True)
class CheckpointSummary:
    state: State  # without the tokenizer's files
    has_optimizer: bool


def store_of(config: Config) -> CheckpointStore:
    return CheckpointStore(open_folder(config.checkpoint.folder, under=config.job.dump_folder))


def read_summary(folder: Folder, list_files: bool = True) -> CheckpointSummary:
    """Reads two small files, or raises `Damaged`. With `list_files`, it also checks the length of every file."""
    with reported_as(InputError, f"Cannot read {folder}"):
        if list_files and owner_of(folder) != "ours":
            raise Damaged(f"{folder} is not a finished checkpoint")
        manifest = read_manifest(folder)
        if list_files:
            raise_damage(fault for _, fault in wrong_sizes(folder, manifest.files))
        state = State.without_tokenizer(read_checked(folder, STATE, manifest.files[STATE]))
    return CheckpointSummary(migrate_state(state), manifest.kind == "whole")


def select_checkpoint(
    config: Config,
    steps: Sequence[int],
    read: Callable[[int], T],
    restarted: bool,
    damaged: Mapping[int, str] | None = None,
) -> SelectedCheckpoint[T] | None:
    """Chooses `checkpoint.load_step`, or else the newest good one of `steps` from which the job can go on.

    `steps` are in order, `read` opens one or raises `Damaged`, and `damaged` are known to be so already. `restarted`
    says that a launcher has started the job again. Returns None if the job has no checkpoint.
    """
    asked = config.checkpoint.load_step
    if asked < 0:
        return _newest_good(config, steps, read, damaged or {}) if steps else None
    # A restart of a job that has rewound already goes on from its newest.
    if steps and restarted:
        newest = _newest_good(config, steps, read, damaged or {})
        if newest.checkpoint.state.settings.get("checkpoint.load_step") == asked:
            return newest
    if asked not in steps:
        fix = f"Use {either(steps)}; or -1 for the newest" if steps else "It has none"
        raise InputError(f"checkpoint.load_step = {asked} is not in {store_of(config).folder}. {fix}.")
    return _newest_good(config, [asked], read, damaged or {})


def _goes_on(config: Config, step: int, state: State) -> bool:
    """Whether the job has steps left after that checkpoint."""
    training = config.training
    if training.total_tokens and state.progress:
        return state.progress.tokens < training.total_tokens
    if ratio := training.tokens_per_parameter:  # the model is not known yet, but the saved run has counted it
        ran_ratio = state.settings.get("training.tokens_per_parameter") or 0
        return ratio > ran_ratio or step * ran_ratio < ratio * state.settings["training.steps"]
    return step < training.steps


def _newest_good(
    config: Config, steps: Sequence[int], read: Callable[[int], T], known: Mapping[int, str]
) -> SelectedCheckpoint[T]:
    damaged = dict(known)
    weights_only: list[int] = []
    for step in reversed(steps):
        if step in damaged:
            continue
        try:
            checkpoint = read(step)
        except Damaged as damage:
            damaged[step] = damage.fault
            continue
        progress, goes_on = checkpoint.state.progress, _goes_on(config, step, checkpoint.state)
        needs_optimizer = goes_on and "optimizer" not in config.checkpoint.exclude_from_loading
        is_seed = progress is None
        if is_seed and weights_only:  # going back to it would train everything again
            break
        if checkpoint.has_optimizer or is_seed or not needs_optimizer:
            return SelectedCheckpoint(step, checkpoint, damaged, weights_only)
        weights_only.append(step)
    if weights_only:
        raise InputError(
            f"{store_of(config)[weights_only[0]]} holds weights alone, and there is no whole checkpoint to resume. To "
            'go on with a fresh optimizer, set checkpoint.exclude_from_loading = ["optimizer"].'
        )
    fix = (
        "Choose another checkpoint.load_step" if config.checkpoint.load_step >= 0 else "Move them away to start afresh"
    )
    raise NoGoodCheckpoint(f"There is no good checkpoint to load: {'; '.join(damaged.values())}. {fix}.")


class RunCheckpoints(NamedTuple):
    """Lists the checkpoints of a run, the oldest first."""

    steps: list[Folder]
    last_saves: list[Folder]

    @property
    def all(self) -> list[Folder]:
        return self.steps + self.last_saves


def newest_under(folder: Folder) -> Folder | None:
    """Chooses for a command that is given a run's folder: the highest step or last save, whichever is later.

    Several runs may share a checkpoint folder, so a dump folder prefers what its own jobs have saved.
    """
    found = checkpoints_under(folder)
    own = next((each for each in reversed(found.last_saves) if _may_be_of_run(each, folder)), None)
    candidates = [*([own] if own else found.last_saves[-1:]), *found.steps[-1:]]
    candidates = [each for each in candidates if _may_be_of_run(each, folder)] or candidates
    if len(candidates) < 2:
        return next(iter(candidates), None)
    return max(candidates, key=lambda each: read_manifest(each).saved_at)


def checkpoints_under(folder: Folder) -> RunCheckpoints:
    """`folder` is a dump folder or a checkpoint folder."""
    for store in (CheckpointStore(folder), *_recorded_store(folder), CheckpointStore(folder / "checkpoint")):
        last_saves = [each for last in store.last_stores() for each in _finished(last)]
        if not str(store.folder).startswith(str(folder)):  # other runs may have used it too
            last_saves = [each for each in last_saves if _may_be_of_run(each, folder)]
        if (found := RunCheckpoints(_finished(store), last_saves)).all:
            return found
    return RunCheckpoints([], [])


def _finished(store: CheckpointStore) -> list[Folder]:
    return [store[step] for step, owner in store.owners().items() if owner != "other"]


def _recorded(dump: Folder, section: str, key: str) -> str | None:
    """Reads a setting of the run, if `dump` is its dump folder."""
    if isinstance(dump, LocalFolder) and _CONFIG in dump.names():
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a file of the user's own
            return str(tomli.loads(dump.read(_CONFIG).decode())[section][key])
    return None


def _recorded_store(dump: Folder) -> list[CheckpointStore]:
    location = _recorded(dump, "checkpoint", "folder")
    return [CheckpointStore(open_folder(location, under=dump.location))] if location else []


def _may_be_of_run(checkpoint: Folder, dump: Folder) -> bool:
    recorded = _recorded(dump, "job", "dump_folder")
    if recorded is None or owner_of(checkpoint) != "ours":
        return True
    try:
        settings = read_summary(checkpoint, list_files=False).state.settings
    except Damaged:  # opening it will name the damage
        return True
    return Path(settings.get("job.dump_folder", recorded)).resolve() == Path(recorded).resolve()


def run_id_of(state: State) -> str | None:
    return (state.progress.row or {}).get("run_id") if state.progress else None


def step_of_last_save(config: Config, run_id: str | None) -> int:
    """Returns the step that this run has saved with `checkpoint.enable` unset, or 0 if no such save can be read."""
    if config.checkpoint.enable:
        return 0
    with contextlib.suppress(Damaged, OSError):
        for store in store_of(config).last_stores()[-1:]:
            for step in store.numbers():
                if run_id_of(read_summary(store[step], list_files=False).state) == run_id:
                    return step
    return 0
