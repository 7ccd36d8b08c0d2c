"""Whole jobs on conversations: the loss, every layout, resumes, `data show`, `verify`, `eval` and exports."""

import contextlib
import json
import math
import re

import pytest
import torch
import torch.nn.functional as F

from tests.chats import conversations, said, save_chats, save_tokenizer, template
from tests.checkpoint.foreign_models import command, transformers
from tests.data.corpora import documents, on_text, save_jsonl, sources
from tests.helpers import case_id, curve, flags, ranks_of, rows, tiny, torchtitan
from tests.jobs import SAVING, assert_identical, finish, refusal, saved, tensors_at
from tests.parity import against_one_process, each
from torchtitan.data.chat.fitting import Fit
from torchtitan.kernels.loss import ChunkedLoss
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.world import World
from torchtitan.tokenizer.chat.encoder import ChatEncoder
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.training.feed import Feed
from torchtitan.training.job import build_job
from torchtitan.verify.trace import trace

STYLE, LENGTH = "qwen3", 72
CHATS = conversations(120, words=(1, 3), turns=(1, 1)) + conversations(9, "long", turns=(2, 3))
UNANSWERED = [said("user", "the list " * 40, "assistant", "a")]
EXACT = ("--training.mixed_precision_param=float32", "--job.device=cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conversations")
    save_tokenizer(folder / "tokenizer")
    (folder / "chat.jinja").write_text(template(STYLE))
    save_chats(folder / "chats.jsonl", CHATS + UNANSWERED * 20)
    save_jsonl(folder / "text.jsonl", documents(200))
    return folder


@pytest.fixture(scope="module")
def job(folder):
    keys = {"model__tokenizer_path": folder / "tokenizer", "data__chat_template": folder / "chat.jinja"}
    keys["data__max_lost_fraction"] = 1
    return on_text(data=folder / "chats.jsonl", seq_len=LENGTH, layers=2, batch=4, local=4, steps=3, **keys)


def mixed(folder, job, streamed):
    entries = {"path": folder / "chats.jsonl", "weight": 3}, {"path": folder / "text.jsonl"}
    return job | {"data": None, "data__sources": sources(*entries), "data__streaming": streamed}


def step_and_its_conversations_alone(world, config):
    job = build_job(config, world)
    (model,) = job.model.stages
    chat, losses, computed = ChatEncoder(job.tokenizer), [], []
    for messages in CHATS[:6]:
        ids, masked = map(torch.tensor, chat.encode({"messages": messages}))
        losses += F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")[~masked[1:]]
    expected = torch.stack(losses).mean()
    gradients = torch.autograd.grad(expected, list(job.model.weights.values()))
    found, sweep = {}, ChunkedLoss.sweep
    job.optimizer.observers.insert(0, lambda name, gradient: found.update({name: gradient.clone()}))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ChunkedLoss, "sweep", lambda self, x, *rest: computed.append(len(x)) or sweep(self, x, *rest))
        result = job.step(job.feed.next())
    torch.testing.assert_close(result.loss, expected.detach())
    torch.testing.assert_close(found, dict(zip(job.model.weights, gradients, strict=True)))
    return len(losses), result.figures()["loss_tokens"], result.tokens, computed


def test_a_packed_step_is_the_mean_over_its_conversations_alone(job, tmp_path):
    case = job | {"data": save_chats(tmp_path / "six.jsonl", CHATS[:6]), "seq_len": 400, "batch": 1, "local": 1}
    ((labels, counted, tokens, computed),) = run_ranks(1, "cpu", step_and_its_conversations_alone, tiny(**case))
    assert (counted, tokens) == (labels, 400)
    assert computed == [math.ceil(labels / 16) * 16] and labels < 250, "masked positions skip the output layer"


