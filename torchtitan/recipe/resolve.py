"""A configuration resolved for a number of ranks, with every check that needs no device, data or torch."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torchtitan.config.keys import KEYS, flatten, replace
from torchtitan.config.plugins import import_plugins
from torchtitan.config.public import public_config
from torchtitan.config.schema import Config
from torchtitan.config.support import absent_default_tokenizer, refusals
from torchtitan.errors import InputError
from torchtitan.kernels.options import ATTENTION_NAMES, check_attention
from torchtitan.layout.degrees import (
    BatchPlan,
    Layout,
    check_sequence,
    check_tensor_parallel,
    resolve_batch,
    resolve_layout,
    with_experts,
)
from torchtitan.layout.model_cost import ModelCost
from torchtitan.layout.pipeline import PipelinePlan, resolve_pipeline
from torchtitan.layout.timeline import StepPlan, Timeline
from torchtitan.log import logger
from torchtitan.models.base_sizes import base_keys
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import LLAMAS, describe
from torchtitan.models.resolve import resolve_shape
from torchtitan.models.shape import ModelShape
from torchtitan.optim.rules.specs import rule_name
from torchtitan.recipe.bitwise import check_bitwise
from torchtitan.recipe.checks import check_float8, check_keys
from torchtitan.recipe.freezing import with_frozen_parameters
from torchtitan.recipe.from_checkpoint import with_expected_batch, with_expected_model
from torchtitan.recipe.lora import with_adapters
from torchtitan.recipe.notes import job_notes
from torchtitan.recipe.parametrization import check_parametrization
from torchtitan.recipe.schedule import WITHOUT_TIMELINE, timeline_of, with_budgets_in_steps
from torchtitan.recipe.teacher import teacher_of, with_teachers_experts


@dataclass(frozen=True)
class Recipe:
    config: Config
    shape: ModelShape
    layout: Layout
    batch: BatchPlan
    pipeline: PipelinePlan | None
    # By key: why `auto` chose the value that `config` has.
    reasons: Mapping[str, str] = dataclasses.field(default_factory=dict, compare=False)
    # Whether no setting or checkpoint gave the global batch. `config` may have had it filled in since.
    batch_follows_ranks: bool = dataclasses.field(default=False, compare=False)

    def settings_on(self, device_type: str) -> dict[str, Any]:
        """Returns the settings that a checkpoint records, with the job's device, FSDP degree and base sizes."""
        layout = {"job.device": device_type, "parallelism.data_parallel_shard_degree": self.layout.dp_shard}
        base = {f"model.{name}": size for name, size in base_keys(self.shape).items()}
        return flatten(public_config(self.config)) | layout | base

    @functools.cached_property
    def description(self) -> ModelDescription:
        return describe(self.shape)

    @property
    def cost(self) -> ModelCost:
        return self.description.cost

    @functools.cached_property
    def teacher(self) -> "Recipe | None":
        """The recipe of the teacher's forward pass, if the job distils."""
        return teacher_of(self)

    @property
    def has_experts(self) -> bool:
        """Whether the model or its teacher is a mixture of experts."""
        return self.cost.is_sparse or (self.teacher or self).cost.is_sparse

    @property
    def shared_vocab_size(self) -> int:
        """The number of ids that the model and any teacher both have."""
        return min(self.shape.vocab_size, (self.teacher or self).shape.vocab_size)

    @functools.cached_property
    def timeline(self) -> Timeline:
        return timeline_of(self.config, self.batch.global_size)

    @functools.cached_property
    def phases(self) -> tuple["Recipe", ...]:
        """The recipe of each phase, as if the job had that phase's batch and length throughout."""
        return tuple(map(self._for_phase, self.timeline.phases)) if self.config.phases else (self,)

    @property
    def reached_phases(self) -> tuple["Recipe", ...]:
        return self.phases[: self.timeline.index_at(self.config.training.steps) + 1]

    def _for_phase(self, plan: StepPlan) -> "Recipe":
        sizes = {name: getattr(plan, name) for name in ("global_batch_size", "local_batch_size", "seq_len")}
        training = self.config.training.model_copy(update={**sizes, "total_tokens": None, "tokens_per_parameter": None})
        scheduler = self.config.lr_scheduler.model_copy(update={"warmup_tokens": None})
        config = self.config.model_copy(update={"training": training, "lr_scheduler": scheduler, "phases": []})
        if self.pipeline:  # another length would be balanced differently
            config = config.model_copy(update={"parallelism": config.parallelism.model_copy(update=self.split_points)})
        try:
            return _fit_batch(config, self.shape, self.layout)
        except InputError as error:
            # Its keys replace those of `[training]`, which the checks name.
            message = re.sub(rf"training\.(?={'|'.join(sizes)})", "", str(error))
            raise InputError(f"In {plan.origin}, from step {plan.first_step:,}: {message}") from None

    @property
    def split_points(self) -> dict[str, Any]:
        """The keys of `[parallelism]` that give the same stages, whatever the sizes."""
        if self.pipeline is None:
            return {}
        return {
            "pipeline_parallel_split_points": [stage[0] for stage in self.pipeline.stages[1:]],
            "module_fqns_per_model_part": None,
            "pipeline_parallel_layers_per_stage": None,
        }

    def flops_per_token(self, done: int, step: int) -> float:
        """Returns the mean over the steps after `done` up to `step`, since a longer sequence costs more per token."""
        flops = tokens = 0
        for plan, last in self.timeline.stretches(done, step):
            count = (last - max(done, plan.first_step - 1)) * plan.tokens_per_step
            flops, tokens = flops + count * self.description.flops_per_token(plan.seq_len), tokens + count
            flops += count * self.teacher.cost.flops_per_token(plan.seq_len) // 3 if self.teacher else 0  # forward
        return flops / tokens

    @property
    def needs_fsdp(self) -> bool:
        """Whether mixed precision needs FSDP. Otherwise the job's one rank just casts its weights."""
        config, settings = self.config, self.config.parallelism
        keeps = settings.fsdp_keep_unsharded != "none" and self.accumulates
        asked = keeps or settings.fsdp_reshard_after_forward == "always" or config.training.enable_cpu_offload
        # The casts lie outside a compiled block's checkpoint, which would keep them all for backward.
        recomputes = config.compile.is_on and config.activation_checkpoint.recomputes
        # A plugin's module may read its weights again in backward, as under a checkpoint of its own.
        return self.layout.ranks > 1 or asked or recomputes or self.description.may_reread_weights

    @property
    def accumulates(self) -> bool:
        return any(phase.batch.accumulation_steps > 1 for phase in self.phases)

    @property
    def largest_phase(self) -> "Recipe":
        """The phase in which a rank holds the most tokens at once; of equals, that with the longest sequences."""

        def size(phase: Recipe) -> tuple[int, int, int]:
            length = phase.config.training.seq_len
            return phase.batch.local_batch_size * length, length, phase.batch.accumulation_steps

        return max(self.reached_phases, key=size)

    @property
    def max_seq_len(self) -> int:
        return max(phase.config.training.seq_len for phase in self.reached_phases)

    @property
    def split_backward(self) -> bool:
        """Whether the weight gradients really wait for the schedule's W actions.

        PyTorch's W pass runs one backward call per weight. Each would recompute or rerun the whole block, or
        all of its experts with their all-to-alls. The bitwise mode needs the same fused projections on every layout.
        """
        whole_blocks = self.config.activation_checkpoint.recomputes or self.config.compile.is_on
        whole_blocks = whole_blocks or self.config.training.bitwise
        return self.pipeline is not None and self.pipeline.splits_backward and not (whole_blocks or self.cost.is_sparse)

    def notes(self) -> list[str]:
        return job_notes(self)

    def refusals(self) -> dict[str, str]:
        return refusals(self.config, self.has_experts)

    def unsupported(self) -> list[str]:
        return list(self.refusals())


