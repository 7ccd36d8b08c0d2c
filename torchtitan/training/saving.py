"""Decides when a job saves, and gathers what a save or a snapshot holds."""

import contextlib
import copy
import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from torchtitan.checkpoint.adapters import WithBase
from torchtitan.checkpoint.buffers import SavedBuffers
from torchtitan.checkpoint.claim import ClaimCheck
from torchtitan.checkpoint.digest import shard_digests, weights_digest
from torchtitan.checkpoint.interop.conversion import plan_export
from torchtitan.checkpoint.interop.export import Export
from torchtitan.checkpoint.interop.hints import Hints, hints_for, with_ends_of_turns
from torchtitan.checkpoint.open import OpenedCheckpoint, from_first_rank, merged
from torchtitan.checkpoint.room import check_room
from torchtitan.checkpoint.saver import Committer, Saver, SaveRequest
from torchtitan.checkpoint.state import Progress, State
from torchtitan.checkpoint.store import CheckpointStore
from torchtitan.checkpoint.tensors import EMA, TensorShard, TensorShards, TensorSource, moment_name
from torchtitan.errors import RunError
from torchtitan.log import logger
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.decoder import HEAD
from torchtitan.observe.metrics.row import StepReport
from torchtitan.runtime.shards import is_first_replica
from torchtitan.storage.errors import reported_as
from torchtitan.training.adapter_base import keep_base
from torchtitan.training.job import Job
from torchtitan.training.rounding import platform_of
from torchtitan.training.start import StartingPoint, destination

_UNSAVED = "unsaved_seconds"  # in a snapshot's row


def weight_shards(job: Job, names: Iterable[str]) -> dict[str, TensorShard]:
    return {name: TensorShard.of(job.model.weights[name]) for name in names}


def optimizer_shards(job: Job, names: Iterable[str]) -> dict[str, TensorShard]:
    return state_shards(job, weight_shards(job, names))


def state_shards(job: Job, weights: TensorShards, once: bool = False) -> dict[str, TensorShard]:
    """Returns the optimizer's state of those weights. With `once`, only a weight's first shard has its counters."""
    shards: dict[str, TensorShard] = {}
    for name, weight in weights.items():
        spec, state = job.optimizer.specs[name], job.optimizer.state[name]
        shards |= {moment_name(name, slot): weight._replace(values=state[slot]) for slot in spec.slots}
        if not once or weight.is_first:
            shards |= {moment_name(name, counter): TensorShard.of(state[counter]) for counter in spec.counters}
    return shards


def average_shards(job: Job, weights: TensorShards) -> dict[str, TensorShard]:
    values = job.step.ema.values if job.step.ema else {}
    return {EMA + name: weight._replace(values=values[name]) for name, weight in weights.items() if name in values}


def _own_names(job: Job, with_base: bool = False) -> list[str]:
    """Names the weights that this rank saves. Those of a job with adapters are the adapters, unless `with_base`."""
    weights, adapters = job.model.weights, job.recipe.description.adapters
    names = weights if with_base or not adapters else [name for name in weights if name in adapters]
    return [name for name in names if is_first_replica(weights[name])]


def _whole(job: Job, with_base: bool = False) -> dict[str, TensorShard]:
    weights = weight_shards(job, _own_names(job, with_base))
    return weights | state_shards(job, weights, once=True) | average_shards(job, weights)


def own_shards(job: Job, buffers: SavedBuffers) -> dict[str, TensorShard]:
    """Returns this rank's part of what a save would hold."""
    return _whole(job) | buffers.unchecked_parts()


def digest_of(job: Job, buffers: SavedBuffers) -> str:
    """Returns the digest of the weights and of the model's buffers. All ranks call it together."""
    return weights_digest([shard_digests(own_shards(job, buffers))], job.world)


def _hints_of(job: Job, start: StartingPoint | None) -> Hints:
    hints = hints_for(start.checkpoint.state, job.tokenizer, goes_on=start.step is not None) if start else {}
    chats = job.feed.has_conversations or job.recipe.config.data.chat_template
    return with_ends_of_turns(hints, job.tokenizer) if chats else hints


