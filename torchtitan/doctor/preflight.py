"""`torchtitan doctor`'s checks of a job: opens what the job will open, but reads no corpus or tensor in full."""

import concurrent.futures
import contextlib
import functools
import logging
import logging.handlers
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchtitan import progress
from torchtitan.checkpoint.open import skipping_checksums
from torchtitan.config.plugins import import_plugins
from torchtitan.config.schema import Config
from torchtitan.data.migrate import spec_from_checkpoint
from torchtitan.data.probe import SourceProbe, estimated_tokens, probe_source
from torchtitan.data.remote.discovery import Listings, listing_for, still_valid
from torchtitan.data.saved_position import SavedData
from torchtitan.data.schedule import SampleSchedule
from torchtitan.data.spec import SourceSpec, training_sources, validation_sources
from torchtitan.data.tokens.job_rule import for_job
from torchtitan.data.tokens.tokenizer_check import check_tokenizer
from torchtitan.doctor import resources
from torchtitan.doctor.finding import Finding
from torchtitan.errors import RunError
from torchtitan.evaluation.tasks.live_scores import read_tasks
from torchtitan.log import logger
from torchtitan.recipe.resolve import Recipe, runnable_recipe, without_absent_tokenizer
from torchtitan.runtime.background import BackgroundThread
from torchtitan.runtime.world import single_process_world
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.job import Inheritance
from torchtitan.training.resume import plan_load
from torchtitan.training.start import inspect_start
from torchtitan.training.teacher_loading import open_teacher

_LONGEST_WAIT_SECONDS = 120


def examine_job(config: Config, ranks: int) -> Iterator[Finding]:
    with contextlib.suppress(RunError):  # on the main thread, as in a job; the first check reports a failure
        import_plugins(config.job.plugins)
    job = _JobProbe(config, ranks)
    attempt = functools.partial(_attempt, min(config.comm.init_timeout_seconds, _LONGEST_WAIT_SECONDS))
    yield attempt("checkpoint", "Mend it, or change checkpoint.initial_load_path or checkpoint.folder.", job.open_start)
    yield attempt("tokenizer", "Mend it, or change model.tokenizer_path.", job.open_tokenizer)
    yield attempt("job", "Change the file or --ranks; `torchtitan config check` tries them quickly.", job.resolve)
    if job.recipe and job.recipe.teacher:
        yield attempt("teacher", "Mend it, or change distillation.teacher.", job.open_teacher)
    for check, spec in _source_specs(config):
        yield attempt(check, f"Mend it, or change {spec.path_key}.", functools.partial(job.open_data, spec))
    if config.validation.enable and config.validation.tasks:
        with contextlib.redirect_stdout(sys.stderr):  # a task's code may print
            finding = attempt("tasks", "Mend it, or change validation.tasks.", job.open_tasks)
        yield finding
    if job.recipe:
        on_gpu = config.job.device == "cuda" or (config.job.device == "auto" and torch.cuda.is_available())
        yield resources.descriptors(job.recipe, on_gpu, job.sources)
        yield resources.shared_memory(job.recipe, on_gpu, job.sources)
        yield resources.disk(job.recipe)


def _source_specs(config: Config) -> list[tuple[str, SourceSpec]]:
    held_out = [("held-out data", spec) for spec in validation_sources(config).values() if not spec.split]
    return [("data", spec) for spec in training_sources(config)] + held_out


