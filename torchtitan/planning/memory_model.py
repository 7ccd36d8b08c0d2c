"""A rank's peak memory by a formula that takes microseconds. The tests compare it with the dry run."""

from torchtitan.planning import work
from torchtitan.planning.devices import Device
from torchtitan.planning.footprint import Footprint
from torchtitan.planning.offload import offloaded_shares
from torchtitan.planning.work import Share, Widths
from torchtitan.recipe.resolve import Recipe


def worst_footprint(recipe: Recipe, device: Device) -> Footprint:
    model, stride = _Memory(recipe, device), recipe.layout.ranks // recipe.layout.pp
    peaks = [model.peak(rank, stages) for rank, stages in enumerate(work.shares(recipe))]
    rank, memory = max(enumerate(peaks), key=lambda peak: sum(peak[1].values()))
    return Footprint(rank * stride, {kind: int(size) for kind, size in memory.items()}, {})


class _Memory:
    """Sizes are bytes."""

    def __init__(self, recipe: Recipe, device: Device) -> None:
        config, shape, layout = recipe.config, recipe.shape, recipe.layout
        self.recipe, self.widths, self.is_cpu = recipe, Widths.of(recipe), device.is_cpu
        widths, tokens = self.widths, work.tokens_at_once(recipe)
        self.value = value = device.value_bytes(config.training.mixed_precision_param)
        self.shards = layout.dp_shard * layout.cp
        self.offloaded = config.training.enable_cpu_offload and not device.is_cpu
        self.has_fsdp = layout.ranks > 1 or value != 4

        row = tokens * value
        self.stream = row * shape.dim / layout.tp  # between blocks
        gathered, attention = row * shape.dim, row * 2 * (widths.queries + widths.keys)
        reference, by_operator = config.debug.reference_kernels, work.recomputes_by_operator(recipe)
        fused = (device.is_cpu or config.compile.covers_blocks) and not reference
        # Each half of a block keeps its input, and that input normed and gathered.
        in_mlp = widths.mlp_inputs + 1 + (widths.mlp_inputs > 1 and not fused)
        widening = 1 + (4 / value - 1) * widths.float32_norms
        norms = self.stream * (1 + widths.extra_norms / 2) * widening
        self.mlp_kept = norms + gathered + in_mlp * row * widths.mlp
        self.kept = norms + gathered + attention + row * widths.qk_normed * widening + self.mlp_kept
        if device.is_cpu and value != 4 and not (reference or by_operator or layout.cp > 1):
            self.kept += attention / 2  # the values are a view of the joined projections, and keep them whole
        scores = 0.0
        if config.model.attention.lower() == "reference" or (reference and config.model.attention.lower() == "auto"):
            scores = 4 * tokens * config.training.seq_len / layout.cp * widths.queries / shape.head_dim
            self.kept += scores * (layout.cp == 1)
        self.by_operator = self.stream * (3 if layout.tp > 1 else 1) + gathered
        self.by_operator += row * (2 * widths.queries + widths.keys + widths.mlp)
        # By the time that backward reaches attention, the MLP has freed what it kept.
        in_attention = (4 if layout.cp > 1 else 2) * scores + self._other_shares(tokens) - self.mlp_kept
        self.scratch = max(2 * row * widths.mlp, in_attention) + gathered

        if reference or (layout.tp > 1 and config.parallelism.disable_loss_parallel):
            self.loss = 3 * 4.0 * tokens * shape.vocab_size
        else:
            logits = min(tokens, work.loss_chunk_rows(recipe, device)) * widths.embedding / shape.dim
            widened = 0 if fused else logits * (4 + 4 * (value != 4))
            # The output's gradient is summed in float32 as the chunks go by.
            self.loss = 4 * widths.embedding + value * logits + max(widened, value * widths.embedding * (value != 4))
            self.loss += 2 * gathered + self.stream

    def _other_shares(self, tokens: int) -> float:
        """What context parallelism's backward pass holds: keys and values, and gradients in float32."""
        cp, value, widths = self.recipe.layout.cp, self.value, self.widths
        if cp == 1:
            return 0.0
        in_ring = self.recipe.config.parallelism.context_parallel_rotate_method == "alltoall"
        shares = 3.5 if in_ring else cp + 2
        return tokens * (value + 4) * (2 * shares * widths.widest_keys + 1.5 * widths.widest_queries)

    def _moments(self, stages: list[Share], weights: float) -> float:
        """The share of a rank's optimizer state that is on its device."""
        recipe, widths = self.recipe, self.widths
        away = offloaded_shares(() if self.is_cpu else tuple(recipe.config.optimizer.groups), recipe.shape)
        # A stage may hold just the blocks that offload least.
        block = (away.least_block if recipe.pipeline else away.mean_block) * widths.weights
        embeddings = widths.embedding * sum(stage.first * away.embedding + stage.last * away.head for stage in stages)
        return max(0.0, 1 - (block * sum(stage.blocks for stage in stages) + embeddings) / weights)

    def peak(self, rank: int, stages: list[Share]) -> dict[str, float]:
        """The highest of the moments at which a step can peak."""
        recipe = self.recipe
        weights = work.weights_of(stages, recipe, self.widths)
        shard = 0.0 if self.offloaded else 4 * weights / self.shards
        moments = self._in_pipeline(rank, stages, weights, shard) if recipe.pipeline else self._whole(stages[0], shard)
        gradients, activations, buffers = max(moments, key=sum)
        return {
            "parameters": shard,
            "gradients": gradients,
            "optimizer": 2 * shard * self._moments(stages, weights),
            "activations": activations,
            "buffers": buffers,
        }

    def _saved(self, stage: Share) -> float:
        """What one forward pass of a stage leaves for backward."""
        if work.recomputes_by_operator(self.recipe):
            return stage.blocks * self.by_operator
        return stage.recomputed * self.stream + (stage.blocks - stage.recomputed) * self.kept

    def _working(self, stage: Share) -> float:
        """What backward adds to that in a stage's last block."""
        if work.recomputes_by_operator(self.recipe):
            return self.kept - self.by_operator + self.scratch
        return self.scratch + self.kept * (stage.recomputed > 0)

    def _whole(self, stage: Share, shard: float) -> list[tuple[float, float, float]]:
        """Gradients, activations and buffers: in the loss, and in the last block, the first block and the embedding."""
        recipe, value, block, embedding = self.recipe, self.value, self.widths.weights, self.widths.embedding
        accumulates, saved = recipe.batch.passes > 1, self._saved(stage)
        earlier = shard * accumulates
        at_end = earlier if recipe.config.optimizer.early_step_in_backward else shard
        one_block = self.kept + self.scratch
        if not self.has_fsdp:
            return [
                (earlier, saved + self.loss, 0),
                (earlier + 4 * (block + embedding * (not accumulates)), saved + self._working(stage), 0),
                (at_end - 4 * embedding * (not accumulates), one_block, 0),
                (at_end + 4 * embedding * (accumulates or recipe.shape.tie_embeddings), 0, 0),
            ]
        gathers = value * (self.shards > 1)
        if work.keeps_weights(recipe):
            return self._kept_unsharded(stage, shard)
        never = recipe.config.parallelism.fsdp_reshard_after_forward == "never"
        held = value * (stage.blocks * block + embedding) * never
        in_block = held + (value + gathers) * block * (not never)
        # The saved activations give way to gradients block by block, so the highest lies at one end or the other.
        second = saved * (1 - 1 / stage.blocks)
        # A reduction's float32 input lives until the next one starts.
        return [
            (earlier, saved + self.loss, held + (value + gathers) * embedding),
            (earlier + value * embedding + 4 * embedding / self.shards, saved, held + 4 * embedding + gathers * block),
            (earlier + value * block, saved + self._working(stage), in_block + 4 * embedding),
            (earlier + value * block, second + self._working(stage), in_block + 4 * block),
            (at_end + value * block, one_block, (4 + value) * block + gathers * max(block, embedding)),
            (at_end + value * embedding, 0, 4 * embedding),
        ]

    def _kept_unsharded(self, stage: Share, shard: float) -> list[tuple[float, float, float]]:
        """In the loss, after it, in the last block and at the end, with all the weights gathered."""
        value, block, embedding = self.value, self.widths.weights, self.widths.embedding
        weights, saved = work.weights_of([stage], self.recipe, self.widths), self._saved(stage)
        held, whole = value * weights, work.keeps_gradients(self.recipe)
        earlier = 4 * weights if whole else shard
        return [
            (earlier, saved + self.loss, held),
            (earlier + value * embedding, saved, held + 4 * embedding * (not whole)),
            (earlier + value * block, saved + self._working(stage), held + 4 * max(block, embedding) * (not whole)),
            (earlier + value * embedding, 0, held + 4 * embedding),
        ]

    def _in_pipeline(
        self, rank: int, stages: list[Share], weights: float, shard: float
    ) -> list[tuple[float, float, float]]:
        """A stage's weights stay gathered, and its gradients stay whole in float32, until its last microbatch."""
        recipe, value, widths = self.recipe, self.value, self.widths
        count, flying = work.microbatches(recipe), work.in_flight(recipe, rank)
        earlier = shard * (recipe.batch.passes > 1 and not work.keeps_gradients(recipe))
        # Every microbatch has its own buffers to receive into, and the gradient of each input stays until the end.
        links = sum(2 * (not stage.first) + (not stage.last) for stage in stages) * count * self.stream
        saved = flying * (sum(map(self._saved, stages)) / len(stages) + self.stream)
        working = max(self._working(stage) + value * widths.weights for stage in stages)
        if any(stage.last for stage in stages):
            working = max(working, self.loss)
            if recipe.pipeline and recipe.pipeline.schedule in ("GPipe", "LoopedBFS"):
                saved += (count - 1) * value * widths.embedding  # the loss leaves a gradient of the output for each
        if any(stage.first for stage in stages):
            working = max(working, value * widths.embedding)
        largest = max(widths.weights, widths.embedding * any(stage.first or stage.last for stage in stages))
        # With every forward pass done before the first backward, the gradients grow as the activations go.
        overlap = 1 if flying < count * len(stages) or work.keeps_gradients(recipe) else 0
        gathered = value * (weights if work.keeps_weights(recipe) else weights - largest)
        return [
            (earlier + 4 * weights * overlap, saved + working, value * weights + links),
            (earlier + 4 * weights, saved * (flying - 1) / flying + working * (count > 1), value * weights + links),
            (earlier + 4 * weights + 4 * largest / self.shards, 0, gathered + 4 * largest + links),
        ]
