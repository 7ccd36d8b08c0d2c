"""Runs steps from a checkpoint again, and compares them with the run's record and its later checkpoints."""

import gc
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchtitan.checkpoint.buffers import SavedBuffers
from torchtitan.checkpoint.open import OpenedCheckpoint, from_first_rank, open_native
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError, count_of
from torchtitan.log import logger
from torchtitan.observe.continuation import shapes_curve
from torchtitan.observe.metrics.meter import StepResult
from torchtitan.observe.record import Row
from torchtitan.runtime.channel import NO_TIMEOUT
from torchtitan.runtime.world import World
from torchtitan.storage.folders import Folder
from torchtitan.training.job import Job
from torchtitan.training.resume import resume_job
from torchtitan.training.rounding import BITWISE, platform_of, rounding_changes
from torchtitan.training.saving import digest_of, own_shards
from torchtitan.training.start import StartingPoint
from torchtitan.verify.comparison import LIMITS, WORST, Limits
from torchtitan.verify.recorded_run import RecordedRun, Resume, find_recorded_run
from torchtitan.verify.replay_config import UserSettings, replay_config
from torchtitan.verify.saved_tensors import compare_with_saved
from torchtitan.verify.trace import precision_of

_DIGEST, _EXCLUDED = "weights_digest", "checkpoint.exclude_from_loading"
_NOT_OF_STEPS = ("checkpoint.", "validation.freq", "validation.steps", "validation.enable", "validation.prompts")
_ACCEPTING = re.compile(r"(, or| If that is on purpose,) set checkpoint\.accept_changes.*", re.DOTALL)


@dataclass
class ReplayResult:
    record: str
    first_step: int
    last_step: int
    last_match: int  # the last step before `first_mismatch` that was compared, or that of the checkpoint
    compared: str = "bits"  # or "rounding"
    reason: str = "the run is bitwise, and its recipe is unchanged"
    rows: int = 0  # how many were compared
    checkpoints: list[int] = field(default_factory=list)  # the steps whose tensors were compared
    first_mismatch: int | None = None
    figures: dict[str, dict[str, Any]] = field(default_factory=dict)  # those that differ at that step
    tensors: list[str] = field(default_factory=list)  # those that differ at `tensors_step`
    tensors_step: int | None = None

    @property
    def ok(self) -> bool:
        return self.first_mismatch is None

    def __str__(self) -> str:
        how = "bit for bit" if self.compared == "bits" else "to rounding"
        what = f"{count_of(self.rows, 'row')} of {self.record} and {count_of(len(self.checkpoints), 'checkpoint')}"
        lines = [f"Compared steps {self.first_step:,} to {self.last_step:,} with {what}, {how}: {self.reason}."]
        if self.first_mismatch is None:
            if self.last_match < self.last_step:
                lines.append(f"The run recorded none of these steps after {self.last_match:,}.")
            return "\n".join([*lines, f"OK: the replay agrees with the run up to step {self.last_match:,}."])
        lines += [
            f"  {name}: {both['replayed']}, recorded as {both['recorded']}" for name, both in self.figures.items()
        ]
        if self.tensors:
            more = ", ..." if len(self.tensors) > WORST else ""
            names = f"{count_of(len(self.tensors), 'tensor')}: {', '.join(self.tensors[:WORST])}{more}"
            lines.append(f"The checkpoint of step {self.tensors_step:,} differs in {names}")
        if self.last_match + 1 < self.first_mismatch:
            lines.append(f"The run recorded no step in between, so it may differ from step {self.last_match + 1:,} on.")
        return "\n".join([*lines, f"MISMATCH: the first recorded step that differs is {self.first_mismatch:,}."])


def replay(world: World, config: Config, checkpoint: Folder, steps: int, user: UserSettings) -> ReplayResult:
    """Replays on all ranks, which call it together. It writes nothing but the caches that any job does."""
    opened = open_native(world.broadcast(checkpoint), world)
    if not (opened.state.progress and opened.has_optimizer):
        raise InputError(f"{opened.name} holds weights alone, so no step can follow it. Name a whole checkpoint.")
    done, dumps = opened.state.progress.step, [*filter(None, [user.value("job.dump_folder")])]
    run = from_first_rank(world, find_recorded_run, checkpoint, opened.state, steps, dumps)
    result = ReplayResult(str(run.metrics), first_step=done + 1, last_step=done, last_match=done)
    # Where the run was resumed with other settings, the replay is too.
    while changes := _replay_launch(world, opened, run, user, result):
        if not result.ok:
            break
        if (done := result.last_step) not in result.checkpoints:
            logger.warning(
                f"note: the replay ends with step {done:,}. {_changed(done, changes)}, and that save is gone."
            )
            break
        gc.collect()
        opened = open_native(run.saves[done], world)
    if not result.rows:
        raise InputError(f"{run.metrics} has no row up to step {done:,}, so there is nothing to compare with.")
    return result


def _changed(step: int, changes: Sequence[str]) -> str:
    return f"The run went on from step {step:,} with {'; '.join(changes)}"


