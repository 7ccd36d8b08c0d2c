"""Tries every layout of a number of ranks at one global batch, and ranks those that fit."""

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.formula import work
from torchtitan.formula.auto import COMPILE, COMPONENTS, resolve_auto
from torchtitan.formula.device import Device
from torchtitan.formula.memory_model import least_footprint, worst_footprint
from torchtitan.formula.optimizer import slots_of
from torchtitan.formula.time_model import StepTime, least_step_time, step_time
from torchtitan.layout.degrees import (
    BatchPlan,
    Layout,
    check_sequence,
    check_tensor_parallel,
    divisors,
    even_part,
    expert_degrees,
    resolve_batch,
    round_up,
)
from torchtitan.layout.pipeline import resolve_pipeline
from torchtitan.layout.timeline import StepPlan
from torchtitan.recipe.bitwise import check_bitwise
from torchtitan.recipe.checks import check_float8, check_keys
from torchtitan.recipe.resolve import Recipe, can_recompute, check_recipe

# The share of a device's memory that a layout may take by formula, which can be that much below the dry run.
HEADROOM = 0.94
MOST_RANKS = 2**14

_DEGREES = (
    "pipeline_parallel_degree",
    "data_parallel_replicate_degree",
    "data_parallel_shard_degree",
    "context_parallel_degree",
    "tensor_parallel_degree",
)
_EXPERT_DEGREE = "expert_parallel_degree"
_SCHEDULE, _COUNT = "pipeline_parallel_schedule", "pipeline_parallel_microbatches"
# Split points and schedules that the file gives for its own pipeline degree.
_BY_HAND = {
    "pipeline_parallel_split_points": [],
    "module_fqns_per_model_part": [],
    "pipeline_parallel_schedule_csv": "",
}
# GPipe and LoopedBFS have the bubbles of the first two, and keep more.
_SCHEDULES = ("1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble")
_AC_MODES = (("full", None), ("selective", "op"), ("selective", "2"), ("selective", "4"), ("none", None))
_KEEPING_ALL = {"activation_checkpoint": {"mode": "none"}}
_KEPT_UNSHARDED = ("none", "weights", "weights_and_gradients")
_MICROBATCH_SIZES = (1, 2, 4, 8)


@dataclass(frozen=True)
class Candidate:
    recipe: Recipe
    settings: dict[str, Any]  # by key: what turns the given job into this one
    peak: int  # of the largest phase
    time: StepTime  # the mean of the run's steps

    @property
    def flags(self) -> list[str]:
        return [f"--{key}={'' if value == [] else value}" for key, value in self.settings.items()]

    @property
    def tokens_per_second(self) -> float:
        return self.recipe.timeline.tokens_after(self.recipe.config.training.steps) / self.seconds_to_finish

    @property
    def seconds_to_finish(self) -> float:
        return self.time.total * self.recipe.config.training.steps

    @property
    def gpu_hours(self) -> float:
        return self.seconds_to_finish * self.recipe.layout.ranks / 3600

    def mfu(self, device: Device) -> float:
        """Returns the MFU as a run reports it: on a GPU against the dense bfloat16 peak, whatever the precision."""
        recipe, training = self.recipe, self.recipe.config.training
        peak = device.peak_flops(device.value_bytes(training.mixed_precision_param) if device.is_cpu else 2)
        return self.tokens_per_second * recipe.flops_per_token(0, training.steps) / (recipe.layout.ranks * peak)


class _Variant(NamedTuple):
    local_batch_size: int | None  # None keeps the job's own
    pipeline: dict[str, Any]  # keys of `[parallelism]`


class _Ranked(NamedTuple):
    seconds: float
    peak: int
    place: int  # in the order of enumeration, which settles a tie
    candidate: Candidate


