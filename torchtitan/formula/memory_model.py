"""Predicts a rank's peak memory by a formula that takes microseconds. The tests compare it with the dry run."""

from collections.abc import Sequence
from typing import NamedTuple

from torchtitan.formula import work
from torchtitan.formula.block_memory import block_memory
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.footprint import Footprint
from torchtitan.formula.optimizer import exchange_bytes, offloaded_shares, slots_of
from torchtitan.formula.teacher import teacher_memory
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
        key = (
            stages,
            recipe.teacher and work.stages_by_rank(recipe.teacher)[rank],
            flying < work.microbatches(recipe) * len(stages),
        )
        if key not in most or flying > most[key][0]:
            most[key] = flying, rank
    return sorted(rank for _, rank in most.values())


def least_footprint(recipe: Recipe, device: DeviceMemory) -> Footprint:
    """Returns a lower bound for a layout's variants, given a `recipe` with no stages."""
    config, layout, stages, widths = recipe.config, recipe.layout, work.stages_by_rank(recipe)[0], widths_of(recipe)
    weights, trained = (work.weights_of(stages, recipe, widths, only_trained) for only_trained in (False, True))
    size = 0.0
    if not (config.training.enable_cpu_offload or any(group.offload_state for group in config.optimizer.groups)):
        copies = min(slots_of(config.optimizer)) + bool(config.training.ema_decay)
        size += 4 * (weights.sharded(layout) + copies * trained.sharded(layout))
    if layout.pp > 1:  # a pipeline holds its weights gathered, and its gradients whole unless their sum is exact
        size += device.value_bytes(config.training.mixed_precision_param) * weights.total
        size += 0 if config.training.bitwise else 4 * trained.total
    return Footprint(0, {"parameters": int(size / layout.pp)}, {})


class _Moment(NamedTuple):
    """Holds the bytes that come and go, at one point where a step can peak."""

    gradients: float
    activations: float
    buffers: float


