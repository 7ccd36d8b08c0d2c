"""A model is scored with its own length, sampling and chat template, and with lm-eval's cache on several ranks."""

import json

import numpy as np
import pytest

from tests.checkpoint.foreign_models import command, edit_json
from tests.jobs import finish
from tests.models.published import EXACT, FROM_THE_FOLDER, make_published, save_byte_tokenizer
from torchtitan.config.loading import load_config
from torchtitan.evaluation.tasks.checkpoint_scores import TaskModel
from torchtitan.launch.ranks import run_ranks

pytest.importorskip("lm_eval")

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Which ferry?"}]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_published(folder := tmp_path_factory.mktemp("model"), "qwen3 0.6B", 260, max_position_embeddings=200)
    save_byte_tokenizer(folder, extra_special_tokens=["<turn>"], chat_template=TEMPLATE)
    edit_json(folder / "generation_config.json", repetition_penalty=3.0, eos_token_id=1)
    return folder


def requests(kind, *arguments):
    from lm_eval.api.instance import Instance

    return [Instance(kind, {}, each, 0, ("own", 0, 1)) for each in arguments]


def back_end(world, folder):
    from torchtitan import harness

    harness._world = lambda *_: world  # this process has joined one already
    return harness.TorchtitanLM(str(folder), device="cpu", **{"training.mixed_precision_param": "float32"})


def answers_of_both(world, folder):
    from lm_eval.models.huggingface import HFLM

    found = []
    for model in (back_end(world, folder), HFLM(str(folder), device="cpu", dtype="float32")):
        options = {"until": ["\n\n"], "max_gen_toks": 12, "do_sample": False}
        asked = requests("generate_until", ("The ferry", options), ("The ferry", options | {"repetition_penalty": 1.0}))
        texts = model.generate_until(asked)
        assert model.tokenizer_name and model.chat_template(True) == TEMPLATE
        begun = [*TURNS, {"role": "assistant", "content": "The answer is"}]
        prompts = [model.apply_chat_template(TURNS), model.apply_chat_template(begun, add_generation_prompt=False)]
        texts += model.generate_until(requests("generate_until", *((prompt, options) for prompt in prompts)))
        scores = model.loglikelihood(requests("loglikelihood", *((prompt, " the last") for prompt in prompts)))
        found.append((prompts + texts, [score for score, _ in scores]))
    return found


def test_the_repetition_penalty_and_the_chat_template_are_those_of_transformers(model):
    (texts, scores), (their_texts, their_scores) = run_ranks(1, "cpu", answers_of_both, model)[0]
    assert texts == their_texts and texts[2] != texts[3]
    assert scores == pytest.approx(their_scores, abs=1e-4)


def with_uneven_caches(world, folder, caches):
    from lm_eval.api.model import CachingLM

    model = back_end(world, folder)
    first, second = (requests("loglikelihood", (text, " ferry")) for text in ("The", "No"))
    expected = model.loglikelihood(first + second)
    earlier = CachingLM(model, str(caches / f"{world.rank}.db"))
    earlier.loglikelihood(second if world.rank else first)  # rank 0's request is the one that is answered
    return CachingLM(model, str(caches / f"{world.rank}.db")).loglikelihood(first + second), expected


@pytest.mark.slow
def test_ranks_whose_caches_differ_ask_for_the_same(model, tmp_path):
    for found, expected in run_ranks(2, "cpu", with_uneven_caches, model, tmp_path):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def length_for_tasks(world, checkpoint):
    return TaskModel(world, load_config([*EXACT]), str(checkpoint), "--seq-len").seq_len


def test_eval_takes_the_longest_phase_and_tasks_the_whole_context(model, tmp_path, capsys):
    job = FROM_THE_FOLDER | {"checkpoint__initial_load_path": model, "batch": 2, "local": 2}
    finish(tmp_path, **job, seq_len=8, steps=2, phases="[{start_step = 2, seq_len = 24}]")
    np.save(tmp_path / "held_out.npy", np.arange(3, 103))
    capsys.readouterr()
    checkpoint = tmp_path / "checkpoint" / "step-2"
    assert command("eval", "--checkpoint", checkpoint, "--data", tmp_path / "held_out.npy", "--json", *EXACT) == 0
    assert json.loads(capsys.readouterr().out)["seq_len"] == 24
    assert run_ranks(1, "cpu", length_for_tasks, checkpoint) == [200]
