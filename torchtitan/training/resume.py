"""Builds a job that resumes from a checkpoint, or starts from its weights, on whatever layout the job now has."""

import gc
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from torchtitan.checkpoint.buffers import load_buffers
from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.interop.hints import inherited_balancing
from torchtitan.checkpoint.replicas import read_once
from torchtitan.checkpoint.state import Progress, State
from torchtitan.checkpoint.tensors import EMA, TensorSource, is_expert_count, moment_name
from torchtitan.checkpoint.vocabulary import ExtendedSource, start_new_rows
from torchtitan.config.keys import KEYS, replace, value_of
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.data.saved_position import SavedData
from torchtitan.data.tokens.cache import cache_folder
from torchtitan.errors import InputError, count_of
from torchtitan.log import logger
from torchtitan.models.resolve import inherited_keys
from torchtitan.optim.rules.specs import ADAM
from torchtitan.runtime.world import World
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically
from torchtitan.tokenizer.loading import load_tokenizer, stored_tokenizer_for, tokenizer_from
from torchtitan.tokenizer.rule import without_rule
from torchtitan.training.adapter_base import narrow_base, with_base_for_job
from torchtitan.training.changes import (
    PRECISION,
    KeptTensors,
    accept_changes,
    check_schedule,
    choose_kept_tensors,
    log_changed_settings,
    replaced_optimizer,
    warn_of_late_skips,
    warn_of_other_bits,
)
from torchtitan.training.freezing import log_freezing, thawed_weights
from torchtitan.training.growth import Growth, grow
from torchtitan.training.initial_weights import initialise_weights
from torchtitan.training.job import Inheritance, Job, build_job
from torchtitan.training.rewarmup import rewarmup_on_resume
from torchtitan.training.saving import average_shards, optimizer_shards, state_shards, weight_shards
from torchtitan.training.start import StartingPoint


class LoadPlan(NamedTuple):
    """What a job takes from one checkpoint."""

    config: Config  # with what the checkpoint decides filled in
    progress: Progress | None  # None if the job takes only the weights
    skipped: set[str]  # the parts of `checkpoint.exclude_from_loading` that apply
    inherited: Inheritance


def resume_job(
    config: Config, start: StartingPoint, world: World, quiet: bool = False, may_grow: bool = True
) -> tuple[Job, Progress | None]:
    """Returns the job, and the progress that it has restored, if any.

    If the tensors turn out to be damaged, `start` falls back to an earlier checkpoint. With `quiet`, the settings
    that have changed are not logged.
    """
    start.checkpoint = with_base_for_job(start, config, world)
    plan = plan_load(config, start, world)
    job = build_job(plan.config, world, initialise=False, inherited=plan.inherited)
    while True:
        grown, growth = grow(start, job.recipe, config) if may_grow else Growth(start)
        kept = choose_kept_tensors(job, grown, plan.progress, "train_state" not in plan.skipped)
        changed = accept_changes(job, grown, plan.progress, plan.skipped, kept)
        try:
            resumes = plan.progress is not None
            _load_tensors(job, grown, resumes and "optimizer" not in plan.skipped, resumes, kept.source)
            _load_average(job, kept, plan.progress)
            break
        except Damaged as damage:
            start.fall_back(damage, config, world)
        start.checkpoint = with_base_for_job(start, config, world)
        before, plan = plan, plan_load(config, start, world)
        fingerprints = {each.progress.dataset if each.progress else None for each in (before, plan)}
        if plan.config == before.config and len(fingerprints) == 1:
            _clear_optimizer(job)  # the earlier checkpoint may have no moments to replace those that were read
        else:  # the earlier checkpoint has another seed, batch or size, or knows its data by another fingerprint
            del job
            gc.collect()
            job = build_job(plan.config, world, initialise=False, inherited=plan.inherited)

    narrow_base(job)
    opened, progress, skipped = start.checkpoint, plan.progress, plan.skipped
    for line in growth:
        logger.info(line)
    if progress:
        _restore(job, opened.state, progress, skipped)
        if growth or changed - {"optimizer"} or "dataloader" in skipped:  # the loss may now have another level
            job.step.guard.forget_losses()
        if not quiet:
            log_changed_settings(job, opened.state)
            log_freezing(job, opened.state)
            warn_of_other_bits(job, opened.state)
        check_schedule(job, progress)
        warn_of_late_skips(job, opened.state)
        left_out = f", without its {', '.join(sorted(skipped))}" if skipped else ""
        if not start.in_memory:  # the line about the recovery names it
            logger.info(f"Resuming from {opened.name}{left_out}.")
    else:
        logger.info(f"Starting from the weights in {opened.name}.")
        if (parent := opened.state.progress) and parent.dataset == job.feed.fingerprint:
            logger.warning("note: those weights were trained on this same data, which now starts from its beginning.")
    if start.step is not None and config.checkpoint.initial_load_path and not (start.in_memory or opened.base):
        logger.info("note: checkpoint.initial_load_path: no effect, since the job has a checkpoint of its own.")
    return job, progress


