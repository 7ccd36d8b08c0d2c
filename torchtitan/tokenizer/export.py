"""A tokenizer from the files that a checkpoint stores, and as those that `transformers` reads."""

import base64
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from torchtitan.tokenizer.loading import (
    HF,
    HF_CONFIG,
    SPLIT_PATTERN,
    TIKTOKEN,
    Tiktoken,
    Tokenizer,
    load_tokenizer,
    special_tokens,
)

# Any other class would rebuild parts of the tokenizer in its own way, and encode differently.
_AS_IT_IS = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}


def tokenizer_from(files: Mapping[str, str]) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, Path(name).name).write_bytes(text.encode())
        return load_tokenizer(folder)


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    end_of_turn = [tokenizer.special_ids["<|eot_id|>"]] if isinstance(tokenizer, Tiktoken) else []
    return [token for token in (tokenizer.eos_id, *end_of_turn) if token is not None]


def for_transformers(tokenizer: Tokenizer) -> dict[str, str]:
    files = dict(tokenizer.files)
    if TIKTOKEN in files:
        bos, eos, *_ = special_tokens()
        settings = {"bos_token": bos, "eos_token": eos, "model_input_names": ["input_ids", "attention_mask"]}
        return {HF: _converted(files[TIKTOKEN]), HF_CONFIG: json.dumps(_AS_IT_IS | settings, indent=2)}
    return files | {HF_CONFIG: json.dumps(json.loads(files.get(HF_CONFIG, "{}")) | _AS_IT_IS, indent=2)}


def _converted(text: str) -> str:
    """tiktoken joins the two neighbours that make the token of the lowest rank, so every such pair is a merge."""
    import tokenizers
    from tokenizers import decoders, models, pre_tokenizers, processors

    letters = _byte_letters()
    lines = (line.split() for line in text.splitlines())
    ranks = {"".join(letters[byte] for byte in base64.b64decode(token)): int(rank) for token, rank in lines}
    merges = [
        (token[:split], token[split:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for split in range(1, len(token))
        if token[:split] in ranks and token[split:] in ranks
    ]
    # As in tiktoken, a piece that is itself a token is not merged again from its bytes.
    tokenizer = tokenizers.Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(SPLIT_PATTERN), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens())
    bos = special_tokens()[0]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, len(ranks))]
    )
    return tokenizer.to_str()


def _byte_letters() -> list[str]:
    """The alphabet of byte-level BPE: a visible Latin-1 byte is its own letter, and the rest count on from 256."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != ord(" ") else next(spare)) for byte in range(256)]
