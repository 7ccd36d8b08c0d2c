"""Describes a job in a few lines. It imports no torch, so that `config check` can print them too."""

from typing import Any

from torchtitan.config.schema import Config
from torchtitan.data.spec import source_names
from torchtitan.errors import either, shown
from torchtitan.layout.degrees import BatchPlan
from torchtitan.layout.timeline import Timeline
from torchtitan.models.decoder_shape import DecoderShape
from torchtitan.models.families import family_of
from torchtitan.recipe.freezing import describe_frozen
from torchtitan.recipe.parametrization import describe_parametrization
from torchtitan.recipe.resolve import Recipe


def _name(recipe: Recipe) -> str:
    """Names the model. The flavor is left out if the file or a checkpoint has set another width or depth."""
    shape, chosen = recipe.shape, recipe.config.model.flavor
    flavor = family_of(shape).flavor(chosen)
    is_whole = flavor is not None and (flavor.dim, flavor.n_layers) == (shape.dim, shape.n_layers)
    return f"{shape.family} {chosen}" if is_whole else shape.family


def timeline_table(config: Config, timeline: Timeline) -> list[dict[str, Any]]:
    """Returns a row for each phase that the run reaches. `config` must have its budgets in steps."""
    return [
        {
            "first_step": plan.first_step,
            "last_step": last,
            "tokens_after": timeline.tokens_after(last),
            **{name: getattr(plan, name) for name in ("global_batch_size", "local_batch_size", "seq_len", "lr_scale")},
            "weights": dict(zip(source_names(config), plan.weights, strict=True)),
        }
        for plan, last in timeline.stretches(0, config.training.steps)
    ]


def describe_timeline(config: Config, timeline: Timeline) -> list[str]:
    lines = []
    for phase in timeline_table(config, timeline):
        line = (
            "steps {first_step:,} to {last_step:,}, up to {tokens_after:,} tokens: {global_batch_size} sequences of "
            "{seq_len}, learning rate x {lr_scale:g}"
        ).format(**phase)
        total = sum(phase["weights"].values())
        shares = [f"{weight / total:.1%} {shown(name, 200)}" for name, weight in phase["weights"].items() if weight]
        lines.append(", ".join([line, *shares]) if len(phase["weights"]) > 1 else line)
    return lines


def _describe_shares(batch: BatchPlan) -> str:
    sizes = either(sorted({batch.longest_share, len(batch.share(batch.replicas - 1))}))
    blank = batch.blank_share
    return f"a rank has {sizes} of {batch.global_size} sequences and runs {batch.rows}, so {blank:.1%} are blank"


def describe(recipe: Recipe) -> dict[str, str]:
    config, shape, batch = recipe.config, recipe.shape, recipe.batch
    size = f"{recipe.cost.parameters:,} parameters" + ("" if shape.vocab_size else " besides its vocabulary")
    if recipe.cost.is_sparse:
        size += f", {recipe.cost.active_parameters:,} of them active"
    accumulation = (
        f"{batch.accumulation_steps} accumulation steps" if batch.accumulation_steps > 1 else "1 accumulation step"
    )
    lines = {
        "layout": str(recipe.layout),
        "model": f"{_name(recipe)}, {size}: {shape.n_layers} layers of width {shape.dim}",
        "batch": f"{batch.global_size} sequences of {config.training.seq_len} tokens a step, in {accumulation} of "
        f"{batch.local_batch_size} per data-parallel rank; {config.training.steps:,} steps",
    }
    if isinstance(shape, DecoderShape) and shape.mtp_depth:
        lines["model"] += (
            f", and multi-token prediction of depth {shape.mtp_depth} and weight {shape.mtp_loss_weight:g}"
        )
    if shape.parametrization:
        lines["transfer"] = describe_parametrization(shape)
    if lora := shape.lora:
        lines["adapters"] = (
            f"rank {lora.rank} and alpha {lora.alpha:g}, on {len(lora.weights):,} linears: "
            f"{recipe.description.trained_parameters:,} parameters train"
        )
    elif shape.freeze_patterns:
        lines["frozen"] = describe_frozen(recipe.description)
    if teacher := recipe.teacher:
        settings = config.distillation
        lines["teacher"] = (
            f"{teacher.shape.family}, {teacher.cost.parameters:,} parameters: {teacher.shape.n_layers} layers of width "
            f"{teacher.shape.dim}, at a weight of {settings.weight:g} and a temperature of {settings.temperature:g}"
        )
    if config.model.uses_mx:
        mx = config.quantize.linear.mx
        lines["linears"] = f"{'emulated MXFP8' if mx.is_emulated else 'MXFP8'} in the blocks, by {mx.recipe_name}"
    if config.phases:
        lines |= {f"phase {number}": text for number, text in enumerate(describe_timeline(config, recipe.timeline), 1)}
        lines["batch"] = (
            f"by phase; {config.training.steps:,} steps, {recipe.timeline.tokens_after(config.training.steps):,} tokens"
        )
    batches = (phase.batch for phase in recipe.reached_phases)
    if shares := dict.fromkeys(_describe_shares(each) for each in batches if each.blank_share):
        lines["shares"] = "; ".join(shares)
    if recipe.batch_follows_ranks:
        lines["batch"] += ". It follows the number of ranks, since training.global_batch_size is unset"
    if plan := recipe.pipeline:
        starts = ", ".join(stage[0].removesuffix(".attention") for stage in plan.stages[1:])
        lines["pipeline"] = f"{plan.schedule}, {plan.microbatches} microbatches, split before {starts}"
    return lines | describe_choices(recipe)


def describe_choices(recipe: Recipe) -> dict[str, str]:
    """Says what each `auto` has chosen, and why."""
    settings, lines = recipe.config.activation_checkpoint, {}
    if reason := recipe.reasons.get("compile.enable"):
        lines["compile"] = f'compile.enable = "auto" chose {shown(recipe.config.compile.enable)}, since {reason}'
    if reason := recipe.reasons.get("activation_checkpoint.mode"):
        option = f' with "{settings.selective_ac_option}"' if settings.mode == "selective" else ""
        lines["memory"] = f'activation_checkpoint.mode = "auto" chose "{settings.mode}"{option}, since {reason}'
    return lines
