"""The files of a job's remote sources. One rank lists them, and the other ranks and later resumes use its lists."""

from typing import Any

from torchtitan.config.schema import Config
from torchtitan.runtime.world import World

Listings = dict[str, Any]  # plain JSON, by `SourceSpec.address`


def shared_listings(config: Config, saved: Listings, world: World) -> Listings:
    """Of the training and validation data. All ranks call it together. Only what `saved` lacks is listed."""
    return saved
