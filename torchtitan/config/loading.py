"""Loads a configuration. A flag overrides a rule, a rule its file, and a file those that it extends."""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from torchtitan.config.base_widths import kept_widths
from torchtitan.config.files import SettingsLayer, SweepTable, read_layers
from torchtitan.config.flags import parse_flags
from torchtitan.config.keys import KEYS, LENGTH_FORMS, RELATIVE_FORMS, TOKEN_FORMS, fewest_ranks, nest
from torchtitan.config.plugins import import_plugins
from torchtitan.config.public import with_public_source_names
from torchtitan.config.schema import Config
from torchtitan.config.settings import Setting, may_be_plugin_key, plugin_setting
from torchtitan.errors import InputError, shown
from torchtitan.storage.locations import is_url

DEFAULT_FILE = Path(__file__).with_name("debug_model.toml")
_ON_DISK = ("_folder", "_dir", "save_config_file", "_file_prefix")  # the keys that name where a job writes

# The name that rules match, or a function from `job.device` to it.
Device = str | Callable[[str], str]


def assumed_device(asked: str) -> str:
    """Returns the device name that rules see in a command that does not look at the hardware."""
    return "cuda" if asked == "cuda" else "cpu"


def named_device(name: str | None) -> Device:
    """Reads a `--device` option, in which any name but `cpu` is a GPU's."""
    if name is None:
        return assumed_device
    return "cpu" if name.lower() == "cpu" else f"cuda {name}"


def load_config(flags: Sequence[str], ranks: int = 1, device: Device = assumed_device) -> Config:
    """Loads the configuration that the flags describe. `ranks` and `device` choose among the file's rules."""
    return build_config(resolve_settings(parse_flags(flags), ranks, device))


def settings_for_fewest_ranks(
    flags: Sequence[str], ranks: int | None, device: Device
) -> tuple[dict[str, Setting], int]:
    """Returns the settings and their rank count, which is `ranks` or else the fewest that the degrees need."""
    count = ranks or 1
    while True:  # a rule for more ranks may raise the degrees again
        settings = resolve_settings(parse_flags(flags), count, device)
        needed = fewest_ranks(build_config(settings))
        if ranks or needed <= count:
            return settings, count
        count = needed


def resolve_settings(strongest: Mapping[str, Setting], ranks: int, device: Device) -> dict[str, Setting]:
    """Returns the winning setting of each key that is set anywhere. `strongest` may name the file."""
    return merge_layers(layers_of(strongest), strongest, ranks, device)


def layers_of(flags: Mapping[str, Setting]) -> list[SettingsLayer]:
    chosen = flags.get("job.config_file")
    return read_layers(chosen.value if chosen else DEFAULT_FILE)


def own_sweep(layers: Sequence[SettingsLayer]) -> SweepTable | None:
    """Returns the `[sweep]` of the file itself, and not that of one which it extends."""
    return [layer for layer in layers if layer.when is None][-1].sweep


def refuse_sweep(flags: Sequence[str]) -> None:
    """Refuses to run a file that has a `[sweep]` of its own as one job."""
    if table := own_sweep(layers_of(parse_flags(flags))):
        raise InputError(
            f"{table.origin} has a [sweep], which `torchtitan sweep` runs. To run one job, use a file that extends "
            "this one, or the best.toml that the sweep leaves in its folder."
        )


def merge_layers(
    layers: Sequence[SettingsLayer], strongest: Mapping[str, Setting], ranks: int, device: Device
) -> dict[str, Setting]:
    """Does the work of `resolve_settings` for files that have been read already."""

    @functools.cache
    def device_name() -> str:
        tables = [*(layer.settings for layer in layers), strongest]
        asked = ["auto", *(table["job.device"].value for table in tables if "job.device" in table)][-1]
        return device if isinstance(device, str) else device(asked)

    merges: list[dict[str, Setting]] = [{}]
    for layer in layers:
        if layer.when:
            build_config(layer.settings)  # report a wrong value even where its rule does not apply
        if layer.when is None or layer.when.holds(ranks, device_name):
            merges.append(overridden(merges[-1], layer.settings))
    merges.append(overridden(merges[-1], strongest))
    settings = merges[-1] | kept_widths(merges)
    written = [*(setting for layer in layers for setting in layer.settings.values()), *strongest.values()]
    if unknown := [setting for setting in written if may_be_plugin_key(setting.key)]:
        import_plugins(build_config({key: each for key, each in settings.items() if key in KEYS}).job.plugins)
        for setting in unknown:  # those of a rule that does not apply are checked too
            plugin_setting(setting)
        typed = (each if key in KEYS else plugin_setting(each) for key, each in settings.items())
        settings = {each.key: each for each in typed}
    return settings


def overridden(weaker: Mapping[str, Setting], stronger: Mapping[str, Setting]) -> dict[str, Setting]:
    """Merges two layers. Of two keys that give one length in different units, the stronger replaces the weaker."""
    given = {name for name, setting in stronger.items() if setting.value is not None}
    replaced = {name for forms in LENGTH_FORMS if given.intersection(forms) for name in forms}
    return {name: setting for name, setting in weaker.items() if name not in replaced} | dict(stronger)


def build_config(settings: Mapping[str, Setting]) -> Config:
    try:
        config = Config.model_validate(nest({key: setting.value for key, setting in settings.items()}))
    except ValidationError as error:
        raise _explain(error, settings) from None
    for key, setting in settings.items():
        # A folder would be made with the URL, and any secret in it, as its name.
        if key.endswith(_ON_DISK) and isinstance(setting.value, str) and is_url(setting.value):
            raise InputError(
                f"{setting.origin}: {setting.written_as} = {shown(setting.value)} must be on a disk. A URL goes in "
                "checkpoint.folder."
            )
    _check_relative_lengths(settings)
    return with_public_source_names(config)


def _check_relative_lengths(settings: Mapping[str, Setting]) -> None:
    given = {key for key, setting in settings.items() if setting.value is not None}
    for in_steps, relative in RELATIVE_FORMS.items():
        if relative in given and (others := sorted(given & {in_steps, TOKEN_FORMS[in_steps]})):
            origin, other = settings[relative].origin, settings[others[0]].written_as
            raise InputError(f"{origin}: {relative} and {other} both give one length. Keep one of them.")


def _explain(error: ValidationError, settings: Mapping[str, Setting]) -> InputError:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"]))
    setting = next(s for key, s in settings.items() if f"{place}.".startswith(f"{key}."))
    name = setting.written_as + place.removeprefix(setting.key)
    reason = first["msg"].removeprefix("Input ").removeprefix("String ")
    if not reason.startswith("should"):
        reason = f"is not valid ({reason.lower()})"
    if setting.key == "format_version":
        reason += ": a newer torchtitan wrote this file"
    return InputError(f"{setting.origin}: {name} = {shown(first['input'])} {reason}.")