def _replay_launch(
    world: World, opened: OpenedCheckpoint, run: RecordedRun, user: UserSettings, result: ReplayResult
) -> list[str]:
    """Replays to the end, or to a resume that changed the steps. In that case it returns the changes."""
    state, done = opened.state, result.last_step
    resume = run.resumes.get(done, Resume({}, {}))
    ran, platform = {**state.settings, **resume.changes}, resume.platform or state.platform
    if resume.changes.get(_EXCLUDED):
        raise InputError(f"{_changed(done, [_EXCLUDED])}, which a replay cannot do. Replay up to it, or from later on.")
    if ran.get("model.dropout") and not platform:
        raise InputError(
            f"An earlier release ran step {done + 1:,}, and its dropout masks followed the layout, so this one cannot "
            "repeat them. Replay from a checkpoint that this release saved or resumed."
        )
    job = _resumed(world, opened, ran, run, user)
    limits = _limits(job, {**ran, **platform}, result)
    logger.info(f"Replaying on {job.recipe.layout}, {'to rounding' if limits else 'bit for bit'}: {result.reason}.")
    if not platform:
        logger.info("note: an earlier release saved this checkpoint. CHANGELOG.md says what it computed otherwise.")
    buffers, changes = SavedBuffers(job.model.buffers(), world), []
    job.meshes.set_timeout(NO_TIMEOUT)  # a step on few ranks may be slow, and the watchdog ends a wait that is stuck
    for step in range(done + 1, run.last + 1):
        found = _figures(job.step(job.feed.next()))
        result.last_step = step
        if row := run.rows.get(step):
            if _DIGEST in row and not limits:
                found[_DIGEST] = digest_of(job, buffers)
            _compare_row(step, found, row, limits, result)
        if step in run.saves and not result.tensors:
            _compare_save(job, buffers, opened, run.saves[step], limits, result)
        if row and result.ok:
            result.last_match = step
        logger.info(f"step: {step:2}  " + "  ".join(f"{name}: {found[name]}" for name in ("loss", "grad_norm")))
        if step in run.resumes and (changes := _changes_of(run.resumes[step], {**ran, **platform})):
            break
    job.feed.error()  # waits for the step that is being read ahead, which other ranks may take part in
    return changes


def _resumed(
    world: World, opened: OpenedCheckpoint, ran: Mapping[str, Any], run: RecordedRun, user: UserSettings
) -> Job:
    with world.raise_on_all_ranks():
        config = replay_config(opened.name, opened.state, ran, user, world.size, world.device.type, run.metrics.parent)
    try:
        return resume_job(config, StartingPoint(opened, None), world, quiet=True, may_grow=False)[0]
    except InputError as error:  # its advice is for a job that may go on with other data
        raise InputError(_ACCEPTING.sub(_advice, str(error))) from None


def _advice(match: re.Match[str]) -> str:
    return f"{'.' if match[1] == ', or' else ''} A replay needs the data, tokenizer and model that the run had."


def _changes_of(resume: Resume, ran: Mapping[str, Any]) -> list[str]:
    """Describes what a resume changed in the steps that follow it, if anything."""
    keys = [
        key for key in resume.changes if key == _EXCLUDED or (shapes_curve(key) and not key.startswith(_NOT_OF_STEPS))
    ]
    rounding = rounding_changes(ran, {**ran, **resume.changes, **resume.platform}) if ran.get(BITWISE) else []
    return [f"another {key}" for key in keys] or rounding


def _limits(job: Job, ran: Mapping[str, Any], result: ReplayResult) -> Limits | None:
    """Returns the errors that rounding may cause, or None if the bits must agree. It notes the reason in `result`."""
    changes = rounding_changes(ran, job.recipe.settings_on(job.world.device.type) | platform_of(job))
    if ran.get(BITWISE) and not changes:
        return None
    result.compared = "rounding"
    result.reason = f"the recipe has changed in {'; '.join(changes)}" if ran.get(BITWISE) else "the run is not bitwise"
    own = "float8" if ran.get("model.converters") else ran.get("training.mixed_precision_param")
    return max((LIMITS[name] for name in (precision_of(job), own) if name in LIMITS), key=lambda limits: limits.loss)


def _figures(step: StepResult) -> Row:
    """Returns the figures of the step's row that no layout changes, with None for one that is not finite."""
    found = {
        "loss": step.loss.item(),
        "grad_norm": math.nan if step.grad_norm is None else step.grad_norm.item(),
        "lr": step.lr,
        "tokens": step.tokens,
        "skipped_steps": int(step.skipped_steps),
        **{name: value for name, value in step.figures().items() if name.endswith("_loss")},
    }
    return {name: value if math.isfinite(value) else None for name, value in found.items()}


def _compare_row(step: int, found: Row, row: Row, limits: Limits | None, result: ReplayResult) -> None:
    def agrees(name: str, ours: Any, theirs: Any) -> bool:
        if not (isinstance(ours, float) and isinstance(theirs, int | float)):
            return ours == theirs
        if name == "lr":  # it comes from the host's cosine
            return math.isclose(ours, theirs, rel_tol=1e-12)
        if limits is None:
            return ours == theirs
        return abs(ours - theirs) <= (limits.grad_norm * max(1.0, theirs) if name == "grad_norm" else limits.loss)

    result.rows += 1
    names = [name for name in found if name in row and not agrees(name, found[name], row[name])]
    if names and result.ok:
        result.first_mismatch = step
        result.figures = {name: {"recorded": row[name], "replayed": found[name]} for name in names}


def _compare_save(
    job: Job, buffers: SavedBuffers, start: OpenedCheckpoint, save: Folder, limits: Limits | None, result: ReplayResult
) -> None:
    try:
        saved = open_native(save, job.world).tensors
        found = compare_with_saved(job, own_shards(job, buffers), saved, start.tensors, limits)
    except RunError as error:  # it is damaged, or a live run has removed it
        logger.warning(f"note: the tensors of step {job.step.done:,} are not compared. {error}")
        return
    result.checkpoints.append(job.step.done)
    if found.differs and result.ok:
        result.first_mismatch = job.step.done
    if found.names and not result.ok:
        result.tensors, result.tensors_step = found.names, job.step.done
