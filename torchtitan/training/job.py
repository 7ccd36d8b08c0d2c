"""Assembles this rank's part of a job from its configuration."""

import dataclasses
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import torch
from torch import nn

from torchtitan.config.keys import replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.data.chat.opening import parse_date, warn_of_unused_chat_keys
from torchtitan.data.opening import warn_of_unused_dtypes
from torchtitan.data.saved_position import SavedData
from torchtitan.data.spec import training_sources, validation_sources
from torchtitan.data.tokens.job_rule import for_job
from torchtitan.data.tokens.tokenizer_check import check_tokenizer
from torchtitan.errors import InputError
from torchtitan.evaluation.held_out import HeldOutSets, scorer_for
from torchtitan.evaluation.prompts import PromptSampler, open_prompts
from torchtitan.evaluation.tasks.live_scores import TaskEvaluator, open_tasks
from torchtitan.kernels.choice import Kernels
from torchtitan.kernels.dropout import dropouts_of
from torchtitan.log import logger
from torchtitan.model_builder import build_model, connect_ranks, fuses_exact_sums, kernels_for, local_batch_shape
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.multi_token import MultiTokenLoss
from torchtitan.models.objective import Objective, OutputZLoss
from torchtitan.observe.profiling.pareto import pareto_plots
from torchtitan.optim.clipping import ExactGradNorm, GlobalGradNorm
from torchtitan.optim.exchange import Levels
from torchtitan.optim.groups import check_groups
from torchtitan.optim.guard import StepGuard
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.rules.base import Compute
from torchtitan.optim.rules.specs import spec_of
from torchtitan.optim.schedule import Rewarmup, lr_factor
from torchtitan.optim.updates import AfterBackward, InBackward, Update
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.parallel.activation_checkpoint import block_linears, unmatched_forced_notes
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.balancing import LoadBalancer
from torchtitan.parallel.compat import compiler_failure
from torchtitan.parallel.compile import check_toolchain
from torchtitan.parallel.connections import connect_all_pairs
from torchtitan.parallel.module_checks import check_blank_sequences, check_module, check_parameters_are_used
from torchtitan.parallel.parts import sparse_layers, units_of
from torchtitan.parallel.quantization import check_filter
from torchtitan.parallel.sharding_check import check_sharding
from torchtitan.progress import task
from torchtitan.recipe.freezing import check_something_trains
from torchtitan.recipe.resolve import Recipe, runnable_recipe
from torchtitan.runtime.device import compute_dtype, dtype_name, synchronize
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.seeds import RuntimeSeeds, Selection, selecting, set_determinism
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.chat.encoder import ChatEncoder, tells_the_date
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.auto import choose_on_all_ranks, falling_back
from torchtitan.training.ema import WeightEMA
from torchtitan.training.feed import Feed, open_feed
from torchtitan.training.initial_weights import initialise_weights
from torchtitan.training.layer_stats import LayerStats
from torchtitan.training.step import TrainStep
from torchtitan.training.teacher_loading import add_teacher, check_chosen_tokenizer, open_teacher
from torchtitan.training.validation import Validation, open_validation
from torchtitan.watchdog.monitor import HEAD_START_SECONDS


@dataclass(frozen=True)
class Job:
    recipe: Recipe  # its configuration has the seed and the global batch filled in
    world: World
    meshes: Meshes
    dtype: torch.dtype
    kernels: Kernels
    tokenizer: Tokenizer
    model: ParallelModel
    optimizer: ModelOptimizer
    feed: Feed
    step: TrainStep
    validation: Validation
    compile_seconds: float
    tasks: TaskEvaluator | None = None
    prompts: PromptSampler | None = None
    plots: Mapping[str, str] = dataclasses.field(default_factory=dict)  # the compiler's plots, by file name


@dataclass(frozen=True)
class Inheritance:
    """What the checkpoint that a job starts from decides about how the job is built."""

    data: SavedData | None = None  # the position in the data, which the caller will restore
    settings: Mapping[str, Any] | None = None  # the settings of the run that the job resumes
    tokenizer_files: Mapping[str, str] | None = None  # the tokenizer of that run
    chose_tokenizer: bool = False  # whether the checkpoint supplied the tokenizer, which the job left unset
    allows_other_tokens: bool = False  # whether token files from another tokenizer get a warning, not an error


