"""`eval --tasks` and the registered back end, against lm-eval's own `transformers` back end."""

import functools
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.checkpoint.foreign_models import command, make_model, refusal
from tests.evaluation.tasks.files import write_task, write_tasks
from tests.helpers import ROOT, run
from tests.installs import PROJECT, python_with
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.evaluation.tasks.checkpoint_scores import TaskModel
from torchtitan.evaluation.tasks.completion import batch_prompts
from torchtitan.evaluation.tasks.encoding import LikelihoodRequests, RequestEncoder
from torchtitan.evaluation.tasks.selection import TaskSelection
from torchtitan.evaluation.tasks.suite import open_suites
from torchtitan.launch.ranks import run_ranks
from torchtitan.tokenizer.loading import load_tokenizer

EXACT = ("--training.mixed_precision_param=float32", "--job.device=cpu")
TASKS, LENGTH = ("own_group", "own_text", "own_answer"), 48
TP, PP = "--parallelism.tensor_parallel_degree=2", "--parallelism.pipeline_parallel_degree=2"
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("model"), tokenizer=True, eos_token_id=None)
    return folder


def through_transformers(_, checkpoint, folder, length, shots):
    """Their scores, and their answer to each request."""
    import lm_eval
    import transformers
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint)
    theirs = HFLM(str(checkpoint), tokenizer=tokenizer, device="cpu", dtype="float32", max_length=length)
    manager = TaskManager(include_path=folder, include_defaults=False)
    found = lm_eval.simple_evaluate(
        theirs, tasks=list(TASKS), task_manager=manager, num_fewshot=shots, bootstrap_iters=10
    )
    scores = {
        task: {key.removesuffix(",none"): value for key, value in row.items() if "," in key}
        for task, row in found["results"].items()
    }
    samples = (sample for task in found["samples"].values() for sample in task)
    pairs = (pair for sample in samples for pair in zip(sample["arguments"], sample["resps"], strict=True))
    return scores, {repr(arguments): answers[0] for arguments, answers in pairs}


@functools.cache
def expected(*arguments):
    """In another process, since lm-eval seeds this one's generators."""
    return run_ranks(1, "cpu", through_transformers, *arguments)[0]


def answers_of(world, checkpoint, folder, length, shots, layouts):
    suites = [] if world.rank else open_suites(TaskSelection(TASKS, str(folder), num_fewshot=shots))
    requests, found = [request for suite in suites for request in suite.requests], []
    for flags in layouts:
        config = load_config([*EXACT, f"--validation.seq_len={length}", "--validation.local_batch_size=3", *flags])
        answers = TaskModel(world, config, str(checkpoint), "--seq-len").answer(requests)
        found.append({repr(request.args): answer for request, answer in zip(requests, answers, strict=True)})
    return found


def assert_same_answers(ranks, layouts, *arguments):
    _, theirs = expected(*arguments)
    assert len({answer for answer in theirs.values() if isinstance(answer, str)}) > 2
    for ours in run_ranks(ranks, "cpu", answers_of, *arguments, layouts)[0]:
        assert ours.keys() == theirs.keys()
        for request, answer in theirs.items():
            if isinstance(answer, str):
                assert ours[request] == answer, request
            else:  # a log-likelihood, and perhaps whether it is the greedy continuation
                np.testing.assert_allclose(ours[request], answer, rtol=1e-5, atol=1e-4, err_msg=request)


def assert_same_scores(capfd, flags, checkpoint, folder, length, shots):
    theirs, _ = expected(checkpoint, folder, length, shots)
    words = "--tasks", ",".join(TASKS), "--include-path", folder, "--seq-len", length, "--num-fewshot", shots
    capfd.readouterr()
    assert command("eval", "--checkpoint", checkpoint, *words, *EXACT, *flags, "--json") == 0
    ours = json.loads(capfd.readouterr().out)
    assert ours["tasks"].keys() == theirs.keys()
    for task, row in theirs.items():
        assert ours["tasks"][task] == pytest.approx({k: x for k, x in row.items() if "_stderr" not in k}, rel=1e-4)
    assert ours["stderr"]["own_choice"]["acc"] == pytest.approx(theirs["own_choice"]["acc_stderr"])
    return ours


