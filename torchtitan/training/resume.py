"""Builds a job that goes on from a checkpoint, on whatever layout it now has."""

import gc
import os
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from torchtitan.checkpoint.buffers import load_buffers
from torchtitan.checkpoint.folders import reported_as
from torchtitan.checkpoint.interop.hints import inherited_balancing
from torchtitan.checkpoint.native.manifest import Damaged
from torchtitan.checkpoint.open import as_first_read
from torchtitan.checkpoint.replicas import read_once
from torchtitan.checkpoint.state import Progress, State
from torchtitan.checkpoint.tensors import EMA, TensorSource, moment_name, weight_shapes
from torchtitan.checkpoint.vocabulary import ExtendedSource, start_new_rows
from torchtitan.config.keys import KEYS, replace, value_of
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.data.saved_position import SavedData
from torchtitan.data.tokens.cache import cache_folder
from torchtitan.errors import InputError, shown
from torchtitan.models.resolve import FREE_OPTIONS, differences, inherited_keys
from torchtitan.models.shape import key_of
from torchtitan.optim.rules.specs import ADAM, share_state
from torchtitan.runtime.log import logger
from torchtitan.runtime.world import World
from torchtitan.tokenizer.loading import load_tokenizer, tokenizer_from
from torchtitan.tokenizer.rule import rule_in, without_rule
from torchtitan.training.changes import (
    PRECISION,
    check_schedule,
    log_changed_settings,
    trained_dtype,
    warn_of_late_skips,
)
from torchtitan.training.initial_weights import initialise_weights
from torchtitan.training.job import Job, build_job
from torchtitan.training.reuse import Reuse, is_count, listed, plan_reuse
from torchtitan.training.saving import average_parts, optimizer_parts, state_parts, weight_parts
from torchtitan.training.start import Start


class _Terms(NamedTuple):
    """What a job takes from one checkpoint."""

    config: Config
    progress: Progress | None
    skipped: set[str]

    @property
    def data(self) -> SavedData | None:
        progress = None if "dataloader" in self.skipped else self.progress
        return SavedData(progress.data, progress.dataset or "") if progress and progress.data else None


def resume_job(config: Config, start: Start, world: World) -> tuple[Job, Progress | None]:
    """The job, and the progress that it has taken over, if any. If tensors turn out damaged, `start` falls back."""
    terms = _terms(config, start, world)
    job = _build(config, start, terms, world)
    while True:
        reuse = plan_reuse(job, start.checkpoint.tensors, terms.progress, "train_state" not in terms.skipped)
        changed = _accept_changes(job, start, terms, reuse)
        try:
            goes_on = terms.progress is not None
            _load_tensors(job, start, goes_on and "optimizer" not in terms.skipped, goes_on, reuse.source)
            _load_average(job, reuse, terms.progress)
            break
        except Damaged as damage:
            start.fall_back(damage, config, world)
        built_from, terms = terms.config, _terms(config, start, world)
        if terms.config == built_from:
            _clear_optimizer(job)  # the earlier checkpoint may have no moments to replace those that were read
        else:  # it has another seed, batch or size
            del job
            gc.collect()
            job = _build(config, start, terms, world)

    opened, (_, progress, skipped) = start.checkpoint, terms
    if progress:
        _restore(job, progress, skipped)
        if changed - {"optimizer"} or "dataloader" in skipped:  # the loss may have another level from here on
            job.step.guard.forget_losses()
        log_changed_settings(job, opened.state)
        check_schedule(job, progress)
        warn_of_late_skips(job, opened.state)
        left_out = f", without its {', '.join(sorted(skipped))}" if skipped else ""
        if not start.in_memory:  # the line about the recovery names it
            logger.info(f"Resuming from {opened.name}{left_out}.")
    else:
        logger.info(f"Starting from the weights in {opened.name}.")
        if (parent := opened.state.progress) and parent.dataset == job.feed.fingerprint:
            logger.warning("note: those weights were trained on this same data, which now starts from its beginning.")
    if start.step is not None and config.checkpoint.initial_load_path and not start.in_memory:
        logger.info("note: checkpoint.initial_load_path: no effect, since the job has a checkpoint of its own.")
    return job, progress


