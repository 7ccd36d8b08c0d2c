"""Audits for silent corruption: ranks repeat each other's passes, test their kernels, and compare their weights.

A *team* is the ranks of one pipeline rank that exchange activations within a layer: those of one replica, or under
expert parallelism of several. Each team repeats the first pass of another's step, rank for rank, on the same shapes.
A job with only one team repeats its own. Everything travels on the host, and a rank sends to only a few others.
"""

import contextlib
import math
import socket
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torchtitan.errors import InputError, RunError
from torchtitan.log import logger
from torchtitan.parallel.accumulation import LocalBatch
from torchtitan.runtime.attempt_record import Corruption
from torchtitan.runtime.device import device_name
from torchtitan.training.audit_digests import PassDigests, Trace, copy_digests, kernel_digest, sum_order_digest
from torchtitan.training.audit_verdict import (
    Finding,
    Mismatch,
    describe,
    finding_of_passes,
    finding_of_votes,
    narrowed,
    outvoted,
)
from torchtitan.training.feed import Batch
from torchtitan.training.job import Job

T = TypeVar("T")
Results = list[tuple[int, Trace]]  # for this rank's microbatch, each with how many teams further on it was computed


class AuditFailed(RunError):
    """All ranks raise it together. `passed` is the last step that an audit has vouched for."""

    def __init__(
        self,
        message: str,
        ranks: Sequence[int] = (),
        decided: bool = False,
        passed: int = 0,
        kernel_digests: dict[str, int] | None = None,
    ) -> None:
        super().__init__(message)
        self.ranks, self.decided, self.passed, self.kernel_digests = ranks, decided, passed, kernel_digests or {}


class _Microbatch(NamedTuple):
    """All that a rank needs, besides the weights, to repeat another's first pass."""

    sequences: range  # that rank's indices in the step, which seed dropout
    fields: Tensor  # those of `LocalBatch`, stacked, on the host
    buffers: list[Tensor]  # a plugin's, which may differ from rank to rank


