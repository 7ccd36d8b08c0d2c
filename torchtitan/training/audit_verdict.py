"""Decides, from digests that differ, which ranks have computed wrongly. Where it cannot, it says so."""

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from torchtitan.errors import either

K = TypeVar("K", bound=Hashable)
_MOST_NAMED = 8


class Finding(NamedTuple):
    ranks: frozenset[int]
    decided: bool  # all of those ranks are wrong; otherwise at least one is
    evidence: str


def outvoted(votes: Iterable[tuple[K, int]]) -> tuple[set[K], bool]:
    """Takes each voter's digests, and returns the voters that are wrong and True, or else all voters and False.

    One that contradicts itself is wrong. If none does, those are that differ from a majority.
    """
    digests: dict[K, set[int]] = collections.defaultdict(set)
    for voter, digest in votes:
        digests[voter].add(digest)
    if unsteady := {voter for voter, own in digests.items() if len(own) > 1}:
        return unsteady, True
    ((usual, count),) = collections.Counter(digest for (digest,) in digests.values()).most_common(1)
    if 2 * count > len(digests):
        return {voter for voter, own in digests.items() if own != {usual}}, True
    return set(digests), False


class Mismatch(NamedTuple):
    """The first digest, in the order of computation, in which one rank's results for a microbatch differ."""

    microbatch: Hashable
    position: int
    suspects: frozenset[int]


def finding_of_passes(mismatches: Iterable[Mismatch], evidence: str) -> Finding:
    """An error spreads to all that is computed after it, so only each microbatch's first mismatch counts."""
    found: dict[Hashable, dict[int, frozenset[int]]] = collections.defaultdict(dict)
    for microbatch, position, suspects in mismatches:
        found[microbatch][position] = found[microbatch].get(position, frozenset()) | suspects
    groups = [by_position[min(by_position)] for by_position in found.values()]
    return narrowed([Finding(ranks, len(ranks) == 1, evidence) for ranks in groups])


def narrowed(findings: Sequence[Finding]) -> Finding:
    """Joins findings of one kind. One wrong rank is likelier than several, so a suspect of all of them is preferred."""
    evidence = findings[0].evidence
    if decided := [each.ranks for each in findings if each.decided]:
        return Finding(frozenset.union(*decided), True, evidence)
    groups = [each.ranks for each in findings]
    ranks = frozenset.intersection(*groups) or frozenset.union(*groups)
    return Finding(ranks, len(ranks) == 1, evidence)


def finding_of_votes(digests: Mapping[int, int], evidence: str) -> Finding:
    ranks, decided = outvoted(digests.items())
    return Finding(frozenset(ranks), decided, evidence)


def describe(finding: Finding, audit: str, nodes: Mapping[int, str]) -> str:
    named = [f"rank {rank} on node {nodes[rank]}" for rank in sorted(finding.ranks)[:_MOST_NAMED]]
    if others := len(finding.ranks) - len(named):
        named.append(f"{others} more")
    if finding.decided:
        return f"{audit} found silent corruption in {' and '.join(named)}: {finding.evidence}."
    return f"{audit} found silent corruption, and cannot decide whether in {either(named)}: {finding.evidence}."