class Search:
    def __init__(self, config: Config, ranks: int, device: Device) -> None:
        """The global batch is resolved here, once, from the layout that `config` has on `ranks` ranks."""
        settings, training = config.parallelism, config.training
        size = training.global_batch_size
        if size == -1:
            others = settings.pipeline_parallel_degree * settings.context_parallel_degree
            size = training.local_batch_size * max(1, ranks // (others * settings.tensor_parallel_degree))
        self.config, self.device = replace(config, {"training.global_batch_size": size}), device
        # Whatever is wrong with the job on one rank is wrong on any layout.
        alone = replace(self.config, {f"parallelism.{name}": 1 for name in (*_DEGREES, _EXPERT_DEGREE)})
        recipe = check_recipe(alone, 1)
        self.shape, self.cost, steps = recipe.shape, recipe.cost, recipe.config.training.steps
        self.description, self._unit = recipe.description, recipe.batch.unit
        self.sparse_models = [each.cost for each in (recipe, recipe.teacher) if each and each.cost.is_sparse]
        check_bitwise(config, self.description)  # with the degrees that the mode fixes
        self.config = replace(self.config, {"training.steps": steps})
        chosen = resolve_auto(recipe, device)
        self.compile_reason = chosen.reasons.get(COMPILE)  # None unless it is `auto`
        compiling = chosen.config.compile
        self.config = replace(self.config, {COMPILE: compiling.enable, COMPONENTS: compiling.components})
        # Each phase, and its share of the steps.
        self._phases = [
            (plan, (last - plan.first_step + 1) / steps) for plan, last in recipe.timeline.stretches(0, steps)
        ]
        self._keeping_all = _updated(self.config, _KEEPING_ALL)

    def best(self, ranks: int, top: int | None = None) -> list[Candidate]:
        """Returns the fastest way to run each set of the five degrees, fastest first, and at most `top` of them."""
        layouts = [(self._least_time(layout), place, layout) for place, layout in enumerate(self._layouts(ranks))]
        found: dict[Layout, _Ranked] = {}
        slowest = math.inf  # of the first `top` so far
        for least, place, layout in sorted(layouts):
            mesh = dataclasses.replace(layout, ep=1)
            limit = min(slowest, found[mesh].seconds if mesh in found else math.inf)
            slack = math.inf if self.config.phases else limit / least - 1  # each phase has a bubble of its own
            for candidate in self._fitting(layout, slack=slack) if least <= limit else ():
                ranked = _Ranked(candidate.time.total, candidate.peak, place, candidate)
                if mesh not in found or ranked[:3] < found[mesh][:3]:
                    found[mesh] = ranked
                    slowest = sorted(found.values())[top - 1].seconds if top and len(found) >= top else math.inf
        return [ranked.candidate for ranked in sorted(found.values())[:top]]

    def fewest_ranks(self, above: int) -> int | None:
        """Returns the next rank count on which some layout fits: whole nodes, and past 64 of them, powers of two.

        If no larger count fits, as when the batch is too small for so many, it returns the nearest smaller one.
        """
        if self.device.is_cpu:  # its ranks divide one machine's memory, so no other count is worth naming
            return None
        per_node = self.device.per_host
        counts = {
            *range(1, min(per_node, 64)),
            *range(per_node, 65 * per_node, per_node),
            *(2**power for power in range(15)),
        }
        counts = {count for count in counts - {above} if count <= MOST_RANKS}
        for ranks in sorted(counts, key=lambda count: (count < above, abs(count - above))):
            if any(next(self._fitting(layout, frugal=True), None) for layout in self._layouts(ranks)):
                return ranks
        return None

    def _layouts(self, ranks: int) -> Iterator[Layout]:
        config, shape = self.config, self.shape
        is_away = any(group.offload_state for group in config.optimizer.groups)
        slots = 0 if is_away else min(slots_of(config.optimizer))
        least = 4 * (self.cost.parameters + slots * self.description.trained_parameters)
        if config.training.enable_cpu_offload:
            least = 0
        most = min(config.training.global_batch_size, *(plan.global_batch_size for plan, _ in self._phases))
        recipe_degrees = config.parallelism.context_parallel_degree, config.parallelism.tensor_parallel_degree
        for dp in (dp for dp in divisors(ranks) if dp * self._unit <= most):
            for replicas, tp in itertools.product(divisors(dp), divisors(ranks // dp)):
                # The weights and their state alone, evenly spread.
                if least * replicas / ranks > self.device.capacity:
                    continue
                for pp in divisors(ranks // dp // tp):
                    cp = ranks // (dp * tp * pp)
                    if pp <= shape.n_layers and ((cp, tp) == recipe_degrees or not config.training.bitwise):
                        yield from self._with_experts(Layout(pp, replicas, dp // replicas, cp, tp))

    def _with_experts(self, mesh: Layout) -> Iterator[Layout]:
        """Yields the mesh at each degree of expert parallelism that leaves room for the weights."""
        degrees = [set(expert_degrees(mesh, cost)) for cost in self.sparse_models] or [{1}]
        for ep in sorted(set.intersection(*degrees)):
            layout = dataclasses.replace(mesh, ep=ep)
            if self._fits(least_footprint(self._undivided(layout, self._phases[0][0]), self.device).peak(self.device)):
                yield layout

    def _fits(self, peak: int) -> bool:
        return peak <= HEADROOM * self.device.capacity

    def _least_time(self, layout: Layout) -> float:
        return sum(share * least_step_time(self._undivided(layout, plan), self.device) for plan, share in self._phases)

    def _mean_time(self, phases: Sequence[Recipe]) -> StepTime:
        times = [dataclasses.astuple(step_time(phase, self.device)) for phase in phases]
        shares = [share for _, share in self._phases]
        return StepTime(*(sum(map(operator.mul, shares, parts)) for parts in zip(*times, strict=True)))

    def _undivided(self, layout: Layout, plan: StepPlan) -> Recipe:
        """Returns a recipe that is not meant to run, but whose time and state bound the layout's variants below."""
        changes: dict[str, dict[str, Any]] = {"training": {"seq_len": plan.seq_len}, "distillation": {"teacher": None}}
        size, config = plan.global_batch_size, _updated(self._keeping_all, changes)
        return Recipe(config, self.shape, layout, BatchPlan(size, math.ceil(size / layout.dp), layout.dp), None)

    def _fitting(self, layout: Layout, frugal: bool = False, slack: float = math.inf) -> Iterator[Candidate]:
        """Yields the variants that fit, or with `frugal` only the smallest. `slack` caps the bubble over the work."""
        degrees = dict(zip(_DEGREES, layout.dimensions().values(), strict=True))
        if self.sparse_models:
            degrees[_EXPERT_DEGREE] = layout.ep
        settings = self.config.parallelism.model_copy(update=degrees)
        try:
            self.description.check_parallelism(settings)
            check_tensor_parallel(settings, self.cost, self.config.training.bitwise)
            check_sequence(self.config.training.seq_len, settings)
            check_keys(self.config.model_copy(update={"parallelism": settings}))
        except InputError:
            return
        size = self.config.training.global_batch_size
        batch = BatchPlan(size, self._unit, layout.dp, self._unit)
        variants = self._bitwise_variants if self.config.training.bitwise else self._local_batches
        cleared = {name: empty for name, empty in _BY_HAND.items() if getattr(self.config.parallelism, name)}
        for local, pipeline in variants(layout, batch, frugal):
            training = {"global_batch_size": size} | ({"local_batch_size": local} if local else {})
            # A bitwise pipeline can keep its gradients even within one accumulation step.
            may_keep = (local or batch.unit) < batch.longest_share and layout.dp_shard * layout.cp > 1 and not frugal
            for kept in _KEPT_UNSHARDED if may_keep else ("none",):
                keeping = {"fsdp_keep_unsharded": kept} if kept != settings.fsdp_keep_unsharded else {}
                changes = {"parallelism": degrees | cleared | pipeline | keeping, "training": training}
                found = []
                with contextlib.suppress(InputError):  # the schedule or float8 cannot run it
                    found = list(self._by_ac_mode(layout, changes, frugal, slack))
                if not found:
                    break  # the others keep more
                yield from found

    def _local_batches(self, layout: Layout, batch: BatchPlan, frugal: bool) -> Iterator[_Variant]:
        share = batch.longest_share
        sizes = divisors(share) if batch.is_even else _parts(share)
        if layout.pp == 1:
            yield from (_Variant(local, {}) for local in sizes[: 1 if frugal else None])
            return
        microbatch_sizes = _MICROBATCH_SIZES[: 1 if frugal else None]
        if not batch.is_even:  # a limit with room for the blank microbatches that a schedule may need
            sizes = sorted({round_up(local, size * layout.pp) for local in sizes for size in microbatch_sizes})
        for local, schedule, size in itertools.product(sizes, _SCHEDULES, microbatch_sizes):
            if local % size == 0 and local // size >= layout.pp:
                # A flag cannot unset a key, so the file's own way to say it is kept.
                has_count = self.config.parallelism.pipeline_parallel_microbatches
                chosen = {_COUNT: local // size} if has_count else {"pipeline_parallel_microbatch_size": size}
                yield _Variant(local, {_SCHEDULE: schedule} | chosen)

    def _bitwise_variants(self, layout: Layout, batch: BatchPlan, frugal: bool) -> Iterator[_Variant]:
        """The microbatch is part of the recipe, so only a pipeline's schedule and their number vary."""
        if layout.pp == 1:
            yield _Variant(None, {})
        elif self.config.parallelism.pipeline_parallel_microbatch_size:  # which rules out the other key
            yield from (_Variant(None, {_SCHEDULE: schedule}) for schedule in _SCHEDULES)
        else:
            parts = _parts(batch.longest_share // batch.unit)
            counts = {count for part in parts for count in (max(part, layout.pp), round_up(part, layout.pp))}
            for count, schedule in itertools.product(sorted(counts)[: 1 if frugal else None], _SCHEDULES):
                yield _Variant(None, {_SCHEDULE: schedule, _COUNT: count})

    def _by_ac_mode(self, layout: Layout, changes: dict[str, Any], frugal: bool, slack: float) -> Iterator[Candidate]:
        config = _updated(self.config, changes)
        batch = resolve_batch(config.training, layout)
        pipeline = resolve_pipeline(config, self.cost, batch, len(self.description.forward_only_layers))
        batch = pipeline.fitted(batch) if pipeline else batch
        check_float8(config, layout, batch, pipeline)
        if pipeline and pipeline.splits_backward and self.compile_reason and not config.training.bitwise:
            config = _updated(config, {"compile": {"enable": False}})  # as `auto` chooses for such a schedule
            check_keys(config)
        ideal = Recipe(_updated(config, _KEEPING_ALL), self.shape, layout, batch, pipeline)
        if work.bubble(ideal) / work.microbatches(ideal) > slack:
            return
        if pipeline and pipeline.splits_backward and not ideal.split_backward:
            return  # and no other mode would split it
        for mode, option in _AC_MODES[: 1 if frugal else None]:
            if mode != "none" and not can_recompute(config, self.shape):
                continue
            recompute = {"activation_checkpoint": {"mode": mode} | ({"selective_ac_option": option} if option else {})}
            recipe = Recipe(_updated(config, recompute), self.shape, layout, batch, pipeline)
            if pipeline and pipeline.splits_backward and not recipe.split_backward:
                continue  # it would keep the bubble that it is there to remove
            phases = recipe.phases[: len(self._phases)]
            peak = max(worst_footprint(phase, self.device).peak(self.device) for phase in phases)
            if self._fits(peak):
                sections = (changes | recompute).items()
                flat = {f"{section}.{key}": value for section, values in sections for key, value in values.items()}
                yield Candidate(recipe, flat, peak, self._mean_time(phases))
            elif mode == "full":
                return  # the others keep more


def _parts(total: int) -> list[int]:
    """Returns, for each power of two, the smallest size that holds `total` in as few parts as that one does."""
    return sorted({even_part(total, 2**power) for power in range(total.bit_length() + 1)})


def _updated(config: Config, changes: dict[str, dict[str, Any]]) -> Config:
    """Changes keys a hundred times faster than `replace`, since it validates nothing."""
    sections = {name: getattr(config, name).model_copy(update=values) for name, values in changes.items()}
    return config.model_copy(update=sections)