class Auditor:
    """All ranks make theirs together, and make the same calls."""

    def __init__(self, job: Job, passed: int, earlier: Corruption | None = None) -> None:
        """`earlier` is what an audit has found, if that ended the attempt before this one."""
        self._job, self._world, self.passed = job, job.world, passed
        config, layout = job.recipe.config, job.recipe.layout
        self._interval, self._last = config.fault_tolerance.audit_interval, config.training.steps
        self._team_size, self._stage_size = math.lcm(layout.ep, layout.cp * layout.tp), layout.ranks // layout.pp
        self._teams = self._stage_size // self._team_size
        self._shift = self._teams // 2  # the furthest team is the likeliest to be on another node
        self._exchange = job.world.new_exchange(timedelta(seconds=config.comm.init_timeout_seconds))
        self._kernel_digest = kernel_digest(job)
        self._sound_digests = earlier.kernel_digests if earlier else {}
        self._check_ranks_are_alike()

    def _check_ranks_are_alike(self) -> None:
        job, device = self._job, self._world.device
        machine = f"{device_name(device)} with PyTorch {torch.__version__}, {job.dtype}, {job.kernels}"
        threads = f", threads: {torch.get_num_threads()}" if device.type == "cpu" else ""
        kinds = self._world.merge({machine + ("" if job.recipe.config.training.bitwise else threads): self._world.rank})
        if len(kinds) > 1:
            (one, rank), (other, other_rank), *_ = kinds.items()
            raise InputError(
                f"fault_tolerance.audit_interval = {self._interval} needs ranks that give the same bits, but rank "
                f"{rank} has {one}, and rank {other_rank} has {other}. Use nodes of one kind with the same "
                "OMP_NUM_THREADS, or set it to 0."
            )
        # A fault that outlasts a restart is in this start-up's result too, and there may be no ranks to outvote it.
        (kind,) = kinds
        has_changed = self._kernel_digest != self._sound_digests.get(kind, self._kernel_digest)
        if ranks := self._exchange.gather([self._world.rank] if has_changed else []):
            evidence = "a test of the matmuls no longer gives the result that it gave before the restart"
            raise self._failure(Finding(frozenset(ranks), True, evidence), "The audit at start-up")
        if not self._world.agree(self._kernel_digest):
            digests = dict(enumerate(self._world.all_gather(self._kernel_digest)))
            finding = finding_of_votes(digests, "a test of the matmuls gives different results on the ranks")
            raise self._failure(finding, "The audit at start-up")
        self._sound_digests = {kind: self._kernel_digest}
        order = 0 if job.recipe.config.training.bitwise else sum_order_digest(job)
        if self._on_any_rank(order != self._shifted(order, self._shift)):
            raise InputError(
                f"fault_tolerance.audit_interval = {self._interval} needs replicas that give the same bits, but their "
                "tensor- or context-parallel groups sum in different orders. Set training.bitwise = true, or it to 0."
            )

    @contextlib.contextmanager
    def around_step(self, number: int, batch: Batch) -> Iterator[None]:
        """Audits the step that the block trains, if it is due. That costs one more pass."""
        self._number, self._batch, step = number, batch, self._job.step
        if number % self._interval and number != self._last:
            yield
            return
        microbatch, real = self._own_microbatch(), PassDigests(self._job)
        repeated, waiting = self._computed_by(self._shift, microbatch), step.before_update
        # An optimizer that runs in backward has changed the weights by the time that the digests are known.
        keeps_weights = not self._job.recipe.config.optimizer.early_step_in_backward

        def compare() -> None:
            self._compare([(0, real.trace()), repeated], microbatch, keeps_weights)

        def before_update() -> None:
            if keeps_weights:
                compare()
            if waiting:
                waiting()

        step.around_first_pass, step.before_update = real.recording, before_update
        try:
            yield
        finally:
            step.around_first_pass, step.before_update = contextlib.nullcontext, waiting
        if not keeps_weights:
            compare()
        self._conclude()

    def audit_after_step(self) -> None:
        """Audits the latest step if that was not due, for a job that ends there. That costs two passes."""
        if self.passed < self._number:
            microbatch = self._own_microbatch()
            self._compare([self._computed_by(shift, microbatch) for shift in (0, self._shift)], microbatch, True)
            self._conclude()

    def _conclude(self) -> None:
        if finding := self._test_kernels() or self._compare_copies():
            raise self._failure(finding)
        self.passed = self._number
        logger.info(f"Step {self._number} has passed its audit.")

    def _failure(self, finding: Finding, audit: str | None = None) -> AuditFailed:
        own = [(self._world.rank, socket.gethostname())] if self._world.rank in finding.ranks else []
        message = describe(finding, audit or f"The audit of step {self._number}", dict(self._exchange.gather(own)))
        return AuditFailed(message, sorted(finding.ranks), finding.decided, self.passed, self._sound_digests)

    def _on_any_rank(self, condition: bool) -> bool:
        return bool(self._exchange.gather([True] if condition else []))

    # Passes.

    def _own_microbatch(self) -> _Microbatch:
        """Takes the step's first pass, since only later ones can be wholly blank."""
        buffers = [buffer.to("cpu", copy=True) for buffer in self._plugin_buffers()]
        return _Microbatch(self._batch.sequences, self._batch.local_batches[0].stacked().cpu(), buffers)

    def _plugin_buffers(self) -> list[Tensor]:
        return [] if self._job.model.description.is_built_in else [buffer for _, buffer in self._job.model.buffers()]

    def _counterpart(self, shift: int) -> int:
        """Returns the rank that has this one's place in the team that is so many further on."""
        stage, place = divmod(self._world.rank, self._stage_size)
        return stage * self._stage_size + (place + shift * self._team_size) % self._stage_size

    def _shifted(self, value: T, shift: int) -> T:
        return self._exchange.route([([self._counterpart(shift)], value)])[0] if shift else value

    def _computed_by(self, shift: int, own: _Microbatch) -> tuple[int, Trace]:
        """Has this rank's microbatch computed so many teams further on, while it computes another's."""
        job, digests, microbatch = self._job, PassDigests(self._job), self._shifted(own, shift)
        local_batch = LocalBatch.of(microbatch.fields.to(self._world.device))
        with job.model.without_effect(), digests.recording():
            for buffer, values in zip(self._plugin_buffers(), microbatch.buffers, strict=True):
                buffer.copy_(values)
            job.step.extra_pass(self._number, self._batch, microbatch.sequences, local_batch)
        return shift, self._shifted(digests.trace(), -shift)

    def _compare(self, results: Results, microbatch: _Microbatch, same_weights: bool) -> None:
        """If any results differ, has each microbatch computed once more, and raises the verdict."""
        if not self._on_any_rank(results[0][1] != results[1][1]):
            return
        # With two teams there is no third, but one that does not repeat its own result is wrong.
        shifts = [self._shift + 1] if self._teams > 2 else [0, 1] if self._teams == 2 else []
        if same_weights:
            rounds = [results + [self._computed_by(shift, microbatch) for shift in shifts]]
        else:
            rounds = [results, [self._computed_by(shift, microbatch) for shift in (0, self._shift, *shifts)]]
        own = [mismatch for index, each in enumerate(rounds) if (mismatch := self._first_mismatch(index, each))]
        finding = finding_of_passes(self._exchange.gather(own), "one microbatch has given different results")
        # The test singles out a rank within a team. Wrong weights mislead every rank that gathers them.
        raise self._failure(self._test_kernels() or self._compare_copies() or finding)

    def _first_mismatch(self, round_index: int, results: Results) -> Mismatch | None:
        for position in sorted(results[0][1]):
            votes = [(self._counterpart(shift) // self._team_size, trace[position]) for shift, trace in results]
            if teams := outvoted(votes)[0]:
                ranks = (team * self._team_size + place for team in teams for place in range(self._team_size))
                owner = self._world.rank % self._stage_size // self._team_size
                return Mismatch((round_index, owner), position, frozenset(ranks))
        return None

    # Kernels and copies.

    def _test_kernels(self) -> Finding | None:
        has_changed = kernel_digest(self._job) != self._kernel_digest
        ranks = self._exchange.gather([self._world.rank] if has_changed else [])
        evidence = "a test of the matmuls no longer gives the result that it gave at start-up"
        return Finding(frozenset(ranks), True, evidence) if ranks else None

    def _compare_copies(self) -> Finding | None:
        """Each rank asks only the next holder of the same copy. All are asked only once two have differed."""
        rank, digests = self._world.rank, copy_digests(self._job)
        received = self._exchange.route(
            [([holders[holders.index(rank) - 1]], (holders, digest)) for holders, digest in digests.items()]
        )
        disputed = set(self._exchange.gather([holders for holders, digest in received if digest != digests[holders]]))
        if not disputed:
            return None
        votes = self._exchange.gather([(holders, rank, digests[holders]) for holders in disputed & digests.keys()])
        evidence = "the copies of the weights or of the optimizer's state differ"
        by_holders = ({voter: digest for of, voter, digest in votes if of == holders} for holders in disputed)
        return narrowed([finding_of_votes(each, evidence) for each in by_holders])
