"""Arranges the sequences to be scored in batches: as prefix trees, or one to a row and grouped by length."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torchtitan.kernels.loss import IGNORE
from torchtitan.layout.degrees import round_up

# A tree ends where computing the shared tokens again adds at most this part of its size. Small trees pack evenly.
_REPEATED = 1 / 32
_SIMILAR = 0.8  # sequences of at least this part of the longest one's length are padded to it
_ALIGNMENT = 16  # float8 matmuls need it


class Continuation(NamedTuple):
    tokens: np.ndarray  # of the context, and then of what is scored
    scored: int

    @property
    def length(self) -> int:
        """The number of tokens that the model reads. The last token is only a label."""
        return len(self.tokens) - 1


class ScoringBatch(NamedTuple):
    arrays: np.ndarray  # [3, rows, length]: tokens, positions and labels
    # [3, scored tokens]: the continuation, the row and the column of each. Continuations may share a column.
    scored: np.ndarray


BatchGroup = list[ScoringBatch]  # of one shape, and equally many for each data-parallel rank


class _Branch(NamedTuple):
    item: int  # the index of a continuation
    shared: int  # how many of its tokens the one before it has computed


class _Tree(NamedTuple):
    size: int
    branches: list[_Branch]


def as_trees(items: Sequence[Continuation], usual: int, most: int, replicas: int, multiple: int) -> list[BatchGroup]:
    """Each batch is one row of up to `usual` tokens, or up to `most` where long contexts need the room."""
    branches = _in_tree_order(items)
    longest, shared = max(item.length for item in items), sum(branch.shared for branch in branches)
    capacity = max(longest, min(most, max(usual, longest + 8 * shared // len(items))))
    # A large tree is divided among the ranks, though each must then compute its trunk.
    per_replica = (sum(item.length for item in items) - shared) // replicas
    trees = sorted(_trees(items, branches, min(capacity, longest + per_replica)), reverse=True)
    count = round_up(math.ceil(sum(tree.size for tree in trees) / capacity), replicas)
    while (rows := _pack_rows(trees, count))[0].size > capacity:
        count = round_up(count + 1 + count // 32, replicas)
    length = round_up(rows[0].size, math.lcm(multiple, _ALIGNMENT))
    return [[_batch(items, [row.branches], length) for row in rows]]


def one_per_row(items: Sequence[Continuation], most: int, replicas: int, multiple: int) -> list[BatchGroup]:
    """Gives each continuation a row of its own, which any model can read. A batch holds up to `most` tokens."""
    waiting, groups = sorted(range(len(items)), key=lambda index: -items[index].length), []
    while waiting:
        longest = items[waiting[0]].length
        similar = [index for index in waiting if items[index].length >= _SIMILAR * longest]
        waiting, length = waiting[len(similar) :], round_up(longest, multiple)
        count = round_up(math.ceil(len(similar) / max(1, most // length)), replicas)
        rows = [[_Branch(index, 0)] for index in similar] + [[]] * (-len(similar) % count)
        groups.append([_batch(items, rows[first::count], length) for first in range(count)])
    return groups


def _in_tree_order(items: Sequence[Continuation]) -> list[_Branch]:
    """Sorts continuations so that each shares the most with its neighbour. A shared token has one label too."""
    marked = (2 * item.tokens + (np.arange(len(item.tokens)) > item.length - item.scored) for item in items)
    packed = [key.astype(np.uint32).tobytes() for key in marked]
    keys = [np.frombuffer(key, np.uint32) for key in packed]
    order = sorted(range(len(items)), key=packed.__getitem__)
    branches = [_Branch(order[0], 0)]
    for before, index in itertools.pairwise(order):
        common = min(len(keys[before]), len(keys[index]))
        differences = np.flatnonzero(keys[before][:common] != keys[index][:common])
        branches.append(_Branch(index, max(0, int(differences[0] if len(differences) else common) - 1)))
    return branches


def _trees(items: Sequence[Continuation], branches: list[_Branch], limit: int) -> Iterator[_Tree]:
    size, held = 0, list[_Branch]()
    for branch in branches:
        length = items[branch.item].length
        if held and (branch.shared <= size * _REPEATED or size + length - branch.shared > limit):
            yield _Tree(size, held)
            size, held, branch = 0, [], _Branch(branch.item, 0)
        size += length - branch.shared
        held.append(branch)
    yield _Tree(size, held)


def _pack_rows(trees: list[_Tree], count: int) -> list[_Tree]:
    """Each tree, the largest first, joins the emptiest row. Returns the rows, the fullest first."""
    rows = [_Tree(0, []) for _ in range(count)]
    for tree in trees:
        rows[0].branches.extend(tree.branches)
        heapq.heapreplace(rows, _Tree(rows[0].size + tree.size, rows[0].branches))
    return sorted(rows, reverse=True)


def _batch(items: Sequence[Continuation], rows: Sequence[list[_Branch]], length: int) -> ScoringBatch:
    """Lays out one batch. Padding has position 0, so that in a row of trees it sees only itself."""
    arrays, scored = np.zeros((3, len(rows), length), np.int32), [np.empty((3, 0), np.int32)]
    tokens, positions, labels = arrays
    labels.fill(IGNORE)
    for row, branches in enumerate(rows):
        filled, path = 0, np.arange(0)
        for index, shared in branches:
            item = items[index]
            new = filled + np.arange(item.length - shared)
            filled, path = filled + len(new), np.concatenate([path[:shared], new])
            tokens[row, new], positions[row, new] = item.tokens[shared:-1], np.arange(shared, item.length)
            labels[row, path[-item.scored :]] = item.tokens[-item.scored :]
            scored.append(np.stack(np.broadcast_arrays(index, row, path[-item.scored :])).astype(np.int32))
    return ScoringBatch(arrays, np.concatenate(scored, axis=1))