class _MemoryModel:
    """Predicts the bytes of one recipe's ranks."""

    def __init__(self, recipe: Recipe, device: DeviceMemory) -> None:
        config, shape, layout = recipe.config, recipe.shape, recipe.layout
        self.recipe, self.widths, self.is_cpu = recipe, widths_of(recipe), device.is_cpu
        self.device = device
        self.blocks = {
            kind: block_memory(recipe, device, each, kind.has_backward) for kind, each in self.widths.items()
        }
        self.embedding = embedding = work.embedding_weights(recipe)
        # How many of the embedding's weights, and of the output layer's, have gradients.
        self.trained_embedding, self.trained_head = (embedding * each for each in work.trained_ends(recipe.description))
        self.value = value = device.value_bytes(config.training.mixed_precision_param)
        self.cast = 0 if value == 4 else value  # the bytes of a weight's copy in the compute dtype
        self.shards = layout.dp_shard * layout.cp
        self.offloaded = config.training.enable_cpu_offload and not device.is_cpu
        self.has_fsdp = layout.ranks > 1 or (value != 4 and recipe.needs_fsdp)
        self.by_operator = work.recomputes_by_operator(recipe)
        self.bitwise, self.summed = config.training.bitwise, work.summed_bytes(recipe)
        # The bytes of an element of one microbatch's gradient: in a block, its routed experts, and the model's ends.
        # The bitwise mode widens those at once that FSDP would not.
        is_wide = self.bitwise and (layout.tp > 1 or not self.has_fsdp)
        self.term = 8 if is_wide else value
        self.expert_term = 8 if self.bitwise and layout.ep > 1 else self.term
        self.end_term = 8 if self.bitwise and shape.tie_embeddings and layout.pp == 1 else self.term

        tokens, reference = work.microbatch_tokens(recipe), config.debug.reference_kernels
        gathered = tokens * value * shape.dim
        self.stream = gathered / layout.tp  # between blocks
        self.parts = 1 + recipe.cost.mtp_depth  # so many such streams pass between stages, and into the loss
        if reference or (layout.tp > 1 and config.parallelism.disable_loss_parallel):
            self.loss = (2 + self.parts) * 4.0 * tokens * shape.vocab_size + (
                self.parts - 1
            ) * value * tokens * shape.vocab_size
        else:
            logits = min(tokens, work.loss_chunk_rows(recipe, device)) * embedding / shape.dim
            widened = 0 if device.is_cpu or config.compile.covers_blocks else 4 * logits
            # The output's gradient is summed in float32 as the chunks go by.
            self.loss = 4 * self.trained_head + value * logits + max(widened, self.cast * self.trained_head)
            self.loss += self.parts * (2 * gathered + self.stream)
        self.teacher = [teacher_memory(recipe, rank, device) for rank in range(layout.pp)] if recipe.teacher else []
        self.loss += sum(each.in_loss for each in self.teacher)

    def _state(self, stages: Sequence[StageContents], trained: work.WeightCounts) -> float:
        """Counts the optimizer's state that is on a rank's device."""
        if self.offloaded or not trained.total:
            return 0.0
        recipe, slots = self.recipe, slots_of(self.recipe.config.optimizer)
        away = offloaded_shares(() if self.is_cpu else tuple(recipe.config.optimizer.groups), recipe.description)
        # A stage may hold just the blocks that offload least.
        share = away.least_block if recipe.pipeline else away.mean_block
        in_blocks = sum(group.number * self._trained(group).total for stage in stages for group in stage.groups)
        embeddings = sum(self.trained_embedding * away.embedding for stage in stages if stage.first)
        embeddings += sum(self.trained_head * away.head for stage in stages if stage.last)
        on_device = max(0.0, 1 - (share * in_blocks + embeddings) / trained.total)
        ends = max(0.0, trained.total - in_blocks - embeddings) / self.shards
        return 4 * (slots.blocks * on_device * trained.sharded(recipe.layout) + (slots.ends - slots.blocks) * ends)

    def _trained(self, group: BlockGroup) -> work.WeightCounts:
        """Counts the weights of one of these blocks that have gradients."""
        return self.blocks[group.kind].weights.trained(group.kind)

    def _new_gradients(self, group: BlockGroup) -> float:
        """Counts the bytes of one microbatch's gradients of one of these blocks, before they are reduced."""
        trained = self._trained(group)
        return self.term * trained.common + self.expert_term * trained.experts

    def peak(self, rank: int, stages: Sequence[StageContents]) -> dict[str, float]:
        """Returns the bytes of each kind at the highest of the moments at which a step can peak."""
        recipe = self.recipe
        weights, trained = (work.weights_of(stages, recipe, self.widths, only) for only in (False, True))
        parameters, shard = (0.0 if self.offloaded else 4 * each.sharded(recipe.layout) for each in (weights, trained))
        summed = shard * self.summed / 4
        groups = [group for group in stages[0].groups if group.kind.has_backward] or stages[0].groups
        if recipe.pipeline:
            moments = self._in_pipeline(rank, stages, weights.total, trained.total, summed)
        elif not self.has_fsdp:
            moments = [each for group in groups for each in self._without_fsdp(stages[0], group, summed)]
        elif work.keeps_weights(recipe):
            earlier = self.summed * trained.total if work.keeps_gradients(recipe) else summed
            moments = [each for group in groups for each in self._unsharded(stages[0], group, weights.total, earlier)]
        else:
            moments = [each for group in groups for each in self._with_fsdp(stages[0], group, summed)]
        of_teacher = 0.0
        if self.teacher:
            of_teacher, hidden, _, running = self.teacher[rank]
            moments = [moment._replace(activations=moment.activations + hidden) for moment in moments]
            kept = self.value * weights.total if work.keeps_weights(recipe) else 0
            earlier = self.summed * trained.total if work.keeps_gradients(recipe) else self._summed_gradients(summed)[0]
            moments.append(_Moment(earlier, 0, kept + running))
        updating = exchange_bytes(recipe, stages, self.device)
        if recipe.config.metrics.layer_stats_freq > 0:  # they keep a copy of the weights through the update
            updating += shard
        if updating:
            moments.append(_Moment(shard, 0, updating))
        highest = max(moments, key=sum)
        return {
            "parameters": parameters + of_teacher,
            "gradients": highest.gradients,
            "optimizer": self._state(stages, trained) + (shard if recipe.config.training.ema_decay else 0),
            "activations": highest.activations,
            "buffers": highest.buffers,
        }

    def _saved(self, stage: StageContents) -> float:
        """Counts what one forward pass of a stage leaves for backward."""
        if self.by_operator:
            return sum(group.number * self.blocks[group.kind].by_operator for group in stage.groups)
        return sum(
            group.recomputed * self.stream + (group.number - group.recomputed) * self.blocks[group.kind].kept
            for group in stage.groups
        )

    def _working(self, group: BlockGroup) -> float:
        """Counts what backward adds to the saved activations in the last of these blocks."""
        block = self.blocks[group.kind]
        if self.by_operator:
            return block.kept - block.by_operator + block.scratch
        return block.scratch + (block.kept if group.recomputed else 0)

    def _summed_gradients(self, shard: float) -> tuple[float, float]:
        """Returns the gradients held before and after the last backward pass, given the bytes of all of them."""
        earlier = shard if self.recipe.batch.accumulation_steps > 1 else 0.0
        return earlier, earlier if self.recipe.config.optimizer.early_step_in_backward else shard

    def _without_fsdp(self, stage: StageContents, group: BlockGroup, shard: float) -> list[_Moment]:
        """Lists the moments of a lone rank: in the loss, the last block, the first block and the embedding."""
        cast, sizes, saved = self.cast, self.blocks[group.kind], self._saved(stage)
        block, accumulates = sizes.weights.total, self.recipe.batch.accumulation_steps > 1
        earlier, at_end = self._summed_gradients(shard)
        # A block that is not recomputed keeps its cast weights, and their gradients are narrow at first.
        kept = sum((each.in_backward - each.recomputed) * self.blocks[each.kind].weights.total for each in stage.groups)
        held = 0 if self.by_operator else cast * kept
        new_head, new_embedding = (0, 0) if accumulates else (self.trained_head, self.trained_embedding)
        in_last = earlier + self.summed * (self._trained(group).total + new_head)
        is_added = accumulates or (
            self.recipe.shape.tie_embeddings and (self.bitwise or not cast)
        )  # to one that exists
        narrow = 2 * self.value if self.bitwise else cast  # before and after its rounding
        return [
            _Moment(earlier, saved + self.loss, held + cast * self.embedding),
            _Moment(in_last, saved + self._working(group), held + cast * block),
            _Moment(at_end - self.summed * new_embedding, sizes.kept + sizes.scratch, cast * block),
            _Moment(at_end + ((self.summed if is_added else 0) + narrow) * self.trained_embedding, 0, 0),
        ]

    def _with_fsdp(self, stage: StageContents, group: BlockGroup, shard: float) -> list[_Moment]:
        """Lists the moments under FSDP: in the loss, after it, in the last two blocks, the first and the embedding."""
        layout, value, embedding, sizes = self.recipe.layout, self.value, self.embedding, self.blocks[group.kind]
        block, trained, head = sizes.weights.total, self._trained(group), self.trained_head
        saved, working, one_block = self._saved(stage), self._working(group), sizes.kept + sizes.scratch
        earlier, at_end = self._summed_gradients(shard)
        new, summed, end_term = self._new_gradients(group), self.summed, self.end_term
        gathers = value if self.shards > 1 else 0
        fetched = gathers * sizes.weights.common + (value * sizes.weights.experts if layout.expert_shards > 1 else 0)
        held, in_block = 0.0, value * block + fetched
        if self.recipe.config.parallelism.fsdp_reshard_after_forward == "never":
            blocks = sum(each.number * self.blocks[each.kind].weights.total for each in stage.groups)
            held = in_block = value * (blocks + embedding)
        # The saved activations give way to gradients block by block, so the highest lies at one end or the other.
        second = saved * (1 - 1 / max(1, sum(each.in_backward for each in stage.groups)))
        following = max(fetched, gathers * embedding)
        reduced = summed * trained.total  # a reduction's input lives until the next one starts
        own = summed * trained.sharded(layout) if at_end > earlier else 0  # the block's result of its reduction
        # The bitwise mode has a moment of its own for that reduction.
        in_first = [_Moment(at_end - own * self.bitwise + new, one_block, value * block + reduced + following)]
        if group.kind.sparse and layout.ep > 1:
            # The experts are reduced before the rest of their block. With one shard, the input is the result.
            common, is_sharded = summed * trained.common, layout.expert_shards > 1
            reduced = reduced if is_sharded else common  # both reductions run beside the next block
            reducing = summed * trained.experts if is_sharded or self.recipe.batch.accumulation_steps > 1 else 0
            in_first = [
                _Moment(at_end - own + new, one_block, value * block + reduced + following),
                _Moment(at_end + new, 0, reducing + common + following),
                _Moment(earlier + own + new, second, held + reducing + fetched + summed * head),
            ]
        if self.bitwise:
            in_first = self._with_wide_sums(group, in_first, at_end, held)
        return [
            _Moment(earlier, saved + self.loss, held + (value + gathers) * embedding),
            _Moment(earlier + end_term * head + summed * head / self.shards, saved, held + summed * head + fetched),
            _Moment(earlier + new, saved + working, in_block + summed * head),
            _Moment(earlier + new, second + working, in_block + reduced),
            *in_first,
            _Moment(at_end + end_term * self.trained_embedding, 0, summed * self.trained_embedding),
        ]

    def _with_wide_sums(self, group: BlockGroup, in_first: list[_Moment], at_end: float, held: float) -> list[_Moment]:
        """Adds the moments that only float64 makes the highest: in a block's reduction, and in the embedding's."""
        recipe, trained, embedding = self.recipe, self._trained(group), self.trained_embedding
        # A reduction's result is added to the earlier ones, and the replicas' all-reduce holds the one before it.
        results = (1 + (recipe.layout.dp_replicate > 1)) if recipe.batch.accumulation_steps > 1 else 0
        tied = 8 * embedding if recipe.shape.tie_embeddings else 0  # the head's term waits for the embedding's
        reducing = 8 * (trained.total + results * trained.sharded(recipe.layout))
        rounding = 2 * tied or (3 * self.value + 1) * embedding
        return [
            *(moment._replace(gradients=moment.gradients + tied) for moment in in_first),
            _Moment(at_end + tied + self._new_gradients(group), 0, held + reducing),
            _Moment(at_end + tied + rounding, 0, self.value * embedding + 8 * trained.total),
            _Moment(at_end + self.end_term * embedding, 0, 8 * embedding * (1 + results / self.shards)),
        ]

    def _unsharded(self, stage: StageContents, group: BlockGroup, weights: float, earlier: float) -> list[_Moment]:
        """Lists the moments with all weights gathered: in the loss, after it, in the last block and at the end."""
        value, block, head = self.value, self._trained(group).total, self.trained_head
        held, saved = value * weights, self._saved(stage)
        reduced = (
            0 if work.keeps_gradients(self.recipe) else self.summed
        )  # the bytes of an element of a reduction's input
        return [
            _Moment(earlier, saved + self.loss, held),
            _Moment(earlier + self.end_term * head, saved, held + reduced * head),
            _Moment(
                earlier + self._new_gradients(group), saved + self._working(group), held + reduced * max(block, head)
            ),
            _Moment(earlier + self.end_term * self.trained_embedding, 0, held + self.summed * self.trained_embedding),
        ]

    def _in_pipeline(
        self, rank: int, stages: Sequence[StageContents], weights: float, trained: float, shard: float
    ) -> list[_Moment]:
        """Lists a pipeline rank's moments. Weights and summed gradients may stay whole until the last microbatch."""
        recipe, value, keeps_gradients = self.recipe, self.value, work.keeps_gradients(self.recipe)
        count, flying = work.microbatches(recipe), work.in_flight(recipe, rank)
        earlier = shard if recipe.batch.accumulation_steps > 1 and not keeps_gradients else 0
        sent = self.parts * self.stream
        # Every microbatch has its own buffers to receive into, and the gradient of each input stays until the end.
        inputs = sum(1 + stage.sends_gradient for stage in stages if not stage.first)
        links = (inputs + sum(stage.has_backward for stage in stages if not stage.last)) * count * sent
        saved = flying * (sum(map(self._saved, stages)) / len(stages) + sent)
        groups = [group for stage in stages for group in stage.groups if group.number] or [stages[0].groups[0]]
        working = max(self._working(group) + self._new_gradients(group) for group in groups)
        largest = max(self._trained(group).total for group in groups)  # of the parts that FSDP reduces
        if any(stage.last for stage in stages):
            working, largest = max(working, self.loss), max(largest, self.trained_head)
            if recipe.pipeline and recipe.pipeline.schedule in ("GPipe", "LoopedBFS"):
                saved += (count - 1) * value * self.trained_head  # the loss leaves a gradient of the output for each
        if any(stage.first for stage in stages):
            working, largest = (
                max(working, self.end_term * self.trained_embedding),
                max(largest, self.trained_embedding),
            )
        summed, buffers, reduced = earlier + self.summed * trained, value * weights + links, self.summed * largest
        beside = buffers  # the microbatches' backward passes
        if work.reduces_each_microbatch(recipe):  # a reduction's input lives until the next one starts
            summed, beside = shard, buffers + reduced
        # With every forward pass done before the first backward, the gradients grow as the activations go.
        at_first = summed if flying < count * len(stages) or keeps_gradients else earlier
        resharded = 0 if work.keeps_weights(recipe) else value * largest
        return [
            _Moment(at_first, saved + working, beside),
            _Moment(summed, saved * (flying - 1) / flying + (working if count > 1 else 0), beside),
            _Moment(summed + reduced / self.shards, 0, buffers - resharded + reduced),
        ]
