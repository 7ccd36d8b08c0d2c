"""The order of samples: a keyed permutation for each epoch, computed per index and never stored."""

import functools

import numpy as np

from torchtitan.runtime.keyed_seeds import derive_seed

_ROUNDS = 6
_BLOCK = 1024


def source_seed(seed: int, seed_index: int) -> int:
    """Returns the seed of one source's order. The first source has the job's own."""
    return derive_seed(seed, "source", seed_index) if seed_index else seed


def permute(indices: np.ndarray, size: int, key: int, inverse: bool = False) -> np.ndarray:
    """Maps indices below `size` to their places in the permutation with that key.

    A Feistel network permutes a power of four, and walking its cycles until they re-enter keeps it to `size`.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = [np.uint64(derive_seed(key, number)) for number in range(_ROUNDS)]
    values = indices.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & mask
        for round_key in round_keys[:: -1 if inverse else 1]:
            if inverse:
                left, right = right ^ (_mix(left + round_key) & mask), left
            else:
                left, right = right, left ^ (_mix(right + round_key) & mask)
        values[outside] = left << half | right
        outside = values >= size
    return values.astype(np.int64)


def _mix(values: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's finaliser."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def sequences_for(samples: range, sequences: int, seed: int | None) -> np.ndarray:
    """Returns the sequence that each sample reads, of so many `sequences` an epoch. With no seed, they are in order."""
    if seed is None or not samples:
        return np.arange(samples.start, samples.stop) % sequences
    parts, sample = [], samples.start
    while sample < samples.stop:
        epoch, index = divmod(sample, sequences)
        parts.append(_block(index // _BLOCK, sequences, seed, epoch)[index % _BLOCK :][: samples.stop - sample])
        sample += len(parts[-1])
    return np.concatenate(parts)


def samples_for(indices: range, epoch: int, sequences: int, seed: int | None) -> np.ndarray:
    """Returns the samples that read those sequences in that epoch, which inverts `sequences_for`."""
    places = np.arange(indices.start, indices.stop)
    if seed is not None:
        places = permute(places, sequences, derive_seed(seed, "epoch", epoch), inverse=True)
    return epoch * sequences + places


@functools.lru_cache(256)
def _block(number: int, sequences: int, seed: int, epoch: int) -> np.ndarray:
    """Permutes a block of indices, which takes hardly longer than one batch's."""
    indices = np.arange(number * _BLOCK, min(sequences, (number + 1) * _BLOCK))
    return permute(indices, sequences, derive_seed(seed, "epoch", epoch))