TWO = [{"shard": 2, "local": 1}, {"tp": 2}, {"cp": 2}, {"pp": 2}]
FURTHER = [
    {"tp": 2, "whole_logits": True},
    {"replicate": 2, "local": 2, "training__z_loss_weight": 0.01, "tied": True},
    {"cp": 2, "rotate": "alltoall", "recompute": "full"},
    {"tp": 2, "compile__enable": True, "compile__backend": "aot_eager", "steps": 6},
]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("layouts", "streamed"),
    [(TWO, False), (TWO, True), (FURTHER, False), ([{"tp": 2, "cp": 2}, {"pp": 2, "shard": 2, "local": 2}], True)],
    ids=["cached", "streamed", "further", "four ranks"],
)
def test_every_layout_trains_as_one_process(folder, job, layouts, streamed):
    configs = [tiny(**mixed(folder, job, streamed) | layout) for layout in layouts]
    by_rank = run_ranks(ranks_of(layouts[0]), "cpu", each, trace, configs)
    for layout, config, traces in zip(layouts, configs, zip(*by_rank, strict=True), strict=True):
        result = against_one_process(config, traces)
        assert result.ok, f"{case_id(layout)}: {result}"


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])
def test_steps_and_ranks_with_no_label_train_on_and_the_count_costs_no_collective(job, tmp_path, streamed):
    """Step 2 has no label at all, and in step 3 only one rank has any, as in a run that cuts anywhere."""
    full = [said("user", "a", "assistant", "the list " * 40)]
    path = save_chats(tmp_path / "a.jsonl", full * 2 + UNANSWERED * 3 + full * 3)
    case = job | {"data": path, "batch": 2, "local": 1, "steps": 4, "metrics__log_freq": 1}
    case |= {"data__shuffle": False, "data__streaming": streamed, "checkpoint__enable": False}
    finish(tmp_path / "one", cutting_anywhere, **case)
    finish(tmp_path / "two", only_the_first_step_sums, shard=2, **case)
    one, two = (torch.tensor(curve(tmp_path / run, "loss_tokens", "loss", "grad_norm")) for run in ("one", "two"))
    torch.testing.assert_close(two, one)
    assert one[1].tolist() == [0, 0, 0] and one[0, 0] == 2 * one[2, 0] > 0 and one[3, 1] > 1


def test_a_new_job_that_loses_too_much_is_refused_and_a_resumed_one_is_not(job, tmp_path):
    assert "would do" in refusal(tmp_path, **job | {"data__max_lost_fraction": 0.01})
    finish(tmp_path, **job | {"steps": 2})
    assert "have no answer that fits" in finish(tmp_path, **job | {"data__max_lost_fraction": 0.01})
    assert next(value for name, value in rows(tmp_path)[3].items() if name.endswith("/lost_tokens")) > 0


def test_a_stream_that_loses_too_much_saves_before_it_stops_and_can_go_on(job, tmp_path):
    path = save_chats(tmp_path / "a.jsonl", CHATS[:60] + UNANSWERED * 25)
    case = job | {"data": path, "data__streaming": True, "data__shuffle": False, "data__shuffle_buffer": 40}
    case |= {"steps": 20, "checkpoint__interval": 100, "data__max_lost_fraction": 0.05}
    needed = re.search(r"A seq_len of (\d+) would do", refusal(tmp_path / "run", **case))[1]
    assert len(saved(tmp_path / "run")) == 1
    assert "Resuming from" in finish(tmp_path / "run", **case | {"seq_len": int(needed)})


@contextlib.contextmanager
def cutting_anywhere(world):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Fit, "of", lambda whole, answers, window: Fit(whole, whole.clip(max=window), whole, 0 * whole))
        yield


@contextlib.contextmanager
def only_the_first_step_sums(world):
    take = Feed.next

    def next_batch(feed):
        with pytest.MonkeyPatch.context() as patch:
            if feed.state()["step"]:
                patch.setattr(World, "sum", None)
            return take(feed)

    with cutting_anywhere(world), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Feed, "next", next_batch)
        yield


@pytest.mark.slow
@pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])
def test_a_resume_is_exact_and_keeps_the_date(folder, job, tmp_path, streamed):
    (tmp_path / "dated.jinja").write_text(template("llama3"))
    case = mixed(folder, job, streamed) | {"data__chat_template": tmp_path / "dated.jinja", "seq_len": 144, "steps": 6}
    case |= {"lr_scheduler__total_steps": 6, "metrics__log_freq": 1}
    case |= {"training__dataloader__num_workers": 1} if streamed else {}
    finish(tmp_path / "whole", data__chat_date="2020-02-03", **case)
    finish(tmp_path / "parts", data__chat_date="2020-02-03", **case | {"steps": 2})
    assert "dataset" in refusal(tmp_path / "parts", data__chat_date="2021-02-03", **case)
    finish(tmp_path / "parts", **case)
    assert curve(tmp_path / "parts") == curve(tmp_path / "whole")
    assert_identical(tensors_at(tmp_path / "parts", 6), tensors_at(tmp_path / "whole", 6))


