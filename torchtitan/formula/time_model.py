"""Predicts a step's time: compute, what transfers add to it, the waits for the host and the pipeline's bubble."""

import operator
from dataclasses import astuple, dataclass
from typing import NamedTuple

from torchtitan.formula import work
from torchtitan.formula.compute_time import ComputeTime, Efficiency
from torchtitan.formula.device import Device
from torchtitan.formula.links import HOP_SECONDS, Links, Transfer
from torchtitan.formula.optimizer import matrix_bytes, owned_matrices, slots_of
from torchtitan.formula.teacher import trunk_weights
from torchtitan.formula.work import StageContents, WeightCounts
from torchtitan.recipe.resolve import Recipe

# Assumed, not fitted.
_MATRIX_SWEEPS = 24.0  # how often a rule such as Muon reads or writes a shard, outside its transform
_OVERLAP_SWEEPS = 2.0  # a collective reads each byte that it sends and writes each that it receives
_ASYNC_HIDES = 0.5  # of tensor parallelism's transfers
_HOST_BYTES_PER_SECOND = 25e9  # offloaded state
# The bitwise mode's passes over an element, as counted in its operators, by whether they are compiled into one kernel.
_ROUNDING_SWEEPS = {False: 12, True: 2}  # of a microbatch's gradient, in the compute dtype
_EXACT_NORM_SWEEPS = {False: 85, True: 1}  # of the step's gradient, in float32


@dataclass(frozen=True)
class StepTime:
    """Divides the seconds of a step on the slowest pipeline rank."""

    compute: float
    communication: float  # the waits for transfers, and the time by which overlapped ones slow compute
    bubble: float
    host: float  # the waits for the host to launch kernels

    @property
    def total(self) -> float:
        return self.compute + self.communication + self.bubble + self.host


def step_time(recipe: Recipe, device: Device, efficiency: Efficiency | None = None) -> StepTime:
    model = _TimeModel(recipe, device, efficiency or Efficiency())
    time = max(map(model.of_rank, set(work.stages_by_rank(recipe))), key=lambda time: time.total)
    if recipe.teacher is None:
        return time
    # The teacher runs before each accumulation step, so nothing of the student's overlaps it.
    teacher = _TimeModel(recipe.teacher, device, model.efficiency)
    stages = {stage for (stage,) in work.stages_by_rank(recipe.teacher)}
    slowest = max(map(teacher.of_teachers_stage, stages), key=lambda time: time.total)
    return StepTime(*map(operator.add, astuple(time), astuple(slowest)))


def least_step_time(recipe: Recipe, device: Device) -> float:
    """Returns a lower bound for a layout's variants, given a `recipe` with no stages, accumulation or recomputation."""
    model, ((whole,),) = _TimeModel(recipe, device, Efficiency()), work.stages_by_rank(recipe)
    busy = model.compute.on_device(whole) + model.compute.waiting_for_host(whole)
    return (busy + model.within_microbatch(whole)) / recipe.layout.pp


class _Collectives(NamedTuple):
    """Holds the collectives of data parallelism for some weights."""

    gather: Transfer
    reduce: Transfer  # the reduce-scatter among shards
    replicas: Transfer  # the all-reduce among replicas


