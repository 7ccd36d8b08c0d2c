"""Reads a model's `generation_config.json`, whose sampling options apply where a flag or a task leaves them open."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchtitan.checkpoint.interop.hf_config import GENERATION
from torchtitan.errors import InputError, shown
from torchtitan.evaluation.generation.request import SAMPLING_OPTIONS, GenerationRequest, Sampling
from torchtitan.log import logger

# The options of `transformers`' `generate` that change its text and are not implemented, with their neutral values.
NOT_IMPLEMENTED: Mapping[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length", "min_new_tokens"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "sequence_bias", "begin_suppress_tokens", "stop_strings"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "top_h")),
    **dict.fromkeys(("dola_layers", "watermarking_config")),
}


def is_neutral(name: str, value: Any) -> bool:
    """Returns whether the option is one that is not implemented, with a value that changes nothing."""
    return name in NOT_IMPLEMENTED and (value in (None, []) or value == NOT_IMPLEMENTED[name])


def with_options(sampling: Sampling, options: Mapping[str, Any], where: str) -> Sampling:
    """Applies options in the terms of `transformers`, where null and a `top_k` of 0 turn an option off."""
    for name, value in options.items():
        try:
            if value is None or (name == "top_k" and value in (0, -1)):
                value = getattr(Sampling, name)
            elif type(value) not in ((int,) if name == "top_k" else (int, float)):
                raise TypeError
            sampling = replace(sampling, **{name: value})
        except (InputError, TypeError):
            raise InputError(f"{where} has {name} = {shown(value)}, which is not a valid value.") from None
    return sampling


def model_sampling(generation: Mapping[str, Any], model: str, names: tuple[str, ...] = SAMPLING_OPTIONS) -> Sampling:
    """Returns the file's values for `names`, and warns of any option there that is not implemented."""
    where = f"The {GENERATION} of {model}"
    if others := [name for name in NOT_IMPLEMENTED if not is_neutral(name, generation.get(name))]:
        settings = ", ".join(f"{name} = {shown(generation[name])}" for name in others)
        logger.warning(f"note: {model} asks for {settings} in its {GENERATION}, which is not implemented here.")
    listed = generation.get("suppress_tokens")
    suppressed = tuple(token for token in listed if type(token) is int) if isinstance(listed, list) else ()
    options = {name: generation[name] for name in names if name in generation}
    return with_options(Sampling(suppressed=suppressed), options, where)


def resolve_sampling(request: GenerationRequest, generation: Mapping[str, Any], model: str) -> Sampling:
    own = model_sampling(generation, model, request.left_open)
    if generation.get("do_sample") is False:
        own = replace(own, temperature=0.0)
    taken = {name: getattr(own, name) for name in request.left_open if getattr(own, name) != getattr(Sampling, name)}
    sampling = replace(request.sampling, suppressed=own.suppressed, **taken)
    if used := [name for name in taken if sampling.temperature or name in ("temperature", "repetition_penalty")]:
        flags = " ".join(f"--{name.replace('_', '-')} {taken[name]}" for name in used)
        logger.info(f"The model's {GENERATION} gives {flags}.")
    return sampling
