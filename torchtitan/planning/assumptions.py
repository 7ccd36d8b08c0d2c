"""Chooses the sizes that `plan` assumes, in place of the debug job's, for a real model that comes with no file."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torchtitan.config.flags import parse_flags
from torchtitan.config.schema import Config
from torchtitan.layout.degrees import round_up
from torchtitan.models.families import describe
from torchtitan.models.resolve import resolve_shape

_LEAST_PARAMETERS = 10**8  # of a real model that has its sizes from keys, and not from a flavor
_SEQ_LEN = 4096
_TOKENS_A_STEP = 2**22
_TOKENS_A_PARAMETER = 20  # the compute-optimal ratio of Hoffmann et al., 2022


class AssumedSizes(NamedTuple):
    flags: list[str]
    notes: list[str]


def is_real_with_no_file(config: Config, flags: Sequence[str]) -> bool:
    """Returns whether a model that is no toy would take its job's sizes from the debug job."""
    if "job.config_file" in parse_flags(flags):
        return False
    shape = resolve_shape(config.model)
    return config.model.flavor.lower() != "debugmodel" or describe(shape).cost.parameters >= _LEAST_PARAMETERS


def debug_length_notes(config: Config, flags: Sequence[str]) -> list[str]:
    """Warns of the debug job's length, which `estimate` keeps since it judges the job that the flags would launch."""
    if "training.seq_len" in parse_flags(flags) or not is_real_with_no_file(config, flags):
        return []
    length = config.training.seq_len
    return [f"With no file, this job has the debug job's sequences of {length} tokens. Set training.seq_len."]


def assumed_sizes(config: Config, flags: Sequence[str], ranks: int) -> AssumedSizes:
    """Returns flags for the sequence length, the global batch and the run's length, each unless `flags` set it."""
    if not is_real_with_no_file(config, flags):
        return AssumedSizes([], [])
    given, shape = parse_flags(flags), resolve_shape(config.model)
    cost = describe(shape).cost
    sizes, phrases = {}, []
    length = config.training.seq_len
    if "training.seq_len" not in given:
        sizes["training.seq_len"] = length = min(_SEQ_LEN, shape.max_positions or _SEQ_LEN)
        phrases.append(f"sequences of {length:,} tokens")
    if given.keys().isdisjoint({"training.global_batch_size", "training.local_batch_size"}):
        # A power of two for each rank divides into the most local batches and microbatches.
        each = 2 ** max(0, round(math.log2(_TOKENS_A_STEP / length / ranks)))
        unit = config.training.bitwise_microbatch_size if config.training.bitwise else 1
        sizes["training.global_batch_size"] = batch = ranks * round_up(each, unit)
        phrases.append(f"{batch:,} sequences a step")
    if given.keys().isdisjoint({"training.steps", "training.total_tokens", "training.tokens_per_parameter"}):
        sizes["training.total_tokens"] = tokens = _TOKENS_A_PARAMETER * cost.active_parameters
        kind = "active parameter" if cost.is_sparse else "parameter"
        phrases.append(f"{tokens:,} tokens in all, or {_TOKENS_A_PARAMETER} for each {kind}")
    if not sizes:
        return AssumedSizes([], [])
    note = f"With no file, this assumes {'; '.join(phrases)}. For your own job, set {', '.join(sizes)}."
    return AssumedSizes([f"--{key}={value}" for key, value in sizes.items()], [note])