def plan_load(config: Config, start: StartingPoint, world: World) -> LoadPlan:
    """Works out what the job takes from the checkpoint, without reading a tensor. All ranks call it together."""
    opened, settings = start.checkpoint, config.checkpoint
    weights_alone = start.step is None and settings.initial_load_model_only
    progress = None if weights_alone else opened.state.progress
    skipped: set[str] = set(() if start.in_memory else settings.exclude_from_loading)
    # The key stays in the file, and must not undo the job's own progress at each restart.
    applied = opened.state.settings.get("checkpoint.exclude_from_loading", ())
    if skipped and start.step is not None and progress and skipped == set(applied):
        skipped = set() if opened.has_optimizer else skipped & {"optimizer"}
        if not skipped:
            logger.info("note: checkpoint.exclude_from_loading: no effect, since this run has applied it already.")
    with world.raise_on_all_ranks():
        if start.step is None and not weights_alone and not (progress and opened.has_optimizer):
            raise InputError(f"{opened.name} holds weights alone. Set checkpoint.initial_load_model_only = true.")
        import_plugins(config.job.plugins)  # a family says which sizes it takes
        resolved = replace(config, _inherited_settings(config, start, progress))
    return LoadPlan(resolved, progress, skipped, _inheritance(config, start, progress, skipped))


def _inheritance(config: Config, start: StartingPoint, progress: Progress | None, skipped: set[str]) -> Inheritance:
    state = start.checkpoint.state
    data = None
    if progress and progress.data and "dataloader" not in skipped:
        data = SavedData(progress.data, progress.dataset or "", state.tokenizer)
    return Inheritance(
        data=data,
        settings=state.settings if progress else None,
        tokenizer_files=state.tokenizer if progress else None,
        chose_tokenizer=bool(state.tokenizer) and not config.model.tokenizer_path,
        allows_other_tokens=start.allows_other_tokens(config),
    )


def _inherited_settings(config: Config, start: StartingPoint, progress: Progress | None) -> dict[str, Any]:
    """Returns the checkpoint's values for the keys that the configuration leaves open."""
    state = start.checkpoint.state
    offered = inherited_balancing(state, goes_on=progress is not None)
    if progress or start.step is not None:
        offered["debug.seed"] = state.settings.get("debug.seed")
        offered["data.chat_date"] = state.settings.get("data.chat_date")
    if progress:
        offered["training.global_batch_size"] = state.settings.get("training.global_batch_size")
        offered[PRECISION] = state.settings.get(PRECISION)
    sizes = {}
    # A job that began from other weights takes its sizes from them, also when it resumes.
    if config.checkpoint.initial_load_path or state.hints:
        sizes = {f"model.{name}": size for name, size in inherited_keys(config.model, state.sizes).items()}
        if "model.vocab_size" in sizes:
            sizes["model.vocab_size"] = max(sizes["model.vocab_size"], _size_with_added_tokens(config, state))
        if start.step is None and (depth := sizes.get("model.mtp.depth")):
            logger.warning(
                f"note: {start.checkpoint.name} has multi-token prediction of depth {depth}, which this job trains "
                "too. Set model.mtp.depth = 0 to drop it."
            )
        if config.model.tokenizer_path is None and not state.tokenizer:
            logger.warning(f"{start.checkpoint.name} has no tokenizer. To train on text, set model.tokenizer_path.")
        is_other = without_rule(state.tokenizer) != without_rule(load_tokenizer().files)
        if config.model.tokenizer_path is None and state.tokenizer and is_other:
            offered["model.tokenizer_path"] = str(_cached_tokenizer(state, config.data.cache_dir))
    if (path := config.model.tokenizer_path) and stored_tokenizer_for(state.tokenizer, load_tokenizer(path)):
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
    """Returns the size of the job's tokenizer if it has more tokens than the checkpoint's, and else 0."""
    if not (config.model.tokenizer_path and state.tokenizer):
        return 0
    size, before = load_tokenizer(config.model.tokenizer_path).vocab_size, tokenizer_from(state.tokenizer).vocab_size
    return size if size > before else 0


