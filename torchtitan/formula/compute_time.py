"""Predicts how long the device and the host work on one microbatch, forward and backward, with no transfers."""

from dataclasses import dataclass
from typing import NamedTuple

from torchtitan.formula import work
from torchtitan.formula.device import Device
from torchtitan.formula.teacher import head_weights
from torchtitan.formula.widths import Widths, widths_of
from torchtitan.formula.work import BlockGroup, StageContents
from torchtitan.recipe.resolve import Recipe


@dataclass(frozen=True)
class Efficiency:
    """benchmarks/plan_speed.py fits these four to four published runs of a dense model."""

    matmul: float = 0.641  # of the peak FLOPS
    float8_matmul: float = 0.545
    attention: float = 0.181
    eager_sweeps: float = 15.1  # how often a forward and backward pass move a block's activations through memory


class ForwardBackward(NamedTuple):
    forward: float
    backward: float  # with what it recomputes


# How often the experts' kernels read or write a tensor outside their matmuls, counted from kernels/experts.py and
# parallel/expert.py. They are one operator, which the compiler cannot fuse.
ROW_SWEEPS = ForwardBackward(3, 8)  # the routed rows
HIDDEN_SWEEPS = ForwardBackward(7, 22)  # their hidden channels
BIAS_SWEEPS = ForwardBackward(8, 2)  # more of those, for biases
CLAMP_SWEEPS = ForwardBackward(8, 16)  # and for a limit, with the alpha and the offset that go with it
_SENT_SWEEPS = ForwardBackward(4, 4)  # the rows of an all-to-all

# Assumed, not fitted.
_MEMORY_EFFICIENCY = 0.8  # of the memory's bandwidth, where the bytes are counted and no fit corrects them
_COMPILED_SWEEPS = 6.0
# The host's time to launch a block's forward and backward kernels, by whether the block is sparse.
_EAGER_LAUNCH_SECONDS = {False: 3e-3, True: 8e-3}
_COMPILED_LAUNCH_SECONDS = {False: 1e-3, True: 5e-3}
_SMALL_KERNELS_SECONDS = 5e-4  # the device's time for a sparse layer's top-k, sorts and counts: 100 kernels of 5 µs
_SYNC_SECONDS = 5e-4  # the device idles from the host's read of the token counts until the experts are launched


class RecomputedWork(NamedTuple):
    """Counts how many blocks' worth of each kind of work the backward pass computes again."""

    matmuls: float
    attention: float
    rest: float


