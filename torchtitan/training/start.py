"""Finds the checkpoint that a job starts from: its own newest good one, or else `initial_load_path`."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torchtitan.checkpoint.claim import LOCK, RECORD, ClaimCheck, claimed, held
from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.open import OpenedCheckpoint, from_first_rank, open_native, open_stored, skipping_checksums
from torchtitan.checkpoint.select import select_checkpoint, store_of
from torchtitan.checkpoint.store import CheckpointStore, Owner
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError
from torchtitan.log import logger
from torchtitan.observe.dump_folder import DumpFolder
from torchtitan.progress import advance
from torchtitan.runtime.attempt_record import restart_count
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import LocalFolder

_VISIBLE_AFTER_SECONDS = 65  # NFS may remember for a minute that a file did not exist


@dataclass
class StartingPoint:
    """The checkpoint or snapshot that a job starts from."""

    checkpoint: OpenedCheckpoint
    step: int | None  # its step in the job's own folder, or None for `initial_load_path`
    steps: tuple[int, ...] = ()  # the steps of all the job's own checkpoints
    damaged: Mapping[int, str] = field(default_factory=dict)  # newer steps that were skipped, with their faults
    in_memory: bool = False  # whether it is a snapshot of this very run

    def allows_other_tokens(self, config: Config) -> bool:
        """Whether token files from another tokenizer get a warning, not an error, as when the run began."""
        resumes = self.step is not None or not config.checkpoint.initial_load_model_only
        check = self.checkpoint.token_check
        was_checked = check == "always" or (check == "if a tokenizer is named" and config.model.tokenizer_path)
        return resumes and not was_checked

    def fall_back(self, damage: Damaged, config: Config, world: World) -> None:
        """Switches to the next good checkpoint after damage has shown in loading. Raises if there is none."""
        if self.step is None or self.in_memory:
            raise damage
        _announce(self.step, damage)
        earlier = _choose(self.steps, {**self.damaged, self.step: damage.fault}, config, world)
        assert earlier
        self.checkpoint, self.step, self.damaged = earlier.checkpoint, earlier.step, earlier.damaged


def claim_record(dump: DumpFolder) -> contextlib.AbstractContextManager[None]:
    """Keeps a second job out of the dump folder. Only rank 0 calls it."""
    return dump.claimed(held(LocalFolder(str(dump.path)), RECORD, is_unchanged=lambda: not dump.has_begun))


@contextlib.contextmanager
def claim_checkpoints(config: Config, world: World) -> Iterator[ClaimCheck | None]:
    """Keeps a second job out of the folder, if this one writes there. Rank 0 gets the check that it still holds it."""
    if not (config.checkpoint.saves or config.checkpoint.create_seed_checkpoint):
        yield None
        return
    with contextlib.ExitStack() as stack:
        with world.raise_on_all_ranks():
            folder = store_of(config).folder
            check = stack.enter_context(claimed(folder)) if world.rank == 0 else None
        with world.raise_on_all_ranks():
            is_first_of_other_node = world.rank > 0 and world.place.local_rank == 0
            if is_first_of_other_node and isinstance(folder, LocalFolder) and config.checkpoint.saves:
                _check_shared(folder, world.rank)
        yield check


def _check_shared(folder: LocalFolder, rank: int) -> None:
    deadline = time.monotonic() + _VISIBLE_AFTER_SECONDS
    with reported_as(InputError, f"Cannot read checkpoint.folder, {folder}"):
        while not (folder.path / LOCK).exists():
            if time.monotonic() > deadline:
                raise InputError(
                    f"Rank {rank} does not see the {folder} that rank 0 sees, so the job could not save its weights. "
                    "Set checkpoint.folder to a URL or to a folder that all nodes share, or checkpoint.enable = false "
                    "to save nothing."
                )
            time.sleep(1)
            advance()


def destination(config: Config, world: World) -> CheckpointStore:
    """Returns the store that this launch saves in: that of the resumable checkpoints, or a new one beside it."""
    store = store_of(config)
    return store if config.checkpoint.enable else from_first_rank(world, _new_last_store, store)


def _new_last_store(store: CheckpointStore) -> CheckpointStore:
    with reported_as(InputError, f"Cannot read checkpoint.folder, {store.folder}"):
        return store.new_last_store()


def find_start(config: Config, world: World) -> StartingPoint | None:
    """Finds what the job starts from. It writes nothing, so a job that is refused leaves the folder as it was."""
    settings = config.checkpoint
    if settings.enable and (start := _own_start(config, world)):
        return start
    if settings.initial_load_path:
        # Not a run's folder, whose newest checkpoint could be another one after a restart.
        return StartingPoint(
            open_stored(settings.initial_load_path, config, world, settings.initial_load_in_hf, exact=True), None
        )
    if settings.enable and settings.load_only:
        logger.warning(f"checkpoint.load_only finds nothing in {store_of(config).folder}: the weights start afresh.")
    return None


def inspect_start(config: Config, world: World) -> StartingPoint | None:
    """Finds what the job would start from, quickly, for a caller that reads no tensor."""
    settings, store = config.checkpoint, store_of(config)
    with reported_as(RunError, f"Cannot read checkpoint.folder, {store.folder}"):
        has_own = settings.enable and (settings.load_step >= 0 or bool(store.numbers()))
    with skipping_checksums():
        return find_start(replace(config, {"checkpoint.enable": has_own, "checkpoint.load_only": True}), world)


def set_aside_later(config: Config, start: StartingPoint | None, world: World) -> None:
    """Moves aside the damaged or later checkpoints that `start` skipped, and clears away what killed saves have left.

    Call it once nothing can refuse the job.
    """
    store = store_of(config)
    with world.raise_on_all_ranks(), reported_as(RunError, f"Could not tidy {store.folder}"):
        if world.rank > 0 or not config.checkpoint.saves:
            return
        store.clear_scratch()
        if start and start.step is not None and not start.in_memory:
            for step in start.damaged:
                store.set_aside(step, "damaged")
            if config.checkpoint.load_step >= 0:
                store.set_aside_after(start.step)


def own_steps(config: Config, world: World) -> tuple[int, ...]:
    """Returns the steps in the checkpoint folder that this run may have saved."""
    if not config.checkpoint.enable or config.checkpoint.load_only:
        return ()
    owners = from_first_rank(world, _survey, store_of(config))
    return tuple(step for step, owner in owners.items() if owner == "ours")


def _survey(store: CheckpointStore) -> dict[int, Owner]:
    """Says which program saved each step. Saves that were never finished are left out."""
    with reported_as(InputError, f"Cannot read checkpoint.folder, {store.folder}"):
        owners = store.owners()
        return {step: owner for step, owner in owners.items() if owner != "other" or not store[step].is_scratch()}


def _own_start(config: Config, world: World) -> StartingPoint | None:
    settings, store = config.checkpoint, store_of(config)
    owners = from_first_rank(world, _survey, store)
    steps = tuple(step for step, owner in owners.items() if owner == "ours")

    upstream = [step for step, owner in owners.items() if owner == "torchtitan"]
    if upstream and not steps and not settings.initial_load_path:
        raise InputError(
            f"{store[upstream[-1]]} is a checkpoint of PyTorch's torchtitan. To go on from it, give it as "
            "checkpoint.initial_load_path, with checkpoint.initial_load_model_only = false."
        )
    for step in sorted(owners.keys() - steps):
        logger.warning(f"{store[step]} is not a checkpoint of this job, and is not loaded.")
    return _choose(steps, {}, config, world)


def _choose(steps: tuple[int, ...], damaged: Mapping[int, str], config: Config, world: World) -> StartingPoint | None:
    store = store_of(config)

    def read(step: int) -> OpenedCheckpoint:
        try:
            return open_native(store[step], world)
        except Damaged as damage:
            _announce(step, damage)
            raise

    selected = select_checkpoint(config, steps, read, world.broadcast(restart_count()) > 0, damaged)
    if selected is None:
        return None
    for step in selected.weights_only:
        logger.warning(f"{store[step]} holds weights alone, so training cannot go on from it.")
    return StartingPoint(selected.checkpoint, selected.step, steps, selected.damaged)


def _announce(step: int, damage: Damaged) -> None:
    logger.warning(f"The checkpoint of step {step} is damaged: {damage.fault}.")
