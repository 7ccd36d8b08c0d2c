"""Resolves a pipeline's stages, their ranks and its microbatches, and checks that its schedule can run them."""

import itertools
import math
from dataclasses import dataclass, replace

from torchtitan.config.schema import Config, ParallelismConfig
from torchtitan.errors import InputError, either
from torchtitan.layout import split_points
from torchtitan.layout.degrees import BatchPlan, divisors, even_part, multiples_around
from torchtitan.layout.model_cost import ModelCost
from torchtitan.layout.schedule_csv import ScheduleTable, read_table

ONE_STAGE_PER_RANK = ("GPipe", "1F1B")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
IN_ROUNDS = ("Interleaved1F1B", "InterleavedZeroBubble")
TABLE = "PipelineScheduleMulti"

# In the bitwise mode, the most microbatches of an accumulation step for each pipeline rank, unless the job sets their
# number. More would shrink the bubble, but each has receive buffers, and some schedules keep its activations.
_BITWISE_MICROBATCHES, _BITWISE_BREADTH_FIRST = 8, 2

_RIVALS = (
    ("pipeline_parallel_microbatches", "pipeline_parallel_microbatch_size"),
    ("pipeline_parallel_split_points", "module_fqns_per_model_part", "pipeline_parallel_layers_per_stage"),
)


@dataclass(frozen=True)
class PipelinePlan:
    schedule: str
    stages: tuple[split_points.Stage, ...]
    stage_ranks: tuple[int, ...]
    microbatches: int
    microbatch_size: int
    table: ScheduleTable | None

    @property
    def splits_backward(self) -> bool:
        if self.table:
            return any(action.kind == "W" for action in self.table.actions)
        return self.schedule in ("InterleavedZeroBubble", *V_SHAPED)

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, owner in enumerate(self.stage_ranks) if owner == rank]

    def fitted(self, batch: BatchPlan) -> BatchPlan:
        """Returns the batch in this pipeline's accumulation steps."""
        return replace(batch, local_batch_size=self.microbatches * self.microbatch_size)


def resolve_pipeline(config: Config, model: ModelCost, batch: BatchPlan, forward_only: int = 0) -> PipelinePlan | None:
    """`forward_only` counts the first blocks that have no backward pass."""
    parallelism, seq_len = config.parallelism, config.training.seq_len
    for rivals in _RIVALS:
        given = [f"parallelism.{name}" for name in rivals if getattr(parallelism, name)]
        if len(given) > 1:
            raise InputError(f"{given[0]} and {given[1]} decide the same thing. Keep one of them.")
    pp = parallelism.pipeline_parallel_degree
    if pp == 1:
        return None
    csv = parallelism.pipeline_parallel_schedule_csv
    table = read_table(csv, pp) if csv else None
    schedule = TABLE if table else parallelism.pipeline_parallel_schedule
    if schedule == TABLE and not table:
        raise InputError(f"The {TABLE} schedule needs a CSV file in parallelism.pipeline_parallel_schedule_csv.")

    named = split_points.named_stages(parallelism, model)
    count = _stage_count(parallelism, model, schedule, table, named)
    microbatches, size = _Microbatching(parallelism, schedule, table).choose(config, batch)
    plan = PipelinePlan(
        schedule,
        tuple(named or split_points.balanced_stages(parallelism, model, seq_len, count, forward_only)),
        table.stage_ranks if table else _stage_ranks(schedule, pp, count),
        microbatches,
        size,
        table,
    )
    if plan.splits_backward and parallelism.fsdp_reshard_after_forward == "always":
        raise InputError(
            f'parallelism.fsdp_reshard_after_forward = "always" gives wrong gradients under {schedule}, which reads '
            'the weights again in its second backward pass. Use "default".'
        )
    return plan


def _stage_count(
    parallelism: ParallelismConfig,
    model: ModelCost,
    schedule: str,
    table: ScheduleTable | None,
    named: list[split_points.Stage] | None,
) -> int:
    pp = parallelism.pipeline_parallel_degree
    per_rank = 1 if schedule in ONE_STAGE_PER_RANK else 2
    usual = len(table.stage_ranks) if table else per_rank * pp
    count, source = usual, f"parallelism.pipeline_parallel_degree = {pp}"
    if named:
        key = "pipeline_parallel_split_points" if parallelism.pipeline_parallel_split_points else _RIVALS[1][1]
        count, source = len(named), f"parallelism.{key}"
    elif size := parallelism.pipeline_parallel_layers_per_stage:
        count = split_points.stages_of_size(parallelism, size, model.n_layers)
        source = f"parallelism.pipeline_parallel_layers_per_stage = {size}"

    looped = schedule in (*IN_ROUNDS, "LoopedBFS")
    if count % pp if looped else count != usual:
        wanted = either(multiples_around(count, pp)) if looped else usual
        raise InputError(f"{source} makes {count} stages, but {schedule} on {pp} pipeline ranks needs {wanted}.")
    if not named and count > model.n_layers:
        raise InputError(
            f"{source} makes {count} stages under {schedule}, more than the model's {model.n_layers} layers. "
            f"Use at most {model.n_layers} stages: a pipeline degree of {max(1, model.n_layers // per_rank)} or less."
        )
    return count


