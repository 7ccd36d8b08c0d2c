"""Gives a job's weights their first values."""

from collections.abc import Mapping

from torch import Tensor

from torchtitan.models.families import family_of
from torchtitan.models.init import fill
from torchtitan.runtime.mesh import Meshes
from torchtitan.training.recipe import Recipe


def initialise_weights(weights: Mapping[str, Tensor], recipe: Recipe, meshes: Meshes) -> None:
    """All ranks call it together, each with its own weights."""
    config, family = recipe.config, family_of(recipe.shape)
    assert config.debug.seed is not None
    for name, weight in weights.items():
        fill(weight, name, family.initial_draw(name, recipe.shape, config.model.depth_init), config.debug.seed)
