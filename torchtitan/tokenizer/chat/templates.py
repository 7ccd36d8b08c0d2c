"""Where a chat template comes from: a tokenizer's files, or `data.chat_template`."""

import json
import os
from collections.abc import Mapping
from typing import Any

from torchtitan.errors import InputError, shown
from torchtitan.storage.locations import user_path
from torchtitan.storage.text import read_small_text
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.settings import (
    CHAT_TEMPLATE,
    HF_CONFIG,
    MAX_FILE_BYTES,
    NAMED_TEMPLATES,
    document_in,
    files_beside,
)

KEY, DEFAULT = "data.chat_template", "default"
MAX_TEMPLATE_CHARACTERS = 2**18

CHATML = """\
{%- if tools %}
    {{- '<|im_start|>tools\\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '' if loop.last else '\\n' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- if documents %}
    {{- '<|im_start|>documents\\n' }}
    {%- for document in documents %}{{ document | tojson }}{{ '' if loop.last else '\\n' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}
    {%- endif %}
    {{- '' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {%- set function = call.function or call %}
        {{- '\\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>{"name": ' + function.name | tojson + ', "arguments": ' }}
        {{- function.arguments if function.arguments is string else (function.arguments or {}) | tojson }}
        {{- '}</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


def templates_in(files: Mapping[str, str]) -> dict[str, str]:
    """Returns the templates by name. As in `transformers`, files of their own replace those of the configuration."""
    own = document_in(files, NAMED_TEMPLATES) | ({DEFAULT: files[CHAT_TEMPLATE]} if CHAT_TEMPLATE in files else {})
    found: Any = own or document_in(files, HF_CONFIG).get("chat_template") or {}
    if isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {str(each.get("name")): each.get("template") for each in found}
    found = found if isinstance(found, dict) else {DEFAULT: found}
    return {name: text for name, text in found.items() if isinstance(text, str)}


def template_files(templates: Mapping[str, str]) -> dict[str, str]:
    """Returns the files in which `templates_in` finds them again."""
    others = {name: text for name, text in templates.items() if name != DEFAULT}
    files = {CHAT_TEMPLATE: templates[DEFAULT]} if DEFAULT in templates else {}
    return files | ({NAMED_TEMPLATES: json.dumps(others)} if others else {})


def with_template(tokenizer: Tokenizer, chosen: str | None) -> Tokenizer:
    """Puts `data.chat_template` among the tokenizer's files, so that checkpoints and exports carry it."""
    return tokenizer if chosen is None else tokenizer.with_templates(template_files(_read(chosen)))


def _read(chosen: str) -> dict[str, str]:
    if chosen.lower() == "chatml":
        return {DEFAULT: CHATML}
    if "{{" in chosen or "{%" in chosen:
        return {DEFAULT: chosen}
    if not os.path.exists(path := user_path(chosen)):
        raise InputError(
            f"{KEY} = {shown(chosen)} does not exist. Give a file of Jinja, a tokenizer's folder, the template's own "
            'text, or "chatml".'
        )
    if path.is_dir():
        files = files_beside(path / HF_CONFIG)
    else:
        files = {
            HF_CONFIG if path.suffix.lower() == ".json" else CHAT_TEMPLATE: read_small_text(path, KEY, MAX_FILE_BYTES)
        }
    try:
        found = templates_in(files)
    except ValueError as error:
        raise InputError(f"{KEY} = {shown(chosen)}: {str(error).rstrip('.')}.") from None
    if not found:
        raise InputError(f"{KEY} = {shown(chosen)} holds no chat template. Name one that does.")
    return found
