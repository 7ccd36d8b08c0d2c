"""Runs a sharded teacher forward before each of the student's passes, up to the input of its output layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torchtitan.models.distillation import TEACHER_KEYWORD
from torchtitan.parallel import compat
from torchtitan.parallel.accumulation import LocalBatch, Runner, RunnerWrapper
from torchtitan.parallel.forward_only import Scorer


class HeadInput(nn.Module):
    """Takes the place of the teacher's output layer, which runs a chunk at a time in the student's loss instead."""

    seen: Tensor | None = None

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.seen = hidden
        return hidden


@dataclass(frozen=True)
class Teacher:
    """This rank's part of the teacher. Its weights are held in the compute dtype."""

    scorer: Scorer
    microbatches: Mapping[int, int]  # their number for each local batch size, in a pipeline
    head_input: HeadInput
    head: nn.Linear  # the output layer, which stays on the meta device

    @property
    def stage(self) -> nn.Module:
        return self.scorer.model.stages[0]

    def hidden_states(self, batch: LocalBatch) -> Tensor | None:
        """Returns [batch, this rank's slice of the sequence, dim] on the last stage. All ranks call it together."""
        count = self.microbatches.get(len(batch.tokens), 1)
        parts = [LocalBatch(*fields) for fields in zip(*(field.chunk(count) for field in batch), strict=True)]
        outputs = self.scorer.outputs(parts.__getitem__, count, self._run_last_stage)
        compat.forget_forward_passes(self.stage)
        return (outputs[0] if count == 1 else torch.cat(outputs)) if outputs else None

    def _run_last_stage(self, stage: nn.Module, x: Tensor, batch: LocalBatch) -> Tensor:
        stage(x, batch.positions, None)
        hidden, self.head_input.seen = self.head_input.seen, None
        assert hidden is not None
        return hidden


class _TaughtBatch(LocalBatch):
    inner: LocalBatch
    hidden: Tensor

    def keywords(self, fields: Sequence[str]) -> dict[str, Any]:
        return {**self.inner.keywords(fields), TEACHER_KEYWORD: self.hidden}


class Distilling(RunnerWrapper):
    """Gives the teacher's hidden states to the student's stages with the batch, so a pipeline splits the two alike."""

    def __init__(self, inner: Runner, teacher: Teacher) -> None:
        super().__init__(inner)
        self._teacher = teacher

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> Tensor:
        if (hidden := self._teacher.hidden_states(batch)) is None:
            return super().run(batch, scale, last, fields)
        taught = _TaughtBatch(*batch)
        taught.inner, taught.hidden = batch, hidden
        return super().run(taught, scale, last, fields)
