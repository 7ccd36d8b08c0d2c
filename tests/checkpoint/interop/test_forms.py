"""Tensors that a folder joins, cuts, renames or quantises to MXFP4, and text models inside multimodal ones."""

import json
import math
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
from tests.helpers import flags
from tests.models.in_transformers import (
    MODELS,
    SIZES,
    SPARSE_MODELS,
    assert_same_logits,
    copy_of,
    make,
    ours,
    randomize,
    reload,
)
from torchtitan.checkpoint.interop.hf_files import StoredTensor
from torchtitan.checkpoint.interop.huggingface import SafetensorsSource, open_huggingface
from torchtitan.checkpoint.tensors import TensorShard, read_whole
from torchtitan.errors import InputError

UP = "model.layers.0.mlp.experts.gate_up_proj"


def quantize(source, folder):
    """Gives the experts random codes and scales, and `source` the values that transformers makes of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain, small, chance = tensors_in(source), {}, torch.Generator().manual_seed(0)
    for name, tensor in plain.items():
        if not name.endswith(("gate_up_proj", "down_proj")):
            small[name] = tensor
            continue
        grid = tensor.size(0), tensor.size(2), tensor.size(1) // 32
        small[f"{name}_blocks"] = blocks = torch.randint(256, (*grid, 16), generator=chance, dtype=torch.uint8)
        small[f"{name}_scales"] = scales = torch.randint(119, 124, grid, generator=chance, dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    replace_tensors(source, plain)
    replace_tensors(shutil.copytree(source, folder), small)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": []})


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    home, two = tmp_path_factory.mktemp("forms"), {"num_hidden_layers": 2}
    make(home / "gpt_oss", "gpt_oss", **SPARSE_MODELS["gpt_oss"] | two, hidden_size=64, intermediate_size=96)
    quantize(home / "gpt_oss", home / "mxfp4")
    make(home / "qwen3_next", "qwen3_next", **SPARSE_MODELS["qwen3_next"] | two, full_attention_interval=2)
    olmo = make(home / "olmo_hybrid", "olmo_hybrid", **MODELS["olmo_hybrid"] | two)
    olmo.save_pretrained(home / "olmo_in_memory", save_original_format=False)
    return home


@pytest.fixture(scope="module")
def sources(forms):
    return {folder.name: open_huggingface(folder)[1] for folder in sorted(forms.iterdir())}


@pytest.mark.parametrize(("form", "plain"), [("mxfp4", "gpt_oss"), ("olmo_in_memory", "olmo_hybrid")])
def test_each_form_holds_the_same_tensors(forms, sources, form, plain):
    assert tensors_in(forms / form).keys() != tensors_in(forms / plain).keys()
    assert sources[form].shapes == sources[plain].shapes
    for name in sources[plain].shapes:
        assert torch.equal(read_whole(sources[form], name).float(), read_whole(sources[plain], name)), name


@given(st.data())
def test_any_box_is_that_part_of_the_whole(sources, data):
    source = sources[data.draw(st.sampled_from(list(sources)))]
    name = data.draw(st.sampled_from([name for name in source.shapes if ".experts." in name or ".attention." in name]))
    box = tuple(range(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in source.shapes[name])
    part = TensorShard(source.shapes[name], box, torch.empty(*map(len, box)))
    source.read({name: part})
    assert torch.equal(part.values, read_whole(source, name).float()[tuple(slice(a.start, a.stop) for a in box)])


@pytest.mark.parametrize(
    ("form", "name", "theirs"),
    [
        ("qwen3_next", "layers.0.attention.wz.weight", "model.layers.0.linear_attn.in_proj_qkvz.weight"),
        ("qwen3_next", "layers.1.attention.wq.weight", "model.layers.1.self_attn.q_proj.weight"),
        ("gpt_oss", "layers.0.moe.experts.w3", UP),
        ("mxfp4", "layers.0.moe.experts.w3", f"{UP}_blocks"),
    ],
)
@pytest.mark.parametrize("dim", [0, -1])
def test_half_of_ours_takes_at_most_half_of_theirs(forms, sources, monkeypatch, form, name, theirs, dim):
    shape, read, read_box = sources[form].shapes[name], [], StoredTensor.read
    box = list(map(range, shape))
    box[dim] = range(shape[dim] // 2, shape[dim])
    monkeypatch.setattr(StoredTensor, "read", lambda tensor, box: read.append((tensor, box)) or read_box(tensor, box))
    sources[form].read({name: TensorShard(shape, tuple(box), torch.empty(*map(len, box)))})
    sizes = [math.prod(map(len, asked)) for tensor, asked in read if tensor.name == theirs]
    assert 0 < sum(sizes) <= tensors_in(forms / form)[theirs].numel() / 2


def test_mxfp4_trains_and_exports_in_bfloat16_one_expert_at_a_time(forms, tmp_path, monkeypatch):
    job = flags(SIZELESS, steps=1, dump=tmp_path / "run", checkpoint__initial_load_path=forms / "mxfp4")
    assert command("train", *job, "--checkpoint.initial_load_in_hf_quantized") == 0
    boxes, read = [], SafetensorsSource.read
    monkeypatch.setattr(
        SafetensorsSource, "read", lambda self, parts: boxes.extend(p.box for p in parts.values()) or read(self, parts)
    )
    assert command("checkpoint", "export", forms / "mxfp4", tmp_path / "out") == 0
    assert {len(box[0]) for box in boxes if len(box) == 3} == {1}
    assert tensors_in(tmp_path / "out")[UP].dtype == torch.bfloat16
    assert_same_logits(ours(forms / "mxfp4"), reload(tmp_path / "out"))


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda tensors: tensors.pop(f"{UP}_scales"), r"needs a .*gate_up_proj_scales of \[8, 192, 2\] in U8"),
        (lambda tensors: tensors.pop(f"{UP}_blocks"), "gate_up_proj_scales has dtype U8"),
        (lambda tensors: tensors.update({f"{UP}_blocks": tensors[f"{UP}_blocks"].flatten(2)}), "but MXFP4 blocks are"),
        (lambda tensors: tensors.update({UP: torch.ones(1)}), "is also there as"),
    ],
)
def test_mxfp4_tensors_that_do_not_fit_together_are_refused(forms, tmp_path, change, phrase):
    change(tensors := tensors_in(forms / "mxfp4"))
    replace_tensors(shutil.copytree(forms / "mxfp4", tmp_path / "model"), tensors)
    with pytest.raises(InputError, match=phrase):
        open_huggingface(tmp_path / "model")


def test_an_olmo_hybrid_exports_each_convolution_at_its_own_width(forms, tmp_path):
    assert command("checkpoint", "export", forms / "olmo_hybrid", tmp_path) == 0
    widths = [len(tensors_in(tmp_path)[f"model.layers.0.linear_attn.{name}_conv1d.weight"]) for name in "qkv"]
    assert widths == [2 * 60, 2 * 60, 4 * 21]
    assert_same_bits(reload(tmp_path).state_dict(), reload(forms / "olmo_hybrid").state_dict())


def test_an_index_may_be_as_long_as_that_of_500_quantised_experts_in_60_layers(forms, tmp_path):
    folder = shutil.copytree(forms / "qwen3_next", tmp_path / "model")
    places = dict.fromkeys(tensors_in(folder), "part.safetensors")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}) + " " * 25_000_000)
    assert_same_logits(ours(folder), reload(forms / "qwen3_next"))


_QWEN_VISION = {"depth": 1, "num_heads": 1, "out_hidden_size": 24}
VISION = {
    "gemma3": {"num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28, "patch_size": 14},
    "qwen3_5": _QWEN_VISION,
    "qwen3_5_moe": _QWEN_VISION,
}


def make_multimodal(folder, kind, **options):
    text = SIZES | (MODELS | SPARSE_MODELS)[f"{kind}_text"] | {"final_logit_softcapping": None}
    vision = VISION[kind] | {"hidden_size": 8, "intermediate_size": 8}
    tied = text.pop("tie_word_embeddings", kind == "gemma3")  # which the outer class decides
    settings = transformers.AutoConfig.for_model(
        kind, text_config=copy_of(text), vision_config=vision, tie_word_embeddings=tied, eos_token_id=[4, 9]
    )
    torch.manual_seed(3)
    model = randomize(transformers.AutoModelForImageTextToText.from_config(settings), kind)
    model.save_pretrained(folder, **options)
    return model


@pytest.mark.parametrize(
    ("kind", "original", "left_out"),
    [
        ("gemma3", True, "tensors of vision_tower"),
        ("qwen3_5", True, "tensors of visual"),
        pytest.param("gemma3", False, "2 tensors of multi_modal_projector", marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", False, "tensors of visual", marks=pytest.mark.slow),
    ],
)
def test_the_text_model_of_a_multimodal_folder_is_imported_alone(tmp_path, capsys, kind, original, left_out):
    theirs = make_multimodal(tmp_path / "model", kind, save_original_format=original)
    assert_same_logits(model := ours(tmp_path / "model"), theirs)
    capsys.readouterr()
    assert command("checkpoint", "import", tmp_path / "model", tmp_path / "step-0") == 0
    assert left_out in "".join(capsys.readouterr())
    assert command("checkpoint", "export", tmp_path / "step-0", tmp_path / "out") == 0
    assert_same_logits(model, reload(tmp_path / "out"))
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (config["model_type"], config["eos_token_id"]) == (f"{kind}_text", [4, 9]) and "vision_config" not in config


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"text_config": 3}, "text_config = 3 should be"),
        ({"text_config": {"model_type": "llama"}}, "text_config has model_type = 'llama'"),
        ({"text_config": SIZES | {"final_logit_softcapping": 30.0}}, "final_logit_softcapping = 30.0"),
        ({"architectures": ["Gemma3ForSequenceClassification"]}, "Gemma3ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method = 'awq'"),
    ],
    ids=str,
)
def test_a_multimodal_file_that_we_cannot_read_is_refused_by_name(tmp_path, capsys, fields, phrase):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": SIZES} | fields))
    assert phrase in refusal(capsys, "checkpoint", "export", tmp_path, tmp_path.with_name("never"))
