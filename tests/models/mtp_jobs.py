"""Settings and data for the tests of multi-token prediction."""

import numpy as np

from tests.chats import conversations, save_chats, save_tokenizer
from tests.data.corpora import BOS, on_text

MTP = {"model__mtp__depth": 2, "model__mtp__loss_weight": 0.7, "layers": 2}
VALIDATED = {"validation__enable": True, "validation__dataset": "synthetic", "validation__steps": 1}


def packed(folder, lengths):
    """Returns the keys of a job on masked documents, whose lengths are drawn from those."""
    chance, path = np.random.default_rng(0), folder / f"tokens-{max(lengths)}.npy"
    documents = [[BOS, *chance.integers(0, 50, length - 1)] for length in chance.choice(lengths, 2000)]
    np.save(path, np.concatenate(documents))
    return {"dataset": None, "data": path, "model__vocab_size": 2003, "data__document_masking": True}


def chats(folder):
    """Returns the keys of a job on conversations, whose rows have masked prompts and end in padding."""
    path = save_chats(folder / "chats.jsonl", conversations(300, words=(1, 2), turns=(1, 1)))
    keys = {"model__tokenizer_path": save_tokenizer(folder / "tokenizer"), "data__chat_template": "chatml"}
    return on_text(data=path, seq_len=144, data__max_lost_fraction=1, **keys)
