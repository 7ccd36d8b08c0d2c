"""Opens the teacher's checkpoint, checks that it suits the job, and fills the teacher's weights."""

import dataclasses
import itertools
from collections.abc import Mapping

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor

from torchtitan.checkpoint.buffers import load_buffers
from torchtitan.checkpoint.digest import Digests, shard_digests, weights_digest
from torchtitan.checkpoint.format.manifest import Damaged
from torchtitan.checkpoint.interop.foreign import check_tensors
from torchtitan.checkpoint.open import OpenedCheckpoint, merged, open_any, open_stored, with_base
from torchtitan.checkpoint.replicas import read_once
from torchtitan.checkpoint.tensors import TensorShard, read_box, weight_shapes
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.data.spec import training_sources
from torchtitan.errors import InputError, shown
from torchtitan.kernels.divergence import SoftTargets
from torchtitan.log import logger
from torchtitan.model_builder import kernels_for
from torchtitan.models.objective import Objective
from torchtitan.parallel.apply import ParallelModel
from torchtitan.parallel.connections import connect_stages
from torchtitan.parallel.module_checks import check_module
from torchtitan.parallel.module_probe import PROBE_LENGTH, ModuleProbe
from torchtitan.parallel.teacher import Teacher
from torchtitan.progress import task
from torchtitan.recipe.resolve import Recipe
from torchtitan.recipe.teacher import about_teacher, model_of
from torchtitan.runtime.device import compute_dtype
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.shards import is_first_replica, local
from torchtitan.runtime.world import World
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.loading import tokenizer_from
from torchtitan.training.distillation import build_teacher, taught_by


def open_teacher(recipe: Recipe, tokenizer: Tokenizer, world: World) -> OpenedCheckpoint:
    """Opens and checks the teacher, without reading a tensor. All ranks call it together."""
    config, theirs = recipe.config, recipe.teacher
    assert theirs is not None and config.distillation.teacher
    try:
        opened = _open(config.distillation.teacher, config, world)
        with world.raise_on_all_ranks():
            if model_of(dict(opened.state.sizes))[1] != theirs.shape:
                raise InputError("It changed while the job was starting. Launch the job again.")
            _check_tokenizer(opened, recipe, tokenizer)
            _check_tensors(opened, theirs)
    except (InputError, Damaged) as error:
        raise about_teacher(config, error) from None
    return opened


def _open(location: str, config: Config, world: World) -> OpenedCheckpoint:
    if not config.lora.rank:
        return open_any(location, Config(job=config.job, lora=config.lora), world)
    plain = Config(job=config.job)  # `lora.base_path` is the student's
    advice = (
        "Name its merged weights instead, which `torchtitan checkpoint export TEACHER DST --lora.base_path BASE` "
        "writes. In this job, lora.base_path finds only the student's base."
    )
    return merged(with_base(open_stored(location, plain, world), plain, world, advice))


def _check_tokenizer(opened: OpenedCheckpoint, recipe: Recipe, ours: Tokenizer) -> None:
    path = recipe.config.model.tokenizer_path
    name = f"model.tokenizer_path = {shown(path, 200)}" if path else "the built-in tokenizer, which the job uses"
    if opened.state.tokenizer:
        theirs = tokenizer_from(opened.state.tokenizer)
        # An instruction-tuned teacher often ends its documents with another of the same tokens.
        if theirs.fingerprint != ours.fingerprint and theirs.vocabulary_digest != ours.vocabulary_digest:
            raise InputError(
                f"Its tokenizer gives other ids than {name}. Use a teacher with the job's tokenizer, or train a new "
                "student with the teacher's."
            )
        if (theirs.bos_id, theirs.eos_id) != (ours.bos_id, ours.eos_id):
            logger.warning(f"note: {opened.name} begins or ends a document with another token than this job does.")
    elif recipe.shared_vocab_size < ours.needed_rows <= recipe.shape.vocab_size:
        raise InputError(
            f"It has no tokenizer, and only {recipe.shared_vocab_size:,} of the {ours.needed_rows:,} ids of {name}. "
            "Use a teacher with the job's tokenizer."
        )
    else:
        logger.warning(f"{opened.name} has no tokenizer, so nothing shows that the teacher has the job's ids.")


def check_chosen_tokenizer(opened: OpenedCheckpoint, config: Config, ours: Tokenizer) -> None:
    """Refuses to give a teacher that has no tokenizer the ids of the built-in one, unless the job names that.

    `ours` has no files if the job reads only ids.
    """
    has_data = any(spec.name != "synthetic" for spec in training_sources(config))
    if has_data and ours.files and not (opened.state.tokenizer or config.model.tokenizer_path):
        fault = "It has no tokenizer, and this job names none. Set model.tokenizer_path to the teacher's."
        raise about_teacher(config, fault)


def _check_tensors(opened: OpenedCheckpoint, theirs: Recipe) -> None:
    description, stored = theirs.description, weight_shapes(opened.tensors)
    needed = {name: torch.Size(param.shape) for name, param in description.unique_params.items()}
    check_tensors({name: stored[name] for name in needed if name in stored}, needed, opened.name, "its sizes")


