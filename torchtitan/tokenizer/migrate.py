"""Rewrites the files of a tokenizer that the first release read otherwise, so that its model keeps its ids.

That release left out the tokens that only the configuration lists, let `tokenizer_config.json` overrule
`special_tokens_map.json`, and applied BPE dropout. Wherever that makes a difference, the file `VERSION_FILE` says how
the others are meant. A checkpoint without it is of the first release, or is read alike by both.
"""

import json
from collections.abc import Mapping

from torchtitan.errors import InputError
from torchtitan.tokenizer.base import digest
from torchtitan.tokenizer.hugging_face import IDENTIFYING_FILES, HuggingFace, names_of_ends
from torchtitan.tokenizer.settings import (
    HF_ADDED,
    HF_CONFIG,
    HF_SPECIAL,
    TOKEN_LISTS,
    Settings,
    content_of,
    document_in,
    settings_of,
)

VERSION_FILE, VERSION = "tokenizer_reader.json", 2


def open_hugging_face(files: Mapping[str, str], where: object, default_version: int) -> HuggingFace:
    """Opens files of any version. The tokenizer's own `files` are of today's, and give the same ids and fingerprint.

    `default_version` is that of files with no `VERSION_FILE`, which is 1 in a checkpoint. Files that were rewritten
    before, or that both versions read alike, are left as they are. Otherwise those of version 1 are rewritten, and
    those of today's gain a `VERSION_FILE`.
    """
    tokenizer = HuggingFace(files, where)
    recorded = _recorded(files, where)
    if "fingerprint" in recorded:  # they were rewritten before
        tokenizer.fingerprint = recorded["fingerprint"]
        return tokenizer
    first_settings = document_in(files, HF_SPECIAL) | document_in(files, HF_CONFIG)
    has_same_ends = names_of_ends(first_settings) == names_of_ends(settings_of(files))
    if has_same_ends and not (tokenizer.has_configured_tokens or tokenizer.had_dropout):
        return tokenizer  # the usual case, in which one reading of a large file is enough

    first = _as_first_read(files, first_settings, where)
    has_same_ids = not tokenizer.had_dropout and _ends_and_added_tokens(first) == _ends_and_added_tokens(tokenizer)
    if has_same_ids and first.vocab_size == tokenizer.vocab_size:
        return tokenizer
    if recorded.get("version", default_version) == 1:
        # Positions in streams and token folders hold the fingerprint of the files as they were.
        first.fingerprint = tokenizer.fingerprint
        first.files = {**first.files, VERSION_FILE: json.dumps({"version": VERSION, "fingerprint": first.fingerprint})}
        return first
    tokenizer.files = {**files, VERSION_FILE: json.dumps({"version": VERSION})}
    if not has_same_ids:  # a cache of the first release's tokens must not be used again
        names = (*IDENTIFYING_FILES, HF_ADDED, VERSION_FILE)
        tokenizer.fingerprint = digest({name: tokenizer.files[name] for name in names if name in tokenizer.files})
    return tokenizer


def was_rewritten(files: Mapping[str, str]) -> bool:
    return "fingerprint" in document_in(files, VERSION_FILE)


def _recorded(files: Mapping[str, str], where: object) -> Settings:
    try:
        recorded = document_in(files, VERSION_FILE)
        if recorded.get("version", VERSION) not in (1, VERSION):
            raise ValueError(f"its {VERSION_FILE} is from a newer version of torchtitan")
    except ValueError as error:
        raise InputError(f"model.tokenizer_path: cannot read {where} or its configuration: {error}") from None
    return recorded


def _as_first_read(files: Mapping[str, str], settings: Settings, where: object) -> HuggingFace:
    """Returns the tokenizer with a configuration that adds no token to its `tokenizer.json` but BOS and EOS."""
    others = {name: text for name, text in files.items() if name not in (HF_SPECIAL, HF_ADDED)}

    def with_config(config: Settings) -> dict[str, str]:
        return others | {HF_CONFIG: json.dumps(config, indent=2)}

    roles = {key: value for key, value in settings.items() if key.endswith("_token") and isinstance(value, str | dict)}
    left_out = {"added_tokens_decoder", *TOKEN_LISTS, *(roles.keys() - {"bos_token", "eos_token"})}
    config = {key: value for key, value in settings.items() if key not in left_out}
    known = HuggingFace(with_config(config), where).vocabulary()
    config |= {role: token for role, token in roles.items() if content_of(token) in known}
    return HuggingFace(with_config(config), where)


def _ends_and_added_tokens(tokenizer: HuggingFace) -> object:
    """Returns what can make two readings of one `tokenizer.json` give a document different ids."""
    return tokenizer.bos_id, tokenizer.eos_id, tokenizer.plain_added_tokens()
