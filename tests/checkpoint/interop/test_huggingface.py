import itertools
import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.checkpoint.foreign_models import SCALED, SIZELESS, command, edit_json, make_model, refusal
from tests.helpers import TINY, curve, flags
from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.interop.hf_config import INDEX, WEIGHTS, read_sizes
from torchtitan.checkpoint.interop.hf_files import StoredTensor
from torchtitan.checkpoint.interop.huggingface import open_huggingface
from torchtitan.checkpoint.tensors import TensorShard, read_whole
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.run import train

STEPS, BATCH, LENGTH, LR = 6, 4, 48, 3e-3


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    make_model(folder := tmp_path_factory.mktemp("plain"))
    return folder


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "model")


def their_curve(model, windows):
    optimizer = torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.95), weight_decay=0.1)
    rows = []
    for batch in windows.view(STEPS, BATCH, -1):
        loss = F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), TINY["training.max_norm"])
        optimizer.step()
        optimizer.zero_grad()
        rows.append([loss.item(), norm.item()])
    assert min(norm for _, norm in rows) > TINY["training.max_norm"]
    return rows


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("ranks", "layout", "model"),
    [
        (1, {}, {"rope_parameters": SCALED, "shard": "20KB"}),
        (8, {"tp": 2, "cp": 2, "pp": 2}, {"tie_word_embeddings": True}),
    ],
    ids=["one rank", "tied, tp 2 x cp 2 x pp 2"],
)
def test_training_follows_a_plain_transformers_loop(tmp_path, ranks, layout, model):
    theirs, windows = make_model(tmp_path / "model", **model), torch.randint(101, [STEPS * BATCH * (LENGTH + 1)])
    np.save(tmp_path / "tokens.npy", windows.numpy())
    words = flags(
        SIZELESS,
        **layout,
        dataset=None,
        data=tmp_path / "tokens.npy",
        data__shuffle=False,
        batch=BATCH,
        seq_len=LENGTH,
        lr=LR,
        lr_scheduler__warmup_steps=0,
        lr_scheduler__min_lr_factor=1,
        checkpoint__initial_load_path=tmp_path / "model",
        dump=tmp_path / "run",
    )
    run_ranks(ranks, "cpu", train, load_config(words))
    torch.testing.assert_close(
        curve(tmp_path / "run", "loss", "grad_norm"), their_curve(theirs, windows), atol=1e-4, rtol=0
    )


