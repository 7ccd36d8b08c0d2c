"""Scores a checkpoint on held-out data, with the trainer's own model and validation."""

import math
from dataclasses import dataclass, field
from typing import Any

from torchtitan.checkpoint.loading import Opened
from torchtitan.checkpoint.open import open_any, resolve_model
from torchtitan.checkpoint.state import State
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.data.files.listing import TOKENS, find_files, kind_of
from torchtitan.data.migrate import as_trained
from torchtitan.data.remote.discovery import listed_once
from torchtitan.data.saved_position import SavedData
from torchtitan.data.spec import SourceSpec
from torchtitan.data.tokens.tokenizer_check import check_tokenizer, note_idle_dtypes
from torchtitan.errors import InputError
from torchtitan.evaluation.held_out import HeldOutSets, open_on_all_ranks, scorer_for
from torchtitan.evaluation.loading import load_weights
from torchtitan.layout.degrees import sequence_multiple
from torchtitan.model_builder import build_model, connect_ranks, kernels_for
from torchtitan.parallel.forward_only import Scorer
from torchtitan.parallel.plugin_check import check_module
from torchtitan.recipe.resolve import Recipe, runnable_recipe
from torchtitan.runtime.device import compute_dtype
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.seeds import set_determinism
from torchtitan.runtime.world import World
from torchtitan.storage.locations import is_url
from torchtitan.tokenizer.loading import load_tokenizer

DEFAULT_LENGTH = 2048


@dataclass(frozen=True)
class Evaluation:
    loss: float
    perplexity: float
    accuracy: float
    tokens: int
    seq_len: int
    precision: str
    seconds: float
    bits_per_byte: float | None = None
    sources: dict[str, dict[str, float]] = field(default_factory=dict)


def evaluate(world: World, config: Config, checkpoint: str, specs: dict[str, SourceSpec]) -> Evaluation:
    opened = open_any(checkpoint, config, world)
    with world.raise_on_all_ranks():
        config, shape, tokenizer = resolve_model(config, opened)
        if tokenizer is None and not all(map(_is_tokens, specs.values())):
            raise InputError(f"{opened.name} has no tokenizer that fits its model. Name one as --model.tokenizer_path.")
        seq_len = config.validation.seq_len or _known_length(opened.state, shape.max_positions)
        shape.check_length(seq_len, "--seq-len")
        recipe = forward_only_recipe(config, opened.state, seq_len, world.size)

    batch = max(config.training.global_batch_size, 0) or config.training.local_batch_size
    most, reader = max(0, config.validation.steps) * batch, tokenizer or load_tokenizer()
    listed = _as_held_out(specs, config, opened.state, world)
    sets = open_on_all_ranks(listed, recipe, reader, world, seq_len, most, masks=True)
    corpora = [each.corpus for each in sets.values()]
    with world.raise_on_all_ranks():
        learned = tokenizer is not None and not config.model.tokenizer_path
        check_tokenizer(corpora, reader, config, lenient=False, learned=learned)
    note_idle_dtypes([specs[name] for name in sets], corpora, config)

    conversations = any(each.conversations for each in sets.values())
    scorer = load_scorer(recipe, Meshes(recipe.layout, world.device.type), opened, world, conversations)
    held_out = HeldOutSets(sets, tokenizer, shape.vocab_size)
    score = held_out.score(scorer, config.parallelism, config.validation.local_batch_size)
    perplexity = math.inf if score.loss > 700 else math.exp(score.loss)
    precision = str(scorer.dtype).removeprefix("torch.")
    sources = {name: each.figures() | {"tokens": each.tokens} for name, each in score.sets.items()}
    return Evaluation(
        score.loss,
        perplexity,
        score.accuracy,
        score.tokens,
        seq_len,
        precision,
        score.seconds,
        score.bits_per_byte,
        sources,
    )


def _as_held_out(specs: dict[str, SourceSpec], config: Config, state: State, world: World) -> dict[str, SourceSpec]:
    """A side of `validation.split` is the one that the checkpoint's run held out, so that none of it was trained on."""
    saved = SavedData(state.progress.data, "") if state.progress and state.progress.data else None
    theirs = saved.state.get("listings", {}) if saved else {}
    kept = {spec.address: theirs[spec.address] for spec in specs.values() if spec.split and spec.address in theirs}
    listings = listed_once(list(specs.values()), kept, world)
    with world.raise_on_all_ranks():
        return {
            name: as_trained(spec.listed(listings), config.data, saved if spec.split else None, state.settings)
            for name, spec in specs.items()
        }


def load_scorer(recipe: Recipe, meshes: Meshes, opened: Opened, world: World, conversations: bool = False) -> Scorer:
    set_determinism(recipe.config.debug)
    dtype = compute_dtype(recipe.config.training.mixed_precision_param, world.device)
    with world.raise_on_all_ranks():
        kernels = kernels_for(recipe, world.device, dtype, conversations)
        masking = kernels.attention.document_masking
        check_module(recipe.shape, recipe.layout, recipe.config.parallelism, world.device, recipe.pipeline, masking)
        model = build_model(recipe, meshes, world.device, dtype, kernels)
    connect_ranks(recipe, model, meshes, world.device)
    load_weights(model.weights, model.buffers(), opened, world)
    return scorer_for(model, recipe, meshes, world, dtype)


def _is_tokens(data: SourceSpec) -> bool:
    if data.name or not data.path or is_url(data.path):
        return data.name == "synthetic"
    return kind_of(find_files(data.path, data.path_key, wanted=data.wanted(None), quiet=True)[0]) == TOKENS


def _known_length(state: State, limit: int | None) -> int:
    usual = min(DEFAULT_LENGTH, state.hints.get("context_length", limit or DEFAULT_LENGTH))
    return state.trained_length or usual


def forward_only_recipe(config: Config, state: State, seq_len: int, ranks: int) -> Recipe:
    """Only the model and the layout are taken from a training file."""
    multiple = sequence_multiple(config.parallelism)
    kept = {name: getattr(config, name) for name in ("job", "model", "data", "parallelism", "compile", "debug")}
    changes: dict[str, Any] = {
        "training.seq_len": -(-seq_len // multiple) * multiple,
        "training.local_batch_size": config.training.local_batch_size,
        "training.mixed_precision_param": config.training.mixed_precision_param,
        "activation_checkpoint.mode": "none",
        "model.converters": [],
        "data.sources": [],
        "validation.local_batch_size": config.validation.local_batch_size,
    }
    if config.debug.seed is None:  # which gives a plugin's unsaved buffers the values that they had in training
        changes["debug.seed"] = state.settings.get("debug.seed")
    return runnable_recipe(replace(Config(**kept), changes), ranks)