class _JobProbe:
    """Opens a job's parts in turn. Each check goes on with a default for what an earlier one could not open."""

    def __init__(self, config: Config, ranks: int) -> None:
        self._config, self._ranks = config, ranks
        self._tokenizer: Tokenizer | None = None
        self._inherited = Inheritance()
        self._listings: Listings = {}
        self._saved: SavedData | None = None
        self._settings: Mapping[str, Any] = {}  # of the run that it resumes
        self.recipe: Recipe | None = None
        self.sources: list[SourceProbe] = []

    def open_start(self) -> str:
        import_plugins(self._config.job.plugins)
        world = single_process_world()
        if (start := inspect_start(self._config, world)) is None:
            return "none to load; the weights come from the seed"
        plan = plan_load(self._config, start, world)
        self._config, self._inherited = plan.config, plan.inherited
        if start.step is not None and (saved := start.checkpoint.state.progress) and saved.data:
            self._listings = still_valid(self._config, saved.data.get("listings", {}))
            if "dataloader" not in self._config.checkpoint.exclude_from_loading:
                self._saved, self._settings = SavedData(saved.data, ""), start.checkpoint.state.settings
        return f"{'starts' if start.step is None else 'resumes'} from {start.checkpoint.name}"

    def open_tokenizer(self) -> str:
        path = without_absent_tokenizer(self._config).model.tokenizer_path
        self._tokenizer = load_tokenizer(path)
        return f"{path or 'the built-in one'}: {self._tokenizer.vocab_size:,} tokens"

    def resolve(self) -> str:
        self.recipe = runnable_recipe(self._config, self._ranks, self._tokenizer.vocab_size if self._tokenizer else 0)
        if self._tokenizer:
            self._tokenizer = for_job(self._tokenizer, self._config, self.recipe.shape, self._inherited.tokenizer_files)
        return f"{self.recipe.cost.parameters:,} parameters on {self.recipe.layout}"

    def open_teacher(self) -> str:
        assert self.recipe and self.recipe.teacher
        with skipping_checksums():
            opened = open_teacher(self.recipe, self._tokenizer or load_tokenizer(), single_process_world())
        return f"{opened.name}: {self.recipe.teacher.cost.parameters:,} parameters"

    def open_tasks(self) -> str:
        """Opens the tasks. Unlike a corpus, their data is fetched in full, into the cache that the job will use."""
        suites, _ = read_tasks(self._config, self._tokenizer or load_tokenizer())
        return ", ".join(f"{suite.name}: {len(suite.requests):,} requests" for suite in suites)

    def open_data(self, spec: SourceSpec) -> str:
        # Without the job's tokenizer or sizes the ids cannot be judged, but a missing file still shows.
        vocab_size = self.recipe.shared_vocab_size if self.recipe and self._tokenizer else 2**32
        listings = {spec.address: listing_for(spec, self._listings)} if spec.is_remote else {}
        begun = spec_from_checkpoint(
            spec.with_listings(self._listings | listings), self._config.data, self._saved, self._settings
        )
        probe = probe_source(begun, self._config.data, self._tokenizer or load_tokenizer(), vocab_size)
        if self._tokenizer:
            config = without_absent_tokenizer(self._config)
            check_tokenizer(
                [probe.corpus],
                self._tokenizer,
                config,
                lenient=self._inherited.allows_other_tokens,
                learned=self._inherited.chose_tokenizer,
            )
        # Held-out text goes through the token cache, wherever it comes from.
        self.sources.append(probe if spec in training_sources(self._config) else probe._replace(is_stream=False))
        return f"{spec.label}: {probe.description}{self._repeats(spec, probe)}"

    def _repeats(self, spec: SourceSpec, probe: SourceProbe) -> str:
        """Says how many epochs the job takes of a training source, if that is more than one."""
        specs = training_sources(self._config)
        if not (self.recipe and self._tokenizer and spec in specs):
            return ""
        schedule = SampleSchedule(self.recipe.timeline, [], [False] * len(specs))
        trained = schedule.after(schedule.beginning, self.recipe.config.training.steps).tokens[specs.index(spec)]
        size = estimated_tokens(probe, self._tokenizer)
        return f", of which the job takes about {trained / size:,.1f} epochs" if size and trained > size else ""


def _attempt(seconds: int, check: str, fix: str, work: Callable[[], str]) -> Finding:
    """Runs one check on a thread, since a dead mount or server hangs as often as it fails.

    A warning that the check logs makes the finding a note.
    """
    warnings = logging.handlers.BufferingHandler(capacity=2**20)
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    progress.advance()
    future = BackgroundThread(check).submit(work)
    paused = 0.0  # when it last waited as a server had asked
    try:
        while not concurrent.futures.wait([future], 0.2).done:
            paused = time.monotonic() if progress.is_pausing() else paused
            if time.monotonic() - max(paused, progress.last_advance()) > seconds:
                return Finding(check, "failed", f"no answer in {seconds} s", "Check the mount or the connection.")
        detail = future.result()
    except RunError as error:
        return Finding(check, "failed", str(error), fix)
    finally:
        logger.removeHandler(warnings)
    if remarks := [record.getMessage().removeprefix("note: ") for record in warnings.buffer]:
        return Finding(check, "note", f"{detail}. {' '.join(remarks)}")
    return Finding(check, "ok", detail)
