"""How experts are stored elsewhere: one by one or fused, in float8, and in the checkpoints of PyTorch's torchtitan."""

import itertools
import math
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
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
)
from tests.helpers import flags
from tests.models.in_transformers import SPARSE_MODELS, make, reload
from torchtitan.checkpoint.interop import export, huggingface
from torchtitan.checkpoint.interop.hf_config import read_storage
from torchtitan.checkpoint.interop.hf_files import StoredTensor
from torchtitan.checkpoint.interop.hf_names import hf_tensors
from torchtitan.checkpoint.interop.huggingface import open_huggingface
from torchtitan.checkpoint.interop.upstream import open_upstream
from torchtitan.checkpoint.tensors import TensorShard, read_whole
from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError
from torchtitan.models.resolve import shape_from
from torchtitan.models.shape import key_of
from torchtitan.storage.folders import open_folder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BLOCK = (5, 7)  # which divides few of the sizes


def quantized(matrix):
    """The float8 values, the scales, and what they stand for. One block at a time, unlike the reader."""
    tops, lefts = (range(0, size, step) for size, step in zip(matrix.shape, BLOCK, strict=True))
    values, restored = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), torch.empty_like(matrix)
    scales = torch.empty(len(tops), len(lefts))
    for (i, top), (j, left) in itertools.product(enumerate(tops), enumerate(lefts)):
        block = slice(top, top + BLOCK[0]), slice(left, left + BLOCK[1])
        scales[i, j] = matrix[block].abs().max() / 448
        values[block] = matrix[block] / scales[i, j]
        restored[block] = values[block].float() * scales[i, j]
    return values, scales, restored


@pytest.fixture(scope="module")
def forms(tmp_path_factory):
    """One DeepSeek three times."""
    home = tmp_path_factory.mktemp("forms")
    make(home / "plain", "deepseek_v3", **SPARSE_MODELS["deepseek_v3"], num_hidden_layers=2, rope_interleave=False)
    plain, small = tensors_in(home / "plain"), {}
    for name, tensor in plain.items():
        small[name] = tensor
        if "_proj" in name and tensor.ndim == 2:
            small[name], small[f"{name}_scale_inv"], plain[name] = quantized(tensor)
    replace_tensors(home / "plain", plain)
    replace_tensors(shutil.copytree(home / "plain", home / "float8"), small)
    edit_json(home / "float8" / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": BLOCK})
    reload(home / "plain").save_pretrained(home / "fused", save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in tensors_in(home / "fused")
    return home


@pytest.fixture(scope="module")
def sources(forms):
    return {form: open_huggingface(forms / form)[1] for form in ("plain", "fused", "float8")}


@pytest.mark.parametrize("form", ["fused", "float8"])
def test_each_form_holds_the_same_tensors(sources, form):
    assert sources[form].shapes == sources["plain"].shapes
    for name in sources["plain"].shapes:
        assert torch.equal(read_whole(sources[form], name, torch.float32), read_whole(sources["plain"], name)), name


@given(st.data())
def test_any_box_is_that_part_of_the_whole_and_no_other_expert_is_read(sources, data):
    source = sources[data.draw(st.sampled_from(list(sources)))]
    name = data.draw(st.sampled_from([name for name in source.shapes if ".experts." in name or "n.w" in name]))
    box = tuple(range(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in source.shapes[name])
    part, read, read_box = TensorShard(source.shapes[name], box, torch.empty(*map(len, box))), [], StoredTensor.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(StoredTensor, "read", lambda tensor, box: read.append((tensor, box)) or read_box(tensor, box))
        source.read({name: part})
    whole = read_whole(sources["plain"], name)
    assert torch.equal(part.values, whole[tuple(slice(axis.start, axis.stop) for axis in box)])
    if len(box) == 3 and part.values.numel():
        sizes = [math.prod(map(len, asked)) for tensor, asked in read if not tensor.name.endswith("_scale_inv")]
        assert sizes == [len(box[1]) * len(box[2])] * len(box[0])


def test_a_fused_mixtral_exports_one_expert_at_a_time_over_several_files(tmp_path, monkeypatch):
    model = make(tmp_path / "plain", "mixtral", **SPARSE_MODELS["mixtral"], num_hidden_layers=1)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    boxes, read = [], huggingface.SafetensorsSource.read
    monkeypatch.setattr(export, "SHARD_BYTES", 20_000)
    monkeypatch.setattr(
        huggingface.SafetensorsSource,
        "read",
        lambda source, parts: boxes.extend(part.box for part in parts.values()) or read(source, parts),
    )
    assert command("checkpoint", "export", tmp_path / "fused", tmp_path / "out") == 0
    assert [len(box[0]) for box in boxes if len(box) == 3] == [1] * 24
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 3 and reload(tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "plain"))


def test_a_job_may_insist_on_float8_weights(forms, tmp_path, capsys):
    words = ["train", *flags(SIZELESS, steps=1, dump=tmp_path), "--checkpoint.initial_load_in_hf_quantized"]
    assert "has no float8 or MXFP4 weights" in refusal(
        capsys, *words, f"--checkpoint.initial_load_path={forms / 'plain'}"
    )
    assert command(*words, f"--checkpoint.initial_load_path={forms / 'float8'}") == 0


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"quantization_config": None}, "no quantization_config"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"blocks of \[128, 128\] need a .*_scale_inv of \[1, 1\]"),
    ],
)
def test_tensors_that_the_configuration_does_not_explain_are_refused(forms, tmp_path, fields, phrase):
    edit_json(shutil.copytree(forms / "float8", tmp_path / "model") / "config.json", **fields)
    with pytest.raises(InputError, match=phrase):
        open_huggingface(tmp_path / "model")


