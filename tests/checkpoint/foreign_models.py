"""Small models that `transformers` makes, as the outside judge."""

import json
import logging
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.helpers import TINY
from torchtitan.commands.main import run
from torchtitan.tokenizer.export import for_transformers
from torchtitan.tokenizer.loading import load_tokenizer

transformers = pytest.importorskip("transformers")

SIZELESS = {name: value for name, value in TINY.items() if not name.startswith("model.")}
# A short original length, so that some channels stretch, some partly and some not at all.
SCALED = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 32.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
TEXT = "Naïve café, 你好 👩‍👩‍👧 🎉!\n\n\tdef f(x):  # don't\r\n        return x**2 + 12345  \n"


def make_model(folder, dtype=torch.float32, tokenizer=False, shard="1GB", **changes):
    """Grouped queries, heads that are not dim / n_heads wide, and attention so sharp that a wrong pairing shows."""
    torch.manual_seed(3)
    sizes = {
        "hidden_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 10,
        "intermediate_size": 40,
        "vocab_size": load_tokenizer().vocab_size + 3 if tokenizer else 101,
        "max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes))
    for name, weight in model.named_parameters():
        sharp = "q_proj" in name or "k_proj" in name
        torch.nn.init.normal_(weight, mean=weight.ndim == 1, std=0.4 if sharp else 0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    for name, text in for_transformers(load_tokenizer()).items() if tokenizer else ():
        (folder / name).write_text(text)
    return model.eval()


def edit_json(path, **changes):
    """None removes a key."""
    document = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in document.items() if value is not None}))


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def replace_tensors(folder, tensors):
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype
        assert torch.equal(found[name].view(torch.uint8), tensor.view(torch.uint8)), name


def command(*words):
    """In this process, which saves an import of torch."""
    try:
        return run([str(word) for word in words])
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def refusal(capsys, *words):
    capsys.readouterr()
    assert command(*words) == 2
    return capsys.readouterr().err


def load_quietly(folder):
    """The model and the tokenizer. Any warning fails the test."""
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    transformers.logging.add_handler(handler)
    transformers.logging.warning_once.cache_clear()
    classes = transformers.AutoModelForCausalLM, transformers.AutoTokenizer, transformers.LlamaForCausalLM
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            model, info = classes[0].from_pretrained(folder, output_loading_info=True)
            tokenizer = classes[1].from_pretrained(folder)
    finally:
        transformers.logging.remove_handler(handler)
    assert [record.getMessage() for record in records] == [] and not any(info.values())
    return model, tokenizer