def test_the_command_gives_the_scores_of_transformers(model, task_files, capfd):
    """With a shot, some contexts are too long, and most texts take several windows."""
    assert_same_scores(capfd, [], model, task_files, LENGTH, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layouts"), [(1, [[]]), (2, [[], [TP], [PP]]), (4, [[TP], [TP, PP]])])
def test_each_answer_is_that_of_transformers(model, task_files, ranks, layouts):
    assert_same_answers(ranks, layouts, model, task_files, LENGTH, 1)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.parametrize("ranks", [1, 2])
def test_smollm2(task_files, capfd, monkeypatch, ranks):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    files = ["*.json", "*.safetensors"]
    download = f"import huggingface_hub as hub; print(hub.snapshot_download({SMOL!r}, allow_patterns={files}))"
    arguments = run([sys.executable, "-c", download]).stdout.strip(), task_files, 64, 0
    ours = assert_same_scores(capfd, [f"--ranks={ranks}"], *arguments)
    assert 0 < ours["tasks"]["own_answer"]["exact_match"] < 1
    assert_same_answers(ranks, [[TP.replace("tensor", "context")] * (ranks - 1)], *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("how", [pytest.param("installed", marks=pytest.mark.network), "torchrun"])
def test_the_lm_eval_command(model, task_files, tmp_path, how):
    """The installed copy has only the `eval` extra, and so no `transformers`."""
    start = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    start += ["-m", "torchtitan.harness"]
    if how == "installed":
        python = python_with(tmp_path / "home", PROJECT["dependencies"] + PROJECT["optional-dependencies"]["eval"])
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--editable", ROOT]
        assert run(pip, cwd=tmp_path, PYTHONPATH="").returncode == 0
        start = [python, Path(sys.executable).with_name("lm_eval")]
    settings = f"checkpoint={model},max_length={LENGTH},training.mixed_precision_param=float32"
    words = ["--model", "torchtitan", "--model_args", settings, "--device", "cpu", "--output_path", tmp_path / "out"]
    words += ["--tasks", "own_choice,own_text,own_answer", "--include_path", task_files, "--num_fewshot", 1]
    result = run([*start, *words], cwd=tmp_path, timeout=600, PYTHONPATH="" if how == "installed" else str(ROOT))
    assert result.returncode == 0, result.stderr
    (path,) = tmp_path.glob("out/**/results*.json")
    ours, (theirs, _) = json.loads(path.read_text())["results"], expected(model, task_files, LENGTH, 1)
    for task, metric in [("own_choice", "acc_norm"), ("own_text", "bits_per_byte"), ("own_answer", "exact_match")]:
        assert ours[task][f"{metric},none"] == pytest.approx(theirs[task][metric], rel=1e-5)


@pytest.mark.parametrize(
    ("words", "registers"),
    [
        (["/bin/lm_eval", "run"], True),
        (["-u", "-m", "lm_eval"], True),
        (["/bin/pip", "install", "lm-eval"], False),
        ([], False),
    ],
)
def test_only_that_command_imports_the_back_end_at_start_up(monkeypatch, words, registers):
    def note(name, *_):
        imported.append(name)
        return sys.modules.get(name)

    imported = []
    monkeypatch.setattr(sys, "orig_argv", ["python", *words])
    exec((ROOT / "torchtitan/harness.pth").read_text(), {"__builtins__": {"__import__": note, "next": next}})
    assert ("torchtitan.harness" in imported) == registers


def test_a_limit_and_the_table(model, task_files, capfd):
    words = "--tasks", "own_choice", "--include-path", task_files, "--limit", 3, "--data.text_field=x"
    assert command("eval", "--checkpoint", model, *words, *EXACT) == 0
    out, err = capfd.readouterr()
    assert out.startswith("own_choice  acc       0.") and "up to 128 tokens, in float32" in out
    assert "Scoring 12 continuations" in err and "data.text_field: no effect on eval --tasks" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--tasks", ","], "--tasks names no task"),
        (["--tasks", "a", "--data", "b"], "two evaluations"),
        (["--data", "b", "--limit", 1], "--limit applies to tasks"),
        (["--tasks", "a", "--include-path", "absent"], "--include-path 'absent' should be a folder"),
    ],
)
def test_wrong_flags(capsys, words, message):
    assert message in refusal(capsys, "eval", "--checkpoint", "any", *words)


def test_without_the_extra_the_message_gives_the_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "Run `pip install lm-eval`" in refusal(capsys, "eval", "--checkpoint", "any", "--tasks", "piqa")


@pytest.mark.slow
def test_an_unknown_task(model, tmp_path, task_files, capsys):
    words = "eval", "--checkpoint", model, "--include-path", tmp_path, "--tasks"
    assert "no task 'helaswag'. Did you mean hellaswag?" in refusal(capsys, *words, "helaswag")
    (tmp_path / "own.yaml").write_text("task: own\n  output_type: [")
    assert f"It may be in {tmp_path / 'own.yaml'}, which cannot be read" in refusal(capsys, *words, "own")


def test_tasks_that_cannot_run(tmp_path, task_files):
    def refused(*tasks, **settings):
        with pytest.raises(InputError) as error:
            open_suites(TaskSelection(tasks, str(tmp_path), **settings))
        return str(error.value)

    write_task(write_tasks(tmp_path), "own_code", "generate_until", unsafe_code=True)
    write_task(tmp_path, "own_typo", "loglikelihood", doc_to_text="{{absent}}")
    assert "runs the code that the model writes" in refused("own_code")
    assert "'own_typo'" in refused("own_typo") and "'absent' is undefined" in refused("own_typo")
    assert "is in both 'own_group' and 'own_cloze'" in refused("own_group", "own_cloze")
    assert "cannot build the prompts of 'own_cloze'" in refused("own_cloze", num_fewshot=99)


def request(kind, *arguments):
    return SimpleNamespace(request_type=kind, args=arguments, task_name="own")


def test_requests_at_the_edges(task_files):
    encoder = RequestEncoder(tokenizer := load_tokenizer(), 8, "--seq-len")
    pairs = [("", "the"), ("th", "e"), ("the", "")]
    questions = LikelihoodRequests([*(request("loglikelihood", *pair) for pair in pairs)], encoder)
    opening, merged = questions.take_continuations()
    assert opening.tokens.tolist() == [tokenizer.bos_id, *tokenizer.encode("the")]
    assert merged.tokens[-merged.scored :].tolist() == tokenizer.encode("e")
    with pytest.raises(InputError, match=r"a continuation of \d+ tokens, and --seq-len is 8"):
        LikelihoodRequests([request("loglikelihood", "a", " b" * 9)], encoder)
    for options, message in [({}, "no room for a prompt"), ({"num_beams": 4}, "num_beams = 4")]:
        with pytest.raises(InputError, match=message):
            batch_prompts([request("generate_until", "a", options)], encoder, 1)
    sampled = request("generate_until", "a", {"max_gen_toks": 2, "temperature": 0.5, "top_p": 0.9, "num_beams": 1})
    first, second = (batch.options.sampling for batch in batch_prompts([sampled] * 2, encoder, 1))
    assert (first.temperature, first.top_p) == (0.5, 0.9) and first.seed != second.seed
