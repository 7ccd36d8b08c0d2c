"""Finds the checkpoint that a job starts from: its own newest good one, or else `initial_load_path`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torchtitan.checkpoint.folders import open_folder, reported_as
from torchtitan.checkpoint.loading import Opened, from_first_rank, open_ours, skimming
from torchtitan.checkpoint.native.manifest import Damaged
from torchtitan.checkpoint.native.store import Owner, Store
from torchtitan.checkpoint.open import open_any
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError, either
from torchtitan.runtime.launch import restart_count
from torchtitan.runtime.log import logger
from torchtitan.runtime.world import World


@dataclass
class Start:
    checkpoint: Opened
    step: int | None  # of the job's own folder; None for `initial_load_path`
    steps: tuple[int, ...] = ()  # all in that folder that are its own
    damaged: Mapping[int, str] = field(default_factory=dict)  # newer steps that were skipped, with their faults
    in_memory: bool = False  # it is a snapshot of this very run

    def excuses_token_files(self, config: Config) -> bool:
        """From matching the tokenizer: the checkpoint chose that, or the run began before they had to match."""
        resumes = self.step is not None or not config.checkpoint.initial_load_model_only
        return not config.model.tokenizer_path or (resumes and self.checkpoint.is_version_1)

    def fall_back(self, damage: Damaged, config: Config, world: World) -> None:
        """For damage that shows while its tensors load: it becomes the next good one. Raises if there is none."""
        if self.step is None or self.in_memory:
            raise damage
        _announce(self.step, damage)
        earlier = _choose(self.steps, {**self.damaged, self.step: damage.fault}, config, world)
        self.checkpoint, self.step, self.damaged = earlier.checkpoint, earlier.step, earlier.damaged


def store_of(config: Config) -> Store:
    return Store(open_folder(config.checkpoint.folder, under=config.job.dump_folder))


def prepare_store(store: Store) -> None:
    with reported_as(InputError, f"Cannot write to checkpoint.folder, {store.folder}"):
        store.prepare()


def find_start(config: Config, world: World) -> Start | None:
    """Moves no checkpoint, so that a job which is refused leaves the folder as it was."""
    settings = config.checkpoint
    if settings.enable and (start := _own_start(config, world)):
        return start
    if settings.initial_load_path:
        return Start(open_any(settings.initial_load_path, config, world, settings.initial_load_in_hf), None)
    if settings.enable and settings.load_only:
        logger.warning(f"checkpoint.load_only finds nothing in {store_of(config).folder}: the weights start afresh.")
    return None


def inspect_start(config: Config, world: World) -> Start | None:
    """As `find_start`, but it writes nothing and reads no tensor, so it is quick, and safe beside a running job."""
    settings, store = config.checkpoint, store_of(config)
    with reported_as(RunError, f"Cannot read checkpoint.folder, {store.folder}"):
        has_own = settings.enable and (settings.load_step >= 0 or bool(store.numbers()))
    with skimming():
        return find_start(replace(config, {"checkpoint.enable": has_own, "checkpoint.load_only": True}), world)


def set_aside_later(config: Config, start: Start | None, world: World) -> None:
    """Moves aside the damaged or later checkpoints that `start` skipped. Call it once nothing can refuse the job."""
    store = store_of(config)
    with world.raise_on_all_ranks(), reported_as(RunError, f"Could not tidy {store.folder}"):
        if (
            world.rank == 0
            and start
            and start.step is not None
            and not (config.checkpoint.load_only or start.in_memory)
        ):
            for step in start.damaged:
                store.set_aside(step, "damaged")
            if config.checkpoint.load_step >= 0:
                store.set_aside_after(start.step)


def own_steps(config: Config, world: World) -> tuple[int, ...]:
    """Those that this run may have saved."""
    if not config.checkpoint.enable or config.checkpoint.load_only:
        return ()
    owners = from_first_rank(world, _survey, store_of(config), False)
    return tuple(step for step, owner in owners.items() if owner == "ours")


def _survey(store: Store, load_only: bool) -> dict[int, Owner]:
    with reported_as(InputError, f"Cannot read checkpoint.folder, {store.folder}"):
        if not load_only:
            prepare_store(store)
        return store.owners()


def _own_start(config: Config, world: World) -> Start | None:
    settings, store = config.checkpoint, store_of(config)
    owners = from_first_rank(world, _survey, store, settings.load_only)
    steps = tuple(step for step, owner in owners.items() if owner == "ours")

    upstream = [step for step, owner in owners.items() if owner == "torchtitan"]
    if upstream and not steps and not settings.initial_load_path:
        raise InputError(
            f"{store[upstream[-1]]} is a checkpoint of PyTorch's torchtitan. To go on from it, give it as "
            "checkpoint.initial_load_path, with checkpoint.initial_load_model_only = false."
        )
    for step in sorted(owners.keys() - steps):
        logger.warning(f"{store[step]} is not a checkpoint of this job, and is not loaded.")
    return _choose(steps, {}, config, world) if steps or settings.load_step >= 0 else None


def _choose(steps: tuple[int, ...], damaged: Mapping[int, str], config: Config, world: World) -> Start:
    asked = config.checkpoint.load_step
    if asked < 0:
        return _newest_good(steps, steps, damaged, config, world)
    # A restart of a job that has rewound already goes on from its newest.
    if steps and world.broadcast(restart_count()) > 0:
        start = _newest_good(steps, steps, damaged, config, world)
        if start.checkpoint.state.settings.get("checkpoint.load_step") == asked:
            return start
    if asked not in steps:
        fix = f"Use {either(steps)}; or -1 for the newest" if steps else "It has none"
        raise InputError(f"checkpoint.load_step = {asked} is not in {store_of(config).folder}. {fix}.")
    return _newest_good((asked,), steps, damaged, config, world)


def _announce(step: int, damage: Damaged) -> None:
    logger.warning(f"The checkpoint of step {step} is damaged: {damage.fault}.")


def _newest_good(
    candidates: tuple[int, ...], steps: tuple[int, ...], known: Mapping[int, str], config: Config, world: World
) -> Start:
    """`known` are those that were found damaged before."""
    store, damaged, weights_only = store_of(config), dict(known), None
    for step in reversed(candidates):
        if step in damaged:
            continue
        try:
            opened = open_ours(store[step], world)
        except Damaged as damage:
            damaged[step] = damage.fault
            _announce(step, damage)
            continue
        budget, progress = config.training.total_tokens, opened.state.progress
        goes_on = progress.tokens < budget if budget and progress else step < config.training.steps
        needs_optimizer = goes_on and "optimizer" not in config.checkpoint.exclude_from_loading
        is_seed = opened.state.progress is None
        if is_seed and weights_only:  # going back to it would train everything again
            break
        if opened.has_optimizer or is_seed or not needs_optimizer:
            return Start(opened, step, steps, damaged)
        logger.warning(f"{store[step]} holds weights alone, so training cannot go on from it.")
        weights_only = weights_only or step
    if weights_only:
        raise InputError(
            f"{store[weights_only]} holds weights alone, and there is no whole checkpoint to resume. To go on with a "
            'fresh optimizer, set checkpoint.exclude_from_loading = ["optimizer"].'
        )
    fix = (
        "Choose another checkpoint.load_step" if config.checkpoint.load_step >= 0 else "Move them away to start afresh"
    )
    raise RunError(f"There is no good checkpoint to load: {'; '.join(damaged.values())}. {fix}.")