class ComputeTime:
    """Predicts the compute of one microbatch, in seconds."""

    def __init__(self, recipe: Recipe, device: Device, efficiency: Efficiency) -> None:
        config = recipe.config
        self.recipe, self.device, self.efficiency = recipe, device, efficiency
        self.widths, self.tokens = widths_of(recipe), work.microbatch_tokens(recipe)
        self.value = device.value_bytes(config.training.mixed_precision_param)
        self.by_operator = work.recomputes_by_operator(recipe)
        compiled = config.compile.covers_blocks
        self.sweeps = _COMPILED_SWEEPS if compiled else efficiency.eager_sweeps
        self.launch = _COMPILED_LAUNCH_SECONDS if compiled else _EAGER_LAUNCH_SECONDS
        self._on_device: dict[BlockGroup, ForwardBackward] = {}
        self.bandwidth = 1e9 * device.memory_gb_per_second
        self.reached_bandwidth = _MEMORY_EFFICIENCY * self.bandwidth
        self.peak = device.peak_flops(self.value)
        self.rate = self.block_rate = self.peak * efficiency.matmul
        if tflops := device.converted_tflops(config.model):
            self.block_rate = 1e12 * tflops * efficiency.float8_matmul

    def repeats(self, blocks: BlockGroup) -> RecomputedWork:
        if self.by_operator:
            return RecomputedWork(blocks.in_backward / 2, 0.0, blocks.in_backward)
        return RecomputedWork(blocks.recomputed, blocks.recomputed, blocks.recomputed)

    def on_device(self, stage: StageContents) -> float:
        seconds = sum(sum(self.blocks_on_device(group)) for group in stage.groups)
        if stage.last:
            products = (1 + self.recipe.cost.mtp_depth) * self.tokens * work.embedding_weights(self.recipe)
            logits = products / self.recipe.shape.dim
            flops = (4 + 2 * work.trained_ends(self.recipe.description)[1]) * products
            seconds += flops / self.rate + self.sweeps * logits * self.value / self.bandwidth
            if teacher := self.recipe.teacher:  # its output layer runs in the loss, and doubles the passes there
                theirs = self.tokens * head_weights(self.recipe)
                seconds += (
                    2 * theirs / self.rate + self.sweeps * theirs / teacher.shape.dim * self.value / self.bandwidth
                )
        return seconds

    def waiting_for_host(self, stage: StageContents) -> float:
        """Returns the time for which the device has no kernel to run."""
        if self.recipe.layout.ep == 1:  # the host runs ahead, so the device idles only if it is faster overall
            return max(0.0, sum(sum(self._blocks_on_host(group)) for group in stage.groups) - self.on_device(stage))
        return sum(sum(self.blocks_elapsed(group)) - sum(self.blocks_on_device(group)) for group in stage.groups)

    def blocks_elapsed(self, blocks: BlockGroup) -> ForwardBackward:
        """Adds the host's time. Under expert parallelism it waits in each sparse layer, which costs it any lead."""
        device, host = self.blocks_on_device(blocks), self._blocks_on_host(blocks)
        sync = _SYNC_SECONDS if blocks.kind.sparse and self.recipe.layout.ep > 1 else 0.0
        return ForwardBackward(
            max(device.forward + blocks.number * sync, host.forward),
            max(device.backward + blocks.recomputed * sync, host.backward),
        )

    def _blocks_on_host(self, blocks: BlockGroup) -> ForwardBackward:
        forward = self.launch[blocks.kind.sparse] / 3 * self.recipe.layout.cp**0.5
        return ForwardBackward(blocks.number * forward, (2 * blocks.in_backward + self.repeats(blocks).rest) * forward)

    def blocks_on_device(self, blocks: BlockGroup) -> ForwardBackward:
        if blocks not in self._on_device:
            self._on_device[blocks] = self._in_blocks(blocks)
        return self._on_device[blocks]

    def _in_blocks(self, blocks: BlockGroup) -> ForwardBackward:
        recipe, widths, tokens, count = self.recipe, self.widths[blocks.kind], self.tokens, blocks.number
        # Each of these three is one block's forward pass.
        matmuls = 2 * tokens * widths.multiplied / self.block_rate + widths.weights * self.value / self.bandwidth

        # The causal mask halves it, unless context parallelism gives the last rank all of the late queries.
        cp, balanced = recipe.layout.cp, recipe.config.parallelism.context_parallel_load_balancer != "none"
        scores = 2 * tokens * recipe.config.training.seq_len * widths.queries * (1 if balanced else 2 - 1 / cp)
        attention = scores * widths.attended / (self.peak * self.efficiency.attention)

        width = (2 * widths.branches + widths.extra_norms) * recipe.shape.dim / recipe.layout.tp + 2 * (
            widths.queries + widths.keys
        )
        width += widths.qk_normed + widths.latents + (widths.mlp_inputs + 1) * widths.mlp
        # Context parallelism merges one partial result per rank, in float32.
        merges = 16 * (cp - 1) * widths.queries
        own = widths.mixer_activations * self.value + 4 * widths.mixer_float32_activations
        rest = tokens * (self.sweeps * (width * self.value + own) + merges) / self.bandwidth / 3
        # A mixer's own products are small and batched, as attention's are.
        rest += tokens * widths.mixer_flops / (self.peak * self.efficiency.attention) / 3
        if blocks.kind.sparse:
            rest += self._in_router(widths)

        again = self.repeats(blocks)
        forward = count * (matmuls + attention + rest)
        experts = self._in_experts(blocks) if blocks.kind.sparse else ForwardBackward(0.0, 0.0)
        if not blocks.kind.has_backward:
            return ForwardBackward(forward + experts.forward, 0.0)
        # Backward multiplies once for the input's gradient, and once more for that of a weight that trains.
        backward = ((1 + blocks.kind.trained) * count + again.matmuls) * matmuls
        backward += (2.5 * count + again.attention) * attention
        backward += (2 * count + again.rest) * rest
        return ForwardBackward(forward + experts.forward, backward + experts.backward)

    def _in_router(self, widths: Widths) -> float:
        """Times one layer's router and sorts, forward. The router widens its input, and multiplies in float32."""
        dim = self.recipe.shape.dim
        matmul = 2 * self.tokens * dim * widths.scores / (self.device.peak_flops(4) * self.efficiency.matmul)
        widening = self.tokens * dim / self.recipe.layout.tp * (self.value + 2 * 4) / self.reached_bandwidth
        return matmul + widening + _SMALL_KERNELS_SECONDS / 3

    def beside_all_to_alls(self, widths: Widths) -> ForwardBackward:
        """Times what overlaps one all-to-all of each pass: the shared experts, and two of three weight gradients."""
        shared = 2 * self.tokens * (widths.mlp_inputs + 1) * widths.mlp * self.recipe.shape.dim / self.block_rate
        return ForwardBackward(shared, 2 / 3 * self._expert_matmuls(widths))

    def _expert_matmuls(self, widths: Widths) -> float:
        """Times one layer's expert matmuls, forward. They are thin, so moving their operands counts too."""
        rows = 3 * self.tokens * (widths.routed_rows * self.recipe.shape.dim + widths.expert_hidden)
        # Every expert's weights are read, however few rows it gets.
        moving = (widths.experts + rows) * self.value / self.reached_bandwidth
        return 2 * self.tokens * widths.active_experts / self.rate + moving

    def _in_experts(self, blocks: BlockGroup) -> ForwardBackward:
        widths, dim = self.widths[blocks.kind], self.recipe.shape.dim
        sweep = self.tokens * self.value / self.reached_bandwidth  # of one channel
        swept = (
            (ROW_SWEEPS, rows := sweep * widths.routed_rows * dim),
            (HIDDEN_SWEEPS, sweep * widths.expert_hidden),
            (BIAS_SWEEPS, biased := sweep * widths.biased_hidden),
            (CLAMP_SWEEPS, sweep * widths.clamped_hidden),
            (_SENT_SWEEPS, sweep * widths.sent_rows * dim),
        )
        matmuls = self._expert_matmuls(widths)
        forward, backward = (
            times * matmuls + sum(counts[index] * seconds for counts, seconds in swept)
            for index, times in enumerate((1, 1 + blocks.kind.trained_experts))
        )
        if self.by_operator:  # it gathers the rows again, and repeats the gate and up matmuls
            backward += 2 * rows + 2 / 3 * matmuls + BIAS_SWEEPS.forward * biased
        return ForwardBackward(blocks.number * forward, blocks.number * backward + blocks.recomputed * forward)