def _stage_ranks(schedule: str, pp: int, count: int) -> tuple[int, ...]:
    if schedule in V_SHAPED:
        return (*range(pp), *reversed(range(pp)))
    return tuple(stage % pp for stage in range(count))


class _Microbatching:
    """Chooses the number and the size of an accumulation step's microbatches, such that a schedule can run them."""

    def __init__(self, parallelism: ParallelismConfig, schedule: str, table: ScheduleTable | None) -> None:
        self._schedule, self._table, self._pp = schedule, table, parallelism.pipeline_parallel_degree
        self._count = parallelism.pipeline_parallel_microbatches
        self._size = parallelism.pipeline_parallel_microbatch_size
        self._least = table.microbatches if table else {"1F1B": self._pp, "DualPipeV": 2 * self._pp}.get(schedule, 1)

    def choose(self, config: Config, batch: BatchPlan) -> tuple[int, int]:
        if config.training.bitwise:
            return self._bitwise_count(batch), batch.unit
        limit, local = config.training.local_batch_size, batch.local_batch_size
        if batch.is_even and (count := self._dividing(local)):
            return count, local // count
        # A job that is run as it is written must suit its schedule by itself.
        if not (batch.is_even and local == limit) and (padded := self._padded(batch.longest_share, limit)):
            return padded
        raise self._refusal(limit)

    def _suits(self, count: int) -> bool:
        if self._table:
            return count == self._least
        return count >= self._least and (self._schedule not in IN_ROUNDS or count % max(1, count // self._pp) == 0)

    def _dividing(self, local_batch_size: int) -> int | None:
        """Returns the most microbatches into which the settings let that many sequences be split."""
        for count in reversed(divisors(local_batch_size)):
            if self._suits(count) and self._count in (None, count) and self._size in (None, local_batch_size // count):
                return count
        return None

    def _padded(self, share: int, limit: int) -> tuple[int, int] | None:
        """Holds `share` in the fewest accumulation steps of at most `limit` sequences, with the fewest blank ones."""
        if count := self._count or (self._least if self._table else None):
            if count * (self._size or 1) > limit or not self._suits(count):
                return None
            return count, self._size or even_part(math.ceil(share / count), limit // count)
        size = self._size or 1
        count = self._count_for(math.ceil(share / size), limit // size)
        return (count, size) if count else None

    def _count_for(self, microbatches: int, limit: int) -> int | None:
        """Returns the smallest number that suits, and runs that many microbatches in the fewest accumulation steps."""
        if most := next(filter(self._suits, range(limit, 0, -1)), None):
            return next(filter(self._suits, itertools.count(even_part(microbatches, most))))
        return None

    def _bitwise_count(self, batch: BatchPlan) -> int:
        if self._size not in (None, batch.unit):
            raise InputError(
                f"parallelism.pipeline_parallel_microbatch_size = {self._size} contradicts "
                f"training.bitwise_microbatch_size = {batch.unit}, which is the size of a pipeline's microbatches in "
                f"the bitwise mode. Leave it out, or set it to {batch.unit}."
            )
        if self._count and not self._suits(self._count):
            nearest = self._count_for(self._count, self._count + self._pp) or self._least
            raise InputError(
                f"parallelism.pipeline_parallel_microbatches = {self._count} does not suit {self._schedule} on "
                f"{self._pp} pipeline ranks. Leave it out, or use {nearest}."
            )
        is_breadth_first = self._schedule in ("GPipe", "LoopedBFS")
        most = self._pp * (_BITWISE_BREADTH_FIRST if is_breadth_first else _BITWISE_MICROBATCHES)
        return self._count or self._count_for(batch.longest_share // batch.unit, most) or self._least

    def _refusal(self, local_batch_size: int) -> InputError:
        pipeline, least = f"{self._schedule} on {self._pp} pipeline ranks", self._least
        counts = [count for count in divisors(local_batch_size) if self._suits(count)]
        if not counts:
            return InputError(
                f"{pipeline} needs {'exactly' if self._table else 'at least'} {least} microbatches, but a rank has "
                f"{local_batch_size} sequences per accumulation step. Set training.local_batch_size to {least}, or a "
                "multiple."
            )
        if self._count:
            setting, allowed = f"microbatches = {self._count}", counts
        else:
            setting, allowed = f"microbatch_size = {self._size}", [local_batch_size // n for n in reversed(counts)]
        return InputError(
            f"parallelism.pipeline_parallel_{setting} does not suit {pipeline} with {local_batch_size} sequences per "
            f"accumulation step. Use {either(allowed)}."
        )
