"""Writes checkpoints as Meta and PyTorch's torchtitan do."""

import json
import shutil

import torch
import torch.distributed.checkpoint as dcp

from torchtitan.checkpoint.interop.foreign import tensor_shapes
from torchtitan.models.resolve import shape_from
from torchtitan.tokenizer.loading import DEFAULT_PATH, load_tokenizer

PARAMS = {"dim": 32, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 16, "ffn_dim_multiplier": 1.3}
VOCAB = load_tokenizer().vocab_size


def write_meta(folder, ranks, llama2=False):
    """As Meta's model-parallel layers shard the weights. Returns them whole."""
    sizes = {**PARAMS, "head_dim": 8, "ffn_hidden_dim": 112, "vocab_size": VOCAB, "tie_embeddings": False}
    whole = {name: torch.randn(shape).bfloat16() for name, shape in tensor_shapes(shape_from(sizes)).items()}
    folder.mkdir()
    for rank in range(ranks):
        file = {"rope.freqs": torch.ones(4)} if llama2 else {}
        for name, tensor in whole.items():
            module = name.split(".")[-2]
            parts = min(ranks, 2) if module in ("wk", "wv") else 1 if "norm" in module else ranks
            dim = module in ("wo", "w2") or (llama2 and module == "tok_embeddings")
            file[name] = tensor.chunk(parts, int(dim))[rank * parts // ranks].clone()
        torch.save(file, folder / f"consolidated.{rank:02}.pth")
    extra = {"vocab_size": -1} if llama2 else {"vocab_size": VOCAB, "rope_theta": 5e5, "use_scaled_rope": True}
    (folder / "params.json").write_text(json.dumps(PARAMS | extra))
    shutil.copy(DEFAULT_PATH, folder / "tokenizer.model")
    return whole


def write_upstream(tensors, dialect, folder):
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith("optimizer.")}
    moments = {name: tensor for name, tensor in tensors.items() if name not in weights}
    rope = {"freqs_cis": torch.ones(8, 2, dtype=torch.complex64)}
    states = {
        "old": {"model": weights | rope, **moments, "train_state": {"step": torch.tensor(2)}},
        "new": {**weights, **moments, "train_state": {"step": 2, "ntokens_seen": 432}, "dataloader": {"world_size": 2}},
        "bare": weights,
    }
    dcp.save(states[dialect], checkpoint_id=folder)
    return folder
