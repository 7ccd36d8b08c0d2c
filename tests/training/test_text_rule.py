"""The rule by which text becomes tokens, through a run's life."""

import json
import math
import shutil

import pytest

from tests.checkpoint.foreign_models import command
from tests.checkpoint.foreign_models import refusal as refused_command
from tests.data.corpora import on_text, save_jsonl
from tests.helpers import ROOT, flags, rows
from tests.jobs import SAVING, finish, refusal
from tests.tokenizer.kinds import byte_level, with_special, without_spaces
from torchtitan.checkpoint.open import open_any, resolve_model
from torchtitan.config.loading import load_config
from torchtitan.data.tokens.preparation import prepare
from torchtitan.runtime.world import single_process_world
from torchtitan.tokenizer.rule import FIRST_RULE

TEXTS = [f"the list<fim> of<gap> {number}</s> is returned" for number in range(60)]


def tokenizer_of(checkpoint, *more):
    """That of prompts, tasks and `eval`."""
    config = load_config(list(more))
    return resolve_model(config, open_any(str(checkpoint), config, single_process_world())).tokenizer


def test_a_checkpoint_records_the_rule_and_all_that_follows_keeps_it(tmp_path, capsys):
    ours = with_special(tmp_path / "ours", "<fim>", "<gap>", bos_token="</s>")
    job = on_text(data=save_jsonl(tmp_path / "a.jsonl", TEXTS), model__tokenizer_path=tmp_path / "ours", layers=1)
    job |= {"data__streaming": True, "steps": 4}
    finish(run := tmp_path / "run", **job | {"steps": 2}, data__special_tokens="<fim>")
    assert "data.special_tokens" in refusal(run, **job, data__special_tokens="<gap>")
    finish(run, **job)
    step = run / "checkpoint/step-4"
    for more in ([], [f"--model.tokenizer_path={tmp_path / 'ours'}"]):
        assert list(tokenizer_of(step, *more).spelled) == ["<fim>"]
    assert list(tokenizer_of(step, "--data.special_tokens=<gap>").spelled) == ["<gap>"]

    words = ["data", "show", "--step=3", "--sample=1", *flags(**SAVING | job, dump=run)]
    capsys.readouterr()
    assert command(*words, "--json") == 0
    (sample,) = json.loads(capsys.readouterr().out)["samples"]
    fim = ours.special_ids["<fim>"]
    assert "<gap>" in sample["text"] and set(sample["special_ids"]) == {ours.eos_id, fim}
    assert command(*words) == 0
    listed = capsys.readouterr().out.partition(sample["text"] + "\n")[2].splitlines()[0]
    assert listed.startswith("--- Special ids: ") and f"<fim> = {fim}" in listed and "<gap>" not in listed


def test_a_checkpoint_that_records_no_rule_keeps_the_first(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v2-recipe", tmp_path / "copy"))
    assert command("train", "--job.config_file=run/config.toml") == 0
    for step in ("step-2", "step-4"):
        for more in ([], ["--model.tokenizer_path=bytes.model"]):
            assert tokenizer_of(f"run/checkpoint/{step}", *more).rule == FIRST_RULE


@pytest.mark.parametrize("parent", ["named", pytest.param("packaged", marks=pytest.mark.slow)])
def test_a_fine_tune_and_eval_refuse_the_tokens_of_another_tokenizer(tmp_path, capsys, parent):
    text, path = save_jsonl(tmp_path / "a.jsonl", TEXTS), tmp_path / "ours" if parent == "named" else None
    with_special(tmp_path / "ours")
    prepare([str(text)], "text", with_special(tmp_path / "other", model=byte_level(300)), tmp_path / "tokens")
    finish(tmp_path / "run", **on_text(data=text, model__tokenizer_path=path, steps=1, layers=1))
    step, message = tmp_path / "run/checkpoint/step-1", "another tokenizer than this run's, which is its checkpoint's"
    tuning = on_text(data=tmp_path / "tokens", steps=1, layers=1, checkpoint__initial_load_path=step)
    assert message in refusal(tmp_path / "tuned", **tuning)
    assert message in refused_command(capsys, "eval", "--checkpoint", step, "--data", tmp_path / "tokens")


def test_bits_per_byte_count_the_bytes_that_the_tokenizer_loses(tmp_path):
    lossy = with_special(tmp_path / "lossy", model=without_spaces())
    figures = []
    for gap in ("", "   "):  # the same tokens, from four times the bytes
        text = save_jsonl(tmp_path / f"{len(gap)}.jsonl", [f"a{gap}b{gap}c{gap}d{gap}"] * 200)
        held_out = {"validation__enable": True, "validation__dataset_path": text}
        job = on_text(dataset="synthetic", model__tokenizer_path=tmp_path / "lossy", steps=1, layers=1, **held_out)
        finish(tmp_path / text.stem, **job, checkpoint__enable=False)
        figures.append(rows(tmp_path / text.stem)[1]["val_bits_per_byte"])
    assert figures[0] == pytest.approx(math.log2(lossy.vocab_size), rel=0.3)
    assert figures[1] == pytest.approx(figures[0] / 4)