def build_job(config: Config, world: World, initialise: bool = True, inherited: Inheritance | None = None) -> Job:
    """Builds this rank's part of a job. All ranks call it together.

    Without `initialise`, the weights hold no values yet, and the caller must fill every one.
    """
    inherited = inherited or Inheritance()
    recipe, tokenizer = _load_recipe_and_tokenizer(config, world, inherited)
    recipe = _resolve_open_settings(recipe, tokenizer, world, inherited)
    dtype = compute_dtype(recipe.config.training.mixed_precision_param, world.device)
    teachers_files = open_teacher(recipe, tokenizer, world) if recipe.teacher else None
    prompts = open_prompts(recipe.config, tokenizer)
    meshes = _build_meshes(recipe, world)
    tasks = open_tasks(recipe, tokenizer, meshes, world)  # before the data, which can take long to tokenise
    feed = open_feed(recipe, tokenizer, meshes, world, inherited.data)
    held_out = open_validation(recipe, tokenizer, world, feed)
    tokenizer = _check_data(recipe.config, tokenizer, feed, held_out, world, inherited)
    if teachers_files:
        check_chosen_tokenizer(teachers_files, recipe.config, tokenizer)
    kernels = _choose_kernels(recipe, world, dtype, feed.has_conversations)
    model = _build_checked_model(recipe, meshes, world, dtype, kernels)
    with world.raise_on_all_ranks():
        objective = build_objective(recipe, model, meshes, world.device)
    if teachers_files:
        recipe, model = add_teacher(recipe, model, objective, teachers_files, meshes, world, feed.has_conversations)
    if initialise:
        _initialise(model, recipe, meshes, world)
    compile_seconds, plots = _compile(recipe, model, meshes, world)
    optimizer = _build_connected_optimizer(recipe, model, meshes, world, dtype, kernels)
    step = build_step(recipe, model, objective, optimizer, meshes, world.device, recipe.config.debug.seed or 0)
    validation = Validation(recipe, scorer_for(model, recipe, meshes, world, dtype), held_out)
    return Job(
        recipe=recipe,
        world=world,
        meshes=meshes,
        dtype=dtype,
        kernels=kernels,
        tokenizer=tokenizer,
        model=model,
        optimizer=optimizer,
        feed=feed,
        step=step,
        validation=validation,
        compile_seconds=compile_seconds,
        tasks=tasks,
        prompts=prompts,
        plots=plots,
    )


def _load_recipe_and_tokenizer(config: Config, world: World, inherited: Inheritance) -> tuple[Recipe, Tokenizer]:
    with world.raise_on_all_ranks():
        import_plugins(config.job.plugins)
        tokenizer = load_tokenizer(config.model.tokenizer_path)
        recipe = runnable_recipe(config, world.size, tokenizer.vocab_size, read_checkpoint=False)
        tokenizer = for_job(tokenizer, config, recipe.shape, inherited.tokenizer_files)
        if config.data.chat_template:  # checkpoints will carry it, even if no source needs it
            ChatEncoder(tokenizer, parse_date(config.data.chat_date)).check()
    return recipe, tokenizer


def _resolve_open_settings(recipe: Recipe, tokenizer: Tokenizer, world: World, inherited: Inheritance) -> Recipe:
    """Fills in the seed, the dtype, the global batch, the chat date and every `auto`, alike on all ranks.

    Checkpoints record the result, so a resumed job makes the same choices.
    """
    config = recipe.config
    precision = dtype_name(config.training.mixed_precision_param, world.device)
    resolved: dict[str, Any] = {
        "training.global_batch_size": recipe.batch.global_size,
        "training.mixed_precision_param": world.broadcast(precision),
    }
    if config.debug.seed is None:
        resolved["debug.seed"] = world.broadcast(secrets.randbits(31))
    if tells_the_date(tokenizer) and config.data.chat_date is None:
        resolved["data.chat_date"] = world.broadcast(str(date.today()))
    config = replace(config, resolved)
    set_determinism(config, world.device)
    return choose_on_all_ranks(dataclasses.replace(recipe, config=config), world, inherited.settings)


def _build_meshes(recipe: Recipe, world: World) -> Meshes:
    meshes = Meshes(recipe.layout, world.device.type)
    meshes.set_timeout(timedelta(seconds=recipe.config.comm.init_timeout_seconds + HEAD_START_SECONDS))
    return meshes