@given(st.data())
def test_any_box_is_that_part_of_the_whole_and_little_more_is_read(plain, data):
    _, source = open_huggingface(plain)
    name = data.draw(st.sampled_from([name for name in source.shapes if "attention.w" in name]))
    box = tuple(range(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in source.shapes[name])
    part, asked, read_box = (
        TensorShard(source.shapes[name], box, torch.empty(*map(len, box))),
        [],
        StoredTensor.read,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredTensor, "read", lambda tensor, box: asked.append(box) or read_box(tensor, box))
        source.read({name: part})
    assert torch.equal(part.values, read_whole(source, name)[tuple(slice(axis.start, axis.stop) for axis in box)])
    assert all(columns == box[1] and len(rows) < len(box[0]) + 2 * 10 for rows, columns in asked)


def test_both_spellings_of_the_configuration_and_its_defaults_read_alike(folder):
    path = folder / "config.json"
    edit_json(path, rope_parameters=SCALED)
    expected = read_sizes(path)
    assert (expected["rope_scaling"], expected["rope_factor"], expected["rope_theta"]) == ("llama3", 32, 50)
    scaling = {name: value for name, value in SCALED.items() if name not in ("rope_theta", "rope_type")}
    for spelling in ("rope_type", "type"):
        edit_json(path, rope_parameters=None, rope_theta=50, rope_scaling={spelling: "llama3", **scaling})
        assert read_sizes(path) == expected
    absent = ("rope_theta", "rope_scaling", "head_dim", "num_key_value_heads", "rms_norm_eps", "tie_word_embeddings")
    edit_json(path, **dict.fromkeys(absent))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    sizes = read_sizes(path)
    assert [sizes[name] for name in ("rope_theta", "head_dim", "n_kv_heads", "norm_eps")] == [10_000, 4, 6, 1e-6]


def test_a_tied_embedding_is_found_under_either_name_but_must_be_one_matrix(folder, tmp_path, capsys):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert "lm_head.weight differs" in refusal(capsys, "checkpoint", "import", folder, tmp_path / "step-0")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    tensors = load_file(folder / WEIGHTS)
    head = tensors["lm_head.weight"].clone()
    del tensors["model.embed_tokens.weight"]
    for more in ({}, {"model.embed_tokens.weight": head}, {"model.layers.0.self_attn.rotary_emb.inv_freq": head}):
        save_file(tensors | more, folder / "new")
        (folder / "new").replace(folder / WEIGHTS)
        _, source = open_huggingface(folder)
        assert "output.weight" not in source.shapes and torch.equal(read_whole(source, "tok_embeddings.weight"), head)


def configured(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def with_tensors(change):
    def edit(folder):
        save_file(change(load_file(folder / WEIGHTS)), folder / "new")
        (folder / "new").replace(folder / WEIGHTS)

    return edit


def indexed(entry):
    """The weights really are where the index says, so only the guard can refuse them."""

    def edit(folder):
        outside = (folder / WEIGHTS).rename(folder.parent / "outside.safetensors")
        (folder / "link.safetensors").symlink_to(outside)
        (folder / INDEX).write_text(json.dumps({"weight_map": {"lm_head.weight": entry.format(outside)}}))

    return edit


def with_tokenizer(folder):
    make_model(folder.parent / "other", tokenizer=True)
    shutil.copy(folder.parent / "other" / "tokenizer.json", folder)


FAULTS = {
    "gpt2": configured(model_type="gpt2"),
    "LlamaForSequenceClassification": configured(architectures=["LlamaForSequenceClassification"]),
    "code of its own": configured(auto_map={"AutoModelForCausalLM": "modeling.Mine"}),
    "self_attn.k_proj.bias": configured(attention_bias=True),
    "hidden_act = 'gelu'": configured(hidden_act="gelu"),
    "RoPE type 'longrope'": configured(rope_parameters={"rope_type": "longrope", "factor": 4}),
    "RoPE type 'dynamic'": configured(rope_parameters=None, rope_scaling={"type": "dynamic", "factor": 4}),
    "lacks factor": configured(rope_parameters={"rope_type": "llama3"}),
    "hidden_size = 'wide'": configured(hidden_size="wide"),
    "num_hidden_layers = 1000000000": configured(num_hidden_layers=10**9),
    "9 missing (model.layers.2.": configured(num_hidden_layers=3),
    "9 extra (model.layers.1.": configured(num_hidden_layers=1),
    "gate_proj.weight is [40, 24], not [48, 24]": configured(intermediate_size=48),
    "1 extra (model.norm.bias)": with_tensors(lambda tensors: tensors | {"model.norm.bias": torch.zeros(24)}),
    "has dtype I8": with_tensors(lambda tensors: {name: tensor.char() for name, tensor in tensors.items()}),
    "model.safetensors is cut short": lambda f: (f / WEIGHTS).write_bytes((f / WEIGHTS).read_bytes()[:-1]),
    "pytorch_model.bin": lambda folder: (folder / WEIGHTS).rename(folder / "pytorch_model.bin"),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("[" * 100_000),
    "'../outside.safetensors', which leads out": indexed("../outside.safetensors"),
    "'link.safetensors', which leads out": indexed("link.safetensors"),
    "leads out of its folder": indexed("{}"),
    "gone.safetensors is missing": indexed("gone.safetensors"),
    "more than the 101 rows": with_tokenizer,
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_model_is_named_and_nothing_is_written(folder, tmp_path, capsys, message):
    FAULTS[message](folder)
    assert message in refusal(capsys, "checkpoint", "import", folder, tmp_path / "out" / "step-0")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model__dim": 48}, "model.dim is 48, not 24"),
        ({"tied": True}, "model.tie_embeddings is true, not false"),
        ({"model__n_kv_heads": 6}, "model.n_kv_heads is 6, not 2"),
    ],
)
def test_a_file_that_contradicts_the_model_is_refused(plain, tmp_path, capsys, change, message):
    words = flags(SIZELESS, **change, checkpoint__initial_load_path=plain, dump=tmp_path)
    assert message in refusal(capsys, "train", *words)
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_early_checks_know_the_sizes(tmp_path, capsys):
    """The default flavor's 16 heads would refuse the first, and pass the second."""
    make_model(tmp_path, num_key_value_heads=3, intermediate_size=48)
    words = ["config", "check", *flags(SIZELESS, checkpoint__initial_load_path=tmp_path)]
    assert command(*words, "--parallelism.tensor_parallel_degree=3") == 0
    assert "3 key-value heads" in refusal(capsys, *words, "--parallelism.tensor_parallel_degree=2")


def test_an_import_serves_as_a_jobs_own_step_0(plain, tmp_path):
    assert command("checkpoint", "import", plain, tmp_path / "a" / "checkpoint" / "step-0") == 0
    for steps in (2, 3):  # the second resumes
        assert command("train", *flags(SIZELESS, checkpoint__enable=True, steps=steps, lr=0, dump=tmp_path / "a")) == 0
    direct = flags(SIZELESS, checkpoint__initial_load_path=plain, steps=3, lr=0, dump=tmp_path / "b")
    assert command("train", *direct, "--checkpoint.initial_load_in_hf") == 0
    assert curve(tmp_path / "a") == curve(tmp_path / "b")


def test_a_hub_id_loads_from_the_hubs_cache(tmp_path, monkeypatch, capsys):
    from huggingface_hub import constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "hub" / "models--someone--small", "a" * 40
    make_model(repository / "blobs", shard="20KB")
    for name in ("refs", f"snapshots/{commit}"):
        (repository / name).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for blob in (repository / "blobs").iterdir():
        (repository / "snapshots" / commit / blob.name).symlink_to(blob)
    assert command("checkpoint", "import", "someone/small", "step-0") == 0
    assert "Fetching the repository someone/small from the Hugging Face hub" in capsys.readouterr().out
    error = refusal(capsys, "checkpoint", "import", "someone/other", "x")
    assert "someone/other is not a folder, and cannot be fetched" in error
    assert f"{tmp_path / 'someone/other'} does not exist" in error
    (repository / "blobs" / "config.json").write_text('{"model_type": "bert"}')
    error = refusal(capsys, "checkpoint", "import", "someone/small", "x")
    assert "someone/small on the Hugging Face hub" in error and f"{tmp_path / 'someone/small'} does not exist" in error
    for name, expected in itertools.chain(
        dict.fromkeys(["a/b", "a/b@v1.0", "hf://hub/b"], True).items(),
        dict.fromkeys(["hub/b", "./a/b", "../b", "/a/b", "a/b/c", "a", "s3://a/b"], False).items(),
    ):
        assert hub.is_hub_id(name) == expected, name
