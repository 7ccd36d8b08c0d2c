"""The restart policy of every launcher: what a job remembers of its attempts, and when it gives up."""

import secrets
import time
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from torchtitan.errors import InputError, NonRetryableError, RunError
from torchtitan.runtime.attempt import AttemptRecord

MOST_AT_A_STEP = 3
MOST_IN_START_UP = 5


class LastProgress(BaseModel):
    """The last that is known of an attempt."""

    step: int  # which was under way
    at: float  # the time of day
    seconds: dict[str, float]  # the job's wall time until then, by what it was spent on


def mark_of(step: int, seconds: dict[str, float]) -> str:
    """The text for the field `progress` of an attempt's record."""
    return LastProgress(step=step, at=time.time(), seconds=seconds).model_dump_json()


def read_mark(record: AttemptRecord) -> LastProgress | None:
    try:
        return LastProgress.model_validate_json(record.read("progress"))
    except ValidationError:
        return None


class AttemptOutcome(BaseModel):
    """Why an attempt is over: the job goes on after a `failure` or to `regroup`, and else has reached its `end`."""

    kind: Literal["failure", "regroup", "end"]
    cause: str = ""
    status: int = 0  # of an end, or of a failure that no retry can mend
    nodes_changed: bool = False
    cannot_save: bool = False

    def error(self) -> RunError:
        return (InputError if self.status == InputError.status else RunError)(self.cause)


def fatal_status(error: BaseException | None) -> int:
    """The status with which this error ends the job, or 0 if a restart may help."""
    return error.status if isinstance(error, InputError | NonRetryableError) else 0


def fatal_error(status: int, message: str) -> RunError:
    return (InputError if status == InputError.status else NonRetryableError)(message)


def failure_in(record: AttemptRecord, cause: str) -> AttemptOutcome:
    """The outcome of an attempt in which a rank has failed. `cause` is for ranks that have left no message."""
    error, cannot_save = record.error(), bool(record.read("cannot save"))
    return AttemptOutcome(
        kind="failure", cause=str(error or cause), status=fatal_status(error), cannot_save=cannot_save
    )


class RestartHistory(BaseModel):
    """Every launcher has a copy, so it outlives any of them."""

    job: str = Field(default_factory=lambda: secrets.token_hex(8))
    attempts: int = 0
    failures: int = 0
    mark: LastProgress | None = None  # of the last attempt that began a step
    causes: list[str] = []  # of all interruptions since then
    furthest: int = 0
    failed_at: list[int] = []  # the step of each failure since the job last got further than before; 0 is start-up
    failed_saves: int = 0  # attempts in a row. One in the background fails at a later step each time.
    fatal: AttemptOutcome | None = None

    def after(self, outcome: AttemptOutcome | None, mark: LastProgress | None) -> "RestartHistory":
        new = self.model_copy(update={"attempts": self.attempts + 1}, deep=True)
        if mark:
            new.mark, new.causes = mark, []
            new.failed_at = [step for step in self.failed_at if step and mark.step <= self.furthest]
            new.furthest = max(self.furthest, mark.step)
        if outcome and (new.mark or outcome.kind == "failure"):  # until it has begun, nodes are just arriving
            new.causes = [*new.causes, outcome.cause][-MOST_IN_START_UP:]
        if outcome and outcome.kind == "failure":
            new.failures += 1
            new.failed_at.append(mark.step if mark else 0)
            new.failed_saves = self.failed_saves + 1 if outcome.cannot_save else 0
            new.fatal = outcome if outcome.status else None
        return new

    def ending(self, max_restarts: int | None) -> AttemptOutcome | None:
        """If the job cannot go on."""
        if self.fatal:
            return AttemptOutcome(kind="end", cause=self.fatal.cause, status=self.fatal.status)
        reason = self.reason_to_give_up(max_restarts)
        return AttemptOutcome(kind="end", cause=reason, status=RunError.status) if reason else None

    def reason_to_give_up(self, max_restarts: int | None) -> str | None:
        if not (self.failed_at and self.causes):
            return None
        step, cause = self.failed_at[-1], f"The last failure: {self.causes[-1]}"
        if max_restarts is not None and self.failures > max_restarts:
            return f"The job has used up its {max_restarts} restarts. {cause}" if max_restarts else self.causes[-1]
        if self.failed_saves >= MOST_AT_A_STEP:
            return f"The job has failed to save {self.failed_saves} times in a row, so it ends. {cause}"
        if (count := self.failed_at.count(step)) >= (MOST_AT_A_STEP if step else MOST_IN_START_UP):
            where = f"at step {step}" if step else "in start-up"
            return f"The job has failed {count} times {where}, so it ends. {cause}"
        return None
