"""What a job is about to do, in a few lines. No torch here, so that `config check` can print it too."""

from torchtitan.models.families import family_of
from torchtitan.recipe.resolve import Recipe


def _name(recipe: Recipe) -> str:
    """Without the flavor where the file or a checkpoint has set another width or depth."""
    shape, chosen = recipe.shape, recipe.config.model.flavor
    flavor = family_of(shape).flavor(chosen)
    is_whole = flavor is not None and (flavor.dim, flavor.n_layers) == (shape.dim, shape.n_layers)
    return f"{shape.family} {chosen}" if is_whole else shape.family


def describe(recipe: Recipe) -> dict[str, str]:
    config, shape, batch = recipe.config, recipe.shape, recipe.batch
    size = f"{recipe.cost.parameters:,} parameters" + ("" if shape.vocab_size else " besides its vocabulary")
    if recipe.cost.is_sparse:
        size += f", {recipe.cost.active_parameters:,} of them active"
    accumulation = f"{batch.passes} accumulation steps" if batch.passes > 1 else "1 accumulation step"
    lines = {
        "layout": str(recipe.layout),
        "model": f"{_name(recipe)}, {size}: {shape.n_layers} layers of width {shape.dim}",
        "batch": f"{batch.global_size} sequences of {config.training.seq_len} tokens a step, in {accumulation} of "
        f"{batch.pass_size} per data-parallel rank; {config.training.steps:,} steps",
    }
    if plan := recipe.pipeline:
        starts = ", ".join(stage[0].removesuffix(".attention") for stage in plan.stages[1:])
        lines["pipeline"] = f"{plan.schedule}, {plan.microbatches} microbatches, split before {starts}"
    return lines