def check_recipe(config: Config, ranks: int, tokenizer_size: int = 0, read_checkpoint: bool = True) -> Recipe:
    """Raises if the configuration is wrong. It may still ask for what this version cannot do.

    With `read_checkpoint`, it first takes what the job leaves open from the checkpoint that the job will start from.
    """
    if config.checkpoint.create_seed_checkpoint:  # it runs no step, so no layout has to fit
        plain = {name: KEYS[name].default for name in KEYS if name.startswith("parallelism.")}
        if config.training.bitwise:
            plain["training.local_batch_size"] = config.training.bitwise_microbatch_size
        plain["distillation.teacher"] = None
        config = replace(config, {**plain, **WITHOUT_TIMELINE, "training.global_batch_size": -1})
    try:
        # Only for a name that needs them: a plugin is likely to import torch.
        is_built_in = config.model.name.lower() in LLAMAS and config.model.attention.lower() in ATTENTION_NAMES
        if not (is_built_in and rule_name(config.optimizer.name)):
            import_plugins(config.job.plugins)
        check_keys(config)
        config = with_expected_batch(with_expected_model(config)) if read_checkpoint else config
        shape = with_frozen_parameters(with_adapters(resolve_shape(config.model, tokenizer_size), config), config)
        cost = describe(shape).cost
        check_parametrization(config, describe(shape))
        check_bitwise(config, describe(shape))
        check_attention(config.model.attention, False, False, cost.has_windows)
        if config.validation.enable:
            shape.check_length(config.validation.seq_len or 0, "validation.seq_len")
        layout = with_experts(resolve_layout(config.parallelism, ranks), config.parallelism, cost)
        layout = with_teachers_experts(layout, config)
        describe(shape).check_parallelism(config.parallelism)
        check_tensor_parallel(config.parallelism, cost, config.training.bitwise)
        if config.activation_checkpoint.recomputes and not can_recompute(config, shape):
            raise InputError(
                "activation_checkpoint.preserve_rng_state = false could give a plugin's module other dropout masks "
                "than its forward pass used, and so wrong gradients. Set it to true."
            )
        recipe = _fit_batch(config, shape, layout)
        recipe = dataclasses.replace(recipe, config=with_budgets_in_steps(config, recipe.timeline, cost.parameters))
        _ = recipe.teacher, [phase.teacher for phase in recipe.phases]  # each is checked as it is made
    except InputError as error:
        raise _in_file(config, str(error)) from None
    return recipe


