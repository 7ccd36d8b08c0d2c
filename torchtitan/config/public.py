"""Prints and stores a configuration, always without the secrets of its URLs."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import tomli_w

from torchtitan.config.keys import KEYS, derived_lengths, flatten, is_set, replace, value_of
from torchtitan.config.schema import Config
from torchtitan.redaction import is_whole_url, public, public_values, remember_secrets

STRIPPED = "job.stored_without_secrets"
_OF_LLAMA = ("model.name", "model.norm_", "model.rope_", "model.tie_embeddings")


def public_config(config: Config) -> Config:
    """Returns the configuration with no user, password or query in any URL.

    Compare a job with a stored one in this form. Without its query, a URL may name other data. So the result lists the
    data's URLs that have lost something, and a job refuses to read those.
    """
    settings = flatten(config)
    remember_secrets(settings)
    clean, listed = public_settings(settings), config.job.stored_without_secrets
    paths = [config.training.dataset_path, config.validation.dataset_path]
    paths += [source.path for source in config.data.sources] + [source.path for source in config.validation.sources]
    clean[STRIPPED] = sorted({public(path) for path in paths if path and (public(path) != path or path in listed)})
    changes = {name: value for name, value in clean.items() if value != settings[name]}
    return replace(config, changes) if changes else config


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Removes the secrets from values by dotted key. A URL in a chat template's text is trained on, so it stays."""
    template = settings.get("data.chat_template")
    kept = {"data.chat_template": template} if isinstance(template, str) and not is_whole_url(template) else {}
    return public_values(settings) | kept


def distinct_names(labels: Iterable[str]) -> list[str]:
    """Makes the sources' labels distinct: one that an earlier source has too is followed by its own index."""
    names: dict[str, None] = {}
    for index, label in enumerate(labels):
        names[f"{label}#{index}" if label in names else label] = None
    return list(names)


def with_public_source_names(config: Config) -> Config:
    """Renames the sources in the phases' weights, where a whole or earlier signed URL may stand for a public name."""
    if all(public(name) == name for phase in config.phases for name in phase.weights or ()):
        return config
    labels = [source.name or source.dataset or source.path or "" for source in config.data.sources]
    labels = labels or [config.training.dataset or config.training.dataset_path or ""]
    short = [*map(public, labels)]
    names = dict(zip(distinct_names(labels), distinct_names(short), strict=True))

    def renamed(name: str) -> str:
        return names.get(name) or (public(name) if short.count(public(name)) == 1 else name)

    phases = [phase.model_dump(exclude_unset=True) for phase in config.phases]
    for phase in phases:
        if weights := phase.get("weights"):
            phase["weights"] = {renamed(name): weight for name, weight in weights.items()}
    return replace(config, {"phases": phases})


def to_toml(config: Config) -> str:
    """Returns the configuration as TOML, with no secret of any URL."""
    config = public_config(config)
    exclude = {"job": {"config_file"}, "model": {name.removeprefix("model.") for name in _left_open(config)}}
    exclude["model"] |= {
        name for name in ("moe", "mtp") if not getattr(config.model, name).model_dump(exclude_none=True)
    }
    for section, _, leaf in (name.partition(".") for name in _given_in_tokens(config)):
        exclude[section] = {leaf}
    return tomli_w.dumps(config.model_dump(exclude_none=True, exclude=exclude))


def _given_in_tokens(config: Config) -> list[str]:
    """Names the budgets in steps that follow from other keys. If both were written, they could disagree."""
    return derived_lengths(lambda name: value_of(config, name))


def _left_open(config: Config) -> list[str]:
    """Names the unset keys whose defaults are Llama's. If written, they would override a checkpoint or a family."""
    if config.model.name.lower() in ("llama2", "llama3") and not config.checkpoint.initial_load_path:
        return []
    return [name for name in KEYS if name.startswith(_OF_LLAMA) and not is_set(config, name)]


def to_annotated_toml(config: Config, origins: Mapping[str, str]) -> str:
    """Returns the configuration as TOML, with a comment after each value that says where it came from."""
    config = public_config(config)
    hidden = [
        "job.config_file",
        *_left_open(config),
        *(name for name in _given_in_tokens(config) if name not in origins),
    ]
    sections = [name.rpartition(".")[0] for name in KEYS]
    shown_keys = sorted(flatten(config).items(), key=lambda item: sections.index(item[0].rpartition(".")[0]))
    values = {name: value for name, value in shown_keys if value is not None and name not in hidden}
    lines = []
    for section, names in itertools.groupby(values, key=lambda name: name.rpartition(".")[0]):
        lines += ["", f"[{section}]"] if section else []
        for name in names:
            origin = "".join(letter if letter.isprintable() else "?" for letter in origins.get(name, "default"))
            lines.append(f"{name.rpartition('.')[2] + ' = ' + _inline(values[name]):<47} # {origin}")
    return "\n".join(lines)


def _inline(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return f"{{ {', '.join(_entry(key, item) for key, item in value.items() if item is not None)} }}"
    return tomli_w.dumps({"value": value}).removeprefix("value = ").rstrip("\n")


def _entry(key: str, value: object) -> str:
    """Writes one entry of an inline table, with its key quoted if it needs that."""
    return tomli_w.dumps({key: 0}).removesuffix("0\n") + _inline(value)