def as_upstream(folder):
    """Its names are ours, and its rows are in Hugging Face's order. Returns the job's `[model]` too."""
    (state, source), theirs = open_huggingface(folder), tensors_in(folder)
    architecture, tensors = read_storage(folder / "config.json").architecture, {}
    places = hf_tensors(shape_from(state.sizes).spec, architecture)
    for name, shape in source.shapes.items():
        matrices = [theirs[piece.name] for piece in places[name]]
        tensors[name] = torch.stack(matrices) if len(shape) == 3 else matrices[0]
        if name.endswith("router.gate.weight"):
            tensors.setdefault(name.replace("router.gate.weight", "expert_bias"), torch.zeros(shape[0]))
    tensors.setdefault("output.weight", tensors["tok_embeddings.weight"].clone())
    keys = {key_of(name): size for name, size in state.sizes.items() if size not in (None, [])}
    keys["name"] = keys.pop("family")
    del keys["vocab_size"]
    return tensors, [f"--model.{key}={','.join(map(str, v)) if type(v) is list else v}" for key, v in keys.items()]


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "qwen3"])
@pytest.mark.slow(except_first=2)
def test_torchtitans_checkpoints_convert_to_the_same_model(tmp_path, capsys, kind):
    fields = SPARSE_MODELS.get(kind, {"tie_word_embeddings": True}) | {"num_hidden_layers": 2}
    make(tmp_path / "model", kind, **fields)
    tensors, model = as_upstream(tmp_path / "model")
    dcp.save(tensors, checkpoint_id=(step := tmp_path / "step-5"))
    assert command("checkpoint", "export", step, tmp_path / "out", *model) == 0
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "model"))

    job = ["train", *flags(SIZELESS, steps=1, checkpoint__initial_load_path=step, dump=tmp_path / "run")]
    assert command(*job, *model) == 0
    name = kind.removesuffix("_moe")
    assert f'Set model.name to "{name}"' in refusal(capsys, *job)
    assert "of model.flavor = 'debugmodel'" in refusal(capsys, *job, f"--model.name={name}")


def test_torchtitans_moments_are_reordered_as_their_weights_are(tmp_path):
    make(tmp_path / "model", "qwen3", num_hidden_layers=1, head_dim=4)
    tensors, _ = as_upstream(tmp_path / "model")
    name = "layers.0.attention.k_norm.weight"
    dcp.save(tensors | {f"optimizer.state.{name}.exp_avg": torch.arange(4.0)}, checkpoint_id=tmp_path / "step-5")
    model = ModelConfig(name="qwen3", dim=24, n_layers=1, n_heads=4, n_kv_heads=2, head_dim=4, ffn_hidden_dim=40)
    state, source = open_upstream(open_folder(str(tmp_path / "step-5")), model)
    assert read_whole(source, f"optimizer.state.{name}.exp_avg").tolist() == [0, 2, 1, 3]
    assert not state.sizes["tie_embeddings"] and "output.weight" in source.shapes  # although the flavor is tied
