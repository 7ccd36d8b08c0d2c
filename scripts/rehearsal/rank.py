"""Takes one rank of a case through the product's own entry point."""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

from benchmarks.fake_ranks import RANKS_PER_NODE, fake_world
from scripts.rehearsal import compat
from scripts.rehearsal.cases import STEPS
from scripts.rehearsal.record import Record
from scripts.rehearsal.witness import Witness
from torchtitan.checkpoint.snapshots.folder import node_folder
from torchtitan.checkpoint.snapshots.ring import Ring
from torchtitan.config.schema import Config
from torchtitan.data.spec import validation_sources
from torchtitan.evaluation.checkpoint_loss import evaluate
from torchtitan.evaluation.generation.generate import generate
from torchtitan.evaluation.generation.request import GenerationRequest, Sampling
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.log import start_logging
from torchtitan.parallel import expert
from torchtitan.parallel.forward_only import Scorer
from torchtitan.planning.dry_run.compat import wrapped
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.world import World
from torchtitan.training.run import train


def _checkpoint(config: Config) -> str:
    return str(Path(config.job.dump_folder, config.checkpoint.folder, "step-1"))


def _evaluate(world: World, config: Config) -> None:
    evaluate(world, config, _checkpoint(config), validation_sources(config))


def _generate(world: World, config: Config) -> None:
    """Prompts of one length need no mask, and so take another kernel."""
    for prompts, cache in ((["Once", "Once upon a time"], True), (["Once upon"], True), (["Once upon"], False)):
        request = GenerationRequest(
            _checkpoint(config), prompts, 8, Sampling(top_k=50, top_p=0.9), ignore_eos=True, cache=cache
        )
        generate(world, config, request)


_COMMANDS: dict[str, Callable[[World, Config], object]] = {"train": train, "eval": _evaluate, "generate": _generate}


class _MirrorRing(Ring):
    """The previous node's rank sends what this one sends."""

    def __init__(self, world: World, timeout: timedelta) -> None:
        self.sender = (world.rank - world.place.local_ranks) % world.size

    def shift(self, outgoing: torch.Tensor, incoming: torch.Tensor) -> None:
        incoming.copy_(outgoing)


class _MirrorExchange:
    """In an audit, every other rank sends what this one sends."""

    def gather(self, values: list[Any]) -> list[Any]:
        return values

    def route(self, messages: list[tuple[Any, Any]]) -> list[Any]:
        return [value for _, value in messages]


def _train_with_snapshots(world: World, config: Config) -> list[int]:
    """Trains as under a launcher, and returns the steps of the snapshots that are left."""
    with (
        node_folder(config.fault_tolerance.snapshot_folder, 0) as folder,
        mock.patch("torchtitan.checkpoint.snapshots.writer.Ring", _MirrorRing),
    ):
        train(world, config, attempt=SnapshotAttempt(name="0", config=config, folder=folder, launched=time.time()))
        return sorted(snapshot.step for snapshot in folder.snapshots())


@contextlib.contextmanager
def _usable_values() -> Iterator[None]:
    """Replaces two zeros that the device would give: a pipeline's vote that it knows its shapes, and a token count."""

    def item(run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        value = run()
        return 1 if type(value) is int else value

    def scoring(score: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        return lambda *args, **kwargs: score(*args, **kwargs).cpu() + 1

    compat.around_kernel("aten::_local_scalar_dense", item)
    with wrapped(Scorer, "__call__", scoring):
        yield


def _even_dispatch(dispatcher: str) -> contextlib.AbstractContextManager[None]:
    """The routers run as they ship, but the counts of their choices read as zero, so even ones stand in for those."""
    return wrapped(expert, dispatcher, lambda make: lambda *args: dataclasses.replace(make(*args), round_robin=True))


class _Zeros:
    """Stands in for the initial weights' generator, whose work would take most of a case's time and never be seen."""

    def standard_normal(self, size: Any = None, dtype: Any = None, out: np.ndarray | None = None) -> np.ndarray:
        if out is None:
            return np.zeros(size, dtype)
        out.fill(0)
        return out

    def random(self, size: Any) -> np.ndarray:
        return np.zeros(size)


def rehearse(command: str, config: Config, rank: int, ranks: int, count: bool = False) -> Record:
    start_logging(0)
    # Never GPU 0, where every new thread starts. Rank 0 has work of its own, and so is moved too.
    device = torch.device("cuda", rank % RANKS_PER_NODE or 1)
    torch.cuda.set_device(device)
    compat.skip_autotuning()
    witness = Witness(runnable_recipe(config, ranks), device, STEPS if command == "train" else 0, count)
    with (
        warnings.catch_warnings(record=True) as caught,
        _usable_values(),
        _even_dispatch("_AllToAll"),
        _even_dispatch("_BySource"),
        mock.patch.object(World, "new_exchange", lambda *_: _MirrorExchange()),
        mock.patch("torchtitan.models.init.keyed_generator", lambda *key: _Zeros()),
        compat.async_tp_warnings() as unfused,
        compat.symmetric_memory(),
        witness.watching() as record,
        fake_world(rank, ranks, device) as world,
    ):
        if config.fault_tolerance.enable:
            record.snapshots = _train_with_snapshots(world, config)
        else:
            _COMMANDS[command](world, config)
    record.warnings = {f"{warning.category.__name__}: {warning.message}" for warning in caught} | set(unfused)
    record.checkpoints = [path.name for path in Path(_checkpoint(config)).parent.glob("step-*")]
    record.cpu_seconds = sum(os.times()[:4])
    return record
