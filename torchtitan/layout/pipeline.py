"""Resolves a pipeline's stages, their ranks and its microbatches, and checks that its schedule can run them."""

from dataclasses import dataclass

from torchtitan.config.schema import ParallelismConfig
from torchtitan.errors import InputError, either
from torchtitan.layout import split_points
from torchtitan.layout.degrees import divisors, multiples_around
from torchtitan.layout.model_cost import ModelCost
from torchtitan.layout.schedule_csv import ScheduleTable, read_table

ONE_STAGE_PER_RANK = ("GPipe", "1F1B")
V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
IN_ROUNDS = ("Interleaved1F1B", "InterleavedZeroBubble")
TABLE = "PipelineScheduleMulti"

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
    table: ScheduleTable | None

    @property
    def splits_backward(self) -> bool:
        if self.table:
            return any(action.kind == "W" for action in self.table.actions)
        return self.schedule in ("InterleavedZeroBubble", *V_SHAPED)

    def stages_of(self, rank: int) -> list[int]:
        return [stage for stage, owner in enumerate(self.stage_ranks) if owner == rank]


def resolve_pipeline(
    parallelism: ParallelismConfig, model: ModelCost, seq_len: int, local_batch_size: int
) -> PipelinePlan | None:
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
    plan = PipelinePlan(
        schedule,
        tuple(named or split_points.balanced_stages(parallelism, model, seq_len, count)),
        table.stage_ranks if table else _stage_ranks(schedule, pp, count),
        _microbatches(parallelism, schedule, table, local_batch_size),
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


def _microbatches(
    parallelism: ParallelismConfig, schedule: str, table: ScheduleTable | None, local_batch_size: int
) -> int:
    pp = parallelism.pipeline_parallel_degree
    least = table.microbatches if table else {"1F1B": pp, "DualPipeV": 2 * pp}.get(schedule, 1)

    def suits(count: int) -> bool:
        if table:
            return count == least
        return count >= least and (schedule not in IN_ROUNDS or count % max(1, count // pp) == 0)

    counts = [count for count in divisors(local_batch_size) if suits(count)]
    if not counts:
        raise InputError(
            f"{schedule} on {pp} pipeline ranks needs {'exactly' if table else 'at least'} {least} microbatches, "
            f"but a rank has {local_batch_size} sequences per accumulation step. Set training.local_batch_size and "
            f"training.global_batch_size to give each data-parallel rank {least} at once, or a multiple."
        )
    if count := parallelism.pipeline_parallel_microbatches:
        key, given, allowed = "pipeline_parallel_microbatches", count, counts
    elif size := parallelism.pipeline_parallel_microbatch_size:
        key, given, allowed = (
            "pipeline_parallel_microbatch_size",
            size,
            [local_batch_size // n for n in reversed(counts)],
        )
        count = local_batch_size // size
    else:
        return counts[-1]
    if given not in allowed:
        raise InputError(
            f"parallelism.{key} = {given} does not suit {schedule} on {pp} pipeline ranks with "
            f"{local_batch_size} sequences per accumulation step. Use {either(allowed)}."
        )
    return count
