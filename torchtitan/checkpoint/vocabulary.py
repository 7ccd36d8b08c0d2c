"""Loads the embedding and the output layer into a model whose vocabulary is larger, or that no longer ties them."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from torchtitan.checkpoint.tensors import EMA, TensorShard, TensorShards, TensorSource, moment_name
from torchtitan.runtime.shards import is_first_replica
from torchtitan.runtime.world import World

_SUMMED_ROWS = 1024  # at a time, since they are converted to float64


class ExtendedSource:
    """Shows stored tensors in which some weights, with their state and average, gain zero rows or a second name."""

    def __init__(self, source: TensorSource, origins: Mapping[str, str], shapes: Mapping[str, torch.Size]) -> None:
        """`origins` names the stored weight that each such weight comes from, and `shapes` has its new shape."""
        self._source, self.shapes, self.dtypes = source, dict(source.shapes), dict(source.dtypes)
        self._origins: dict[str, str] = {}
        for name, origin in origins.items():
            state = moment_name(origin, "")
            related = {name: origin, EMA + name: EMA + origin}
            related |= {
                moment_name(name, key.removeprefix(state)): key for key in source.shapes if key.startswith(state)
            }
            for new, old in related.items():
                if old in source.shapes:
                    self._origins[new], self.dtypes[new] = old, source.dtypes[old]
                    self.shapes[new] = shapes[name] if source.shapes[old] else source.shapes[old]  # or it is a count
        stored_rows = {name: source.shapes[origin][0] for name, origin in origins.items()}
        self.old_rows = {name: rows for name, rows in stored_rows.items() if rows < shapes[name][0]}

    def read(self, shards: TensorShards) -> None:
        self._source.read({name: shard for name, shard in shards.items() if name not in self._origins})
        for name, origin in self._origins.items():
            if (shard := shards.get(name)) is None:
                continue
            if shard.box:
                shard.values.zero_()
                shard = _first_rows(shard, self._source.shapes[origin][0])
            if shard.values.numel():
                self._source.read({origin: shard})


def _first_rows(shard: TensorShard, count: int) -> TensorShard:
    """Returns what this shard holds of the tensor's first `count` rows, sharing its memory."""
    rows = shard.box[0][: max(0, count - shard.box[0].start)]
    return TensorShard(torch.Size([count, *shard.shape[1:]]), (rows, *shard.box[1:]), shard.values[: len(rows)])


def start_new_rows(
    shards: TensorShards, weights: Mapping[str, Tensor], old_rows: Mapping[str, int], world: World
) -> None:
    """Sets each new row to the mean of the old ones. All ranks call it together.

    A new token's logit is then the mean of the old logits, so k new tokens among n raise the loss by at most
    log(1 + k / n), and by far less in a trained model. Each of `shards` is sharded as the weight of its name is.
    """
    if not old_rows:
        return
    old = {name: _first_rows(shards[name], rows) for name, rows in old_rows.items() if name in shards}
    own = {name: _column_sums(shard) for name, shard in old.items() if is_first_replica(weights[name])}
    sums = world.control.all_reduce(own, _added)
    for name, shard in old.items():
        mean = torch.from_numpy(sums[name][_columns(shard)] / old_rows[name])
        shards[name].values[len(shard.values) :] = mean.to(shard.values)


def _columns(shard: TensorShard) -> tuple[slice | None, ...]:
    """Indexes this shard's columns in a row, as a tensor of one row."""
    return None, *(slice(axis.start, axis.stop) for axis in shard.box[1:])


def _column_sums(shard: TensorShard) -> np.ndarray:
    """Sums in float64, so that the layout, which decides the order of the terms, does not show in float32."""
    sums = np.zeros(shard.shape[1:])
    for rows in shard.values.split(_SUMMED_ROWS):
        sums[_columns(shard)] += rows.sum(0, dtype=torch.float64).cpu().numpy()
    return sums


def _added(tables: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    names = {name for table in tables for name in table}
    return {name: np.asarray(sum(table[name] for table in tables if name in table)) for name in names}
