"""The environment variables that launchers set for a rank, and those that a rank sets for its libraries."""

import os
from dataclasses import dataclass

LAUNCHER = "TORCHTITAN_LAUNCHER"  # set for the ranks: the folder with the record of their attempt
LAUNCH_ID = "TORCHTITAN_LAUNCH_ID"


@dataclass(frozen=True)
class Place:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def from_environment(cls) -> "Place":
        def number(name: str, default: int) -> int:
            return int(os.environ.get(name, default))

        return cls(number("RANK", 0), number("WORLD_SIZE", 1), number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1))


def set_defaults() -> None:
    """As early as possible: a rule that asks for the GPU's name already starts CUDA."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # the older name would hide it
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
