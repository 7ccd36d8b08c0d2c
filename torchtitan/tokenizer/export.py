"""A tokenizer as the files from which `transformers` encodes as we do."""

import json

from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.byte_level import byte_level_tokenizer, merges_of, start_with
from torchtitan.tokenizer.hugging_face import HuggingFace
from torchtitan.tokenizer.settings import (
    CHAT_TEMPLATE,
    HF,
    HF_CONFIG,
    HF_FILES,
    NAMED_TEMPLATES,
    Settings,
    document_in,
)
from torchtitan.tokenizer.tiktoken_file import Tiktoken

# Any other class would rebuild parts of the tokenizer in its own way, and encode differently.
_CLASS = {"tokenizer_class": "PreTrainedTokenizerFast"}
_UNLESS_GIVEN = {"clean_up_tokenization_spaces": False}
_ENDS_OF_TURN = ("<|eom_id|>", "<|eot_id|>")


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """A tiktoken file is Llama 3's, and comes with no configuration that would name its ends of turn."""
    turns = [tokenizer.special_ids.get(name) for name in _ENDS_OF_TURN] if isinstance(tokenizer, Tiktoken) else []
    return [token for token in (tokenizer.eos_id, *turns) if token is not None]


def new_config(bos: str | None, eos: str) -> str:
    """Returns the `tokenizer_config.json` of a tokenizer that has none."""
    settings = {"bos_token": bos, "eos_token": eos, "model_input_names": ["input_ids", "attention_mask"]}
    return _text(_CLASS | _UNLESS_GIVEN | settings)


def for_transformers(tokenizer: Tokenizer) -> dict[str, str]:
    if isinstance(tokenizer, Tiktoken):
        files = _converted(tokenizer) | {name: text for name, text in tokenizer.files.items() if name == CHAT_TEMPLATE}
        return _with_templates(files, document_in(files, HF_CONFIG), tokenizer)
    assert isinstance(tokenizer, HuggingFace)
    files = {name: text for name, text in tokenizer.files.items() if name in HF_FILES}
    config = _UNLESS_GIVEN | document_in(files, HF_CONFIG) | _CLASS
    config.pop("auto_map", None)  # it names code, which is not exported
    names = {index: name for name, index in tokenizer.vocabulary().items()}
    for role, token in (("bos_token", tokenizer.bos_id), ("eos_token", tokenizer.eos_id)):
        if token is not None and not config.get(role):
            config[role] = names[token]
    if tokenizer.had_dropout or tokenizer.adds_bos != tokenizer.file_adds_bos:
        files[HF] = _as_we_encode(tokenizer, names)
    return _with_templates(files, config, tokenizer)


def _with_templates(files: dict[str, str], config: Settings, tokenizer: Tokenizer) -> dict[str, str]:
    if templates := document_in(tokenizer.files, NAMED_TEMPLATES):
        templates |= {"default": files.pop(CHAT_TEMPLATE)} if CHAT_TEMPLATE in files else {}
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    elif CHAT_TEMPLATE in files and "chat_template" in config:  # other programs read only the configuration
        config["chat_template"] = files[CHAT_TEMPLATE]
    return files | {HF_CONFIG: _text(config)}


def _as_we_encode(tokenizer: HuggingFace, names: dict[int, str]) -> str:
    """Returns its `tokenizer.json` with no dropout, every added token, and the BOS that `add_bos_token` asks for."""
    import tokenizers

    document = json.loads(tokenizer.files[HF])
    document["added_tokens"] = [{"id": at, **token.__getstate__()} for at, token in tokenizer.added_tokens().items()]
    if tokenizer.had_dropout:
        document["model"]["dropout"] = None
    if tokenizer.bos_id is not None and tokenizer.adds_bos != tokenizer.file_adds_bos:
        framing = tokenizers.Tokenizer.from_str(json.dumps(document))
        start_with(framing, names[tokenizer.bos_id])
        document["post_processor"] = json.loads(framing.to_str())["post_processor"]
    return json.dumps(document, ensure_ascii=False)


def _converted(tokenizer: Tiktoken) -> dict[str, str]:
    from tokenizers import models

    ranks, (bos, eos, *_) = tokenizer.ranks(), tokenizer.special_ids
    # As in tiktoken, a piece that is itself a token is not merged again from its bytes.
    converted = byte_level_tokenizer(models.BPE(ranks, list(merges_of(ranks)), ignore_merges=True))
    converted.add_special_tokens(list(tokenizer.special_ids))
    start_with(converted, bos)
    return {HF: converted.to_str(), HF_CONFIG: new_config(bos, eos)}


def _text(document: Settings) -> str:
    return json.dumps(document, indent=2)
