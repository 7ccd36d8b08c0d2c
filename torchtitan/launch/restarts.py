"""The restart policy: what a job remembers of its attempts, and when it gives up."""

import secrets
from typing import Literal, Self

from pydantic import BaseModel, Field

from torchtitan.errors import InputError, RunError
from torchtitan.runtime.attempt_record import AttemptRecord, Corruption, LastProgress, fatal_status

MAX_FAILURES_AT_A_STEP = 3
MAX_FAILURES_IN_START_UP = 5
_CAUSES_KEPT = 5
_START_UP = 0  # stands for the step of a failure before the first


class AttemptOutcome(BaseModel):
    """Why an attempt is over.

    After a `failure` the job goes on if its history allows. A `regroup` is no failure: the ranks make way for others,
    on other nodes or with other settings. An `end` is the end of the job.
    """

    kind: Literal["failure", "regroup", "end"]
    cause: str = ""
    status: int = 0  # the job's exit status, after an end or after a failure that no restart can mend
    nodes_changed: bool = False
    cannot_save: bool = False
    overrides: dict[str, str | bool] = {}  # settings that later attempts must use
    corruption: Corruption | None = None  # what an audit has found
    excluded: list[str] = []  # the nodes that the job goes on without, for that reason

    @classmethod
    def from_record(cls, record: AttemptRecord, cause: str) -> Self:
        """Explains why a rank has exited with an error. `cause` stands in if the ranks have left no message."""
        if corruption := record.corruption():
            return cls(kind="failure", cause=corruption.cause, corruption=corruption)
        error = record.error()
        cause = str(error) if error else cause
        if overrides := record.overrides():
            return cls(kind="regroup", cause=cause, overrides=overrides)
        return cls(
            kind="failure", cause=cause, status=fatal_status(error), cannot_save=bool(record.read("cannot save"))
        )

    def error(self) -> RunError:
        return InputError(self.cause) if self.status == InputError.status else RunError(self.cause)


class RestartHistory(BaseModel):
    """What a job remembers of its attempts. Every launcher has a copy, so it outlives any of them."""

    job: str = Field(default_factory=lambda: secrets.token_hex(8))
    attempts: int = 0
    failures: int = 0
    progress: LastProgress | None = None  # of the last attempt that began a step
    causes: list[str] = []  # of the interruptions since that attempt's last step
    furthest_step: int = 0
    failed_at: list[int] = []  # the step of each failure since the job last got further than before
    failed_saves: int = 0  # in a row; counted apart, since a save in the background fails at a later step each time
    fatal: AttemptOutcome | None = None  # a failure that no restart can mend
    overrides: dict[str, str | bool] = {}
    corruption: Corruption | None = None  # if an audit has ended the last attempt
    suspects: list[int] = []  # the ranks that have failed an audit, and are being given a second try
    excluded: list[str] = []  # the nodes that have failed one, and never train again

    def after(self, outcome: AttemptOutcome | None, progress: LastProgress | None) -> Self:
        """Returns the history with one more attempt. `outcome` is None at a job's first meeting."""
        new = self.model_copy(update={"attempts": self.attempts + 1}, deep=True)
        if progress:
            new.progress, new.causes = progress, []
            if progress.step > self.furthest_step:
                new.furthest_step, new.failed_at = progress.step, []
            else:
                new.failed_at = [step for step in self.failed_at if step != _START_UP]
        if outcome is None:
            return new
        new.overrides |= outcome.overrides
        if new.progress or outcome.kind == "failure":  # nodes that arrive before the first step interrupt nothing
            new.causes = [*new.causes, outcome.cause][-_CAUSES_KEPT:]
        if outcome.kind == "failure":
            new.failures += 1
            new.failed_at.append(progress.step if progress else _START_UP)
            new.failed_saves = self.failed_saves + 1 if outcome.cannot_save else 0
            new.fatal = outcome if outcome.status else None
        new.corruption = found = outcome.corruption
        if outcome.excluded:  # the ranks get new numbers
            new.excluded, new.suspects = [*self.excluded, *outcome.excluded], []
        elif found and set(found.ranks).isdisjoint(self.suspects):
            new.suspects += found.ranks
        elif found:
            cause = f"An audit has failed on the same ranks again, so the job ends. {found.cause} {found.relaunch}"
            new.fatal = AttemptOutcome(kind="failure", cause=cause, status=RunError.status)
        return new

    def final_outcome(self, max_restarts: int | None) -> AttemptOutcome | None:
        """Returns how the job ends, or None if it may go on."""
        if self.fatal:
            return AttemptOutcome(kind="end", cause=self.fatal.cause, status=self.fatal.status)
        reason = self.reason_to_give_up(max_restarts)
        return AttemptOutcome(kind="end", cause=reason, status=RunError.status) if reason else None

    def reason_to_give_up(self, max_restarts: int | None) -> str | None:
        if not (self.failed_at and self.causes):
            return None
        last = f"{self.causes[-1]} {self.corruption.relaunch}" if self.corruption else self.causes[-1]
        step, cause = self.failed_at[-1], f"The last failure: {last}"
        if max_restarts is not None and self.failures > max_restarts:
            return f"The job has used up its {max_restarts} restarts. {cause}" if max_restarts else last
        if self.failed_saves >= MAX_FAILURES_AT_A_STEP:
            return f"The job has failed to save {self.failed_saves} times in a row, so it ends. {cause}"
        count = self.failed_at.count(step)
        if step == _START_UP and count >= MAX_FAILURES_IN_START_UP:
            return f"The job has failed {count} times in start-up, so it ends. {cause}"
        if step != _START_UP and count >= MAX_FAILURES_AT_A_STEP:
            return f"The job has failed {count} times at step {step}, so it ends. {cause}"
        return None
