"""Compares layouts with the plain one-process path, running several cases of one rank count in each launch."""

import contextlib
import dataclasses
import os
import sys
import tempfile
import traceback
import warnings

import pytest

from tests.helpers import case_id, ranks_of, tiny
from torchtitan.config.keys import replace
from torchtitan.config.public import to_toml
from torchtitan.config.support import idle_notes
from torchtitan.errors import RunError
from torchtitan.launch.ranks import run_ranks
from torchtitan.log import logger
from torchtitan.verify.comparison import compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import one_process

# Each case leaves its process groups behind, and their polling threads slow the later cases.
_CASES_PER_LAUNCH = 5
SELECTED = set()  # the `id` of each parameter of the tests that will run
_references = {}


def tiered(cases, quick):
    """Marks the cases as slow, except those for which `quick` holds."""
    return [pytest.param(case, marks=[] if quick(case) else [pytest.mark.slow]) for case in cases]


def each(world, work, configs):
    return [work(world, config) for config in configs]


@contextlib.contextmanager
def complaints():
    """Fills a list with the block's warnings, and with what it writes to standard error, as PyTorch's logs do."""
    found, saved, was_disabled = [], os.dup(2), logger.disabled
    with tempfile.TemporaryFile("w+") as file, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logger.disabled = True  # our own notes are no complaints
        os.dup2(file.fileno(), 2)
        try:
            yield found
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            os.close(saved)
            logger.disabled = was_disabled
        file.seek(0)
        found += dict.fromkeys(
            [*(f"{w.filename}:{w.lineno}: {w.message!r}" for w in caught), *file.read().splitlines()]
        )


def each_watched(world, work, cases, options):
    results = []
    for case, more in zip(cases, options, strict=True):
        try:
            with complaints() as heard:
                result = work(world, tiny(**case), **more)
        except Exception:
            raise RunError(f"Rank {world.rank} failed in the case {case_id(case)}:\n{traceback.format_exc()}") from None
        results.append((result, heard))
    return results


def plain(config):
    """Returns the job on one process, with one backward pass, reference kernels, and the optimizer after it."""
    changes = {
        "debug.reference_kernels": True,
        "model.attention": "auto",
        "training.local_batch_size": config.training.global_batch_size,
        "training.bitwise": False,
        "optimizer.early_step_in_backward": False,
    }
    if config.model.name not in ("custom", "mamba2", "new_layers"):  # any other plugin is the code under test
        changes["job.plugins"] = []
    if config.optimizer.early_step_in_backward:
        changes["training.max_norm"] = 0.0
    return replace(one_process(config), changes)


def reference_for(config, work=trace):
    key = work, to_toml(plain(config))
    if key not in _references:
        _references[key] = run_ranks(1, "cpu", work, plain(config))[0]
    return _references[key]


def replaying(config, work=trace):
    """Returns the further arguments of `work`: a sparse model takes the routing of one process."""
    return {"routing": reference_for(config, work).routing} if config.model.moe.n_experts else {}


def against_one_process(config, traces, work=trace, precision="float32"):
    reference = reference_for(config, work)
    if config.optimizer.early_step_in_backward:
        reference = dataclasses.replace(reference, grad_norms=[])
    return compare(reference, traces, precision)


class Table:
    """A case runs once, in a launch that it shares with others whose tests are selected. If the launch fails, so do
    all of its cases, with a message that names the guilty one."""

    def __init__(self, cases, work=trace):
        self.cases, self.work, self._outcomes = cases, work, {}

    def _launch(self, first):
        waiting = [case for case in self.cases if id(case) in SELECTED and repr(case) not in self._outcomes]
        alike = [case for case in waiting if case != first and ranks_of(case) == ranks_of(first)]
        together = [first, *alike][:_CASES_PER_LAUNCH]
        options = [replaying(tiny(**case), self.work) for case in together]
        try:
            outcomes = zip(*run_ranks(ranks_of(first), "cpu", each_watched, self.work, together, options), strict=True)
        except RunError as error:
            outcomes = [f"The launch of {', '.join(map(case_id, together))} failed. {error}"] * len(together)
        self._outcomes |= dict(zip(map(repr, together), outcomes, strict=True))

    def _by_rank(self, case):
        if repr(case) not in self._outcomes:
            self._launch(case)
        if isinstance(outcome := self._outcomes[repr(case)], str):
            raise AssertionError(outcome)
        return outcome

    def results(self, case):
        return [result for result, _ in self._by_rank(case)]

    def assert_matches(self, case):
        assert not idle_notes(tiny(**case), "experts" in case), "the case sets a key that it does not test"
        result = against_one_process(tiny(**case), self.results(case), self.work)
        assert result.ok, str(result)

    def assert_quiet(self, case):
        assert not (heard := [line for _, lines in self._by_rank(case) for line in lines]), "\n".join(heard)