def _build(config: Config, start: Start, terms: _Terms, world: World) -> Job:
    recorded = start.checkpoint.state.settings if terms.progress else None
    files = start.checkpoint.state.tokenizer
    return build_job(
        terms.config,
        world,
        initialise=False,
        any_tokens=start.excuses_token_files(config),
        data=terms.data,
        recorded=recorded,
        resumed_tokenizer=files if terms.progress else None,
        inherits_tokenizer=bool(files) and not config.model.tokenizer_path,
    )


def inherited_config(config: Config, start: Start, world: World) -> Config:
    """With what the checkpoint decides, such as the sizes and the tokenizer."""
    return _terms(config, start, world).config


def _terms(config: Config, start: Start, world: World) -> _Terms:
    opened, settings = start.checkpoint, config.checkpoint
    weights_alone = start.step is None and settings.initial_load_model_only
    progress = None if weights_alone else opened.state.progress
    skipped: set[str] = set(() if start.in_memory else settings.exclude_from_loading)
    # The key stays in the file, and must not undo the job's own progress at each restart.
    applied = opened.state.settings.get("checkpoint.exclude_from_loading", ())
    if skipped and start.step is not None and progress and skipped == set(applied):
        skipped &= set() if opened.has_optimizer else {"optimizer"}
        if not skipped:
            logger.info("note: checkpoint.exclude_from_loading: no effect, since this run has applied it already.")
    with world.raise_on_all_ranks():
        if start.step is None and not weights_alone and not (progress and opened.has_optimizer):
            raise InputError(f"{opened.name} holds weights alone. Set checkpoint.initial_load_model_only = true.")
        import_plugins(config.job.plugins)  # a family says which sizes it takes
        config = replace(config, _inherited(config, start, progress, world))
    return _Terms(config, progress, skipped)


def _accept_changes(job: Job, start: Start, terms: _Terms, reuse: Reuse) -> set[str]:
    """Returns the words of `checkpoint.accept_changes` for what has changed, or raises if the job does not allow it."""
    changes = _changes(job, start, terms.progress if "dataloader" not in terms.skipped else None)
    if terms.progress and "optimizer" not in terms.skipped and (before := _other_rule(job, start)):
        changes["optimizer"] = f"optimizer: optimizer.name is {shown(terms.config.optimizer.name)}, not {shown(before)}"
    settings, refusals = terms.config.checkpoint, []
    if changes.keys() - set(settings.accept_changes):
        wanted = ", ".join(f'"{name}"' for name in changes)
        refusals.append(
            f"This job differs from {start.checkpoint.name} in its {'; and in its '.join(changes.values())}. "
            f"If that is on purpose, set checkpoint.accept_changes = [{wanted}]."
        )
    if reuse.forbidden:
        refusals.append(reuse.refusal(start.checkpoint.name, settings.reinitialize))
    if refusals:
        raise InputError(" ".join(refusals))
    for change in changes.values():
        logger.warning(f"Accepting a change in the {change}.")
    if reuse.discarded:
        logger.warning(f"Discarding {listed(reuse.discarded)}, as checkpoint.reinitialize allows.")
    elif settings.reinitialize and not start.in_memory:
        logger.warning("note: checkpoint.reinitialize: no effect, since every trained tensor fits and is kept.")
    return set(changes)


def _inherited(config: Config, start: Start, progress: Progress | None, world: World) -> dict[str, Any]:
    """What the file leaves open, and the checkpoint decides."""
    state = start.checkpoint.state
    offered = inherited_balancing(state, goes_on=progress is not None)
    if progress or start.step is not None:
        offered["debug.seed"] = state.settings.get("debug.seed")
        offered["data.chat_date"] = state.settings.get("data.chat_date")
    if progress:
        offered["training.global_batch_size"] = state.settings.get("training.global_batch_size")
        offered[PRECISION] = trained_dtype(state, world.device)
    sizes = {}
    # A job that began from other weights takes its sizes from them, also when it resumes.
    if config.checkpoint.initial_load_path or state.hints:
        sizes = {f"model.{name}": size for name, size in inherited_keys(config.model, state.sizes).items()}
        if "model.vocab_size" in sizes:
            sizes["model.vocab_size"] = max(sizes["model.vocab_size"], _size_with_added_tokens(config, state))
        if config.model.tokenizer_path is None and not state.tokenizer:
            logger.warning(f"{start.checkpoint.name} has no tokenizer. To train on text, set model.tokenizer_path.")
        is_other = without_rule(state.tokenizer) != without_rule(load_tokenizer().files)
        if config.model.tokenizer_path is None and state.tokenizer and is_other:
            offered["model.tokenizer_path"] = str(_cached_tokenizer(state, config.data.cache_dir))
    if (path := config.model.tokenizer_path) and as_first_read(state, load_tokenizer(path)):
        logger.warning(
            f"note: {start.checkpoint.name} was trained by a release that read {path} otherwise than transformers "
            "does. This job keeps the ids that the model has learned."
        )
        sizes["model.tokenizer_path"] = str(_cached_tokenizer(state, config.data.cache_dir))
    return sizes | {
        name: value
        for name, value in offered.items()
        if value is not None and value_of(config, name) == KEYS[name].default
    }