def _cached_tokenizer(state: State, cache_dir: str | None) -> Path:
    """Copies the checkpoint's tokenizer to a local folder that outlives the checkpoint, and returns that folder."""
    files = without_rule(tokenizer_from(state.tokenizer).files)
    name = xxhash.xxh3_128_hexdigest(repr(sorted(files.items())).encode())
    folder = cache_folder(cache_dir).with_name("tokenizers") / name
    with reported_as(InputError, f"Cannot write to data.cache_dir, {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            write_atomically(folder / file, text.encode(), concurrent=True)
    return folder


def _weights_with_loadable_state(job: Job, start: StartingPoint, source: TensorSource) -> set[str]:
    """Names the weights whose optimizer state is loaded. That of the others starts from zero.

    After a change of rule, they are those that stay with Adam. A weight that was frozen, or had another role, has none.
    """
    is_replaced = bool(replaced_optimizer(job, start))
    if not is_replaced and "optimizer" not in job.recipe.config.checkpoint.accept_changes:
        return set(job.model.weights) - thawed_weights(job, start.checkpoint.state)
    return {
        name
        for name, spec in job.optimizer.specs.items()
        if (spec is ADAM or not is_replaced)
        and all(moment_name(name, key) in source.shapes for key in (*spec.slots, *spec.counters))
    }


def _load_tensors(
    job: Job, start: StartingPoint, with_optimizer: bool, resumes: bool = True, source: ExtendedSource | None = None
) -> None:
    """Loads the weights, optimizer state and buffers, and initialises the weights that the checkpoint lacks.

    `source` holds the checkpoint's tensors, with the vocabulary extended to this model's.
    """
    source, weights = source or ExtendedSource(start.checkpoint.tensors, {}, {}), job.model.weights
    state = {name: weight_shards(job, [name]) for name in weights if source.shapes.get(name) == weights[name].shape}
    without_state: set[str] = set()
    with job.world.raise_on_all_ranks():
        if with_optimizer and start.checkpoint.has_optimizer:
            without_state = state.keys() - _weights_with_loadable_state(job, start, source)
            for name in state.keys() - without_state:
                state[name] |= state_shards(job, state[name])
        wanted = (item for parts in state.values() for item in parts.items())
        if absent := [name for name, part in wanted if source.shapes.get(name) != part.shape]:
            raise InputError(
                f"{start.checkpoint.name} lacks {absent[0]}, as when that weight was frozen or had another role. "
                'Restore that, or add "optimizer" to checkpoint.accept_changes to start the missing state from zero.'
            )
    if not replaced_optimizer(job, start) and (reset := sorted(job.world.merge(dict.fromkeys(without_state)))):
        logger.warning(
            f"The optimizer's state starts from zero for {count_of(len(reset), 'weight')}, from {reset[0]} on."
        )
    read_once(source, weights, state, job.world)
    start_new_rows(weight_shards(job, state), weights, source.old_rows, job.world)
    for name, rows in source.old_rows.items():
        logger.info(f"{name} keeps its {rows:,} rows, and gains {source.shapes[name][0] - rows:,} that are their mean.")
    buffers = [(name, buffer) for name, buffer in job.model.buffers() if resumes or not is_expert_count(name)]
    load_buffers(buffers, source, job.world)

    unsupplied = {name: weight for name, weight in weights.items() if name not in state}
    initialise_weights(unsupplied, job.recipe)
    if fresh := sorted(job.world.merge(dict.fromkeys(unsupplied.keys() - job.recipe.description.adapters))):
        logger.warning(f"The checkpoint does not supply these weights, so they start afresh: {', '.join(fresh)}.")


def _load_average(job: Job, kept: KeptTensors, progress: Progress | None) -> None:
    """Loads the running average. The average of a weight that starts afresh starts as that weight."""
    average, source, weights = job.step.ema, kept.source, job.model.weights
    if average is None or progress is None:
        return
    if not kept.keeps_average:
        if progress.step >= job.recipe.config.training.ema_start_step:
            logger.info("The running average of the weights starts afresh.")
        return
    parts = weight_shards(job, weights)
    stored = {name: part for name, part in parts.items() if source.shapes.get(EMA + name) == part.shape}
    average.include(stored)  # a weight that is frozen now may have trained earlier
    read_once(source, weights, {name: average_shards(job, {name: part}) for name, part in stored.items()}, job.world)
    averages = {name: part._replace(values=average.values[name]) for name, part in stored.items()}
    start_new_rows(averages, weights, source.old_rows, job.world)
    for name in average.values.keys() - stored.keys():
        average.values[name].copy_(parts[name].values)
    average.shares.fill_(progress.ema_shares)


def _clear_optimizer(job: Job) -> None:
    for part in optimizer_shards(job, job.model.weights).values():
        part.values.zero_()
    for part in average_shards(job, weight_shards(job, job.model.weights)).values():
        part.values.zero_()


def _restore(job: Job, state: State, progress: Progress, skipped: set[str]) -> None:
    if "train_state" not in skipped:
        job.step.done, job.step.tokens = progress.step, progress.tokens
        if progress.guard:
            job.step.guard.restore(progress.guard)
    if "lr_scheduler" not in skipped:
        job.step.scheduled = progress.scheduled
        job.step.rewarmup = rewarmup_on_resume(job.recipe.config, state, progress)
    job.feed.restore(None if "dataloader" in skipped else progress.data, job.step.done, progress.dataset)
