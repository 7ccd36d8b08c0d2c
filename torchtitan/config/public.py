"""The form of a configuration that may be printed and stored."""

from collections.abc import Mapping
from typing import Any

from torchtitan.config.keys import flatten, replace
from torchtitan.config.schema import Config
from torchtitan.redaction import public, public_values, remember_secrets


def public_config(config: Config) -> Config:
    """The configuration with no user, password or query in any URL. Compare a job with a stored one in this form."""
    settings = flatten(config)
    remember_secrets(settings)
    changes = {name: value for name, value in public_settings(settings).items() if value != settings[name]}
    return replace(config, changes) if changes else config


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same for values by dotted key. A URL in the text of a chat template is trained on, so it stays."""
    return {
        name: public(value) if name == "data.chat_template" and isinstance(value, str) else public_values(value)
        for name, value in settings.items()
    }
