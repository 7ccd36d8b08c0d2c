import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from tests.checkpoint.foreign_models import (
    SCALED,
    SIZELESS,
    TEXT,
    assert_same_bits,
    command,
    edit_json,
    load_quietly,
    make_model,
    refusal,
    tensors_in,
    transformers,
)
from tests.helpers import SHARED, flags, needs_shared, tiny
from torchtitan.checkpoint.interop import export
from torchtitan.launch.ranks import run_ranks
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import DEFAULT_PATH, load_tokenizer
from torchtitan.training.run import train

EXPORTABLE = {"model__dim": 48, "model__vocab_size": None, "layers": 2}


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16, "tie_word_embeddings": True}, {"rope_parameters": SCALED, "eos_token_id": [4, 9]}],
    ids=["tied bfloat16", "scaled float32"],
)
def test_import_then_export_returns_the_same_bits(tmp_path, monkeypatch, options):
    monkeypatch.setattr(export, "SHARD_BYTES", 200_000)
    make_model(tmp_path / "first", tokenizer=True, shard="30KB", **options)
    assert command("checkpoint", "import", tmp_path / "first", tmp_path / "step-0") == 0
    assert command("checkpoint", "export", tmp_path / "step-0", tmp_path / "again") == 0
    assert_same_bits(tensors_in(tmp_path / "again"), tensors_in(tmp_path / "first"))
    assert (tmp_path / "again" / "model.safetensors.index.json").exists() == ("dtype" not in options)

    (first, _), (again, tokenizer) = load_quietly(tmp_path / "first"), load_quietly(tmp_path / "again")
    tokens = torch.tensor([tokenizer.encode(TEXT)])
    assert torch.equal(again(tokens).logits, first(tokens).logits)
    assert (again.dtype, again.config.max_position_embeddings) == (first.dtype, 128)
    assert (again.lm_head.weight is again.model.embed_tokens.weight) == ("tie_word_embeddings" in options)
    assert set(options.get("eos_token_id", [])) < set(again.generation_config.eos_token_id)


def test_the_last_save_of_any_layout_is_also_a_hugging_face_folder(tmp_path):
    """Step 3 of a longer run with the same learning rates shows the loss that the saved weights should have."""
    windows = torch.randint(2000, (3, 12, 37))
    np.save(tmp_path / "tokens.npy", windows.flatten().numpy())
    job = {**EXPORTABLE, "tied": True, "dataset": None, "data": tmp_path / "tokens.npy", "data__shuffle": False}
    job |= {"lr_scheduler__total_steps": 3, "lr": 0.03, "checkpoint__enable": True, "dump": tmp_path}
    job |= {"model__tokenizer_path": DEFAULT_PATH}
    saving = {"checkpoint__last_save_in_hf": True, "checkpoint__async_mode": "async", "checkpoint__interval": 1}
    run_ranks(4, "cpu", train, tiny(**job, **saving, steps=2, tp=2, pp=2))
    first, last = tmp_path / "checkpoint" / "step-1", tmp_path / "checkpoint" / "step-2"
    assert not (first / "config.json").exists() and command("checkpoint", "verify", last) == 0
    assert command("train", *flags(**job, steps=3)) == 0
    expected = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["loss"]

    model, tokenizer = load_quietly(last)
    loss = F.cross_entropy(model(windows[2, :, :-1]).logits.flatten(0, 1), windows[2, :, 1:].flatten())
    assert loss.item() == pytest.approx(expected, abs=1e-5)
    assert tokenizer.encode(TEXT) == [load_tokenizer().bos_id, *load_tokenizer().encode(TEXT)]
    assert command("checkpoint", "export", last, tmp_path / "half", "--dtype=bfloat16") == 0
    assert_same_bits(tensors_in(tmp_path / "half"), {name: t.bfloat16() for name, t in tensors_in(last).items()})
    assert load_quietly(tmp_path / "half")[0].dtype == torch.bfloat16


def test_a_model_with_no_such_form_is_refused_before_it_trains(tmp_path, capsys):
    change, message = {"model__norm_type": "layernorm"}, "llama3 with model.norm_type = 'layernorm'"
    words = flags(**EXPORTABLE | change, checkpoint__enable=True, checkpoint__last_save_in_hf=True, dump=tmp_path)
    assert message in refusal(capsys, "train", *words)
    assert not list(tmp_path.glob("checkpoint/step-*"))


