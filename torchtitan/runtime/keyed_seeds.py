"""All randomness derives from the job's seed and a name, so none of it has state to save."""

import numpy as np
import xxhash


def derive_seed(*parts: int | str) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, parts)).encode())


def keyed_generator(*parts: int | str) -> np.random.Generator:
    """Makes a NumPy generator, since PyTorch's keeps 32 bits of a seed on a CPU, and a large model would repeat."""
    return np.random.Generator(np.random.PCG64(derive_seed(*parts)))
