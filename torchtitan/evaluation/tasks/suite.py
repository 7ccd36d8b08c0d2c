"""Calls into lm-evaluation-harness. Tasks are loaded and their prompts built once, and then scored many times."""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from torchtitan.errors import InputError, RunError, nearest, shown
from torchtitan.evaluation.tasks.encoding import GENERATION
from torchtitan.evaluation.tasks.selection import TaskSelection
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.storage.locations import user_path

Scores = dict[str, dict[str, float]]  # by task or group, and then by metric
_PYTHON_SEED, _OTHER_SEED = 0, 1234  # the defaults of the `lm_eval` command
_RESAMPLES = 1000  # for a standard error that has no closed form


@dataclass(frozen=True)
class Suite:
    """Holds the tasks that one name stands for: a single task, or those of a group or a tag."""

    name: str
    loaded: Mapping[str, Any]
    limit: int | None

    @property
    def requests(self) -> list[Any]:
        """The instances of lm-eval, each repeated as often as it is to be answered."""
        instances = (each for task in self.loaded["tasks"].values() for each in task.instances)
        return [each for each in instances for _ in range(each.repeats)]

    def scores(self, answers: Sequence[Any], stderr: bool = False) -> Scores:
        """Computes the metrics from an answer to each of `requests`. A standard error's name ends in `_stderr`."""
        from lm_eval.evaluator import evaluate

        given: dict[int, list[Any]] = {}
        for request, answer in zip(self.requests, answers, strict=True):
            given.setdefault(id(request), []).append(answer)
            request.resps, request.filtered_resps = [], {}

        def replay(requests: Sequence[Any]) -> list[Any]:
            return [given[id(request)].pop(0) for request in requests]

        model = SimpleNamespace(rank=0, world_size=1, **{request.request_type: replay for request in self.requests})
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # its resampling would fork this rank once for each core
        with _isolated(f"cannot compute the metrics of {shown(self.name)}", RunError):
            resamples = _RESAMPLES if stderr else 0
            found = evaluate(model, self.loaded, self.limit, bootstrap_iters=resamples, log_samples=False)
        # A key is the metric and its filter, as in `acc,none`.
        scores = {
            task: {key.removesuffix(",none"): float(x) for key, x in row.items() if "," in key and isinstance(x, Real)}
            for task, row in found["results"].items()
        }
        return {task: row for task, row in scores.items() if row}


def open_suites(selection: TaskSelection, generation: bool = True) -> list[Suite]:
    """Fetches the data and builds every prompt. Without `generation`, a task that needs it is refused."""
    selection.check()
    with _isolated(f"{selection.names.tasks}: cannot import lm-eval"):
        manager = _manager(selection)
    suites, owners = [], dict[str, str]()
    for name in dict.fromkeys(selection.tasks):
        with _isolated(f"{selection.names.tasks}: cannot load {shown(name)} or its data"):
            suites.append(Suite(name, manager.load([name]), selection.limit))
        for task_name, task in suites[-1].loaded["tasks"].items():
            where = f"{selection.names.tasks}: {shown(task_name)}"
            if owners.setdefault(task_name, name) != name:
                raise InputError(f"{where} is in both {shown(owners[task_name])} and {shown(name)}. Leave one out.")
            _check_kind(task, where, generation)
            with _isolated(f"{selection.names.tasks}: cannot build the prompts of {shown(task_name)}"):
                _build_prompts(task, task_name, selection)
    return suites


def _manager(selection: TaskSelection) -> Any:
    from lm_eval.tasks import TaskManager

    folder = user_path(selection.include_path) if selection.include_path else None
    # Indexing the thousands of built-in files takes far longer than a small task of one's own.
    manager = TaskManager(include_path=folder, include_defaults=False)
    if not all(_is_complete(name, manager.task_index) for name in selection.tasks):
        manager = TaskManager(include_path=folder)
    for name in selection.tasks:
        if name not in manager.task_index:
            near = nearest(name, manager.all_tasks)
            fix = f"Did you mean {near}?" if near else "`lm_eval ls tasks` lists the built-in ones."
            raise InputError(f"{selection.names.tasks}: there is no task {shown(name)}. {_unread(folder) or fix}")
    return manager


def _is_complete(name: object, index: Mapping[str, Any], depth: int = 8) -> bool:
    """Returns whether the index has the task, or the group with all its members."""
    if not (isinstance(name, str) and name in index and depth):
        return False
    settings = index[name].cfg or {}
    members = settings.get("task", []) if "group" in settings else []
    return all(_is_complete(member, index, depth - 1) for member in members)


def _unread(folder: Any) -> str | None:
    """Describes the first task file that cannot be read, since lm-eval skips such a file in silence."""
    from lm_eval.tasks._yaml_loader import load_yaml

    for path in sorted(folder.glob("**/*.yaml")) if folder else ():
        try:
            load_yaml(path, resolve_func=False)
        except Exception as error:
            return f"It may be in {path}, which cannot be read: {_one_line(error)}"
    return None


def _check_kind(task: Any, where: str, generation: bool) -> None:
    if task.OUTPUT_TYPE == GENERATION and not generation:
        raise InputError(
            f"{where} generates text, and only log-likelihood tasks run during training. "
            "Run `torchtitan eval --tasks` on a checkpoint."
        )
    if getattr(task, "MULTIMODAL", False):
        raise InputError(f"{where} needs images or sound, and the model reads only text.")
    if getattr(task, "UNSAFE_CODE", False):
        raise InputError(
            f"{where} runs the code that the model writes. "
            "Use `lm_eval --model torchtitan --confirm_run_unsafe_code` if you accept that."
        )


def _build_prompts(task: Any, name: str, selection: TaskSelection) -> None:
    """Builds a task's prompts with the shots and seed that the `lm_eval` command would give it."""
    own = task.get_config("num_fewshot")
    if own == 0 and selection.num_fewshot:
        logger.warning(f"note: {selection.names.num_fewshot} has no effect on {name}, whose file sets 0 shots.")
    shots = own if own == 0 or selection.num_fewshot is None else selection.num_fewshot
    task.set_config(key="num_fewshot", value=shots or 0)
    task.set_fewshot_seed(seed=_OTHER_SEED)
    # A progress bar for each task would fill a job's log.
    with mock.patch("lm_eval.api.task.tqdm", lambda documents, **_: documents, create=True):
        task.build_all_requests(limit=selection.limit)
    task.build_all_requests = lambda **_: None  # `evaluate` would build them again, with other shots


@contextlib.contextmanager
def _isolated(failure: str, kind: type[RunError] = InputError) -> Iterator[None]:
    """Runs a task's code, which may print, raise anything, or draw from the global generators that a plugin uses."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(_PYTHON_SEED)
    np.random.seed(_OTHER_SEED)
    torch.default_generator.manual_seed(_OTHER_SEED)
    advance()
    # `doctor` may give up on its thread, which would then keep the standard output from it.
    is_main = threading.current_thread() is threading.main_thread()
    try:
        with contextlib.redirect_stdout(sys.stderr) if is_main else contextlib.nullcontext():
            yield
    except RunError:
        raise
    except Exception as error:
        raise kind(f"{failure}: {_one_line(error)}") from None
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def _one_line(error: BaseException) -> str:
    """Describes an error with its cause, since `datasets` wraps a bad file's error in one that says nothing."""
    chain = (each for each in (error, error.__cause__) if each)
    return " ".join(", from ".join(f"{type(each).__name__}: {each}" for each in chain).split())[:500]
