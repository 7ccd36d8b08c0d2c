"""Records each token's experts, or makes a job use those that another recorded.

Top-k is discontinuous. If rounding flipped a near tie, gradients would differ by far more than rounding does.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchtitan.models.layers.router import Replay, reported
from torchtitan.parallel.context import SequenceShard
from torchtitan.parallel.parts import blocks_of, sparse_layers
from torchtitan.runtime.seeds import blank_rows
from torchtitan.training.job import Job
from torchtitan.verify.routing import Routes, RoutingTrace


class Replayer:
    """Replays `reference`, or without one records the routing, which needs ranks that hold whole sequences."""

    def __init__(self, job: Job, reference: RoutingTrace | None) -> None:
        config, tp = job.recipe.config, job.meshes.tp
        self.trace, self._job, self._reference = RoutingTrace(), job, reference
        self._share, self._tp = SequenceShard.of(job.meshes.cp, config.parallelism), tp
        self._timeline = job.recipe.timeline
        self._rows: list[Routes] = []  # of the microbatch in progress
        self._probes: list[tuple[int, list[Routes], Tensor]] = []

    @contextlib.contextmanager
    def step(self, index: int) -> Iterator[None]:
        # A microbatch is known by its labels, which every pipeline stage gets, in whatever order they come.
        expected = self._reference.steps[index] if self._reference else []
        self._columns = self._share.positions(self._timeline.at(index + 1).seq_len).numpy()
        self._routed = np.split(self._columns, self._tp.size())[self._tp.get_local_rank()]
        known = {routes.labels[self._columns].tobytes(): routes for routes in expected}
        self.trace.steps.append([])
        with contextlib.ExitStack() as hooks:
            for stage in self._job.model.stages:
                begin = functools.partial(self._begin, known)
                hooks.enter_context(stage.register_forward_pre_hook(begin, with_kwargs=True))
                for layer, moe in sparse_layers(stage, self._job.model.description).items():
                    add = functools.partial(self._add_replay, layer, moe.router.spec.top_k)
                    hooks.enter_context(
                        blocks_of(stage, self._job.model.description)[layer].register_forward_pre_hook(add)
                    )
            yield
        while self._probes:
            self._read(*self._probes.pop())

    def _begin(self, known: dict[bytes, Routes], stage: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        labels = (kwargs["labels"] if "labels" in kwargs else args[2]).cpu().numpy()
        labels = labels[: len(labels) - blank_rows()]
        self._rows = [known[row.tobytes()] if self._reference else Routes(row.copy(), {}) for row in labels]
        if self._reference is None:
            self.trace.steps[-1] += self._rows

    def _expected(self, layer: int, rows: list[Routes]) -> np.ndarray:
        return np.stack([routes.layers[layer][self._routed] for routes in rows])

    def _add_replay(self, layer: int, top_k: int, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """Adds the replay to the block's arguments, so that it is there again when the block is recomputed."""
        x, choices = args[0], None
        if self._reference and self._rows:
            rows = (self._rows * len(x))[: len(x)]  # any experts will do for the blank ones
            choices = torch.from_numpy(self._expected(layer, rows)[..., :-1].astype(np.int64)).to(x.device)
        has_backward = layer not in self._job.model.description.forward_only_layers
        probe = torch.zeros(*x.shape[:2], top_k + 1, device=x.device, requires_grad=has_backward)
        if self._rows:
            self._probes.append((layer, self._rows, probe))
        return *args, Replay(choices, probe)

    def _read(self, layer: int, rows: list[Routes], probe: Tensor) -> None:
        found = reported(probe)[: len(rows)].cpu().numpy()
        if self._reference is None:
            for routes, values in zip(rows, found, strict=True):
                routes.layers[layer] = values
            return
        expected = self._expected(layer, rows)
        differs = (np.sort(found[..., :-1]) != np.sort(expected[..., :-1])).any(-1)
        self.trace.flipped.extend(expected[..., -1][differs].tolist())
        self.trace.decisions.append(differs.size)