def add_teacher(
    recipe: Recipe,
    student: ParallelModel,
    objective: Objective,
    opened: OpenedCheckpoint,
    meshes: Meshes,
    world: World,
    conversations: bool,
) -> tuple[Recipe, ParallelModel]:
    """Returns the recipe with the teacher's digest, and the student, whose passes now distil."""
    config, theirs = recipe.config, recipe.teacher
    assert theirs is not None
    dtype = compute_dtype(config.training.mixed_precision_param, world.device)
    with world.raise_on_all_ranks():
        kernels = kernels_for(theirs, world.device, dtype, conversations)
        _check_module(recipe, world, kernels.attention.document_masking)
        teacher = build_teacher(recipe, meshes, world.device, dtype, kernels)
        student, targets = taught_by(teacher, recipe, student, objective)
    if theirs.pipeline:
        connect_stages(meshes, theirs.pipeline, (), world.device)
    digest = _load(teacher, targets, opened, recipe, world)
    logger.info(f"The teacher is {opened.name}, with the digest {digest}.")
    return dataclasses.replace(recipe, config=replace(config, {"distillation.teacher_digest": digest})), student


def _check_module(recipe: Recipe, world: World, document_masking: bool) -> None:
    """Refuses a plugin's teacher that the layout would change, or whose logits are not its output layer's."""
    theirs = recipe.teacher
    assert theirs is not None
    try:
        layout, settings = theirs.layout, theirs.config.parallelism
        check_module(theirs.shape, layout, settings, world.device, theirs.pipeline, document_masking)
        if theirs.description.spec is None and not _ends_with_its_head(theirs):
            raise InputError("Its module changes the logits after its output layer. Scale that layer's input instead.")
    except InputError as error:
        raise about_teacher(recipe.config, error) from None


def _ends_with_its_head(theirs: Recipe) -> bool:
    model = ModuleProbe(theirs.shape, torch.device("cpu")).model
    outputs: list[Tensor] = []
    head = model.get_submodule(theirs.description.head.module)
    head.register_forward_hook(lambda _, args, output: outputs.append(output.clone()))
    positions = torch.arange(min(PROBE_LENGTH, theirs.config.training.seq_len))[None]
    with torch.no_grad():
        logits = model(positions % theirs.shape.vocab_size, positions, None)
    return len(outputs) == 1 and torch.equal(outputs[0], logits)


def _load(teacher: Teacher, targets: SoftTargets | None, opened: OpenedCheckpoint, recipe: Recipe, world: World) -> str:
    """Fills the weights, and returns a digest of the teacher that follows neither the layout nor the compute dtype."""
    config, model, meshes = recipe.config, teacher.scorer.model, teacher.scorer.meshes
    description, buffers = model.description, model.buffers()
    try:
        with task("loading the teacher"), meshes.without_timeout(world):
            digests = []
            # A block at a time, since each is read in float32. Every rank takes each turn.
            turns = [list(names) for _, names in itertools.groupby(model.weights, description.layer_of)]
            for turn in range(world.control.all_reduce(len(turns), max)):
                weights = {name: model.weights[name] for name in (turns[turn] if turn < len(turns) else ())}
                digests.append(_load_weights(weights, description.tied, opened, world))
            digests.append(_load_head(teacher, targets, opened, world))
            load_buffers(buffers, opened.tensors, world)
    except (InputError, Damaged) as error:
        raise about_teacher(config, error) from None
    in_buffers = world.merge(dict(shard_digests({name: TensorShard.of(buffer) for name, buffer in buffers})))
    sizes = sorted(description.shape.sizes().items())
    digest = xxhash.xxh3_64_hexdigest(
        repr([weights_digest(digests, world), sorted(in_buffers.items()), sizes]).encode()
    )
    if (wanted := config.distillation.teacher_digest) not in (None, digest):
        raise about_teacher(
            config,
            f"Its digest is {shown(digest)}, so it is not that of distillation.teacher_digest = {shown(wanted)}. "
            "Name that teacher, or give this digest to use this one.",
        )
    return digest


def _load_weights(
    weights: Mapping[str, Tensor], tied: Mapping[str, str], opened: OpenedCheckpoint, world: World
) -> Digests:
    wide = {
        name: TensorShard.of(weight)._replace(values=torch.empty_like(local(weight), dtype=torch.float32))
        for name, weight in weights.items()
    }
    read_once(opened.tensors, weights, {name: {tied.get(name, name): wide[name]} for name in wide}, world)
    for name, weight in weights.items():
        local(weight).copy_(wide[name].values)
    return shard_digests({name: wide[name] for name in wide if is_first_replica(weights[name])})


def _load_head(teacher: Teacher, targets: SoftTargets | None, opened: OpenedCheckpoint, world: World) -> Digests:
    """One data-parallel rank reads each slice of the output layer, and sends it to the others."""
    description, meshes = teacher.scorer.model.description, teacher.scorer.meshes
    rows = range(targets.start, targets.start + len(targets.weight)) if targets else range(0)
    tensors = {"weight": targets.weight, "bias": targets.bias} if targets and rows else {}
    held = {f"{description.head.module}.{name}": each for name, each in tensors.items() if each is not None}
    digests: dict[str, int] = {}
    with world.raise_on_all_ranks():
        for name, tensor in held.items() if meshes.dp_cp.get_local_rank() == 0 else ():
            stored, box = description.tied.get(name, name), (rows, *map(range, tensor.shape[1:]))
            values = read_box(opened.tensors, stored, box, torch.float32)
            tensor.copy_(values)
            if rows.start or meshes.tp.get_local_rank() == 0:  # without loss parallelism, all ranks have all rows
                digests |= shard_digests({name: TensorShard(opened.tensors.shapes[stored], box, values)})
    if meshes.dp_cp.size() > 1:
        for tensor in held.values():
            dist.broadcast(tensor, group=meshes.dp_cp.get_group(), group_src=0)
    return digests
