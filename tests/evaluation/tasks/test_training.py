"""Tasks on the live model: each layout against a plain model that reads one sequence at a time."""

import contextlib
import functools
import random
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from tests.evaluation.tasks.files import write_task, write_tasks
from tests.helpers import ROOT, case_id, curve, ranks_of, rows, tiny
from tests.jobs import attempt, finish
from tests.kernels.attention_checks import GATE_AND_SINKS
from tests.parity import each, plain
from torchtitan.config.keys import replace
from torchtitan.doctor.preflight import examine_job
from torchtitan.evaluation.tasks.likelihood import Likelihoods
from torchtitan.evaluation.tasks.packing import Continuation
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import check_recipe
from torchtitan.training.job import build_job

SPARSE = {"experts": 4, "model__moe__top_k": 2}
WINDOWED = {"model__name": "mistral", "model__sliding_window": 5}
LATENT = {"model__name": "deepseek_v3", "model__n_kv_heads": None, "model__head_dim": None}
PLUGIN = {"plugins": ROOT / "examples/gpt2.py", "model__name": "gpt2", "model__n_kv_heads": None}
CASES = [
    {},
    WINDOWED,
    {"reference": True, "data__document_masking": True},
    {"cp": 2, **WINDOWED},
    {"tp": 2, **SPARSE},
    {"pp": 2, "tied": True, "schedule": "ZBVZeroBubble"},
    {"shard": 2, "ep": 2, **SPARSE},
    {"tp": 2, **LATENT},
    {"cp": 2, **PLUGIN},
    {"shard": 3, "recompute": "full", "validation__local_batch_size": 64},
    {"cp": 3, "rotate": "alltoall", "balancer": "None", "data__document_masking": True},
    {"tp": 2, "cp": 2, "ep": 4, **SPARSE},
    {"pp": 2, "cp": 2, "schedule": "Interleaved1F1B"},
    {"pp": 2, "tp": 2, "whole_logits": True},
    {"pp": 2, "replicate": 2, "reference": True},
    {"cp": 2, "model__rope_fraction": 0.5, **WINDOWED, **GATE_AND_SINKS},
    {"tp": 2, **LATENT, **GATE_AND_SINKS},
    {"pp": 2, "cp": 2, "model__value_embeddings": True},
]


def continuations():
    """Some share examples, and all share their context with three more."""
    chance, items = np.random.default_rng(0), []
    examples = chance.integers(0, 101, 12)
    for index in range(9):
        context = np.append(examples[: 12 * (index % 2)], chance.integers(0, 101, 1 + 2 * index))
        items += [Continuation(np.append(context, chance.integers(0, 3, size)), size) for size in (1, 1, 3, 8)]
    return items


def trained(world, config):
    """After a step, with weights so large that attention is sharp and a wrong mask shows."""
    job = build_job(config, world)
    job.step(job.feed.next())
    for weight in job.model.weights.values():
        weight.data.mul_(6 if weight.ndim > 1 else 1)
    return job


def on_the_layout(world, config):
    job = trained(world, config)
    dealt = Likelihoods.distribute([] if world.rank else continuations(), job.recipe, 36, job.meshes, world)
    return dealt.score(job.validation.scorer), job.step(job.feed.next()).loss.item()


def one_at_a_time(world, config):
    job, scores = trained(world, config), []
    for tokens, scored in continuations():
        ids = torch.from_numpy(tokens)
        with torch.no_grad():
            logits = job.model.stages[0](ids[None, :-1], torch.arange(len(ids) - 1)[None])[0, -scored:]
        picked = logits.log_softmax(-1).gather(1, ids[-scored:, None])
        scores.append([picked.sum().item(), (logits.argmax(-1) != ids[-scored:]).sum().item()])
    return np.array(scores).T, job.step(job.feed.next()).loss.item()


def config_of(case):
    """With no update, since Adam would magnify the layouts' rounding."""
    return tiny(**{"lr": 0, "validation__local_batch_size": 3} | case)


@functools.cache
def launched(ranks):
    cases = [case for case in CASES if ranks_of(case) == ranks]
    configs = [config_of(case) for case in cases]
    found = run_ranks(ranks, "cpu", each, on_the_layout, configs)
    references = [replace(plain(config), {"job.plugins": config.job.plugins}) for config in configs]
    expected = run_ranks(1, "cpu", each, one_at_a_time, references)[0]
    return dict(zip(map(case_id, cases), zip(zip(*found, strict=True), expected, strict=True), strict=True))


@pytest.mark.slow(except_first=3)
@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_log_likelihoods_are_those_of_each_sequence_alone(case):
    by_rank, (expected, next_loss) = launched(ranks_of(case))[case_id(case)]
    for scores, loss in by_rank:
        np.testing.assert_allclose(scores, expected, rtol=2e-4)
        assert loss == pytest.approx(next_loss, abs=1e-4)


def job_with(folder, tasks="own_group,own_text", **changes):
    settings = {"enable": True, "dataset": "synthetic", "steps": 1, "freq": 2, "seq_len": 48, "tasks": tasks}
    settings |= {"task_include_path": folder if tasks else None}
    job = {f"validation__{name}": value for name, value in settings.items()}
    return job | {"model__vocab_size": None, "steps": 4, "metrics__log_freq": 1, "checkpoint__enable": False} | changes


