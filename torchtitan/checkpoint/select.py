"""The one rule by which a job chooses among its own checkpoints. It needs no torch, so launchers follow it too."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from torchtitan.checkpoint.format.manifest import Damaged, raise_damage, read_checked, read_manifest, wrong_sizes
from torchtitan.checkpoint.state import STATE, State
from torchtitan.checkpoint.store import Store, owner_of
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError, either
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder, open_folder


class NoGoodCheckpoint(RunError):
    """Every checkpoint that the job could resume from is damaged."""


class Described(Protocol):
    """What the rule needs to know of a checkpoint."""

    @property
    def state(self) -> State: ...

    @property
    def has_optimizer(self) -> bool: ...


T = TypeVar("T", bound=Described)


@dataclass(frozen=True)
class Selection(Generic[T]):
    step: int
    checkpoint: T
    damaged: Mapping[int, str]  # the newer steps that were skipped for damage, with their faults
    weights_only: Sequence[int]  # those that were skipped because training cannot go on from them


@dataclass(frozen=True)
class Summary:
    state: State  # without the tokenizer's files
    has_optimizer: bool


def store_of(config: Config) -> Store:
    return Store(open_folder(config.checkpoint.folder, under=config.job.dump_folder))


def read_summary(folder: Folder, list_files: bool = True) -> Summary:
    """Reads two small files, or raises `Damaged`. With `list_files`, it also checks the length of every file."""
    with reported_as(InputError, f"Cannot read {folder}"):
        if list_files and owner_of(folder) != "ours":
            raise Damaged(f"{folder} is not a finished checkpoint")
        manifest = read_manifest(folder)
        if list_files:
            raise_damage(fault for _, fault in wrong_sizes(folder, manifest.files))
        state = State.without_tokenizer(read_checked(folder, STATE, manifest.files[STATE]))
    return Summary(state, manifest.kind == "whole")


def select_checkpoint(
    config: Config,
    steps: Sequence[int],
    read: Callable[[int], T],
    restarted: bool,
    damaged: Mapping[int, str] | None = None,
) -> Selection[T] | None:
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


def _newest_good(
    config: Config, steps: Sequence[int], read: Callable[[int], T], known: Mapping[int, str]
) -> Selection[T]:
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
        budget, progress = config.training.total_tokens, checkpoint.state.progress
        goes_on = progress.tokens < budget if budget and progress else step < config.training.steps
        needs_optimizer = goes_on and "optimizer" not in config.checkpoint.exclude_from_loading
        is_seed = progress is None
        if is_seed and weights_only:  # going back to it would train everything again
            break
        if checkpoint.has_optimizer or is_seed or not needs_optimizer:
            return Selection(step, checkpoint, damaged, weights_only)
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
