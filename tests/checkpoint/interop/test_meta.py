import json
import pathlib
import runpy

import pytest
import torch

from tests.checkpoint.foreign_models import command, edit_json, refusal
from tests.checkpoint.interop.writers import write_meta
from tests.helpers import ROOT
from torchtitan.checkpoint.format.dcp import DcpSource
from torchtitan.checkpoint.interop.meta import open_meta
from torchtitan.checkpoint.interop.meta_params import read_params
from torchtitan.checkpoint.tensors import TensorShard, read_whole
from torchtitan.config.loading import load_config
from torchtitan.recipe.resolve import check_recipe
from torchtitan.storage.folders import open_folder
from torchtitan.tokenizer.loading import load_tokenizer


@pytest.mark.parametrize(("ranks", "llama2"), [(1, False), (2, True), (4, False)])
def test_the_ranks_files_are_joined(tmp_path, ranks, llama2):
    whole = write_meta(tmp_path / "meta", ranks, llama2)
    assert command("checkpoint", "import", tmp_path / "meta", tmp_path / "step-0") == 0
    source = DcpSource(open_folder(str(tmp_path / "step-0")))
    torch.testing.assert_close({name: read_whole(source, name) for name in source.shapes}, whole, atol=0, rtol=0)
    sizes = json.loads((tmp_path / "step-0" / "state.json").read_text())["sizes"]
    assert (sizes["rope_theta"], sizes["rope_scaling"]) == ((1e4, "none") if llama2 else (5e5, "llama3"))
    assert load_tokenizer(tmp_path / "step-0").fingerprint == load_tokenizer().fingerprint

    for name in ("layers.1.attention.wo.weight", "layers.1.attention.wq.weight", "tok_embeddings.weight"):
        part = TensorShard(whole[name].shape, (range(5, 21), range(7, 30)), torch.empty(16, 23))
        open_meta(tmp_path / "meta")[1].read({name: part})
        assert torch.equal(part.values, whole[name][5:21, 7:30].float())


def test_a_rope_factor_counts_where_the_checkpoint_turns_scaling_on(tmp_path):
    for llama2 in (False, True):
        write_meta(folder := tmp_path / str(llama2), 1, llama2)
        config = load_config([f"--checkpoint.initial_load_path={folder}", "--model.rope_factor=32"])
        assert any("rope_factor: no effect" in note for note in check_recipe(config, 1).notes()) == llama2


@pytest.mark.parametrize(
    ("sizes", "own", "factor", "width"),
    [
        ((2048, 16, 32, 1.5, 256), {}, 32, 8192),  # Llama 3.2 1B
        ((3072, 28, 24, 1.0, 256), {}, 32, 8192),  # Llama 3.2 3B
        ((4096, 32, 32, 1.3, 1024), {}, 8, 14336),  # Llama 3.1 8B
        ((8192, 80, 64, 1.3, 4096), {}, 8, 28672),  # Llama 3.3 70B
        ((2048, 16, 32, 1.5, 256), {"rope_scale_factor": 16}, 16, 8192),
    ],
)
def test_each_release_has_its_own_rope_factor(tmp_path, sizes, own, factor, width):
    params = dict(zip(("dim", "n_layers", "n_heads", "ffn_dim_multiplier", "multiple_of"), sizes, strict=True))
    params |= {"n_kv_heads": 8, "vocab_size": 128256, "norm_eps": 1e-5, "rope_theta": 5e5, "use_scaled_rope": True}
    (tmp_path / "params.json").write_text(json.dumps(params | own))
    found = read_params(tmp_path / "params.json")
    assert (found["rope_scaling"], found["rope_factor"], found["ffn_hidden_dim"]) == ("llama3", factor, width)


def test_the_inherited_script_converts(tmp_path, monkeypatch):
    write_meta(tmp_path / "meta", 1)
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "meta"), str(tmp_path / "out"), "--max_seq_len", "8192"])
    assert runpy.run_path(str(ROOT / "scripts" / "convert_llama_to_dcp.py"))["main"]() == 0
    assert command("checkpoint", "verify", tmp_path / "out") == 0


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


FAULTS = {
    "consolidated.00.pth is missing": lambda f: (f / "consolidated.00.pth").unlink(),
    "of another shape": lambda f: (f / "consolidated.01.pth").unlink(),
    "consolidated.01.pth is cut short": lambda f: (f / "consolidated.01.pth").write_bytes(b"PK\x03\x04"),
    "runs no code": lambda f: torch.save({"norm.weight": Toucher(f / "ran")}, f / "consolidated.01.pth"),
    "9 missing": lambda f: edit_json(f / "params.json", n_layers=3),
    "use_qk_norm is not implemented": lambda f: edit_json(f / "params.json", use_qk_norm=True),
    "lacks dim": lambda f: edit_json(f / "params.json", dim=None),
    "multiple_of": lambda f: edit_json(f / "params.json", multiple_of=0),
    "SentencePiece": lambda f: (f / "tokenizer.model").write_bytes(b"\n\x0e\n\x05<unk>\x15\xff\xfe"),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_folder_is_named(tmp_path, capsys, message):
    write_meta(tmp_path / "meta", 2)
    FAULTS[message](tmp_path / "meta")
    assert message in refusal(capsys, "checkpoint", "import", tmp_path / "meta", tmp_path / "step-0")
    assert not (tmp_path / "step-0").exists() and not (tmp_path / "meta" / "ran").exists()
