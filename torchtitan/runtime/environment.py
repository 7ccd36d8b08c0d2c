"""The environment variables that launchers set for a rank, and those that a rank sets for its libraries."""

import os
from dataclasses import dataclass

LAUNCHER = "TORCHTITAN_LAUNCHER"  # the folder with the record of the attempt; only our launcher sets it
CACHE_FOLDER = "TORCHTITAN_CACHE_FOLDER"  # only the launcher of a job with snapshots sets it
LAUNCH_ID = "TORCHTITAN_LAUNCH_ID"
RESTART_COUNT = "TORCHELASTIC_RESTART_COUNT"
WARM_UP_FLAGS = "TORCHTITAN_FLAGS"  # for the fork server: the flags of the job whose plugins it is to load


@dataclass(frozen=True)
class RankInfo:
    """Where a process stands among the ranks of its job and of its node."""

    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def from_environment(cls) -> "RankInfo":
        def number(name: str, default: int) -> int:
            return int(os.environ.get(name, default))

        return cls(number("RANK", 0), number("WORLD_SIZE", 1), number("LOCAL_RANK", 0), number("LOCAL_WORLD_SIZE", 1))

    def to_environment(self) -> dict[str, str]:
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.ranks),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_ranks),
        }


def set_defaults() -> None:
    """Sets what libraries read once as they load, unless the user has.

    Call it as early as possible: a rule in a configuration that tests the GPU's name already starts CUDA.
    """
    if "PYTORCH_ALLOC_CONF" not in os.environ:  # the older name would hide it
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
