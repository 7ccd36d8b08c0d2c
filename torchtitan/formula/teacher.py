"""Predicts what a teacher adds to a pipeline rank's memory."""

from typing import NamedTuple

from torchtitan.formula import work
from torchtitan.formula.block_memory import block_memory
from torchtitan.formula.device import DeviceMemory
from torchtitan.formula.widths import widths_of
from torchtitan.formula.work import StageContents
from torchtitan.recipe.resolve import Recipe


class TeacherMemory(NamedTuple):
    """Holds bytes on one rank."""

    parameters: float = 0.0
    hidden: float = 0.0  # its output, which lasts through the student's passes
    in_loss: float = 0.0  # what the student's loss holds beside its own chunk of logits
    running: float = 0.0  # what its forward pass holds, while the student holds no activations


def trunk_weights(teacher: Recipe, stage: StageContents) -> work.WeightCounts:
    """Counts the weights that FSDP shards, which are all but those of the output layer."""
    return work.weights_of([stage._replace(last=False)], teacher, widths_of(teacher))


def head_weights(recipe: Recipe) -> int:
    """Counts the weights of the teacher's output layer that a rank with the student's loss holds."""
    assert recipe.teacher
    rows = recipe.shape.vocab_size if _has_whole_logits(recipe) else work.embedding_weights(recipe) // recipe.shape.dim
    return min(rows, recipe.shared_vocab_size) * recipe.teacher.shape.dim


def _has_whole_logits(recipe: Recipe) -> bool:
    config = recipe.config
    return config.debug.reference_kernels or (recipe.layout.tp > 1 and config.parallelism.disable_loss_parallel)


def teacher_memory(recipe: Recipe, rank: int, device: DeviceMemory) -> TeacherMemory:
    if (teacher := recipe.teacher) is None:
        return TeacherMemory()
    config, layout, dim = recipe.config, recipe.layout, teacher.shape.dim
    value, (stage,) = device.value_bytes(config.training.mixed_precision_param), work.stages_by_rank(teacher)[rank]
    weights, tokens = trunk_weights(teacher, stage), work.microbatch_tokens(recipe)
    is_offloaded = config.training.enable_cpu_offload and not device.is_cpu
    parameters = 0.0 if is_offloaded else value * weights.sharded(layout)

    blocks = [block_memory(teacher, device, widths, has_backward=False) for widths in widths_of(teacher).values()]
    running = max(block.scratch for block in blocks)
    if layout.ranks > 1 or is_offloaded:  # a pipeline's stage stays gathered for all its microbatches
        largest = max(work.embedding_weights(teacher) * stage.first, *(block.weights.total for block in blocks))
        in_flight = value * largest * (layout.dp_shard * layout.cp > 1)  # a gather's buffer, until the next is done
        running = value * (weights.total if recipe.pipeline else largest) + in_flight + max(running, in_flight)
    if not stage.last:
        return TeacherMemory(parameters, running=running)

    vocab = head_weights(recipe) // dim
    if _has_whole_logits(recipe):
        in_loss = (value + 4.0 * 4) * tokens * vocab
    else:  # the divergence widens fewer logits at once than the cross-entropy does
        in_loss = value * min(tokens, work.loss_chunk_rows(recipe, device)) * vocab
    in_loss += value * tokens * dim * (layout.tp > 1)
    hidden = value * work.microbatches(recipe) * tokens * dim / layout.tp
    return TeacherMemory(parameters + value * head_weights(recipe), hidden, in_loss, running + hidden)