class _TimeModel:
    def __init__(self, recipe: Recipe, device: Device, efficiency: Efficiency) -> None:
        config = recipe.config
        self.recipe, self.device, self.efficiency = recipe, device, efficiency
        self.compute, self.links = ComputeTime(recipe, device, efficiency), Links(device, recipe.layout.ranks)
        self.widths, self.tokens = self.compute.widths, self.compute.tokens
        self.value, self.bandwidth = self.compute.value, self.compute.reached_bandwidth
        self.summed = work.summed_bytes(recipe)
        in_float8 = config.model.uses_float8 and config.quantize.linear.float8.enable_fsdp_float8_all_gather
        self.gathered_value = 1 if in_float8 and device.float8_tflops else self.value

    def of_rank(self, stages: tuple[StageContents, ...]) -> StepTime:
        recipe, layout = self.recipe, self.recipe.layout
        compute = sum(map(self.compute.on_device, stages))
        host = sum(map(self.compute.waiting_for_host, stages))
        exposed = sum(map(self.within_microbatch, stages))
        held, trained = (work.weights_of(stages, recipe, self.widths, only_trained) for only_trained in (False, True))
        weights, shard = held.total, trained.sharded(layout)
        accumulation_steps, count = recipe.batch.accumulation_steps, work.microbatches(recipe)

        blocks, expert_layers = sum(stage.blocks for stage in stages), sum(stage.expert_layers for stage in stages)
        whole = self._collectives(held, trained, blocks, expert_layers)
        reductions, bitwise = work.reductions_per_step(recipe), recipe.config.training.bitwise
        moved = self._gathers(stages, whole.gather, weights) + reductions * whole.reduce
        moved += (reductions if recipe.pipeline and not bitwise else 1) * whole.replicas
        if bitwise:
            compute += _ROUNDING_SWEEPS[recipe.config.compile.is_on] * self.value * trained.total / self.bandwidth
        if recipe.pipeline:
            compute += (self.value + 2 * self.summed) * trained.total / self.bandwidth
            # A stage reduces after its last microbatch, when only the rank's other stages can hide that.
            busy = accumulation_steps * count * (compute + host)
            beside = (reductions - 1) * whole.reduce.seconds if work.reduces_each_microbatch(recipe) else 0.0
            hidden = min(beside, 2 / 3 * busy)  # the earlier microbatches' reductions run beside backward
            waited = moved.seconds - hidden - (1 - 1 / len(stages)) * min(moved.seconds - beside, busy)
        else:
            # Nothing runs beside the transfers of the embedding and of the first block.
            largest = max(widths.weights + widths.experts for widths in self.widths.values())
            ends = min(1.0, (work.embedding_weights(recipe) + largest) / weights)
            waited = ends * moved.seconds + (1 - ends) * self._outlasting_compute(stages[0])

        # Into and out of FSDP's buffers. Adding to a whole gradient moves as much as preparing its reduction.
        copies = 4 * self.value * (1 if work.keeps_weights(recipe) else accumulation_steps) * weights
        copies += 2 * self.summed * accumulation_steps * trained.total
        copies += 3 * self.summed * shard * (reductions - 1)  # each later reduction is added to the sharded gradient
        sweeps = 4 + 2 * slots_of(recipe.config.optimizer).blocks + (3 if recipe.config.training.ema_decay else 0)
        update = sweeps * 4 * shard / self.bandwidth
        if recipe.config.training.enable_cpu_offload and not self.device.is_cpu:
            update = (4 * sweeps + 3 * accumulation_steps * self.summed) * shard / _HOST_BYTES_PER_SECOND
        if bitwise:  # the gradient is narrowed, and its norm is exact
            update += (3 + _EXACT_NORM_SWEEPS[recipe.config.compile.is_on]) * 4 * shard / self.bandwidth
        transform, exchange = self._whole_matrices(stages)
        return StepTime(
            compute=accumulation_steps * count * compute + copies / self.bandwidth + update + transform,
            communication=accumulation_steps * count * exposed
            + self._cost(moved, hidden=moved.seconds - waited)
            + exchange,
            bubble=accumulation_steps * work.bubble(recipe) * (compute + host + exposed),
            host=accumulation_steps * count * host,
        )

    def of_teachers_stage(self, stage: StageContents) -> StepTime:
        """Times a step's forward passes of a frozen stage, without its output layer."""
        recipe, stage = self.recipe, stage._replace(last=False)
        steps, count = recipe.batch.accumulation_steps, work.microbatches(recipe)
        compute, host = self.compute.on_device(stage), self.compute.waiting_for_host(stage)
        exposed, weights = self.within_microbatch(stage), trunk_weights(recipe, stage)
        gather = self._collectives(weights, WeightCounts(0, 0), stage.blocks, stage.expert_layers).gather
        return StepTime(
            compute=steps
            * (count * compute + 2 * self.value * weights.total * (recipe.layout.ranks > 1) / self.bandwidth),
            communication=steps * (count * exposed + self._cost(gather, hidden=compute + host)),
            bubble=steps * (recipe.layout.pp - 1) * (compute + host + exposed),
            host=steps * count * host,
        )

    def _gathers(self, stages: tuple[StageContents, ...], once: Transfer, weights: float) -> Transfer:
        """Returns a step's all-gathers, given one of each of those weights. Backward gathers only what it reaches."""
        below = [group for stage in stages for group in stage.groups if not group.kind.has_backward]
        spared = sum(each.number * (self.widths[each.kind].weights + self.widths[each.kind].experts) for each in below)
        fewest, most = (work.gathers_per_step(self.recipe, has_backward) for has_backward in (False, True))
        return (most - (most - fewest) * spared / weights) * once

    def _cost(self, transfer: Transfer, hidden: float) -> float:
        """Returns the seconds that a transfer adds to a step, if compute runs beside it for up to `hidden` seconds.

        Overlap is not free, since a collective takes memory bandwidth and processors from the kernels beside it.
        """
        if not transfer.seconds:
            return 0.0
        share = min(1.0, hidden / transfer.seconds)
        slowdown = min(transfer.seconds, _OVERLAP_SWEEPS * transfer.sent / self.bandwidth)
        return (1 - share) * transfer.seconds + share * slowdown

    def _outlasting_compute(self, model: StageContents) -> float:
        """Returns the seconds of a step by which data parallelism's transfers outlast the compute beside them.

        FSDP looks one block ahead, so a block's transfers hide only behind its neighbour, and only in the same pass.
        """
        recipe, layout, accumulation_steps = self.recipe, self.recipe.layout, self.recipe.batch.accumulation_steps
        before_forward = 1 if work.keeps_weights(recipe) else accumulation_steps
        gathers_again = work.gathers_per_step(recipe) > before_forward
        shares_network = self.links.leaves_domain(layout.dp_shard * layout.cp, layout.tp)
        seconds = 0.0
        for group in model.groups:
            widths, window = self.widths[group.kind], self.compute.blocks_elapsed(group)
            weights = WeightCounts(group.number * widths.weights, group.number * widths.experts)
            each = self._collectives(weights, weights.trained(group.kind), group.number, group.expert_layers)
            again = each.gather.seconds if gathers_again and group.kind.has_backward else 0.0
            reducing, replicas = again + each.reduce.seconds, each.replicas.seconds
            if not (group.kind.trained or group.kind.trained_experts):  # not even their latency is spent
                reducing, replicas = again, 0.0
            earlier = again if work.keeps_gradients(recipe) else reducing
            last = reducing + replicas if shares_network else max(reducing, replicas)
            seconds += before_forward * max(0.0, each.gather.seconds - window.forward)
            seconds += (accumulation_steps - 1) * max(0.0, earlier - window.backward) + max(0.0, last - window.backward)
        return seconds

    def _collectives(
        self, held: WeightCounts, trained: WeightCounts, blocks: float, expert_layers: float
    ) -> _Collectives:
        layout, links = self.recipe.layout, self.links
        # Under expert parallelism, a layer's experts have collectives of their own, among other ranks.
        expert_calls, expert_stride = (expert_layers, layout.ep) if layout.ep > 1 else (0, layout.tp)

        def among_shards(weights: WeightCounts, common_value: int, expert_value: int) -> Transfer:
            common = links.ring(common_value * weights.common, layout.dp_shard * layout.cp, layout.tp, blocks)
            experts = links.ring(expert_value * weights.experts, layout.expert_shards, expert_stride, expert_calls)
            return common + experts

        stride = layout.dp_shard * layout.cp * layout.tp
        replicas = 2 * links.ring(
            self.summed * trained.sharded(layout), layout.dp_replicate, stride, blocks + expert_calls
        )
        return _Collectives(
            among_shards(held, self.gathered_value, self.value),
            among_shards(trained, self.summed, self.summed),
            replicas,
        )

    def _whole_matrices(self, stages: tuple[StageContents, ...]) -> tuple[float, float]:
        """Times the compute of a rule such as Muon, and the part of its transfers that this does not hide."""
        layout, device, compute, exposed = self.recipe.layout, self.device, 0.0, 0.0
        for owned in owned_matrices(self.recipe, stages, device):
            value, members = matrix_bytes(self.recipe, device), layout.dp_shard * layout.cp * layout.tp
            transform = owned.flops / (device.peak_flops(value) * self.efficiency.matmul)
            compute += transform + _MATRIX_SWEEPS * 4 * owned.held / self.bandwidth
            trips = 2 * owned.hops * value * owned.elements / self.links.rate(members, 1, rails=False)
            # Nothing hides the first round's way to its owners, or the last one's way back.
            exposed += max(trips - transform, trips * owned.bucket / owned.elements)
            rounds = owned.elements / owned.bucket
            exposed += self.links.ring(value * owned.held, layout.dp_replicate, members, rounds).seconds
        return compute, exposed

    def within_microbatch(self, stage: StageContents) -> float:
        """Times the transfers of tensor, context, expert and pipeline parallelism."""
        recipe, layout, links = self.recipe, self.recipe.layout, self.links
        sequence = self.tokens * recipe.shape.dim * self.value
        parts = 1 + recipe.cost.mtp_depth  # so many sequences leave the embedding, cross stages and reach the loss
        count, in_context, in_experts = parts * (stage.first * (1.0 + stage.sends_gradient) + 2 * stage.last), 0.0, 0.0
        for group in stage.groups:
            widths, rest = self.widths[group.kind], self.compute.repeats(group).rest
            passes = group.number + group.in_backward + rest
            count += (1 + widths.gathers_for_mlp) * 2 * passes
            keys = 2 * self.tokens * layout.cp * widths.keys
            size = keys * (passes * self.value + 4 * group.in_backward)
            size += 4 * work.gathered_states(recipe) * widths.mixer_state * passes
            in_context += links.ring(size, layout.cp, layout.tp, passes + group.in_backward).seconds
            if group.kind.sparse:
                # Each pass sends the rows to the experts and back, and only one of the two trips has compute beside it.
                trip = links.all_to_all(widths.sent_rows * sequence, layout.ep)
                forward, backward = (
                    trip.seconds + self._cost(trip, each) for each in self.compute.beside_all_to_alls(widths)
                )
                in_experts += (group.number + group.recomputed) * forward + group.in_backward * backward
        in_tensor = links.ring(count * sequence, layout.tp, 1, count)
        hidden = _ASYNC_HIDES * in_tensor.seconds if recipe.config.parallelism.enable_async_tensor_parallel else 0.0
        seconds = self._cost(in_tensor, hidden) + in_context + in_experts
        if recipe.pipeline:
            rate = links.rate(layout.pp, layout.ranks // layout.pp, rails=False)
            seconds += (2 - stage.first - stage.last) * (parts * sequence / layout.tp / rate + HOP_SECONDS)
        return seconds
