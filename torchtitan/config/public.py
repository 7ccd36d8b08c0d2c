"""The form of a configuration that may be printed and stored."""

from collections.abc import Iterable, Mapping
from typing import Any

from torchtitan.config.keys import flatten, replace
from torchtitan.config.schema import Config
from torchtitan.redaction import is_whole_url, public, public_values, remember_secrets

STRIPPED = "job.stored_without_secrets"


def public_config(config: Config) -> Config:
    """The configuration with no user, password or query in any URL. Compare a job with a stored one in this form.

    Without its query, a URL may name other data. So the result lists the data's URLs that have lost something, and a
    job refuses to read those.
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
    """Values by dotted key, with no secret. A URL in the text of a chat template is trained on, so it stays."""
    template = settings.get("data.chat_template")
    kept = {"data.chat_template": template} if isinstance(template, str) and not is_whole_url(template) else {}
    return public_values(settings) | kept


def distinct_names(labels: Iterable[str]) -> list[str]:
    """A label that an earlier source has too is followed by its own index."""
    names: dict[str, None] = {}
    for index, label in enumerate(labels):
        names[f"{label}#{index}" if label in names else label] = None
    return list(names)


def with_public_source_names(config: Config) -> Config:
    """A phase may call a source by its whole URL, and with an earlier signature. The job knows it by a public name."""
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