@pytest.mark.parametrize("streamed", [False, True], ids=["cached", "streamed"])
def test_data_show_marks_the_tokens_that_count(job, tmp_path, capsys, streamed):
    path = save_chats(tmp_path / "a.jsonl", [said("user", "a", "assistant", "é"), said("user", "b", "assistant", "of")])
    case = job | {"data": path, "data__chat_template": "chatml", "data__streaming": streamed, "data__shuffle": False}
    words = ["data", "show", "--step=1", "--sample=1", *flags(dump=tmp_path, **case)]
    assert command(*words) == 0
    turn = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n⟦{}<|im_end|>⟧\n"
    assert turn.format("a", "é") + turn.format("b", "of") + "\n" in capsys.readouterr().out
    assert command(*words, "--json") == 0
    (sample,) = json.loads(capsys.readouterr().out)["samples"]
    counted = [token for token, counts in zip(sample["token_ids"], sample["counted"], strict=True) if counts]
    assert load_tokenizer(job["model__tokenizer_path"]).decode(counted) == "é<|im_end|>of<|im_end|>"
    assert sample["documents"] == [{"file": str(path), "record": record} for record in (1, 2)]
    assert sample["token_ids"][-sample["padding"] :] == [0] * sample["padding"] and sample["text"].endswith("|>\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{"tp": 2}, {"cp": 2}, {"pp": 2}, {"cp": 2, "ep": 2, "experts": 4}, {"tp": 2, "cp": 2, "pp": 2}],
    ids=case_id,
)
def test_verify_passes_on_conversations(folder, job, capfd, layout):
    own = {"data__chat_template": None, "model__tokenizer_path": save_tokenizer(folder / "with-template", STYLE)}
    assert command("verify", f"--ranks={ranks_of(layout)}", "--json", *flags(**job | own | layout)) == 0
    assert json.loads(capfd.readouterr().out)["data"] == "conversations"


@pytest.mark.slow
def test_verify_does_not_call_the_streaming_of_conversations_idle(job):
    result = torchtitan("verify", "--ranks=1", *flags(**job, data__streaming=True))
    assert result.returncode == 0 and "data.streaming" not in result.stdout + result.stderr


@pytest.mark.slow
def test_a_token_folder_needs_the_template_that_made_it(folder, job, tmp_path):
    words = [
        "--tokenizer",
        folder / "tokenizer",
        "--chat-template",
        folder / "chat.jinja",
        "--output",
        tmp_path / "ids",
    ]
    assert command("tokenize", folder / "chats.jsonl", *words) == 0
    for other, has in ((None, "has none"), ("chatml", "has another")):
        assert has in refusal(tmp_path / "run", **job | {"data": tmp_path / "ids", "data__chat_template": other})
    finish(tmp_path / "ahead", **job | {"data": tmp_path / "ids", "data__chat_template": tmp_path / "ids"})
    finish(tmp_path / "cached", **job)
    assert curve(tmp_path / "ahead") == curve(tmp_path / "cached")


def their_score(model, tokenizer, chats, tagged, window):
    losses = []
    for messages in chats:
        encoded = tokenizer.apply_chat_template(messages, chat_template=tagged, return_assistant_tokens_mask=True)
        end, marks = window, [*encoded["assistant_masks"], *[0] * window]
        while marks[end] and marks[end - 1]:  # an answer that does not fit is left out
            end -= 1
        ids, counts = (torch.tensor(encoded[name][:end]) for name in ("input_ids", "assistant_masks"))
        assert ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"][:end]
        with torch.no_grad():
            losses += F.cross_entropy(model(ids[None, :-1]).logits[0], ids[1:], reduction="none")[counts[1:] > 0]
    return {"loss": torch.stack(losses).mean().item(), "tokens": len(losses)}


def report(capfd, *words):
    capfd.readouterr()
    assert command(*words, "--json", *EXACT) == 0
    return json.loads(capfd.readouterr().out)


@pytest.fixture(scope="module")
def tuned(folder, job):
    """Pretrained with no template, then taught one answer, and exported."""
    finish(folder / "base", **job | {"data": folder / "text.jsonl", "data__chat_template": None})
    chats = [[messages[0], *said("assistant", "the value")] for messages in CHATS[:120]]
    held_out = {"validation__enable": True, "validation__dataset_path": save_chats(folder / "held.jsonl", CHATS[-20:])}
    case = job | held_out | {"data": save_chats(folder / "one.jsonl", chats), "steps": 60, "lr": 0.01}
    case |= {"checkpoint__initial_load_path": folder / "base/checkpoint/step-3", "model__tokenizer_path": None}
    finish(folder / "tuned", **SAVING | case | {"checkpoint__interval": 60, "lr_scheduler__warmup_steps": 2})
    assert command("checkpoint", "export", folder / "tuned/checkpoint/step-60", folder / "export") == 0
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "export", dtype=torch.float32)
    return folder / "tuned/checkpoint/step-60", loaded, transformers.AutoTokenizer.from_pretrained(folder / "export")


