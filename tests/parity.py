"""Compares layouts with the plain one-process path, running several cases of one rank count in each launch."""

import functools

from tests.helpers import ranks_of, tiny
from torchtitan.config.keys import replace
from torchtitan.config.loading import to_toml
from torchtitan.config.support import idle_notes
from torchtitan.errors import RunError
from torchtitan.runtime.fork import run_ranks
from torchtitan.training.comparison import compare
from torchtitan.training.trace import trace
from torchtitan.training.verify import one_process

# Each case leaves its process groups behind, and their polling threads slow the later cases.
_CASES_PER_LAUNCH = 5
_references = {}


def each(world, work, configs):
    return [work(world, config) for config in configs]


def plain(config):
    """One pass, reference kernels, and the optimizer after backward."""
    changes = {
        "debug.reference_kernels": True,
        "model.attention": "auto",
        "job.plugins": [],
        "training.local_batch_size": config.training.global_batch_size,
        "optimizer.early_step_in_backward": False,
    }
    if config.optimizer.early_step_in_backward:
        changes["training.max_norm"] = 0.0
    return replace(one_process(config), changes)


def against_one_process(config, traces, work=trace):
    key = work, to_toml(plain(config))
    if key not in _references:
        _references[key] = run_ranks(1, "cpu", work, plain(config))[0]
    reference = _references[key]
    if config.optimizer.early_step_in_backward:
        reference = type(reference)(reference.losses, [], reference.gradients)
    return compare(reference, traces)


class Table:
    def __init__(self, cases, work=trace):
        self.cases, self.work = cases, work
        self._launch = functools.cache(self._launch)

    def _launch(self, ranks, indices):
        try:
            by_rank = run_ranks(ranks, "cpu", each, self.work, [tiny(**self.cases[index]) for index in indices])
        except RunError:
            return {}  # each case then runs alone, so that only the guilty one fails
        return dict(zip(indices, zip(*by_rank, strict=True), strict=True))

    def results(self, case):
        alike, index = (
            [n for n, other in enumerate(self.cases) if ranks_of(other) == ranks_of(case)],
            self.cases.index(case),
        )
        first = alike.index(index) // _CASES_PER_LAUNCH * _CASES_PER_LAUNCH
        together = self._launch(ranks_of(case), tuple(alike[first : first + _CASES_PER_LAUNCH])).get(index)
        return together or run_ranks(ranks_of(case), "cpu", self.work, tiny(**case))

    def assert_matches(self, case):
        assert not idle_notes(tiny(**case)), "the case sets a key that it does not test"
        result = against_one_process(tiny(**case), self.results(case), self.work)
        assert result.ok, (
            result.first_mismatch,
            result.max_grad_error,
            result.max_loss_error,
            result.max_grad_norm_error,
        )