def _check_data(
    config: Config, tokenizer: Tokenizer, feed: Feed, held_out: HeldOutSets | None, world: World, inherited: Inheritance
) -> Tokenizer:
    """Checks the opened data against the tokenizer and the settings, and returns the tokenizer that checkpoints get."""
    sets, specs = held_out.sets if held_out else {}, validation_sources(config)
    corpora = [*feed.corpora, *(each.corpus for each in sets.values())]
    with world.raise_on_all_ranks():
        tokenizer = check_tokenizer(
            corpora, tokenizer, config, lenient=inherited.allows_other_tokens, learned=inherited.chose_tokenizer
        )
    warn_of_unused_dtypes([*training_sources(config), *(specs[name] for name in sets)], corpora, config)
    if not (feed.has_conversations or any(each.conversations for each in sets.values())):
        warn_of_unused_chat_keys(config.data)
    return tokenizer


def _choose_kernels(recipe: Recipe, world: World, dtype: torch.dtype, conversations: bool) -> Kernels:
    with world.raise_on_all_ranks():
        check_toolchain(recipe.config.compile, world.device, recipe.config.model.uses_mx)
        return kernels_for(recipe, world.device, dtype, conversations)


def _build_checked_model(
    recipe: Recipe, meshes: Meshes, world: World, dtype: torch.dtype, kernels: Kernels
) -> ParallelModel:
    """Builds this rank's stages with empty weights, checks them, and connects the ranks that they will talk to."""
    config = recipe.config
    with world.raise_on_all_ranks():
        masking = kernels.attention.document_masking
        fsdp = dtype != torch.float32 or config.training.enable_cpu_offload
        check_module(recipe.shape, recipe.layout, config.parallelism, world.device, recipe.pipeline, masking, fsdp)
        check_parameters_are_used(recipe.shape, world.device, recipe.max_seq_len)
        check_blank_sequences(recipe.shape, [phase.batch for phase in recipe.reached_phases], world.device)
        model = build_model(recipe, meshes, world.device, dtype, kernels)
        check_sharding(model.weights, model.description, recipe.layout, config.parallelism, config.training.bitwise)
    _check_settings_apply(recipe, model, world)
    connect_ranks(recipe, model, meshes, world.device)
    return model


def _initialise(model: ParallelModel, recipe: Recipe, meshes: Meshes, world: World) -> None:
    with task("initialising the weights"), meshes.without_timeout(world):
        initialise_weights(model.weights, recipe)


def _compile(recipe: Recipe, model: ParallelModel, meshes: Meshes, world: World) -> tuple[float, dict[str, str]]:
    """Compiles the model if the job asks for it. Returns the seconds that took, and the compiler's plots."""
    config = recipe.config
    with task("compiling"), meshes.without_timeout(world), pareto_plots(config, world) as plots:
        compile_seconds = _compile_now(recipe, model, world.device) if config.compile.is_on else 0.0
    return compile_seconds, plots


def _build_connected_optimizer(
    recipe: Recipe, model: ParallelModel, meshes: Meshes, world: World, dtype: torch.dtype, kernels: Kernels
) -> ModelOptimizer:
    levels = meshes.split_large_groups() if spec_of(recipe.config.optimizer).whole_matrices else {}
    optimizer = build_optimizer(recipe, model, levels, dtype, kernels, on_cpu=world.device.type == "cpu")
    if optimizer.exchange:
        with task("connecting the ranks"):
            connect_all_pairs(optimizer.exchange.all_to_all_groups, world.device)
    return optimizer


def build_objective(recipe: Recipe, model: ParallelModel, meshes: Meshes, device: torch.device) -> Objective:
    """Attaches the terms of the loss to the model. It must precede the compiler's first pass."""
    shape, description, exact = recipe.shape, model.description, recipe.config.training.bitwise

    def modules(kind: str) -> list[nn.Module]:
        return [module for stage in model.stages for _, module in units_of(stage, description, kind)]

    depth = description.cost.mtp_depth
    objective = Objective(meshes, device, (*LocalBatch._fields, "mtp_labels") if depth else LocalBatch._fields)
    if depth:
        assert isinstance(shape, DecoderShape)
        objective.add(MultiTokenLoss(shape, objective.cross_entropy, modules("head"), device, exact))
    if weight := recipe.config.training.z_loss_weight:
        objective.add(OutputZLoss(weight, modules("head"), device, exact))
    if description.routers:
        assert isinstance(shape, DecoderShape)
        own = {layer: moe for stage in model.stages for layer, moe in sparse_layers(stage, description).items()}
        layers = shape.spec.mtp_indices, description.forward_only_layers
        objective.add(LoadBalancer(description.routers, own, shape.balancing, meshes, device, exact, *layers))
    objective.add_hidden_state_losses(shape.loss_terms(), model.stages, modules("norm"))
    return objective


