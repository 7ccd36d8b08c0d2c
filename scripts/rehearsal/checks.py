"""Judges what a rank did. Each check yields its complaints."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from scripts.rehearsal.cases import STEPS, Case, Fused
from scripts.rehearsal.record import Collective, Record, Work
from scripts.rehearsal.timeline import Exposed
from torchtitan.formula import work
from torchtitan.formula.work import recompute_interval
from torchtitan.layout.degrees import Layout
from torchtitan.recipe.resolve import Recipe


@dataclass(frozen=True)
class Seen:
    case: Case
    recipe: Recipe
    rank: int
    record: Record

    @property
    def stages(self) -> tuple[work.StageContents, ...]:
        return work.stages_by_rank(self.recipe)[self.rank * self.recipe.layout.pp // self.case.ranks]

    @property
    def blocks(self) -> float:
        return sum(stage.blocks for stage in self.stages)

    @property
    def expert_forwards(self) -> int:
        """Counts the experts' forward passes in the steady steps, with those that backward recomputes."""
        recipe, every = self.recipe, recompute_interval(self.recipe.config)
        sparse = [index for index, layer in enumerate(recipe.cost.layers) if layer.n_experts]
        if plan := recipe.pipeline:
            own = [plan.stages[index] for index in plan.stages_of(self.rank * recipe.layout.pp // self.case.ranks)]
            sparse = [index for index in sparse if any(f"layers.{index}.feed_forward" in stage for stage in own)]
        calls = sum(2 if every > 0 and (index + 1) % every == 0 else 1 for index in sparse)
        return calls * self.record.steady_steps * recipe.batch.accumulation_steps * work.microbatches(recipe)

    @property
    def attention(self) -> str:
        return "+".join(sorted({kernel for kernel, _ in self.record.attention})) or "unfused"

    @property
    def fused(self) -> Fused:
        calls = (
            self.record.steady_steps
            * self.recipe.batch.accumulation_steps
            * work.microbatches(self.recipe)
            * self.blocks
        )
        return Fused(*(self.record.fused[name] / max(1, calls) for name in Fused._fields))

    @property
    def choices(self) -> str:
        config, recompute = self.recipe.config, self.recipe.config.activation_checkpoint
        mode = recompute.selective_ac_option if recompute.mode == "selective" else recompute.mode
        return f"{'compiled' if config.compile.is_on else 'eager'}, recomputation {mode}"

    def summary(self) -> str:
        record, parts = self.record, [self.choices, f"{self.attention} attention"]
        if any(self.fused):
            parts.append(f"fused {_counts(self.fused)} in {'+'.join(sorted(record.gathered_dtypes))}")
        if record.cubins:
            parts.append(f"{record.cubins} cubins")
        if record.connections:
            parts.append(f"{record.connections} connections")
        if record.collectives:
            parts.append(f"{record.collectives - len(record.exposed)} of {record.collectives} large collectives hidden")
        if record.snapshot_copies:
            parts.append(f"{record.snapshot_copies} copies to snapshots")
        if self.case.command == "train":
            parts.append(f"{record.waits.total() / max(1, record.steady_steps):g} waits a step")
        return ", ".join([*parts, f"{record.peak_bytes / 2**30:.1f} GiB"])

    def work_table(self) -> str:
        rows = sorted(self.record.work.items(), key=lambda row: -row[1].bytes)
        if small := [work for _, work in rows if work.bytes < 10**8]:
            rows[-len(small) :] = [("the rest", Work(*map(sum, zip(*small, strict=True))))]
        kernels = [work for name, work in self.record.work.items() if not name.startswith("c10d::")]
        rows += [("all but collectives", Work(*map(sum, zip(*kernels, strict=True))))] if kernels else []
        lines = [f"| {name} | {launches:,} | {size / 1e9:,.2f} |" for name, (launches, size) in rows]
        return "\n".join(["", "| Operator | Launches | Operands, GB |", "|-|-|-|", *lines]) if rows else ""

    def complaints(self) -> list[str]:
        speed = (_attention, _recomputed_attention, _fusions, _waits, _builds, _compiled, _overlap, _roundings)
        checks = {
            "train": (_steps, _saves, _snapshots, _connections, _choices, _tasks, *speed),
            "eval": (_attention, _connections),
            "generate": (_attention, _builds),
        }
        found = [complaint for check in (*checks[self.case.command], _own_gpu) for complaint in check(self)]
        return [*found, *sorted(self.record.faults), *sorted(self.record.warnings)]


def _counts(fused: Fused) -> str:
    return "{:g}+{:g} forward and {:g}+{:g} backward".format(*fused)


def _steps(seen: Seen) -> Iterator[str]:
    if seen.record.steady_steps != STEPS - 1 or not seen.blocks:
        yield f"{seen.record.steady_steps} steady steps of {seen.blocks:g} blocks ran, which shows too little"


def _saves(seen: Seen) -> Iterator[str]:
    config = seen.recipe.config
    if config.checkpoint.enable and f"step-{config.training.steps}" not in seen.record.checkpoints:
        yield "the last step was not saved"


def _snapshots(seen: Seen) -> Iterator[str]:
    """Checks the snapshots that were taken. The last step takes none."""
    if seen.recipe.config.fault_tolerance.enable:
        if seen.record.snapshots != [STEPS - 2, STEPS - 1]:
            yield f"the snapshots of steps {seen.record.snapshots} are left"
        if not seen.record.snapshot_copies:
            yield "no snapshot was copied from the device"


def _attention(seen: Seen) -> Iterator[str]:
    if seen.attention != seen.case.attention:
        yield f"attention is {seen.attention}, not {seen.case.attention}"


def _recomputed_attention(seen: Seen) -> Iterator[str]:
    """Checks that attention runs again only in a block that is checkpointed whole, and backward only where needed."""
    forward, backward = (seen.record.attention[seen.attention, direction] for direction in ("forward", "backward"))
    groups = [group for stage in seen.stages for group in stage.groups]
    allowed = seen.blocks + sum(group.recomputed for group in groups)
    if teacher := seen.recipe.teacher:  # which runs forward alone
        allowed += work.stages_by_rank(teacher)[seen.rank * teacher.layout.pp // seen.case.ranks][0].blocks
    if forward * sum(group.in_backward for group in groups) != backward * allowed:
        yield f"attention runs forward {forward} times for {backward} backward passes"


def _fusions(seen: Seen) -> Iterator[str]:
    if seen.fused != seen.case.fused:
        yield f"a block's fused gathers+reduce-scatters are {_counts(seen.fused)}, not {_counts(seen.case.fused)}"
    if wider := [name for name in seen.record.gathered_dtypes if not name.startswith(seen.case.gathers_in)]:
        yield f"activations are gathered in {wider[0]}, not {seen.case.gathers_in}"


def _waits(seen: Seen) -> Iterator[str]:
    """Checks that the host waits only for an all-to-all's sizes, once in each forward pass of a sparse layer."""
    by_line: dict[str, int] = {}
    for (place, how), count in seen.record.waits.items():
        if place.startswith("torchtitan/parallel/expert.py"):
            by_line[place] = max(count, by_line.get(place, 0))  # one `cpu()` is heard as a copy and as a sync
        elif not any(part in place for part in seen.case.may_wait_in):
            yield f"the host waits for the device in a step ({how}, {count} times), at {place}"
    if (dispatches := sum(by_line.values())) > seen.expert_forwards:
        yield f"the host waits {dispatches} times in {seen.expert_forwards} forward passes of a sparse layer"
    if seen.recipe.layout.ep > 1 and seen.expert_forwards and not dispatches:
        yield "no tokens were dispatched"


def _builds(seen: Seen) -> Iterator[str]:
    for what, count in seen.record.builds.items() if seen.record.builds.total() > seen.case.may_build else ():
        yield f"{what} is built {count} times, where {seen.case.may_build} builds are allowed"


def _connections(seen: Seen) -> Iterator[str]:
    if seen.case.ranks > 1 and not seen.record.connections:
        yield "no collective was seen"
    for connection, place in seen.record.late_connections.items():
        yield f"first used after start-up: {connection}, at {place}"


def _own_gpu(seen: Seen) -> Iterator[str]:
    for gpu, place in seen.record.other_gpus.items():
        yield f"a context is opened on GPU {gpu}, which is another rank's, at {place}"


def _overlap(seen: Seen) -> Iterator[str]:
    """Checks that compute lies between the launch of each large collective and the wait for it."""
    record, layout = seen.record, seen.recipe.layout
    if seen.case.ranks > 1 and not record.collectives:
        yield "no large collective was seen"
    at_ends: Counter[tuple[int, str, bool]] = Counter()
    found: Counter[Collective] = Counter()
    for collective, when in record.exposed:
        if _feeds_the_next_matmul(collective) or (layout.pp > 1 and _is_for_a_whole_stage(collective, when)):
            continue
        if any(part == collective.kind or part in collective.place for part in seen.case.may_expose):
            continue
        at_ends[end := (when.segment, collective.kind, when.opens)] += when.opens or when.closes
        if not (when.opens or when.closes) or at_ends[end] > _allowed_at_an_end(collective, when, layout):
            found[collective] += 1
    for (kind, group, size, place), count in found.items():
        if kind == "reduce-scatter" and count <= _reducing_microbatches(seen):
            continue
        passes = record.steady_steps * seen.recipe.batch.accumulation_steps
        if (
            kind == "all-gather" and seen.recipe.teacher and count <= passes
        ):  # the student's pass has an opening of its own
            continue
        yield f"no compute overlaps the {kind} of {size / 2**20:,.0f} MiB in {group} ({count} times), at {place}"


def _reducing_microbatches(seen: Seen) -> int:
    """In a bitwise pipeline each microbatch reduces, so the end of each is like that of a pass."""
    recipe = seen.recipe
    if not (recipe.config.training.bitwise and recipe.pipeline):
        return 0
    return seen.record.steady_steps * recipe.batch.accumulation_steps * work.microbatches(recipe)


def _feeds_the_next_matmul(collective: Collective) -> bool:
    """Whether the collective carries activations of expert, tensor or context parallelism.

    Async tensor parallelism has a check of its own.
    """
    by_kind = {"all-to-all": "torchtitan/parallel/expert.py", "reduce-scatter": "torchtitan/parallel/kv_exchange.py"}
    if collective.kind in by_kind and by_kind[collective.kind] in collective.place:
        return True
    if (collective.kind, collective.group) == ("all-to-all", "mesh_cp"):  # the bitwise mode's reduce-scatter
        return True
    return collective.group == "mesh_tp" and "torchtitan/optim/" not in collective.place


def _is_for_a_whole_stage(collective: Collective, when: Exposed) -> bool:
    """PyTorch's schedules gather a stage before its first microbatch, and reduce it after its last."""
    if collective.kind == "all-gather":
        return when.opens
    return collective.kind == "reduce-scatter" and "torchtitan/parallel/pipeline.py" in collective.place


def _allowed_at_an_end(collective: Collective, when: Exposed, layout: Layout) -> int:
    """Allows for the ends of a pass or of the update, where there is no compute to overlap."""
    if "torchtitan/optim/" in collective.place:  # Muon's first matrices on their way out, and its last coming home
        return 1
    is_at_its_end = when.opens if collective.kind == "all-gather" else when.closes
    units = 3 if layout.ep > 1 else 2  # the embedding, the first block, and its experts
    return units if is_at_its_end else 0


def _choices(seen: Seen) -> Iterator[str]:
    """A fused recomputation rounds differently, and so may choose other experts than the forward pass did."""
    if seen.recipe.config.compile.covers_blocks and seen.expert_forwards:
        if not seen.record.choosing["forward"]:
            yield "no compiled kernel was seen to choose experts"
        if count := seen.record.choosing["backward"]:
            yield f"the backward pass computes the routers' choices again, in {count} launches"


def _roundings(seen: Seen) -> Iterator[str]:
    config = seen.recipe.config
    if config.training.bitwise and config.compile.is_on and set(seen.record.roundings) != {1}:
        yield f"the gradients' terms are rounded in {sorted(seen.record.roundings)} kernels each, not in one"


def _tasks(seen: Seen) -> Iterator[str]:
    """Their keys have another length in nearly every call."""
    if seen.recipe.config.validation.tasks:
        if (kernels := "+".join(sorted(seen.record.task_attention)) or "unfused") != "efficient":
            yield f"the tasks' attention is {kernels}, not efficient"
        for what, count in seen.record.task_builds.items():
            yield f"{what} is built {count} times while the tasks are scored"


def _compiled(seen: Seen) -> Iterator[str]:
    if seen.case.is_default and not seen.recipe.config.compile.is_on:
        yield "it runs eagerly, though no flag asks for that"
    if seen.recipe.config.compile.is_on and not (seen.record.cubins and seen.record.triton_launches):
        yield "no compiled kernel ran"
