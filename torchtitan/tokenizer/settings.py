"""What the files beside a `tokenizer.json` say, read as `transformers` reads them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torchtitan.storage.text import read_small_text

MAX_FILE_BYTES = 2**27
HF, HF_CONFIG, HF_SPECIAL = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
HF_ADDED, CHAT_TEMPLATE = "added_tokens.json", "chat_template.jinja"
MODEL_CONFIG = "config.json"
HF_FILES = (HF, HF_CONFIG, HF_SPECIAL, HF_ADDED, CHAT_TEMPLATE)
# `transformers` keeps further templates in a folder. A checkpoint has no folders, so it has them in one file.
TEMPLATE_FOLDER, NAMED_TEMPLATES = "additional_chat_templates", "chat_templates.json"
_BESIDE = (HF_SPECIAL, HF_CONFIG, HF_ADDED, CHAT_TEMPLATE, NAMED_TEMPLATES)
ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

Settings = dict[str, Any]


def files_beside(path: Path, names: Sequence[str] = _BESIDE) -> dict[str, str]:
    def read(file: Path) -> str:
        return read_small_text(file, "the tokenizer's configuration", MAX_FILE_BYTES)

    files = {name: read(path.with_name(name)) for name in names if path.with_name(name).is_file()}
    if templates := sorted(path.with_name(TEMPLATE_FOLDER).glob("*.jinja")):
        files[NAMED_TEMPLATES] = json.dumps({file.stem: read(file) for file in templates})
    return files


def document_in(files: Mapping[str, str], name: str) -> Settings:
    try:
        document = json.loads(files.get(name, "{}"))
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"{name} should hold a JSON object")
    return document


def settings_of(files: Mapping[str, str]) -> Settings:
    """`special_tokens_map.json` wins, unless the configuration is new enough to list its added tokens."""
    config, special = document_in(files, HF_CONFIG), document_in(files, HF_SPECIAL)
    return special | config if "added_tokens_decoder" in config else config | special


def content_of(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def named_tokens(settings: Settings) -> Iterator[str]:
    """Yields the tokens that have a role, such as padding, in the order in which `transformers` adds new ones."""
    others = [value for key, value in settings.items() if key.endswith("_token") and key not in ROLES]
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    for token in (*map(settings.get, ROLES), *others, *(extra.values() if isinstance(extra, dict) else extra)):
        if token and isinstance(token, str | dict):
            yield content_of(token)


def tokens_by_role(files: Mapping[str, str]) -> dict[str, str]:
    """Returns the names that `bos_token`, `pad_token` and the like stand for."""
    settings = settings_of(files)
    settings |= extra if isinstance(extra := settings.get("extra_special_tokens"), dict) else {}
    return {
        role: content_of(token)
        for role, token in settings.items()
        if role.endswith("_token") and token and isinstance(token, str | dict)
    }


def listed_tokens(files: Mapping[str, str], settings: Settings) -> dict[int, Settings]:
    """Returns the added tokens by their ids, each as the arguments of `tokenizers.AddedToken`."""
    if "added_tokens_decoder" in settings:
        return {
            int(index): {key: token[key] for key in ("content", *_FLAGS) if key in token}
            for index, token in settings["added_tokens_decoder"].items()
        }
    special = set(named_tokens(settings))
    return {
        int(index): {"content": name, "special": name in special, "normalized": name not in special}
        for name, index in document_in(files, HF_ADDED).items()
    }
