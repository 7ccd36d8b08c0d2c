"""Opens the token folders that earlier releases wrote. No file is changed.

Version   What it lacks
1         The files of origins, and a digest of the vocabulary.
1, 2      A count of the answers' tokens in skipped records.
1 to 3    The rule for special tokens, which was `FIRST_RULE`, and a count of the text that the tokenizer lost.
1 to 4    The settings of fill-in-the-middle. Nothing was rearranged.
"""

from typing import Any

import numpy as np

from torchtitan.data.documents.reader import TextChunk
from torchtitan.data.tokens.encoding import encode
from torchtitan.data.tokens.token_file import TokenFile
from torchtitan.log import logger
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.rule import FIRST_RULE

_COMPARED_TOKENS = 2**15


def migrate_manifest(saved: Any) -> Any:
    """Adds the fields that an earlier version implies. The manifest's defaults stand for all else that it lacks."""
    return saved | {"has_origins": False} if isinstance(saved, dict) and saved.get("format_version") == 1 else saved


def encodes_alike(folder: TokenFile, tokenizer: Tokenizer) -> bool:
    """Tries the tokenizer on a folder of version 1, whose fingerprint differs even for another configuration."""
    stop, tokenizer = min(folder.tokens.length, _COMPARED_TOKENS), tokenizer.with_rule(FIRST_RULE)
    tokens = folder.tokens.read(0, stop)
    if tokens.max() >= tokenizer.vocab_size:
        return False
    for number, document in enumerate(documents := np.split(tokens, folder.starts(0, stop)[1:]), 1):
        ids = document.tolist()
        text = tokenizer.decode([token for token in ids if token not in (tokenizer.bos_id, tokenizer.eos_id)])
        again = encode([TextChunk(text)], tokenizer).tokens.tolist()
        if number == len(documents) and stop < folder.tokens.length:  # it may be cut inside a word
            ids, again = ids[: len(ids) // 2], again[: len(ids) // 2]
        if ids != again:
            return False
    logger.info(f"{folder.tokens.path.parent} is of version 1, and this run's tokenizer reproduces its first tokens.")
    return True
