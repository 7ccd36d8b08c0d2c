"""Scores a checkpoint on held-out data, with the trainer's own model and validation."""

import math
from dataclasses import dataclass, field

from torchtitan.checkpoint.open import open_any, resolve_model
from torchtitan.checkpoint.state import State
from torchtitan.config.schema import Config
from torchtitan.data.files.listing import TOKENS, find_files, kind_of
from torchtitan.data.migrate import spec_from_checkpoint
from torchtitan.data.opening import warn_of_unused_dtypes
from torchtitan.data.remote.discovery import listed_once
from torchtitan.data.saved_position import SavedData
from torchtitan.data.spec import SourceSpec
from torchtitan.data.tokens.tokenizer_check import check_tokenizer
from torchtitan.evaluation.held_out import HeldOutSets, open_on_all_ranks
from torchtitan.evaluation.loading import (
    DEFAULT_LENGTH,
    forward_only_recipe,
    load_scorer,
    no_tokenizer_error,
)
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.world import World
from torchtitan.storage.locations import is_url
from torchtitan.tokenizer.loading import load_tokenizer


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
            raise no_tokenizer_error(opened)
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
    warn_of_unused_dtypes([specs[name] for name in sets], corpora, config)

    conversations = any(each.conversations for each in sets.values())
    scorer = load_scorer(recipe, Meshes(recipe.layout, world.device.type), opened, world, conversations)
    held_out = HeldOutSets(sets, tokenizer, shape.vocab_size)
    score = held_out.score(scorer, config)
    return Evaluation(
        loss=score.loss,
        perplexity=math.inf if score.loss > 700 else math.exp(score.loss),
        accuracy=score.accuracy,
        tokens=score.tokens,
        seq_len=seq_len,
        precision=str(scorer.dtype).removeprefix("torch."),
        seconds=score.seconds,
        bits_per_byte=score.bits_per_byte,
        sources={name: each.figures() | {"tokens": each.tokens} for name, each in score.sets.items()},
    )


def _as_held_out(specs: dict[str, SourceSpec], config: Config, state: State, world: World) -> dict[str, SourceSpec]:
    """Makes `validation.split` select what the checkpoint's run held out, so that none of it was trained on."""
    saved = SavedData(state.progress.data, "") if state.progress and state.progress.data else None
    theirs = saved.state.get("listings", {}) if saved else {}
    kept = {spec.address: theirs[spec.address] for spec in specs.values() if spec.split and spec.address in theirs}
    listings = listed_once(list(specs.values()), kept, world)
    with world.raise_on_all_ranks():
        return {
            name: spec_from_checkpoint(
                spec.with_listings(listings), config.data, saved if spec.split else None, state.settings
            )
            for name, spec in specs.items()
        }


def _is_tokens(data: SourceSpec) -> bool:
    if data.name or not data.path or is_url(data.path):
        return data.name == "synthetic"
    return kind_of(find_files(data.path, data.path_key, wanted=data.wanted(None), quiet=True)[0]) == TOKENS


def _known_length(state: State, limit: int | None) -> int:
    usual = min(DEFAULT_LENGTH, state.hints.get("context_length", limit or DEFAULT_LENGTH))
    return state.trained_length or usual