def can_recompute(config: Config, shape: ModelShape) -> bool:
    """Returns whether a recomputation has the same dropout masks. A plugin's may come from PyTorch's generator."""
    return not config.model.dropout or config.activation_checkpoint.preserve_rng_state or describe(shape).is_built_in


def _fit_batch(config: Config, shape: ModelShape, layout: Layout) -> Recipe:
    """Fits the batch and the length of `[training]` to the layout."""
    shape.check_length(config.training.seq_len, "training.seq_len")
    check_sequence(config.training.seq_len, config.parallelism)
    batch, cost = resolve_batch(config.training, layout), describe(shape).cost
    pipeline = resolve_pipeline(config, cost, batch, len(describe(shape).forward_only_layers))
    batch = pipeline.fitted(batch) if pipeline else batch
    check_float8(config, layout, batch, pipeline)
    return Recipe(config, shape, layout, batch, pipeline, batch_follows_ranks=config.training.global_batch_size == -1)


def runnable_recipe(config: Config, ranks: int, tokenizer_size: int = 0, read_checkpoint: bool = True) -> Recipe:
    recipe = check_recipe(config, ranks, tokenizer_size, read_checkpoint)
    if refused := recipe.refusals():
        sentences = [f"This version does not support {setting}: {reason}." for setting, reason in refused.items()]
        raise _in_file(config, f"{' '.join(sentences)} Leave that out to run.")
    return recipe


def without_absent_tokenizer(config: Config) -> Config:
    """Unsets torchtitan's default tokenizer path if that file is missing. Call it before loading the tokenizer."""
    if note := absent_default_tokenizer(config):
        logger.warning(f"note: {note}")
        return replace(config, {"model.tokenizer_path": None})
    return config


def _in_file(config: Config, message: str) -> InputError:
    return InputError(f"{config.job.config_file}: {message}" if config.job.config_file else message)