def test_a_flag_of_a_conversion_works_or_is_noted(tmp_path, capsys):
    make_model(source := tmp_path / "source")
    words = ["--checkpoint.export_dtype=bfloat16", "--training.mixed_precision_param=float32"]
    assert command("checkpoint", "export", source, tmp_path / "out", *words) == 0
    assert {tensor.dtype for tensor in tensors_in(tmp_path / "out").values()} == {torch.bfloat16}
    assert "note: training.mixed_precision_param: no effect on checkpoint export" in capsys.readouterr().err
    assert command("checkpoint", "import", source, tmp_path / "step-0", words[0]) == 0
    assert "note: checkpoint.export_dtype: no effect on checkpoint import" in capsys.readouterr().err


@pytest.mark.slow
def test_an_export_replaces_only_an_earlier_one(tmp_path, capsys, monkeypatch):
    source, target = tmp_path / "source", tmp_path / "target"
    make_model(source)
    target.mkdir()
    for dtype in ("float32", "float16"):
        assert command("checkpoint", "export", source, target, "--dtype", dtype) == 0
    before = {file: file.read_bytes() for folder in (source, target) for file in folder.iterdir()}

    with monkeypatch.context() as patch:
        patch.setattr(export, "read_whole", lambda *_: open("/dev/full", "wb", buffering=0).write(b"."))  # noqa: SIM115
        assert command("checkpoint", "export", source, target) == 1
    (target / "notes.txt").write_text("mine")
    assert "holds notes.txt" in refusal(capsys, "checkpoint", "export", source, target)
    assert "holds config.json" in refusal(capsys, "checkpoint", "export", target, source)
    assert "Not a directory" in refusal(capsys, "checkpoint", "export", source, target / "notes.txt")
    assert "is not empty" in refusal(capsys, "checkpoint", "import", source, target)
    assert before == {file: file.read_bytes() for file in before}
    assert sorted(tmp_path.iterdir()) == [source, target]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    ours, folder = load_tokenizer(), tmp_path_factory.mktemp("tokenizer")
    for name, text in for_transformers(ours).items():
        (folder / name).write_text(text)
    return ours, transformers.AutoTokenizer.from_pretrained(folder)


@given(st.text(st.characters(codec="utf-8")) | st.text(" \n\tetaoin'sS=-_01é"))
@example(TEXT * 3)
def test_a_converted_tokenizer_encodes_as_ours_does(tokenizers, text):
    ours, theirs = tokenizers
    assert theirs.encode(text) == [ours.bos_id, *ours.encode(text)]
    assert theirs.decode(ours.encode(text)) == text
    assert (len(theirs), theirs.eos_token_id) == (ours.vocab_size, ours.eos_id)


def test_a_tokenizer_json_is_exported_as_it_is_whatever_class_it_names(tmp_path):
    """`transformers` would give a GPT2Tokenizer that class's own way to split text."""
    source, last = tmp_path / "source", tmp_path / "checkpoint" / "step-1"
    make_model(source, tokenizer=True)
    edit_json(source / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    ours = load_tokenizer(source)
    assert transformers.AutoTokenizer.from_pretrained(source).encode(TEXT, add_special_tokens=False) != ours.encode(
        TEXT
    )
    job = [f"--checkpoint.initial_load_path={source}", "--checkpoint.enable", "--checkpoint.last_save_in_hf"]
    for steps in (1, 2):  # the second resumes, and would refuse a changed tokenizer
        assert command("train", *job, *flags(SIZELESS, steps=steps, dump=tmp_path)) == 0
    assert command("checkpoint", "export", last, tmp_path / "out") == 0
    for folder in (last, tmp_path / "out"):
        assert load_quietly(folder)[1].encode(TEXT) == [ours.bos_id, *ours.encode(TEXT)]


@needs_shared
@pytest.mark.parametrize(
    ("version", "tokenizer", "loss"), [("2024-12", "small_tiktoken.model", 4.499226), ("v0.2.2", "small_hf", 2.837443)]
)
def test_checkpoints_of_pytorchs_torchtitan_export(tmp_path, version, tokenizer, loss):
    source, path = SHARED / "checkpoints" / version, SHARED / "tokenizers" / tokenizer
    words = [source / "step-200", tmp_path / "out", "--model.n_heads=4", f"--model.tokenizer_path={path}"]
    assert command("checkpoint", "export", *words) == 0
    model, theirs = load_quietly(tmp_path / "out")
    windows = torch.from_numpy(np.load(source / "tokens.npy")).long().view(12, 97)
    assert model(windows, labels=windows).loss.item() == pytest.approx(loss, abs=1e-4)
    text = TEXT + (SHARED / "text" / "shakespeare.txt").read_text()[:50_000]
    assert theirs.encode(text, add_special_tokens=False) == load_tokenizer(path).encode(text)
