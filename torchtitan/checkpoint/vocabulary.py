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
    """Stored tensors, of which some weights, with their state and average, gain rows of zeros or a second name."""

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

    def read(self, parts: TensorShards) -> None:
        self._source.read({name: part for name, part in parts.items() if name not in self._origins})
        for name, origin in self._origins.items():
            if (part := parts.get(name)) is None:
                continue
            if part.box:
                part.values.zero_()
                part = _first_rows(part, self._source.shapes[origin][0])
            if part.values.numel():
                self._source.read({origin: part})


def _first_rows(part: TensorShard, count: int) -> TensorShard:
    """What this part holds of the tensor's first `count` rows, sharing its memory."""
    rows = part.box[0][: max(0, count - part.box[0].start)]
    return TensorShard(torch.Size([count, *part.shape[1:]]), (rows, *part.box[1:]), part.values[: len(rows)])


def start_new_rows(
    parts: TensorShards, weights: Mapping[str, Tensor], old_rows: Mapping[str, int], world: World
) -> None:
    """Sets each new row to the mean of the old ones. All ranks call it together.

    A new token's logit is then the mean of the old logits, so k new tokens among n raise the loss by at most
    log(1 + k / n), and by far less in a trained model. Each of `parts` is sharded as the weight of its name is.
    """
    if not old_rows:
        return
    old = {name: _first_rows(parts[name], rows) for name, rows in old_rows.items() if name in parts}
    own = {name: _column_sums(part) for name, part in old.items() if is_first_replica(weights[name])}
    sums = world.control.reduce(own, _added)
    for name, part in old.items():
        mean = torch.from_numpy(sums[name][_columns(part)] / old_rows[name])
        parts[name].values[len(part.values) :] = mean.to(part.values)


def _columns(part: TensorShard) -> tuple[slice | None, ...]:
    """Indexes this part's columns in a row, as a tensor of one row."""
    return None, *(slice(axis.start, axis.stop) for axis in part.box[1:])


def _column_sums(part: TensorShard) -> np.ndarray:
    """In float64, so that the layout, which decides the order of the terms, does not show in float32."""
    sums = np.zeros(part.shape[1:])
    for rows in part.values.split(_SUMMED_ROWS):
        sums[_columns(part)] += rows.sum(0, dtype=torch.float64).cpu().numpy()
    return sums


def _added(tables: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    names = {name for table in tables for name in table}
    return {name: np.asarray(sum(table[name] for table in tables if name in table)) for name in names}
