"""The tokens of a plain prompt that a model is to continue."""

from torchtitan.errors import InputError
from torchtitan.tokenizer.base import Tokenizer


def encode_prompt(prompt: str, tokenizer: Tokenizer) -> list[int]:
    """An empty prompt starts a document, as the model saw one start in training."""
    ids, start = tokenizer.encode(prompt), tokenizer.eos_id if tokenizer.bos_id is None else tokenizer.bos_id
    if ids and not tokenizer.adds_bos:
        return ids
    if start is None:
        raise InputError("The prompt is empty, and the tokenizer has no BOS or EOS to start from. Give some text.")
    return [start, *ids]
