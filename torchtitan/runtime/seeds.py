"""All randomness derives from the job's seed and a name, so none of it has state to save."""

import os

import numpy as np
import torch
import xxhash

from torchtitan.config.schema import DebugConfig
from torchtitan.runtime import compat
from torchtitan.runtime.mesh import Meshes


def derive_seed(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def keyed_generator(*parts: int | str) -> np.random.Generator:
    """Makes a NumPy generator, since PyTorch's keeps 32 bits of a seed on a CPU, and a large model would repeat."""
    return np.random.Generator(np.random.PCG64(derive_seed(*parts)))


def set_determinism(debug: DebugConfig) -> None:
    if debug.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Setting it imports the compiler, which costs seconds.
    if debug.deterministic or torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(debug.deterministic, warn_only=debug.deterministic_warn_only)


class RuntimeSeeds:
    """Seeds PyTorch's own generators, which dropout draws from."""

    def __init__(self, seed: int, meshes: Meshes) -> None:
        self.group_seed = seed + meshes.pp.get_local_rank()
        self._shard = meshes.dp_cp.get_local_rank()
        torch.manual_seed(self.group_seed)
        compat.seed_dtensor_generator(self.group_seed, meshes.tp)

    def begin_step(self, step: int) -> None:
        """Ranks with the same tokens (a tensor-parallel group) get the same random numbers; all others differ."""
        torch.manual_seed(derive_seed(self.group_seed, step, self._shard))