def _of_weights(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a checkpoint of weights alone has a use for."""
    return {key: settings[key] for key in ("debug.seed", "training.seq_len")}


def _merged_shape(shape: ModelShape) -> ModelShape:
    """Returns the shape of the model once any adapters are merged. An adapted head is no longer the embedding."""
    if shape.lora is None:
        return shape
    return dataclasses.replace(shape, lora=None, tie_embeddings=shape.tie_embeddings and HEAD not in shape.lora.weights)


class Checkpoints:
    def __init__(
        self,
        job: Job,
        saver: Saver | None,
        start: StartingPoint | None,
        export: Export | None = None,
        buffers: SavedBuffers | None = None,
        store: CheckpointStore | None = None,
    ) -> None:
        self._buffers, self._store = buffers, store
        self._job, self._saver, self._settings = job, saver, job.recipe.config.checkpoint
        self._export = export
        self._excluded = self._settings.exclude_from_loading  # also of a new run, which must not lose it at a restart
        self._last_step, self._saved_at = job.recipe.config.training.steps, time.monotonic()
        settings = job.recipe.settings_on(job.world.device.type)
        sizes, hints = job.recipe.shape.sizes(), _hints_of(job, start)
        self._constant = State(sizes, job.tokenizer.files, settings, hints=hints, platform=platform_of(job))
        adapters, self._base = keep_base(
            job, start, State(sizes, job.tokenizer.files, _of_weights(settings), hints=hints)
        )
        self._constant = dataclasses.replace(self._constant, adapters=adapters)
        self._owed = False
        self._last_digest: str | None = None
        if start and start.in_memory and (progress := start.checkpoint.state.progress):
            # Or else a job that fails often enough would never save, or never finish a save.
            self._saved_at -= (progress.row or {}).get(_UNSAVED, 0.0)
            self._owed = max(start.steps, default=0) < progress.step - progress.step % self._settings.interval

    @property
    def failed(self) -> bool:
        return self._saver is not None and self._saver.failed

    @property
    def cannot_save(self) -> bool:
        """Whether a save has failed, and these ranks have made none."""
        return self._saver is not None and self._saver.has_only_failed

    def due(self, step: int, stopping: bool) -> bool:
        """Says whether a save is due in this rank's view. All ranks save if any says so."""
        settings = self._settings
        if settings.interval_type == "seconds":
            interval_over = time.monotonic() - self._saved_at >= settings.interval
        else:
            interval_over = step % settings.interval == 0 or self._owed
        first = step == 1 and settings.enable_first_step_checkpoint
        periodic = bool(settings.enable) and (interval_over or first)
        return self._saver is not None and (periodic or stopping or step == self._last_step)

    def digest(self) -> str:
        assert self._buffers
        return digest_of(self._job, self._buffers)

    def save(self, report: StepReport, *, keep_earlier: bool = False) -> None:
        """`keep_earlier` suspends `keep_latest_k`, for a job that is failing: it may have to go back to one of them."""
        assert self._saver
        job, step = self._job, self._job.step
        state = self._state(report.row())()
        buffers = self._buffers.parts() if self._buffers else {}
        export = self._export if step.done == self._last_step else None
        request = SaveRequest(step.done, "whole", state, export, keep_earlier, report.weights_digest, self._merged)
        self._last_digest = report.weights_digest
        if step.done == self._last_step and self._settings.last_save_model_only:
            dtype, weights = getattr(torch, self._settings.export_dtype), weight_shards(job, _own_names(job))
            weights |= average_shards(job, weights)
            converted = {name: shard._replace(values=shard.values.to("cpu", dtype)) for name, shard in weights.items()}
            self._saver.save(dataclasses.replace(request, kind="weights"), converted | buffers)
        else:
            self._saver.save(request, _whole(job) | buffers)
        job.world.barrier()  # a rank that was slow to copy must not run out the next step's timeout
        self._saved_at, self._owed = time.monotonic(), False

    def _merged(self, saved: TensorSource) -> TensorSource:
        """Returns the whole model that a save's tensors stand for."""
        if self._base is None:
            return saved
        description = self._job.recipe.description
        tensors = WithBase(saved, self._base.tensors, description.unique_params.keys() - description.adapters)
        return merged(OpenedCheckpoint("", self._constant, tensors)).tensors

    def capture(self, row: dict[str, Any]) -> tuple[dict[str, TensorShard], Callable[[], State]]:
        """Gathers what a save would hold, with no wait for the device. The shards stay right until the next update."""
        buffers = self._buffers.unchecked_parts() if self._buffers else {}
        # The next forward pass may count in them.
        copies = {name: shard._replace(values=shard.values.clone()) for name, shard in buffers.items()}
        shards = _whole(self._job, with_base=self._base is None)
        return shards | copies, self._state(row | {_UNSAVED: time.monotonic() - self._saved_at})

    def _state(self, row: dict[str, Any]) -> Callable[[], State]:
        """Returns a function that waits for the device, and then gives the state as it is now."""
        job, step = self._job, self._job.step
        longest = max((plan.seq_len for plan, _ in job.recipe.timeline.stretches(0, step.done)), default=0)
        known = Progress(
            step=step.done,
            scheduled=step.scheduled,
            tokens=step.tokens,
            dataset=job.feed.fingerprint,
            data=job.feed.state(),
            row=row,
            excluded=self._excluded,
            longest=longest,
            rewarmup=dataclasses.asdict(step.rewarmup) if step.rewarmup else None,
        )
        guard = copy.copy(step.guard)  # a step replaces its tensors, and changes none
        shares = step.ema.shares.clone() if step.ema else None

        def state() -> State:
            averaged = 0.0 if shares is None else shares.item()
            progress = dataclasses.replace(known, guard=guard.state(), ema_shares=averaged)
            return dataclasses.replace(self._constant, progress=progress)

        return state

    def wait(self) -> None:
        """Waits for a save in the background, or raises what made it fail."""
        if self._saver:
            self._saver.wait()

    def announce_last_save(self, step: int) -> None:
        """Gives the save's digest, and says how to use the save of a job that will not resume by itself."""
        logger.info(f"The digest of the weights after step {step} is {self._last_digest}.")
        if self._settings.enable or not self._store:
            return
        folder = self._store[step]
        logger.info(f"The weights are in {folder}, for `torchtitan generate`, `eval` and `checkpoint export`.")
        if step < self._last_step or not self._settings.last_save_model_only:
            without = ", and no checkpoint.exclude_from_loading" if self._excluded else ""
            logger.info(
                "Launching again trains anew. To go on from here, add "
                f"--checkpoint.initial_load_path {folder} --checkpoint.initial_load_model_only=false{without}"
            )


@contextlib.contextmanager
def open_checkpoints(
    job: Job, start: StartingPoint | None = None, claim: ClaimCheck | None = None
) -> Iterator[Checkpoints]:
    """Refuses a job whose last save would fail. It writes nothing but any copy of the adapters' base."""
    config = job.recipe.config
    if not config.checkpoint.saves:
        reason = "enable is false" if config.checkpoint.enable is False else "load_only is true"
        logger.info(f"note: checkpoint.{reason}, so this job saves no weights.")
        recovers = config.fault_tolerance.enable
        yield Checkpoints(job, None, start, buffers=SavedBuffers(job.model.buffers(), job.world) if recovers else None)
        return
    export = None
    if config.checkpoint.last_save_in_hf:  # now, so that a model with no such form is refused before it trains
        seq_len, dtype = job.recipe.max_seq_len, config.checkpoint.export_dtype
        tokenizer = job.tokenizer if job.tokenizer.files else None  # none: the token files are of another
        named = bool(config.model.tokenizer_path)
        export = plan_export(_merged_shape(job.recipe.shape), tokenizer, _hints_of(job, start), seq_len, dtype, named)
        if start:
            from_first_rank(job.world, export.check, start.checkpoint.tensors)
    store = destination(config, job.world)
    commit = Committer(store, config.checkpoint.keep_latest_k, job.world.new_channel(), claim)
    mode = config.checkpoint.async_mode if config.checkpoint.enable else "disabled"  # no step follows a last save
    buffers = SavedBuffers(job.model.buffers(), job.world)
    shards = _whole(job) | buffers.parts()
    with contextlib.ExitStack() as stack:
        with job.world.raise_on_all_ranks():
            saver = stack.enter_context(Saver(mode, commit, shards))
        check_room(config, shards, job.tokenizer.files, job.world)
        with job.world.raise_on_all_ranks(), reported_as(RunError, f"Cannot read {store.folder}"):
            if claim:  # another job may have started at the same moment
                claim()
        yield Checkpoints(job, saver, start, export, buffers, store)
