"""The published tensors of multi-token prediction, against the module that `transformers` drafts tokens with."""

import json
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.checkpoint.foreign_models import (
    SIZELESS,
    assert_same_bits,
    command,
    edit_json,
    refusal,
    replace_tensors,
    tensors_in,
    transformers,
)
from tests.helpers import flags, rows
from tests.models.in_transformers import SPARSE_MODELS, TOKENS, make, reload
from torchtitan.checkpoint.interop.hf_config import read_sizes

_QWEN = {"model__head_dim": 8, "model__linear_attention_layers": "0"}
JOBS = {
    "deepseek_v3": {"model__n_kv_heads": None, "model__qk_rope_head_dim": 2, "model__moe__score": "sigmoid"},
    "qwen3_5": _QWEN,
    "qwen3_next": _QWEN,
    "glm4_moe": {},
}


def train_and_export(folder, name, depth=1, **options):
    """The steps are large, so that no two norms stay alike."""
    job = {"model__name": name, **JOBS.get(name, {}), "model__mtp__depth": depth, "layers": 2, "steps": 2, "lr": 0.1}
    assert command("train", *flags(**job, **options, checkpoint__enable=True, dump=folder / "run")) == 0
    assert command("checkpoint", "export", folder / "run", folder / "model") == 0
    return folder / "model"


def their_mtp_loss(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).eval()
    model._keys_to_ignore_on_load_unexpected = [r"^mtp.*", r"model\.layers\.2.*"]  # it knows only published depths
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    drafter = transformers.modeling_layers.MtpModel.from_pretrained(model)
    with torch.no_grad():
        hidden = model.model(TOKENS[:, :-2]).last_hidden_state
        positions = torch.arange(hidden.size(1)).expand(1, -1)
        positions = positions.expand(3, 1, -1) if model.config.model_type.startswith("qwen3_5") else positions
        logits = model.lm_head(drafter.forward_layer(0, hidden, positions, None, input_ids=TOKENS[:, 1:-1]))
    return F.cross_entropy(logits.flatten(0, 1), TOKENS[:, 2:].flatten()).item()


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("name", JOBS)
def test_an_export_has_the_depth_that_transformers_computes_and_an_import_keeps_it(tmp_path, name):
    folder = train_and_export(tmp_path, name)
    np.save(tmp_path / "tokens.npy", TOKENS.flatten().numpy())
    job = {
        "dataset": None,
        "data": tmp_path / "tokens.npy",
        "data__shuffle": False,
        "seq_len": 39,
        "batch": 2,
        "local": 2,
    }
    assert (
        command("train", *flags(SIZELESS, **job, steps=1, checkpoint__initial_load_path=folder, dump=tmp_path / "on"))
        == 0
    )
    assert rows(tmp_path / "on")[1]["mtp_loss"] == pytest.approx(their_mtp_loss(folder), abs=2e-5)

    assert command("checkpoint", "import", folder, tmp_path / "step-0") == 0
    assert command("checkpoint", "export", tmp_path / "step-0", tmp_path / "out") == 0
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(folder))


@pytest.mark.slow
def test_deepseek_keeps_every_depth_with_its_copies_of_the_shared_matrices(tmp_path):
    folder = train_and_export(tmp_path, "deepseek_v3", depth=2)
    tensors = tensors_in(folder)
    assert json.loads((folder / "config.json").read_text())["num_nextn_predict_layers"] == 2
    assert torch.equal(tensors["model.layers.3.shared_head.head.weight"], tensors["lm_head.weight"])
    assert torch.equal(tensors["model.layers.2.embed_tokens.weight"], tensors["model.embed_tokens.weight"])
    replace_tensors(
        folder, {name: each for name, each in tensors.items() if not name.endswith("shared_head.head.weight")}
    )
    assert command("checkpoint", "export", folder, tmp_path / "out") == 0
    assert_same_bits(tensors_in(tmp_path / "out"), tensors)


@pytest.mark.slow
def test_a_multimodal_qwen_keeps_a_depth_whose_experts_are_single_beside_stacked_ones(tmp_path):
    folder = train_and_export(tmp_path, "qwen3_5", model__moe__n_experts=4)
    tensors, text = tensors_in(folder), json.loads((folder / "config.json").read_text())
    depth = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    assert "mtp.layers.0.mlp.experts.3.up_proj.weight" in depth
    trunk = {
        re.sub(r"^model\.", "model.language_model.", name): each for name, each in reload(folder).state_dict().items()
    }
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in trunk
    replace_tensors(folder, trunk | depth | {"model.visual.pos_embed.weight": torch.ones(2)})
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5_moe", "text_config": text}))
    assert command("checkpoint", "export", folder, tmp_path / "out") == 0
    assert_same_bits(tensors_in(tmp_path / "out"), tensors)


@pytest.mark.parametrize(("name", "kept"), [("llama3", 0), pytest.param("qwen3_5", 1, marks=pytest.mark.slow)])
def test_an_export_says_which_depths_its_class_has_no_place_for(tmp_path, capsys, name, kept):
    folder = train_and_export(tmp_path, name, depth=2)
    assert f"has a place for {kept} of this model's 2 depths" in "".join(capsys.readouterr())
    assert read_sizes(folder / "config.json")["mtp_depth"] == kept and reload(folder)


def test_a_depth_counts_only_if_its_tensors_are_there(tmp_path, capsys):
    make(folder := tmp_path / "model", "deepseek_v3", **SPARSE_MODELS["deepseek_v3"], num_hidden_layers=2)
    words = "checkpoint", "export", folder, tmp_path / "out"
    assert command(*words) == 0
    assert "num_nextn_predict_layers = 1, but the folder has the tensors of 0" in "".join(capsys.readouterr())
    assert json.loads((tmp_path / "out" / "config.json").read_text())["num_nextn_predict_layers"] == 0

    replace_tensors(folder, tensors_in(folder) | {"model.layers.2.enorm.weight": torch.ones(24)})
    assert "missing (model.layers.2.hnorm.weight" in refusal(capsys, *words)
    edit_json(folder / "config.json", num_nextn_predict_layers=0, num_mtp_layers=None)
    assert "1 extra (model.layers.2.enorm.weight)" in refusal(capsys, *words)
