"""Builds a checkpoint's model for scoring or for generation, and fills it with the weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from torchtitan.checkpoint.buffers import Buffers, load_buffers
from torchtitan.checkpoint.interop.foreign import check_tensors
from torchtitan.checkpoint.open import OpenedCheckpoint, ResolvedModel
from torchtitan.checkpoint.replicas import read_once
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.tensors import TensorShard, weight_shapes
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.evaluation.generation.decoding import TextGenerator, for_decoding
from torchtitan.evaluation.held_out import scorer_for
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.layout.degrees import Layout, check_tensor_parallel, round_up, sequence_multiple
from torchtitan.model_builder import build_model, connect_ranks, kernels_for
from torchtitan.models.build import allocate, build_module, saved_buffers
from torchtitan.models.families import describe
from torchtitan.parallel.forward_only import Scorer
from torchtitan.parallel.module_checks import check_module, suits_the_cache
from torchtitan.parallel.tensor import apply_tensor_parallel, compute_on_local_weights
from torchtitan.recipe.resolve import Recipe, runnable_recipe
from torchtitan.runtime.device import compute_dtype
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.seeds import set_determinism
from torchtitan.runtime.world import World

DEFAULT_LENGTH = 2048  # for a checkpoint that names no context length


def no_tokenizer_error(opened: OpenedCheckpoint) -> InputError:
    return InputError(f"{opened.name} has no tokenizer that fits its model. Name one as --model.tokenizer_path.")


def load_weights(weights: Mapping[str, Tensor], buffers: Buffers, opened: OpenedCheckpoint, world: World) -> None:
    """Fills this rank's `weights`. Those of all ranks together must be exactly the checkpoint's."""
    stored = weight_shapes(opened.tensors)
    tensors = [*weights.items(), *((name, buffer) for name, buffer in buffers if name in stored)]
    check_tensors(stored, world.merge({name: tensor.shape for name, tensor in tensors}), opened.name, "the model")
    shards = {name: {name: TensorShard.of(weight)} for name, weight in weights.items()}
    read_once(opened.tensors, weights, shards, world)
    load_buffers(buffers, opened.tensors, world)


def forward_only_recipe(config: Config, state: State, seq_len: int, ranks: int) -> Recipe:
    """Returns a recipe for scoring, which takes only the model and the layout from a training file."""
    multiple = sequence_multiple(config.parallelism)
    kept = {name: getattr(config, name) for name in ("job", "model", "data", "parallelism", "compile", "debug")}
    changes: dict[str, Any] = {
        "training.seq_len": round_up(seq_len, multiple),
        "training.local_batch_size": config.training.local_batch_size,
        "training.mixed_precision_param": config.training.mixed_precision_param,
        "activation_checkpoint.mode": "none",
        "model.converters": [],
        "model.parametrization": "standard",  # it changes no forward pass, and would refuse what only harms training
        "data.sources": [],
        "validation.local_batch_size": config.validation.local_batch_size,
    }
    if config.training.bitwise:
        size = config.training.bitwise_microbatch_size
        changes |= {
            "training.bitwise": True,
            "training.bitwise_microbatch_size": size,
            "training.local_batch_size": size,
        }
    if config.debug.seed is None:  # which gives a plugin's unsaved buffers the values that they had in training
        changes["debug.seed"] = state.settings.get("debug.seed")
    return runnable_recipe(replace(Config(**kept), changes), ranks)


def load_scorer(
    recipe: Recipe, meshes: Meshes, opened: OpenedCheckpoint, world: World, conversations: bool = False
) -> Scorer:
    set_determinism(recipe.config, world.device)
    dtype = compute_dtype(recipe.config.training.mixed_precision_param, world.device)
    with world.raise_on_all_ranks():
        kernels = kernels_for(recipe, world.device, dtype, conversations)
        masking = kernels.attention.document_masking
        check_module(recipe.shape, recipe.layout, recipe.config.parallelism, world.device, recipe.pipeline, masking)
        model = build_model(recipe, meshes, world.device, dtype, kernels)
    connect_ranks(recipe, model, meshes, world.device)
    load_weights(model.weights, model.buffers(), opened, world)
    return scorer_for(model, recipe, meshes, world, dtype)


def load_generator(
    world: World, resolved: ResolvedModel, opened: OpenedCheckpoint, tp: DeviceMesh | None = None
) -> TextGenerator:
    """Loads a model whose weights, unlike the trainer's, are held in the compute dtype and are never gathered.

    `tp` are the ranks that share one copy of the model; by default, all.
    """
    config, shape, tokenizer = resolved
    description = describe(shape)
    cost = description.cost
    set_determinism(config, world.device)
    dtype = compute_dtype(config.training.mixed_precision_param, world.device)
    degree = world.size if tp is None else tp.size()
    with world.raise_on_all_ranks():
        description.check_parallelism(config.parallelism.model_copy(update={"context_parallel_degree": 1}))
        check_tensor_parallel(config.parallelism, cost)
        check_module(shape, Layout(tp=degree), config.parallelism, world.device)
        can_cache = suits_the_cache(shape, world.device)
        work = Workload(
            dtype,
            shape.head_dim,
            value_dim=cost.value_dim,
            sliding_window=cost.has_windows,
            varying_length=True,
            linear_attention=config.model.linear_attention,
        )
        kernels = choose_kernels(world.device, config.model.attention, config.debug.reference_kernels, work)
    model = build_module(shape, for_decoding(kernels), seed=opened.state.settings.get("debug.seed") or 0).eval()
    for weight in model.parameters():  # the buffers keep their dtype, as in training
        weight.data = weight.data.to(dtype)
    if degree > 1:
        mesh = Meshes(Layout(tp=degree), world.device.type).tp if tp is None else tp
        apply_tensor_parallel(model, description, mesh, config.parallelism)
        compute_on_local_weights(model, description)
    allocate(model, world.device)
    for alias, name in description.tied.items():  # allocation unties them
        owner, _, attribute = alias.rpartition(".")
        setattr(model.get_submodule(owner), attribute, model.get_parameter(name))
    load_weights(dict(model.named_parameters()), list(saved_buffers(model).items()), opened, world)
    vocab_size = min(tokenizer.vocab_size, shape.vocab_size) if tokenizer else shape.vocab_size
    return TextGenerator(model, description, vocab_size, degree, can_cache)