def _check_settings_apply(recipe: Recipe, model: ParallelModel, world: World) -> None:
    """Checks the settings that name parts of the model, which only all ranks together know whole."""
    config = recipe.config
    params = model.description.unique_params
    check_something_trains(model.description)
    if config.optimizer.groups:
        check_groups(config.optimizer.groups, params)
    if config.model.converters:
        check_filter(config, model.stages, world)
    if config.activation_checkpoint.by_operator:
        linears = [name for stage in model.stages for name in block_linears(stage, model.description)]
        for note in unmatched_forced_notes(config.activation_checkpoint, world.merge(dict.fromkeys(linears))):
            logger.warning(f"note: {note}")
    if (
        recipe.cost.is_sparse
        and world.device.type == "cuda"
        and torch.cuda.get_device_capability(world.device)[0] not in (9, 10)
    ):
        logger.warning(
            "note: PyTorch has a grouped matmul only for compute capability 9 and 10. On this GPU it runs the experts "
            "one by one, and waits for the device each time."
        )
    offloads = config.training.enable_cpu_offload or any(group.offload_state for group in config.optimizer.groups)
    if offloads and world.device.type == "cpu":
        logger.warning("note: training.enable_cpu_offload and offload_state save no memory on a CPU.")


def _compile_now(recipe: Recipe, model: ParallelModel, device: torch.device) -> float:
    """Runs a blank batch of each phase forward and backward, and drops the gradients, so that no step compiles."""
    logger.info("Compiling. A restart reuses the result.")
    start = time.perf_counter()
    sizes = dict.fromkeys(map(local_batch_shape, reversed(recipe.reached_phases)))
    try:
        with falling_back(recipe), model.without_effect():
            model.runner.begin()
            for rows, columns in sizes:
                blank = LocalBatch.zeros(rows, columns, recipe.cost.mtp_depth, device)
                with selecting(Selection(step_seed=0, first=0, rows=rows, length=columns * recipe.layout.cp)):
                    model.runner.run(blank, 1.0, last=True)
            model.runner.finish()
    except RuntimeError as error:
        if cause := compiler_failure(error):
            backend = recipe.config.compile.backend
            raise InputError(
                f"compile.backend = {backend!r} cannot run here: {cause}. Turn compile.enable off."
            ) from None
        raise
    synchronize(device)
    seconds = time.perf_counter() - start
    logger.info(f"Compiled in {seconds:.1f} s.")
    return seconds


def build_optimizer(
    recipe: Recipe, model: ParallelModel, levels: Levels, dtype: torch.dtype, kernels: Kernels, on_cpu: bool
) -> ModelOptimizer:
    config = recipe.config
    compute = Compute(dtype, kernels.matmul, config.debug.reference_kernels, on_cpu, config.training.bitwise)
    return ModelOptimizer(model.weights, config.optimizer, compute, model.description.params, levels)


def build_step(
    recipe: Recipe,
    model: ParallelModel,
    objective: Objective,
    optimizer: ModelOptimizer,
    meshes: Meshes,
    device: torch.device,
    seed: int,
) -> TrainStep:
    config = recipe.config
    update: Update
    if config.optimizer.early_step_in_backward:
        update = InBackward(optimizer, deferred={each.name for each in model.shared})
    else:
        norm = GlobalGradNorm(optimizer.weights.values(), device)
        if config.training.bitwise:
            norm = ExactGradNorm(optimizer.weights.values(), device, compiled=fuses_exact_sums(recipe, device))
        update = AfterBackward(optimizer, config.training.max_norm, norm)

    def lr_at(scheduled: int, step: int, rewarmup: Rewarmup | None) -> float:
        factor = lr_factor(scheduled, config.lr_scheduler, config.training.steps, rewarmup)
        return config.optimizer.lr * factor * recipe.timeline.at(step).lr_scale

    guard = StepGuard(config.training, device)
    seeds = RuntimeSeeds(seed, meshes, has_dropout=any(any(dropouts_of(stage)) for stage in model.stages))
    step = TrainStep(model.runner, objective, update, guard, recipe.timeline, lr_at, seeds, grid=model.grid)
    if decay := config.training.ema_decay:
        first, frozen = config.training.ema_start_step, model.weights.keys() - optimizer.weights.keys()
        step.ema = WeightEMA(model.weights, decay, first, device, config.training.bitwise, frozen)
    if every := config.metrics.layer_stats_freq:
        step.layer_stats = LayerStats(model, optimizer, every, device)
    return step
