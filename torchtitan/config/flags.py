"""Reads `--section.key value` flags."""

from collections import deque
from collections.abc import Sequence

from torchtitan.config.settings import NAMES, Setting, make_setting, may_be_plugin_key, type_of, unknown_key
from torchtitan.errors import InputError, shown

ORIGIN = "command line"


def parse_flags(words: Sequence[str]) -> dict[str, Setting]:
    """Returns the settings by main key. A later flag wins, so that a user can override what a script passes."""
    queue = deque(words)
    settings: dict[str, Setting] = {}
    while queue:
        word = queue.popleft()
        if not word.startswith("--"):
            hint = f"Write --job.config_file {word}" if word.endswith(".toml") else "Flags are --section.key value"
            raise InputError(f"{ORIGIN}: unexpected argument {shown(word)}. {hint}.")
        name, equals, value = word[2:].partition("=")
        name = name.replace("-", "_")
        section, _, leaf = name.rpartition(".")
        positive = f"{section}.{leaf.removeprefix('no_')}"
        if name not in NAMES and not may_be_plugin_key(positive):
            if equals or positive not in NAMES or type_of(positive) is not bool:
                raise unknown_key(name, ORIGIN)
            name, value = positive, "false"
        elif not equals:
            if queue and not queue[0].startswith("--"):
                value = queue.popleft()
            elif name not in NAMES or type_of(name) is bool:
                value = "true"
            else:
                raise InputError(f"{ORIGIN}: {word} needs a value.")
        setting = make_setting(name, value, ORIGIN)
        earlier = settings.setdefault(setting.key, setting)
        if setting.value is not None or earlier.written_as == name:  # one name's None says nothing of the other
            settings[setting.key] = setting
    return settings
