"""Predicts a rank's peak memory by a formula that takes microseconds. The tests compare it with the dry run."""

from collections.abc import Sequence

from torchtitan.formula import work
from torchtitan.formula.block_memory import block_memory
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.footprint import Footprint
from torchtitan.formula.optimizer import exchange_bytes, offloaded_shares, slots_of
from torchtitan.formula.widths import widths_of
from torchtitan.formula.work import BlockGroup, StageContents
from torchtitan.recipe.resolve import Recipe


def worst_footprint(recipe: Recipe, device: DeviceMemory) -> Footprint:
    model, stride = _MemoryModel(recipe, device), recipe.layout.ranks // recipe.layout.pp
    held = work.stages_by_rank(recipe)
    peaks = [(rank, model.peak(rank, held[rank])) for rank in _distinct_ranks(recipe)]
    rank, memory = max(peaks, key=lambda peak: sum(peak[1].values()))
    return Footprint(rank * stride, {kind: int(size) for kind, size in memory.items()}, {})


def _distinct_ranks(recipe: Recipe) -> list[int]:
    """Keeps, of pipeline ranks with equal stages, the one with the most microbatches in flight.

    A rank that has all of them in flight peaks differently, and is kept too.
    """
    most: dict[object, tuple[int, int]] = {}
    for rank, stages in enumerate(work.stages_by_rank(recipe)):
        flying = work.in_flight(recipe, rank)
        key = stages, flying < work.microbatches(recipe) * len(stages)
        if key not in most or flying > most[key][0]:
            most[key] = flying, rank
    return sorted(rank for _, rank in most.values())


def least_footprint(recipe: Recipe, device: DeviceMemory) -> Footprint:
    """Returns a lower bound for a layout's variants, given a `recipe` with no stages.

    A pipeline holds its weights gathered.
    """
    config, weights = recipe.config, work.weights_of(work.stages_by_rank(recipe)[0], recipe, widths_of(recipe))
    pp = recipe.layout.pp
    away = config.training.enable_cpu_offload or any(group.offload_state for group in config.optimizer.groups)
    whole = (4 + device.value_bytes(config.training.mixed_precision_param)) * weights.total * (pp > 1)
    each = 4 + 4 * (min(slots_of(config.optimizer)) + bool(config.training.ema_decay))
    return Footprint(0, {"parameters": int((each * weights.sharded(recipe.layout) * (not away) + whole) / pp)}, {})


