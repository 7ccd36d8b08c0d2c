"""What decides a text's tokens besides the vocabulary. Checkpoints and token folders record it."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from torchtitan.errors import InputError

RULE_FILE, _VERSION = "tokenizer_rule.json", 1


class TextRule(NamedTuple):
    # The special tokens that get their id where a text spells them. None: all but those that give a sample structure.
    special_tokens: tuple[str, ...] | None = None
    single_separator: bool = True  # whether one token divides two documents where BOS is EOS, and not two


# The rule of checkpoints and token folders that record none.
FIRST_RULE = TextRule((), single_separator=False)


def rule_in(files: Mapping[str, str]) -> TextRule:
    """Returns the rule that a tokenizer's files record."""
    if RULE_FILE not in files:
        return FIRST_RULE
    document = json.loads(files[RULE_FILE])
    if document["format_version"] != _VERSION:
        raise InputError(f"The checkpoint's {RULE_FILE} is not of format version {_VERSION}. Upgrade torchtitan.")
    names = document["special_tokens"]
    return TextRule(None if names is None else tuple(names), document["single_separator"])


def without_rule(files: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, text in files.items() if name != RULE_FILE}


def recording(files: Mapping[str, str], rule: TextRule) -> dict[str, str]:
    """Returns those files, with that rule in place of theirs."""
    if rule == FIRST_RULE:
        return without_rule(files)
    return {**files, RULE_FILE: json.dumps({"format_version": _VERSION, **rule._asdict()})}
