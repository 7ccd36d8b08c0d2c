"""Assigns whole matrices to ranks, evenly by their cost and in rounds of bounded size. It imports no torch."""

import heapq
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

Shape = tuple[int, int]


class MatrixStack(NamedTuple):
    """The matrices of one parameter: one, or one for each expert."""

    matrices: int
    shape: Shape


class MatrixRange(NamedTuple):
    """Neighbouring matrices of one parameter that have the same owner."""

    name: str
    start: int
    stop: int
    owner: int


def bucket_size(on_cpu: bool) -> int:
    """Returns how many elements a rank owns in one round, unless a single matrix has more."""
    return 2**23 if on_cpu else 2**26  # a GPU needs a batch that outlasts the launches of its kernels


def assign_matrices(
    stacks: Mapping[str, MatrixStack], owners: int, cost: Callable[[int, int], float], bucket: int
) -> list[list[MatrixRange]]:
    """Returns each round's ranges. The costliest matrices go first, each to the owner with the least work so far."""
    by_shape: dict[Shape, deque[tuple[str, range]]] = {}
    for name, stack in stacks.items():
        if stack.matrices:
            by_shape.setdefault(stack.shape, deque()).append((name, range(stack.matrices)))
    loads = [(0.0, owner) for owner in range(owners)]
    rounds: list[list[MatrixRange]] = []
    current, filled = [0] * owners, [0] * owners
    for shape in sorted(by_shape, key=lambda shape: (-cost(*shape), shape)):
        waiting, size, counts = by_shape[shape], max(1, shape[0] * shape[1]), Counter[int]()
        for _ in range(sum(len(matrices) for _, matrices in waiting)):
            load, owner = loads[0]
            heapq.heapreplace(loads, (load + max(1.0, cost(*shape)), owner))
            counts[owner] += 1
        for owner, count in sorted(counts.items()):
            while count:
                if filled[owner] and filled[owner] + size > bucket:
                    current[owner], filled[owner] = current[owner] + 1, 0
                name, matrices = waiting.popleft()
                taken = min(count, len(matrices), max(1, (bucket - filled[owner]) // size))
                if rest := matrices[taken:]:
                    waiting.appendleft((name, rest))
                if current[owner] == len(rounds):
                    rounds.append([])
                rounds[current[owner]].append(MatrixRange(name, matrices.start, matrices.start + taken, owner))
                filled[owner] += taken * size
                count -= taken
    return rounds