@contextlib.contextmanager
def watched(folder, world):
    """The task's files go once the job is built. Only rank 0 may load lm-eval, and no global generator may move."""

    def build(*arguments):
        job = build_job(*arguments)
        if world.rank == 0:
            shutil.rmtree(folder)
        return job

    random.seed(5), np.random.seed(5)
    with mock.patch("torchtitan.training.recovery.build_job", build):
        yield
    assert ("lm_eval" in sys.modules) == (world.rank == 0)
    assert np.random.random() == np.random.RandomState(5).random()
    assert random.random() == random.Random(5).random()


def task_figures(row):
    return {name: value for name, value in row.items() if name.startswith("tasks/")}


@pytest.mark.slow
def test_a_job_reports_its_tasks_and_trains_as_without_them(tmp_path, task_files):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (folder := tmp_path / "tasks").mkdir()
    layout = {"pp": 2, "tied": True, "dropout": 0.2, "metrics__enable_tensorboard": True}
    log = finish(tmp_path / "with", functools.partial(watched, folder), **job_with(write_tasks(folder), **layout))
    finish(tmp_path / "without", **job_with(None, None, **layout))
    assert curve(tmp_path / "with") == curve(tmp_path / "without")

    found = {step: task_figures(row) for step, row in rows(tmp_path / "with").items()}
    assert not found[1] and not found[3] and found[2].keys() == found[4].keys() and found[2] != found[4]
    assert {"tasks/own_choice/acc_norm", "tasks/own_group/acc", "tasks/own_text/bits_per_byte"} <= found[4].keys()
    assert "task step:  4  own_choice  acc: " in log
    events = EventAccumulator(str(next((tmp_path / "with").glob("**/events.out.*")))).Reload()
    name = "tasks/own_text/bits_per_byte"
    assert {each.step: each.value for each in events.Scalars(name)} == pytest.approx(
        {s: found[s][name] for s in (2, 4)}
    )


def scores_and_graphs(world, config):
    job, counts = trained(world, config), []
    for work in (lambda: None, lambda: job.tasks.run(job.validation.scorer, 2), lambda: job.step(job.feed.next())):
        work()
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return counts, [job.tasks.run(job.validation.scorer, 3) for _ in range(2)]


@pytest.mark.slow
def test_scoring_compiles_nothing_and_repeats_with_the_same_shots(task_files):
    changes = {"compile__enable": True, "compile__backend": "eager", "layers": 1, "validation__task_num_fewshot": 1}
    config = tiny(**job_with(task_files, "own_cloze", **changes))
    counts, (first, second) = run_ranks(1, "cpu", scores_and_graphs, config)[0]
    assert counts[0] > 0 and len(set(counts)) == 1
    assert first == second and "tasks/own_cloze/perplexity" in first


@pytest.mark.slow
def test_a_metric_that_fails_does_not_end_the_job(tmp_path, task_files):
    write_tasks(tmp_path)
    (tmp_path / "own.py").write_text("def results(doc, results):\n    raise OverflowError('math range error')\n")
    write_task(tmp_path, "own_fragile", "loglikelihood", process_results="FUNCTION")
    path = tmp_path / "own_fragile.yaml"
    path.write_text(path.read_text().replace('"FUNCTION"', "!function own.results "))
    log = finish(tmp_path / "run", **job_with(tmp_path, "own_fragile,own_cloze", steps=2))
    assert "cannot compute the metrics of 'own_fragile': OverflowError" in log
    assert task_figures(rows(tmp_path / "run")[2]).keys() == {"tasks/own_cloze/acc", "tasks/own_cloze/perplexity"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"),
    [("own_lost", "cannot load 'own_lost' or its data: FileNotFoundError"), ("own_answer", "generates text")],
)
def test_all_ranks_refuse_a_task_before_step_1(tmp_path, task_files, name, message):
    write_task(write_tasks(tmp_path), "own_lost", "loglikelihood", dataset_kwargs={"data_files": "absent.jsonl"})
    ran = attempt(tmp_path / "run", **job_with(tmp_path, name, shard=2))
    assert ran.status == 2 and message in ran.error and "validation.tasks" in ran.error
    assert "step:" not in ran.log


def test_doctor_opens_the_tasks(task_files):
    def finding(tasks):
        config = tiny(**job_with(task_files, tasks, validation__seq_len=128))
        return next(each for each in examine_job(config, 1) if each.check == "tasks")

    assert (finding("own_choice").status, finding("own_choice").detail) == ("ok", "own_choice: 32 requests")
    assert finding("own_answer").status == "failed"


def test_idle_keys_say_so():
    def notes(**changes):
        return " ".join(check_recipe(tiny(**changes), 1).notes())

    assert "validation.tasks: no effect, since validation.enable is off" in notes(validation__tasks="piqa")
    assert "since validation.tasks is empty" in notes(validation__enable=True, validation__task_limit=3)