@pytest.mark.slow
def test_transformers_can_chat_with_the_export_and_stops_at_the_end_of_the_turn(tuned):
    _, model, tokenizer = tuned
    assert tokenizer.chat_template == template(STYLE)
    prompt = tokenizer.apply_chat_template(CHATS[3][:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].size(1) :]
    assert tokenizer.decode(answer) == "<think>\n\n</think>\n\nthe value<|im_end|>"


@pytest.mark.slow
def test_generate_chats_as_transformers_does(folder, tuned, capfd):
    checkpoint, model, tokenizer = tuned
    messages = [*said("system", "a list"), CHATS[3][0]]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    length, ids = prompt["input_ids"].size(1), model.generate(**prompt, max_new_tokens=64, do_sample=False)[0]
    words = ["generate", "--chat", "--temperature=0", f"--prompt={messages[1]['content']}", "--checkpoint"]
    for source in (checkpoint, folder / "export"):
        (sample,) = report(capfd, *words, source, "--system=a list")["samples"]
        assert (sample["prompt_tokens"], sample["token_ids"], sample["stopped"]) == (
            length,
            ids[length:].tolist(),
            True,
        )
    assert command(*words, folder / "base/checkpoint/step-3") == 2
    assert "need a chat template" in capfd.readouterr().err
    assert report(capfd, *words, folder / "base/checkpoint/step-3", "--data.chat_template=chatml")["token_ids"]


@pytest.mark.slow
def test_eval_and_validation_give_the_loss_of_transformers(folder, tuned, capfd):
    checkpoint, model, tokenizer = tuned
    expected = their_score(model, tokenizer, CHATS[-20:], template(STYLE, tagged=True), LENGTH + 1)
    assert rows(folder / "tuned")[60]["val_loss"] == pytest.approx(expected["loss"], abs=1e-4)
    # The tokenizer that the flag names has no template, and the checkpoint's applies.
    for more in ([], ["--parallelism.context_parallel_degree=2", f"--model.tokenizer_path={folder / 'tokenizer'}"]):
        found = report(capfd, "eval", "--checkpoint", checkpoint, "--data", folder / "held.jsonl", *more)
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert command("eval", "--checkpoint", checkpoint, "--data", save_chats(folder / "none.jsonl", UNANSWERED)) == 2
    assert "nothing to score" in capfd.readouterr().err


@pytest.mark.slow
def test_held_out_conversations_leave_a_plain_run_as_it_is(folder, job, tmp_path):
    case = job | {"data": folder / "text.jsonl", "metrics__log_freq": 1}
    finish(tmp_path / "plain", **case | {"data__chat_template": None})
    held_out = {"validation__enable": True, "validation__freq": 1, "validation__dataset_path": folder / "chats.jsonl"}
    finish(tmp_path / "scored", **case | held_out)
    assert curve(tmp_path / "scored") == curve(tmp_path / "plain") and rows(tmp_path / "scored")[2]["val_loss"] > 1


@pytest.mark.slow
@pytest.mark.network
def test_smollm2_instruct_has_the_loss_of_transformers(tmp_path, capfd, monkeypatch):
    from huggingface_hub import constants, snapshot_download

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"])
    # In float32, their own rounding can exceed the tolerance.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    chats = [
        said("user", "What is 12 + 30?", "assistant", "12 + 30 is 42.", "user", "And twice that?", "assistant", "84."),
        said("system", "Answer in French.", "user", "Say hello.", "assistant", "Bonjour, ça va ?"),
        said("user", "Print 1 in Python.", "assistant", "```python\n    print(1)\n```\n"),
        said("user", "Name a colour.", "assistant", "\nBlue."),
    ]
    tagged = template("chatml", tagged=True).replace(
        "Be of use.", tokenizer.apply_chat_template(chats[0], tokenize=False).split("\n")[1].removesuffix("<|im_end|>")
    )
    expected = their_score(model, tokenizer, chats, tagged, 129)
    words = ["eval", "--checkpoint", folder, "--data", save_chats(tmp_path / "a.jsonl", chats), "--seq-len=128"]
    for layout in ([], ["--parallelism.context_parallel_degree=2"]):
        found = report(capfd, *words, *layout)
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    prompt = tokenizer.apply_chat_template(chats[3][:1], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].size(1) :]
    words = ["generate", "--chat", "--checkpoint", folder, "--prompt=Name a colour.", "--temperature=0"]
    assert report(capfd, *words, "--max-new-tokens=12")["token_ids"] == answer.tolist()
