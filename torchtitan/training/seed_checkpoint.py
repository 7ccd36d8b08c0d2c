"""Writes a job's initial weights as `step-0`, with no data and a little of the model in memory at a time."""

import secrets
from collections.abc import Iterator

import torch

from torchtitan.checkpoint.saver import save_weights
from torchtitan.checkpoint.select import store_of
from torchtitan.checkpoint.state import State
from torchtitan.config.keys import flatten, replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.public import public_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.models.build import build_module, saved_buffers
from torchtitan.models.families import describe
from torchtitan.models.init import fill
from torchtitan.models.resolve import resolve_shape
from torchtitan.storage.errors import reported_as
from torchtitan.tokenizer.loading import load_tokenizer


def write_seed_checkpoint(config: Config) -> None:
    if config.checkpoint.initial_load_path or config.checkpoint.load_only:
        raise InputError(
            "checkpoint.create_seed_checkpoint initialises new weights: unset initial_load_path and load_only."
        )
    seed = secrets.randbits(31) if config.debug.seed is None else config.debug.seed
    import_plugins(config.job.plugins)
    tokenizer = load_tokenizer(config.model.tokenizer_path)
    shape = resolve_shape(config.model, tokenizer.vocab_size)
    model, params = build_module(shape, seed=seed), describe(shape, config.model.depth_init).params

    def weights() -> Iterator[tuple[str, torch.Tensor]]:
        for name, parameter in model.named_parameters():
            weight = torch.empty(parameter.shape)
            fill(weight, name, params[name].init, seed)
            yield name, weight
        yield from saved_buffers(model).items()

    store = store_of(config)
    with reported_as(InputError, f"Cannot write to checkpoint.folder, {store.folder}"):
        store.clear_scratch()
        if 0 in store.numbers():
            store.set_aside(0, "replaced")
    state = State(shape.sizes(), tokenizer.files, flatten(public_config(replace(config, {"debug.seed": seed}))))
    save_weights(store[0], state, weights())
    logger.info(f"Saved {store[0]}, with seed {seed}. A job with checkpoint.enable = true starts from it.")