class _MemoryModel:
    """Predicts the bytes of one recipe's ranks."""

    def __init__(self, recipe: Recipe, device: DeviceMemory) -> None:
        config, shape, layout = recipe.config, recipe.shape, recipe.layout
        self.recipe, self.widths, self.is_cpu = recipe, widths_of(recipe), device.is_cpu
        self.device = device
        self.blocks = {sparse: block_memory(recipe, device, widths) for sparse, widths in self.widths.items()}
        self.embedding = embedding = work.embedding_weights(recipe)
        self.value = value = device.value_bytes(config.training.mixed_precision_param)
        self.shards = layout.dp_shard * layout.cp
        self.offloaded = config.training.enable_cpu_offload and not device.is_cpu
        self.has_fsdp = layout.ranks > 1 or (value != 4 and recipe.needs_fsdp)
        self.by_operator = work.recomputes_by_operator(recipe)

        tokens, reference = work.microbatch_tokens(recipe), config.debug.reference_kernels
        gathered = tokens * value * shape.dim
        self.stream = gathered / layout.tp  # between blocks
        if reference or (layout.tp > 1 and config.parallelism.disable_loss_parallel):
            self.loss = 3 * 4.0 * tokens * shape.vocab_size
        else:
            logits = min(tokens, work.loss_chunk_rows(recipe, device)) * embedding / shape.dim
            widened = 0 if device.is_cpu or config.compile.covers_blocks else 4 * logits
            # The output's gradient is summed in float32 as the chunks go by.
            self.loss = 4 * embedding + value * logits + max(widened, value * embedding * (value != 4))
            self.loss += 2 * gathered + self.stream

    def _state(self, stages: Sequence[StageContents], weights: work.WeightCounts) -> float:
        """Counts the optimizer's state that is on a rank's device."""
        recipe, slots = self.recipe, slots_of(self.recipe.config.optimizer)
        away = offloaded_shares(() if self.is_cpu else tuple(recipe.config.optimizer.groups), recipe.shape)
        # A stage may hold just the blocks that offload least.
        share = away.least_block if recipe.pipeline else away.mean_block
        in_blocks = sum(
            kind.number * self.blocks[kind.sparse].weights.total for stage in stages for kind in stage.kinds
        )
        embeddings = self.embedding * sum(stage.first * away.embedding + stage.last * away.head for stage in stages)
        on_device = max(0.0, 1 - (share * in_blocks + embeddings) / weights.total)
        ends = max(0.0, weights.total - in_blocks - embeddings) / self.shards
        return 4 * (slots.blocks * weights.sharded(recipe.layout) * on_device + (slots.ends - slots.blocks) * ends)

    def peak(self, rank: int, stages: Sequence[StageContents]) -> dict[str, float]:
        """Returns the bytes of each kind at the highest of the moments at which a step can peak."""
        recipe, config = self.recipe, self.recipe.config
        weights = work.weights_of(stages, recipe, self.widths)
        shard = 0.0 if self.offloaded else 4 * weights.sharded(recipe.layout)
        if recipe.pipeline:
            moments = self._in_pipeline(rank, stages, weights.total, shard)
        else:
            moments = [moment for kind in stages[0].kinds for moment in self._whole(stages[0], kind, shard)]
        # Layer statistics keep a copy of the weights through the update.
        if updating := exchange_bytes(recipe, stages, self.device) + shard * (config.metrics.layer_stats_freq > 0):
            moments.append((shard, 0, updating))
        gradients, activations, buffers = max(moments, key=sum)
        return {
            "parameters": shard,
            "gradients": gradients,
            "optimizer": 0.0
            if self.offloaded
            else self._state(stages, weights) + shard * bool(config.training.ema_decay),
            "activations": activations,
            "buffers": buffers,
        }

    def _saved(self, stage: StageContents) -> float:
        """Counts what one forward pass of a stage leaves for backward."""
        if self.by_operator:
            return sum(kind.number * self.blocks[kind.sparse].by_operator for kind in stage.kinds)
        return sum(
            kind.recomputed * self.stream + (kind.number - kind.recomputed) * self.blocks[kind.sparse].kept
            for kind in stage.kinds
        )

    def _working(self, kind: BlockGroup) -> float:
        """Counts what backward adds to the saved activations in the last of these blocks."""
        block = self.blocks[kind.sparse]
        if self.by_operator:
            return block.kept - block.by_operator + block.scratch
        return block.scratch + block.kept * (kind.recomputed > 0)

    def _whole(self, stage: StageContents, kind: BlockGroup, shard: float) -> list[tuple[float, float, float]]:
        """Lists the moments of a model with no pipeline: in the loss, the last block, the first and the embedding."""
        recipe, value, embedding, sizes = self.recipe, self.value, self.embedding, self.blocks[kind.sparse]
        block, working = sizes.weights.total, self._working(kind)
        accumulates, saved = recipe.batch.accumulation_steps > 1, self._saved(stage)
        earlier = shard * accumulates
        at_end = earlier if recipe.config.optimizer.early_step_in_backward else shard
        one_block = sizes.kept + sizes.scratch
        if not self.has_fsdp:
            # A block that is not recomputed keeps its cast weights, and their gradients are narrow at first.
            cast = value * (value != 4)
            kept = [(each.number - each.recomputed) * self.blocks[each.sparse].weights.total for each in stage.kinds]
            held = cast * sum(kept) * (not self.by_operator)
            twice = accumulates or (recipe.shape.tie_embeddings and not cast)
            return [
                (earlier, saved + self.loss, held + cast * embedding),
                (earlier + 4 * (block + embedding * (not accumulates)), saved + working, held + cast * block),
                (at_end - 4 * embedding * (not accumulates), one_block, cast * block),
                (at_end + (4 * twice + cast) * embedding, 0, 0),
            ]
        gathers = value * (self.shards > 1)
        if work.keeps_weights(recipe):
            return self._kept_unsharded(stage, kind, shard)
        never = recipe.config.parallelism.fsdp_reshard_after_forward == "never"
        blocks = sum(each.number * self.blocks[each.sparse].weights.total for each in stage.kinds)
        held = value * (blocks + embedding) * never
        fetched = gathers * sizes.weights.common + value * sizes.weights.experts * (recipe.layout.expert_shards > 1)
        in_block = held + (value * block + fetched) * (not never)
        # The saved activations give way to gradients block by block, so the highest lies at one end or the other.
        second = saved * (1 - 1 / stage.blocks)
        following = max(fetched, gathers * embedding)
        # A reduction's float32 input lives until the next one starts.
        in_first = [(at_end + value * block, one_block, (4 + value) * block + following)]
        reduced = 4 * block
        if kind.sparse and recipe.layout.ep > 1:
            # The experts are reduced before the rest of their block. With one shard, the input is the result.
            common, shards = 4 * sizes.weights.common, recipe.layout.expert_shards
            reduced = 4 * block if shards > 1 else common  # both reductions run beside the next block
            own = 4 * sizes.weights.sharded(recipe.layout) * (at_end > earlier)
            reducing = 4 * sizes.weights.experts * (shards > 1 or accumulates)
            in_first = [
                (at_end - own + value * block, one_block, value * block + reduced + following),
                (at_end + value * block, 0, reducing + common + following),
                (earlier + own + value * block, second, held + reducing + fetched + 4 * embedding),
            ]
        return [
            (earlier, saved + self.loss, held + (value + gathers) * embedding),
            (earlier + value * embedding + 4 * embedding / self.shards, saved, held + 4 * embedding + fetched),
            (earlier + value * block, saved + working, in_block + 4 * embedding),
            (earlier + value * block, second + working, in_block + reduced),
            *in_first,
            (at_end + value * embedding, 0, 4 * embedding),
        ]

    def _kept_unsharded(self, stage: StageContents, kind: BlockGroup, shard: float) -> list[tuple[float, float, float]]:
        """Lists the moments with all weights gathered: in the loss, after it, in the last block and at the end."""
        value, block, embedding = self.value, self.blocks[kind.sparse].weights.total, self.embedding
        weights, saved = work.weights_of([stage], self.recipe, self.widths).total, self._saved(stage)
        held, whole = value * weights, work.keeps_gradients(self.recipe)
        earlier = 4 * weights if whole else shard
        return [
            (earlier, saved + self.loss, held),
            (earlier + value * embedding, saved, held + 4 * embedding * (not whole)),
            (earlier + value * block, saved + self._working(kind), held + 4 * max(block, embedding) * (not whole)),
            (earlier + value * embedding, 0, held + 4 * embedding),
        ]

    def _in_pipeline(
        self, rank: int, stages: Sequence[StageContents], weights: float, shard: float
    ) -> list[tuple[float, float, float]]:
        """Lists a pipeline rank's moments. Weights and float32 gradients stay whole until the last microbatch."""
        recipe, value = self.recipe, self.value
        count, flying = work.microbatches(recipe), work.in_flight(recipe, rank)
        earlier = shard * (recipe.batch.accumulation_steps > 1 and not work.keeps_gradients(recipe))
        # Every microbatch has its own buffers to receive into, and the gradient of each input stays until the end.
        links = sum(2 * (not stage.first) + (not stage.last) for stage in stages) * count * self.stream
        saved = flying * (sum(map(self._saved, stages)) / len(stages) + self.stream)
        held = [(kind, self.blocks[kind.sparse].weights.total) for stage in stages for kind in stage.kinds]
        held = [(kind, block) for kind, block in held if kind.number] or held[:1]
        working = max(self._working(kind) + value * block for kind, block in held)
        if any(stage.last for stage in stages):
            working = max(working, self.loss)
            if recipe.pipeline and recipe.pipeline.schedule in ("GPipe", "LoopedBFS"):
                saved += (count - 1) * value * self.embedding  # the loss leaves a gradient of the output for each
        if any(stage.first for stage in stages):
            working = max(working, value * self.embedding)
        largest = max(
            *(block for _, block in held), self.embedding * any(stage.first or stage.last for stage in stages)
        )
        # With every forward pass done before the first backward, the gradients grow as the activations go.
        overlap = 1 if flying < count * len(stages) or work.keeps_gradients(recipe) else 0
        gathered = value * (weights if work.keeps_weights(recipe) else weights - largest)
        return [
            (earlier + 4 * weights * overlap, saved + working, value * weights + links),
            (earlier + 4 * weights, saved * (flying - 1) / flying + working * (count > 1), value * weights + links),
            (earlier + 4 * weights + 4 * largest / self.shards, 0, gathered + 4 * largest + links),
        ]
