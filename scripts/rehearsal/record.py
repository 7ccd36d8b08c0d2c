"""What one rank was seen to do. No torch here, since it travels to the process that judges it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from scripts.rehearsal.timeline import Exposed


class Work(NamedTuple):
    launches: int
    bytes: int


class Collective(NamedTuple):
    kind: str  # such as "all-gather"
    group: str  # its description, such as "mesh_tp"
    bytes: int
    place: str


@dataclass
class Record:
    """The counters cover the steady steps, which are all but the first; for `eval` and `generate`, the whole run."""

    steady_steps: int = 0
    attention: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kernel, and "forward" or "backward"
    fused: Counter[str] = field(default_factory=Counter)  # by the field of `Fused`
    gathered_dtypes: set[str] = field(default_factory=set)
    waits: Counter[tuple[str, str]] = field(default_factory=Counter)  # by where, and how
    builds: Counter[str] = field(default_factory=Counter)
    triton_launches: int = 0
    choosing: Counter[str] = field(default_factory=Counter)  # compiled kernels with a router's argmax, by direction
    roundings: Counter[int] = field(default_factory=Counter)  # terms of the bitwise mode, by the kernels that each took
    collectives: int = 0  # the large ones of the last step
    exposed: list[tuple[Collective, Exposed]] = field(default_factory=list)  # those of them that no compute overlaps
    faults: set[str] = field(default_factory=set)  # of arithmetic and of wasted work
    work: dict[str, Work] = field(default_factory=dict)  # of the last step, by operator, if it was asked for

    # Over the whole run.
    cubins: int = 0
    connections: int = 0
    late_connections: dict[str, str] = field(default_factory=dict)  # where each was first used
    warnings: set[str] = field(default_factory=set)
    other_gpus: dict[str, str] = field(default_factory=dict)  # where a context was opened on each
    task_attention: Counter[str] = field(default_factory=Counter)  # by kernel
    task_builds: Counter[str] = field(default_factory=Counter)
    checkpoints: list[str] = field(default_factory=list)
    snapshot_copies: int = 0  # from the device
    snapshots: list[int] = field(default_factory=list)  # the steps of those that are left
    peak_bytes: int = 0
    cpu_seconds: float = 0.0  # with those of the compilers