def _size_with_added_tokens(config: Config, state: State) -> int:
    """The size of the job's tokenizer if it has more tokens than the checkpoint's own, and else 0."""
    if not (config.model.tokenizer_path and state.tokenizer):
        return 0
    size, before = load_tokenizer(config.model.tokenizer_path).vocab_size, tokenizer_from(state.tokenizer).vocab_size
    return size if size > before else 0


def _cached_tokenizer(state: State, cache_dir: str | None) -> Path:
    """A copy that is local, and that outlives the checkpoint."""
    files = without_rule(tokenizer_from(state.tokenizer).files)
    name = xxhash.xxh3_128_hexdigest(repr(sorted(files.items())).encode())
    folder = cache_folder(cache_dir).with_name("tokenizers") / name
    with reported_as(InputError, f"Cannot write to data.cache_dir, {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            draft = folder / f"{os.urandom(8).hex()}.partial"
            draft.write_bytes(text.encode())
            draft.replace(folder / file)
    return folder


def _changes(job: Job, start: Start, progress: Progress | None) -> dict[str, str]:
    """By the word that accepts each."""
    state, changes = start.checkpoint.state, {}
    differing = {
        name: f"model.{'name' if name == 'family' else key_of(name)} is {shown(now)}, not {shown(size)}"
        for name, (now, size) in differences(job.recipe.shape, state.sizes).items()
    }
    if job.recipe.config.checkpoint.initial_load_path and start.step is None:
        for name in differing.keys() & set(FREE_OPTIONS):
            logger.warning(f"{differing.pop(name)} as in {start.checkpoint.name}.")
    if misfits := list(differing.values()) or _misfits(job, start):
        changes["model"] = f"model: {', '.join(misfits[:6])}" + ", and more" * (len(misfits) > 6)
    other_files = state.tokenizer and without_rule(state.tokenizer) != without_rule(job.tokenizer.files)
    if other_files and not tokenizer_from(state.tokenizer).gives_same_ids(job.tokenizer):
        changes["tokenizer"] = f"tokenizer: model.tokenizer_path is {shown(job.recipe.config.model.tokenizer_path)}"
    elif progress and state.tokenizer and _spells_otherwise(job, state):
        changes["tokenizer"] = f"tokenizer: data.special_tokens is {shown(job.recipe.config.data.special_tokens)}"
    if progress and progress.dataset not in (None, job.feed.fingerprint):
        changes["dataset"] = f"dataset, which is now {job.feed.description}"
    return changes


def _spells_otherwise(job: Job, state: State) -> bool:
    """Whether `data.special_tokens` gives text other ids than it had in the checkpoint's run."""
    before = job.tokenizer.with_rule(rule_in(state.tokenizer))
    return job.recipe.config.data.special_tokens is not None and before.spelled != job.tokenizer.spelled


def _other_rule(job: Job, start: Start) -> str | None:
    """The rule whose state the checkpoint holds, unless this job's goes on from it."""
    before = start.checkpoint.state.settings.get("optimizer.name", "AdamW")  # torchtitan's do not record it
    goes_on = share_state(before, job.recipe.config.optimizer.name)
    return before if start.checkpoint.has_optimizer and not goes_on else None


def _keeping_state(job: Job, start: Start, source: TensorSource) -> set[str]:
    """The weights whose optimizer state is loaded. After a change of rule, those that Adam had and still has."""
    if not _other_rule(job, start):
        return set(job.model.weights)
    stored, adams = source.shapes, (*ADAM.slots, *ADAM.counters)
    return {
        name
        for name, spec in job.optimizer.specs.items()
        if spec is ADAM and all(moment_name(name, key) in stored for key in adams)
    }


def _misfits(job: Job, start: Start) -> list[str]:
    stored = weight_shapes(start.checkpoint.tensors)
    # The ranks of a pipeline hold different weights; the rest hold the same names.
    tensors = [*job.model.weights.items(), *((name, buffer) for name, buffer in job.model.buffers() if name in stored)]
    needed = job.world.merge({name: tensor.shape for name, tensor in tensors})
    return [
        *(f"{name} is not in the checkpoint" for name in needed if name not in stored),
        *(f"{name} is not in the model" for name in stored if name not in needed),
        *(
            f"{name} is {list(shape)}, not {list(stored[name])}"
            for name, shape in needed.items()
            if stored.get(name, shape) != shape
        ),
    ]


def _load_tensors(
    job: Job, start: Start, with_optimizer: bool, goes_on: bool = True, source: ExtendedSource | None = None
) -> None:
    """Initialises the weights that the checkpoint does not supply. `source` is its tensors, as they suit this model."""
    source, weights = source or ExtendedSource(start.checkpoint.tensors, {}, {}), job.model.weights
    state = {name: weight_parts(job, [name]) for name in weights if source.shapes.get(name) == weights[name].shape}
    with job.world.raise_on_all_ranks():
        if with_optimizer and start.checkpoint.has_optimizer:
            for name in _keeping_state(job, start, source) & state.keys():
                state[name] |= state_parts(job, state[name])
        wanted = (item for parts in state.values() for item in parts.items())
        if absent := [name for name, part in wanted if source.shapes.get(name) != part.shape]:
            raise InputError(f'{start.checkpoint.name} lacks {absent[0]}. Add "optimizer" to exclude_from_loading.')
    read_once(source, weights, state, job.world)
    start_new_rows(weight_parts(job, state), weights, source.old_rows, job.world)
    for name, rows in source.old_rows.items():
        logger.info(f"{name} keeps its {rows:,} rows, and gains {source.shapes[name][0] - rows:,} that are their mean.")
    buffers = [(name, buffer) for name, buffer in job.model.buffers() if goes_on or not is_count(name)]
    load_buffers(buffers, source, job.world)

    unsupplied = {name: weight for name, weight in weights.items() if name not in state}
    initialise_weights(unsupplied, job.recipe, job.meshes)
    if fresh := sorted(job.world.merge(dict.fromkeys(unsupplied))):
        logger.warning(f"The checkpoint does not supply these weights, so they start afresh: {', '.join(fresh)}.")


def _load_average(job: Job, reuse: Reuse, progress: Progress | None) -> None:
    """The average of a weight that starts afresh starts as that weight."""
    average, source, weights = job.step.average, reuse.source, job.model.weights
    if average is None or progress is None:
        return
    if not reuse.keeps_average:
        if progress.step >= job.recipe.config.training.ema_start_step:
            logger.info("The running average of the weights starts afresh.")
        return
    parts = weight_parts(job, weights)
    stored = {name: parts[name] for name, weight in weights.items() if source.shapes.get(EMA + name) == weight.shape}
    read_once(source, weights, {name: average_parts(job, {name: part}) for name, part in stored.items()}, job.world)
    averages = {name: part._replace(values=average.values[name]) for name, part in stored.items()}
    start_new_rows(averages, weights, source.old_rows, job.world)
    for name in parts.keys() - stored.keys():
        average.values[name].copy_(parts[name].values)
    average.shares.fill_(progress.ema_shares)


def _clear_optimizer(job: Job) -> None:
    for part in optimizer_parts(job, job.model.weights).values():
        part.values.zero_()
    for part in average_parts(job, weight_parts(job, job.model.weights)).values():
        part.values.zero_()


def _restore(job: Job, progress: Progress, skipped: set[str]) -> None:
    if "train_state" not in skipped:
        job.step.done, job.step.tokens = progress.step, progress.tokens
        if progress.guard:
            job.step.guard.restore(progress.guard)
    if "lr_scheduler" not in skipped:
        job.step.scheduled = progress.scheduled
    job.feed.restore(None if "dataloader" in skipped else progress.data, job.step.done, progress.dataset)
