"""Whatever the sequences, each scored token sees exactly its own prefix."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchtitan.evaluation.tasks.packing import Continuation, as_trees, one_per_row
from torchtitan.kernels.backends import reference
from torchtitan.kernels.loss import IGNORE
from torchtitan.kernels.tree_attention import TreeAttention, subtree_ends

# With two ids, beginnings are often shared, and whole sequences repeat.
IDS = st.lists(st.sampled_from([0, 70_000]), min_size=1, max_size=7)
ITEMS = st.lists(st.builds(lambda a, b: Continuation(np.array(a + b, np.int32), len(b)), IDS, IDS), min_size=1)


def seen_by(column, positions):
    ends = subtree_ends(positions.tolist())
    return [key for key in range(column + 1) if column < ends[key]]


@given(ITEMS, st.integers(1, 60), st.integers(1, 5), st.integers(1, 3), st.booleans())
def test_each_token_is_scored_once_after_its_own_prefix(items, most, replicas, multiple, trees):
    groups = as_trees(items, most, most, replicas, multiple) if trees else one_per_row(items, most, replicas, multiple)
    found = [[] for _ in items]
    for group in groups:
        assert len(group) % replicas == 0 and len({batch.arrays.shape for batch in group}) == 1
        for (tokens, positions, labels), scored in group:
            assert tokens.shape[1] % multiple == 0
            assert {*map(tuple, scored[1:].T)} == {*map(tuple, np.argwhere(labels != IGNORE))}
            for item, row, column in scored.T:
                path = seen_by(column, positions[row])
                assert positions[row, path].tolist() == list(range(len(path)))
                found[item].append([*tokens[row, path], labels[row, column]])
    for item, prefixes in zip(items, found, strict=True):
        assert prefixes == [item.tokens[: stop + 1].tolist() for stop in range(item.length + 1)][-item.scored :]


def questions(count, shots):
    """Four answers to each, after the same examples. Returns the tokens that they need at the least, too."""
    chance, items, least = np.random.default_rng(0), [], shots
    examples = chance.integers(0, 50_000, shots)
    for _ in range(count):
        context, sizes = (
            np.append(examples, chance.integers(0, 50_000, chance.integers(20, 80))),
            chance.integers(1, 9, 4),
        )
        items += [Continuation(np.append(context, chance.integers(0, 50_000, size)), size) for size in sizes]
        least += len(context) - shots - 1 + sizes.sum()
    return items, least


def test_a_context_is_computed_once_and_little_is_padding():
    for shots, replicas, allowed in [(0, 1, 1.05), (0, 8, 1.05), (500, 1, 1.25)]:
        items, least = questions(300, shots)
        (batches,) = as_trees(items, 1024, 16384, replicas, 1)
        assert least <= sum(batch.arrays[0].size for batch in batches) <= allowed * least


def test_one_large_tree_is_divided_among_the_ranks():
    items, _ = questions(300, 500)
    (batches,) = as_trees(items, 16384, 16384, 64, 1)
    assert len(batches) == 64 and batches[0].arrays[0].size < 1000


@given(st.lists(st.integers(0, 9), min_size=1, max_size=150), st.sampled_from([None, 1, 4]))
def test_attention_is_that_of_each_path_alone(steps, window):
    depths = [0]
    for step in steps:  # mostly deeper, and now and then back up
        depths.append(depths[-1] + 1 if step > 1 else step * depths[-1] // 2)
    positions, q, (k, v) = torch.tensor(depths), torch.randn(1, 4, len(depths), 8), torch.randn(2, 1, 2, len(depths), 8)
    found = TreeAttention(positions, torch.arange(len(depths)))(q, k, v, window)
    path, expected = [], []
    for index, depth in enumerate(depths):
        path = [*path[:depth], index]
        keys = path[-window:] if window else path
        expected.append(reference.attend(q[:, :, [index]], k[:, :, keys], v[:, :, keys], None))
    torch.testing.assert_close(found, torch.cat(expected, dim=2))
