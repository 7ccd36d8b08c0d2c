"""Reads a pipeline schedule from a CSV file, and checks that it is complete and cannot deadlock."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torchtitan.errors import InputError, shown
from torchtitan.storage.text import read_small_text

MAX_TABLE_BYTES = 4 * 2**20
_CELL = re.compile(r"(\d{1,6})([FBIW])(\d{1,6})", re.IGNORECASE | re.ASCII)


class PipelineAction(NamedTuple):
    stage: int
    kind: str  # Forward, Backward, or backward's two halves: Input gradient and Weight gradient
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


@dataclass(frozen=True)
class ScheduleTable:
    rows: tuple[tuple[PipelineAction, ...], ...]

    @property
    def actions(self) -> Iterator[PipelineAction]:
        return (action for row in self.rows for action in row)

    @property
    def microbatches(self) -> int:
        return 1 + max(action.microbatch for action in self.actions)

    @property
    def stage_ranks(self) -> tuple[int, ...]:
        owners = {action.stage: rank for rank, row in enumerate(self.rows) for action in row}
        return tuple(owners[stage] for stage in sorted(owners))


def read_table(path: str, pp: int) -> ScheduleTable:
    text = read_small_text(path, "parallelism.pipeline_parallel_schedule_csv", MAX_TABLE_BYTES)
    try:
        table = ScheduleTable(tuple(_rows(text)))
        if len(table.rows) != pp:
            raise InputError(f"it has {len(table.rows)} rows, but pipeline_parallel_degree = {pp} needs one per rank")
        _check_complete(table)
        _check_progress(table)
    except InputError as error:
        raise InputError(f"The pipeline schedule {path} cannot run: {error}.") from None
    return table


def _rows(text: str) -> Iterator[tuple[PipelineAction, ...]]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.lower().startswith(("sep=", "#")):
            continue
        row = []
        # No action holds a separator, quote or space, so all of them only divide cells.
        for cell in re.findall(r"[^\s,;|\"']+", line):
            match = _CELL.fullmatch(cell)
            if not match:
                raise InputError(
                    f"line {number} has {shown(cell)}; a cell is a stage, one of F, B, I and W, "
                    "and a microbatch, such as 2F0"
                )
            row.append(PipelineAction(int(match[1]), match[2].upper(), int(match[3])))
        if row:
            yield tuple(row)


def _check_complete(table: ScheduleTable) -> None:
    owners: dict[int, int] = {}
    seen: set[PipelineAction] = set()
    for rank, row in enumerate(table.rows):
        for action in row:
            if owners.setdefault(action.stage, rank) != rank:
                raise InputError(f"stage {action.stage} is on both rank {owners[action.stage]} and rank {rank}")
            if action in seen:
                raise InputError(f"{action} appears twice")
            seen.add(action)
    last, microbatches = max(owners), table.microbatches
    for stage in range(last + 1):
        for index in range(microbatches):
            kinds = "".join(kind for kind in "FBIW" if PipelineAction(stage, kind, index) in seen)
            if kinds not in ("FB", "FIW"):
                raise InputError(
                    f"stage {stage} has {', '.join(kinds) or 'no action'} for microbatch {index}; "
                    "it needs F and B, or F, I and W"
                )
    # PyTorch files each loss under the order of its forward pass, and looks it up by microbatch.
    order = [action.microbatch for action in table.actions if action.stage == last and action.kind == "F"]
    if order != sorted(order):
        raise InputError(f"the last stage must run its forward passes in order, from {last}F0")


def _check_progress(table: ScheduleTable) -> None:
    last = len(table.stage_ranks) - 1
    backward = {(action.stage, action.microbatch): action for action in table.actions if action.kind in "BI"}

    def needs(action: PipelineAction) -> list[PipelineAction]:
        stage, kind, index = action
        if kind == "F":
            return [PipelineAction(stage - 1, "F", index)] if stage else []
        if kind == "W":
            return [PipelineAction(stage, "I", index)]
        return [PipelineAction(stage, "F", index), *([backward[stage + 1, index]] if stage < last else [])]

    queues = [deque(row) for row in table.rows]
    done: set[PipelineAction] = set()
    while any(queues):
        before = len(done)
        for queue in queues:
            while queue and done.issuperset(needs(queue[0])):
                done.add(queue.popleft())
        if len(done) == before:
            waits = (
                f"rank {rank} waits at {queue[0]} for {next(need for need in needs(queue[0]) if need not in done)}"
                for rank, queue in enumerate(queues)
                if queue
            )
            raise InputError(f"it would deadlock: {', and '.join(waits)}")
