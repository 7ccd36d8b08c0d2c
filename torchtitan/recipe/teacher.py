"""Resolves the teacher's model without torch, and fits it to the student's layout."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.interop.hf_config import CONFIG
from torchtitan.checkpoint.select import newest_under
from torchtitan.checkpoint.state import STATE
from torchtitan.checkpoint.store import owner_of
from torchtitan.config.keys import nest
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import ActivationCheckpointConfig, Config, DistillationConfig, ModelConfig
from torchtitan.errors import InputError, shown
from torchtitan.layout.degrees import Layout, check_tensor_parallel, with_experts
from torchtitan.layout.model_cost import ModelCost
from torchtitan.layout.pipeline import PipelinePlan
from torchtitan.layout.split_points import balanced_stages
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import describe
from torchtitan.models.resolve import inherited_keys, resolve_shape
from torchtitan.models.shape import ModelShape
from torchtitan.recipe.bitwise import check_bitwise
from torchtitan.recipe.from_checkpoint import checkpoint_sizes
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import open_folder
from torchtitan.storage.locations import is_url, user_path

if TYPE_CHECKING:
    from torchtitan.recipe.resolve import Recipe


def about_teacher(config: Config, fault: object) -> InputError:
    return InputError(f"distillation.teacher = {shown(config.distillation.teacher, 200)}: {fault}")


def model_of(sizes: dict[str, object]) -> tuple[ModelConfig, ModelShape]:
    """Returns the model of a checkpoint with these sizes, all frozen, and less any depths of multi-token prediction."""
    trunk = {name: size for name, size in sizes.items() if not name.startswith("mtp_")}
    try:
        model = ModelConfig.model_validate(nest(inherited_keys(ModelConfig(), trunk)))
    except ValueError:
        raise InputError("The sizes that it records are not those of a model.") from None
    return model, dataclasses.replace(resolve_shape(model), freeze_patterns=(".",))


def _stored_model(config: Config) -> tuple[ModelConfig, ModelShape]:
    location = config.distillation.teacher
    assert location
    paths = [] if is_url(location) else [user_path(location) / name for name in ("", CONFIG, STATE)]
    with reported_as(InputError, f"Cannot read {location}"):
        return _read_model(location, tuple(config.job.plugins), *(p.stat().st_mtime_ns for p in paths if p.exists()))


@functools.lru_cache(maxsize=2**4)  # a search for a layout asks many thousands of times
def _read_model(location: str, plugins: tuple[str, ...], *changed_at: int) -> tuple[ModelConfig, ModelShape]:
    import_plugins(list(plugins))  # one may add the teacher's family
    sizes = checkpoint_sizes(location)
    if not sizes and hub.is_hub_id(location):
        hub.download(location, [CONFIG])  # which says what is wrong
    elif not sizes and not is_url(location) and not user_path(location).exists():
        raise InputError("There is no such folder. If the teacher has moved, name the place where it is now.")
    elif not sizes and owner_of(folder := open_folder(location)) == "other" and (newest := newest_under(folder)):
        sizes = checkpoint_sizes(str(newest))
    if not sizes.get("vocab_size"):
        raise InputError(
            "It holds no model whose sizes can be read. Name a checkpoint, a run's folder, a Hugging Face folder or a "
            "hub id. `torchtitan checkpoint import` turns other formats into one."
        )
    return model_of(sizes)


def teachers_cost(config: Config) -> ModelCost | None:
    if not config.distillation.teacher:
        return None
    try:
        return describe(_stored_model(config)[1]).cost
    except InputError as error:
        raise about_teacher(config, error) from None


def has_sparse_teacher(config: Config) -> bool:
    cost = teachers_cost(config)
    return cost is not None and cost.is_sparse


def with_teachers_experts(layout: Layout, config: Config) -> Layout:
    """Expert parallelism divides the teacher's experts too, even if the student has none."""
    if (cost := teachers_cost(config)) is None:
        return layout
    try:
        return with_experts(layout, config.parallelism, cost)
    except InputError as error:
        raise about_teacher(config, error) from None


def teacher_of(student: "Recipe") -> "Recipe | None":
    """Returns the recipe of the teacher's forward pass, which has the student's layout and microbatches."""
    if not student.config.distillation.teacher:
        return None
    try:
        model, shape = _stored_model(student.config)
        description = describe(shape)
        config = _teachers_config(student, model, description)
        shape.check_length(config.training.seq_len, "training.seq_len")
        with_experts(student.layout, config.parallelism, description.cost)
        description.check_parallelism(config.parallelism)
        check_tensor_parallel(config.parallelism, description.cost, config.training.bitwise)
        check_bitwise(config, description)
        pipeline = student.pipeline and _teachers_pipeline(student.pipeline, config, description)
    except InputError as error:
        raise about_teacher(student.config, error) from None
    return dataclasses.replace(student, config=config, shape=shape, pipeline=pipeline, reasons={})


def _teachers_config(student: "Recipe", model: ModelConfig, description: ModelDescription) -> Config:
    config, layout, layers = student.config, student.layout, description.cost.layers
    whole_experts = layout.ep > 1 or config.training.bitwise

    def split(fits: Iterable[bool]) -> list[int] | None:
        """A layer that tensor parallelism does not divide stays whole."""
        chosen = list(itertools.compress(itertools.count(), fits))
        return None if len(chosen) == len(layers) else chosen

    ruleless = {unit.layer for unit in description.units if unit.mixer and not unit.mixer.supports_tensor_parallel}
    sizes = ([size for _, size in layer.mixer.tp_sizes] for layer in layers)
    widths = ((each.mlp_width if not each.n_experts else 0 if whole_experts else each.expert_width) for each in layers)
    parallelism = {
        "tensor_parallel_attention_layers": split(
            index not in ruleless and not any(size % layout.tp for size in each) for index, each in enumerate(sizes)
        ),
        "tensor_parallel_mlp_layers": split(width % layout.tp == 0 for width in widths),
        "expert_parallel_degree": layout.ep,
        "enable_async_tensor_parallel": False,
        "fsdp_keep_unsharded": "none",
        "fsdp_reshard_after_forward": "default",
        "pipeline_parallel_layers_per_stage": None,
        "pipeline_parallel_first_stage_less_layers": None,
        "pipeline_parallel_last_stage_less_layers": 0,  # its output layer runs in the student's loss
    }
    changes = {
        "model": model,
        "parallelism": config.parallelism.model_copy(update=parallelism),
        "activation_checkpoint": ActivationCheckpointConfig(mode="none"),
        "distillation": DistillationConfig(),
        "phases": [],
    }
    return config.model_copy(update=changes)


def _teachers_pipeline(student: PipelinePlan, config: Config, description: ModelDescription) -> PipelinePlan:
    """Gives each rank one stage. The last lies with the student's last, whose loss needs its output."""
    ranks = tuple(reversed(dict.fromkeys(reversed(student.stage_ranks))))
    if (layers := description.cost.n_layers) < len(ranks):
        raise InputError(
            f"parallelism.pipeline_parallel_degree = {len(ranks)} is more than the model's {layers} layers. Use at "
            f"most {layers}."
        )
    stages = balanced_stages(config.parallelism, description.cost, config.training.seq_len, len(ranks))
    return dataclasses.replace(student, schedule="GPipe", stages=tuple(stages), stage_ranks=ranks, table=None)
