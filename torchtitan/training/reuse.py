"""Which of a checkpoint's trained tensors a job keeps, and which it would discard."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torchtitan.checkpoint.state import Progress
from torchtitan.checkpoint.tensors import EMA, TensorSource, weight_shapes
from torchtitan.checkpoint.vocabulary import ExtendedSource
from torchtitan.models.families import family_of
from torchtitan.models.spec import EXPERT_COUNTS, MOE
from torchtitan.training.job import Job

_NAMED = 3


@dataclass(frozen=True)
class Reuse:
    """It is the same on every rank."""

    source: ExtendedSource
    keeps_average: bool
    discarded: Sequence[str]
    forbidden: Sequence[str]  # those of them that `checkpoint.reinitialize` does not name

    def refusal(self, checkpoint: str, patterns: Sequence[str]) -> str:
        """Says what would be lost, and what allows it."""
        wanted = ", ".join(f"'{each}'" if "\\" in each else f'"{each}"' for each in [*patterns, *self._patterns()])
        lost, keep = [], ""
        if weights := [name for name in self.forbidden if not name.startswith(EMA)]:
            lost.append(f"the trained {listed(weights)}")
        if len(weights) < len(self.forbidden):
            lost.append("the running average of the weights")
            keep = " To keep it, leave training.ema_decay and ema_start_step as they were, and load train_state."
        return (
            f"This job would discard {', and '.join(lost)}, which {checkpoint} holds.{keep} To train without what is "
            f"lost, set checkpoint.reinitialize = [{wanted}]."
        )

    def _patterns(self) -> list[str]:
        """Few and short: one for the layers that go whole, and one for each part that goes from other layers."""
        kept = {_layer_of(name) for name in weight_shapes(self.source).keys() - set(self.discarded)}
        whole: dict[str, set[int]] = {}
        patterns = []
        for name in self.forbidden:
            if name.startswith(EMA):
                patterns.append(EMA.rstrip("."))
            elif (layer := _layer_of(name)) is None:
                patterns.append(name)
            elif layer in kept:
                patterns.append(f"{layer[0]}.*.{name.removeprefix(f'{layer[0]}.{layer[1]}.').partition('.')[0]}")
            else:
                whole.setdefault(layer[0], set()).add(layer[1])
        layers = [f"{blocks}.({'|'.join(map(str, sorted(indices)))})[.]" for blocks, indices in whole.items()]
        return [*layers, *dict.fromkeys(patterns)]


def _layer_of(name: str) -> tuple[str, int] | None:
    match = re.match(r"(.+?)\.(\d+)\.", name)
    return (match[1], int(match[2])) if match else None


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more


def is_count(name: str) -> bool:
    """Whether it is the last step's count of each expert's tokens, which belongs to the run and not to its weights."""
    return name.endswith(f".{MOE}.{EXPERT_COUNTS}")


def plan_reuse(job: Job, stored: TensorSource, progress: Progress | None, keeps_step: bool) -> Reuse:
    """All ranks call it together. `progress` is the checkpoint's, unless the job takes only its weights."""
    config = job.recipe.config
    # The ranks of a pipeline hold different tensors.
    needed = job.world.merge({name: each.shape for name, each in (*job.model.weights.items(), *job.model.buffers())})

    def is_named(name: str) -> bool:
        return any(re.search(pattern, name) for pattern in config.checkpoint.reinitialize)

    origins = {name: origin for name, origin in _vocabulary_origins(job, stored, needed).items() if not is_named(name)}
    source = ExtendedSource(stored, origins, needed)
    weights = weight_shapes(source)
    discarded = [name for name, shape in weights.items() if needed.get(name) != shape and not is_count(name)]

    has_average = progress is not None and progress.ema_shares > 0
    is_averaging = progress is not None and keeps_step and progress.step >= config.training.ema_start_step
    keeps_average = has_average and is_averaging and job.step.average is not None
    if has_average and not keeps_average and config.checkpoint.saves:
        discarded += [EMA + name for name in weights if EMA + name in source.shapes]
    discarded.sort()
    return Reuse(source, keeps_average, discarded, [name for name in discarded if not is_named(name)])


def _vocabulary_origins(job: Job, stored: TensorSource, needed: Mapping[str, torch.Size]) -> dict[str, str]:
    """For each weight with a row for each token that the checkpoint has in another form, the name that it has there."""
    plan, shapes = family_of(job.recipe.shape).plan, stored.shapes
    embedding, head, bias = f"{plan.embedding}.weight", f"{plan.head}.weight", f"{plan.head}.bias"
    origins = {embedding: embedding, head: head if head in shapes else embedding, bias: bias}
    return {
        name: origin
        for name, origin in origins.items()
        if name in needed and origin in shapes and shapes.get(name) != needed[name]
        if shapes[origin][1:] == needed[name][1:] and shapes[origin][0] <= needed[name][0]
    }
