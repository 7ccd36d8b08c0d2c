"""The nodes that a job asks for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ElasticNodes:
    ranks_each: int
    least: int = 1
    most: int = 1
    index: int | None = None
    address: str | None = None  # host:port of the rendezvous store. With none, no other node can join.
    max_restarts: int | None = None
