"""The digest of a model's weights, which is the same however they are sharded."""

from collections.abc import Iterable, Mapping

import xxhash

from torchtitan.checkpoint.tensors import EMA, OPTIMIZER, TensorShards, is_expert_count
from torchtitan.progress import advance
from torchtitan.runtime.digest import tensor_digest
from torchtitan.runtime.world import World

Digests = Mapping[str, int]  # by tensor


def is_digested(name: str) -> bool:
    """Whether the saved tensor belongs to the model, as its weights and its routers' biases do."""
    return not (name.startswith((OPTIMIZER, EMA)) or is_expert_count(name))


def shard_digests(shards: TensorShards) -> Digests:
    """Returns these shards' parts of the digests of the model's tensors. It waits for the device."""
    found = {}
    for name, shard in shards.items():
        if is_digested(name) and shard.values.numel():
            found[name] = tensor_digest(shard.values, [axis.start for axis in shard.box])
            advance()
    return {name: int(digest) for name, digest in found.items()}


def summed(parts: Iterable[Digests]) -> Digests:
    total: dict[str, int] = {}
    for part in parts:
        for name, digest in part.items():
            total[name] = (total.get(name, 0) + digest) % 2**64
    return total


def weights_digest(parts: Iterable[Digests], world: World | None = None) -> str:
    """Joins the parts, which must cover each element once, into 16 hexadecimal digits.

    With `world`, all its ranks call it together, each with its own parts.
    """
    total = world.control.all_reduce(summed(parts), summed) if world else summed(parts)
    return xxhash.xxh3_64_hexdigest("".join(f"{name} {total[name]:x}\n" for name in sorted(total)).encode())
