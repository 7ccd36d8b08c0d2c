"""The data that a configuration names, and what can be checked of it without opening any."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from torchtitan.config.public import STRIPPED, distinct_names
from torchtitan.config.schema import Config, TokenDtype
from torchtitan.data.files.splits import WantedSplit
from torchtitan.data.fim.settings import FimSettings, fim_of
from torchtitan.data.registry import BUILT_IN, REGISTERED
from torchtitan.errors import InputError, either, shown
from torchtitan.redaction import public, remember_secrets
from torchtitan.storage.locations import HubName, is_hub_id, is_url

# As `owner/name:configuration:split`.
ON_THE_HUB = {
    "c4": "allenai/c4:en:train",
    "c4_validation": "allenai/c4:en:validation",
    "wikipedia": "wikimedia/wikipedia:20231101.en:train",
}
KEY_SEPARATOR = " as in "


class SplitSide(NamedTuple):
    """One side of `validation.split`."""

    share: float  # that is held out
    held_out: bool = False


class SourceOverrides(NamedTuple):
    """How a resumed run opens a source so that its saved position stays valid. A new run has the defaults."""

    files: Sequence[Path] = ()  # the local files, in place of those that the path selects
    excluded: frozenset[int] = frozenset()  # the indices of those that keep their place and are never trained on
    piece_size: int = 0  # if set, a streamed or split text file is divided into documents of so many characters
    masks_in_fingerprint: bool = True  # whether the fingerprint covers the loss masks beside token files
    hashed_text: Callable[[str], str] | None = None  # gives the text by which `validation.split` hashes a document


@dataclass(frozen=True)
class SourceSpec:
    """One source, as the user gave it. With neither a dataset nor a path, it is `sample`."""

    dataset: str | None = None
    path: str | None = None
    text_field: str = "text"
    dataset_key: str = "training.dataset"  # for messages
    path_key: str = "training.dataset_path"
    weight: float = 1.0
    alias: str | None = None
    token_dtype: TokenDtype | None = None  # None: `data.token_dtype`
    fim: FimSettings | None = None  # None: its documents stay as they are
    listing: Any = field(default=None, compare=False, repr=False)  # of its remote files. None: opening it lists them
    split: SplitSide | None = None  # none: all of its documents
    overrides: SourceOverrides = field(default=SourceOverrides(), compare=False, repr=False)
    launch: str | None = field(default=None, compare=False, repr=False)  # random, and the same on all of a job's ranks
    is_debug: bool = True  # whether `sample` may stand in for a missing `c4_test`
    held_out: bool = False  # whether it is a set of its own in `[validation]`
    held_out_sets: tuple["SourceSpec", ...] = field(default=(), compare=False, repr=False)  # whose files it omits
    lacks_secret: bool = False  # its URL is from a stored configuration, which has left out a part of it

    def __post_init__(self) -> None:
        remember_secrets(self.path)  # a rank may get its configuration from another process

    @property
    def name(self) -> str | None:
        """Its dataset's name in lower case, or None if it has only a path."""
        if self.dataset:
            return self.dataset.lower()
        return None if self.path else "sample"

    @property
    def label(self) -> str:
        return public(self.alias or self.dataset or self.path or "sample")

    @property
    def address(self) -> str:
        """Its key in a run's listings. Its config key stands in for a secret, in which alone two may differ."""
        has_secret = self.path and public(self.path) != self.path
        return f"{self.public_address}{KEY_SEPARATOR}{self.path_key}" if has_secret else self.public_address

    @property
    def public_address(self) -> str:
        address = " ".join(filter(None, [self.dataset, public(self.path or "")]))
        return f"held out: {address}" if self.held_out and not self.hub_dataset else address

    def wanted(self, named: HubName | None) -> WantedSplit:
        """Returns which of the files at its path it reads, if they are a copy of the dataset `named`."""
        return (
            WantedSplit(named.configuration, named.split, self.held_out)
            if named
            else WantedSplit(held_out=self.held_out)
        )

    def may_share_remote_files(self, other: "SourceSpec") -> bool:
        """Whether the two may name the same remote files, so that both must be listed to tell."""
        if not (self.is_remote and other.is_remote):
            return False
        if self.hub_name and other.hub_name and self.hub_name.split != other.hub_name.split:
            return False
        return self._server == other._server

    @property
    def _server(self) -> str:
        """The repository on the hub, or else the host."""
        if self.hub_name:
            return self.hub_name.repository
        scheme, _, rest = public(self.path or "").partition("://")
        parts = re.split("[/@]", rest)
        return "/".join(parts[1:3]) if scheme == "hf" else rest.partition("/")[0]

    @property
    def hub_dataset(self) -> HubName | None:
        """The hub dataset that `dataset` names, wherever its files are."""
        return None if self.name in REGISTERED else HubName.parse(ON_THE_HUB.get(self.name or "") or self.dataset or "")

    @property
    def hub_name(self) -> HubName | None:
        """The dataset that it reads from the hub, or None if its files are elsewhere."""
        if not (self.hub_dataset and self.path):
            return self.hub_dataset
        mirror = HubName.parse(self.path) if is_hub_id(self.path) else None
        if not mirror:
            return None
        return self.hub_dataset._replace(
            repository=mirror.repository, revision=mirror.revision or self.hub_dataset.revision
        )

    @property
    def is_remote(self) -> bool:
        """Whether it has files to list. A plugin's loader finds its own."""
        return self.name not in REGISTERED and (self.hub_name is not None or is_url(self.path or ""))

    @property
    def title_field(self) -> str | None:
        return "title" if self.name == "wikipedia" else None

    def with_listings(self, listings: Mapping[str, Any]) -> "SourceSpec":
        """Returns the spec with the remote files that a run's listings record."""
        sets = tuple(other.with_listings(listings) for other in self.held_out_sets)
        return replace(self, listing=listings.get(self.address) if self.is_remote else None, held_out_sets=sets)

    def check_secret(self) -> None:
        """Refuses a URL that was stored without its secret. A command that reads no data need not call it."""
        if self.lacks_secret:
            raise InputError(
                f"{self.path_key} = {shown(self.path, 200)} was stored without its user, password or query. Give the "
                f"whole URL again. If this one reads the same data, take it out of {STRIPPED}."
            )

    def check(self, plugins_pending: bool = False) -> None:
        known = [*BUILT_IN, "c4_test", *ON_THE_HUB, *REGISTERED]
        if self.name in BUILT_IN and self.path:
            raise InputError(
                f"{self.dataset_key} = {self.name!r} reads no files, but {self.path_key} is set. Keep one."
            )
        if self.hub_dataset and self.hub_dataset.revision and self.path and not self.hub_name:
            raise InputError(
                f"{self.dataset_key} = {shown(self.dataset)} names a revision on the hub, but {self.path_key} names "
                "other files. Keep one."
            )
        if not self.dataset or self.name in known or plugins_pending:
            return
        if not HubName.parse(self.dataset):
            raise InputError(
                f"{self.dataset_key} = {shown(self.dataset)} is unknown. Use {either(known)}; a hub id, as "
                f"owner/name@revision:configuration:split; or a name that job.plugins registers. For your own files, "
                f"set {self.path_key} instead."
            )


def training_sources(config: Config) -> list[SourceSpec]:
    specs = [
        SourceSpec(
            dataset=source.dataset,
            path=source.path,
            text_field=source.text_field or config.data.text_field,
            dataset_key=f"data.sources[{index}].dataset",
            path_key=f"data.sources[{index}].path",
            weight=source.weight,
            alias=source.name,
            token_dtype=source.token_dtype,
            fim=fim_of(config, source),
        )
        for index, source in enumerate(config.data.sources)
    ] or [SourceSpec(config.training.dataset, config.training.dataset_path, config.data.text_field, fim=fim_of(config))]
    sets, is_debug = tuple(_named_sets(config)), config.model.flavor.lower().startswith("debug")
    specs = [replace(spec, held_out_sets=sets, is_debug=is_debug) for spec in _marked(specs, config)]
    share = config.validation.split
    return [replace(spec, split=SplitSide(share)) if share and spec.name != "synthetic" else spec for spec in specs]


def source_names(config: Config) -> list[str]:
    """Returns the names by which the metrics and the phases know the training sources."""
    return list(_by_name(training_sources(config)))


def _by_name(specs: list[SourceSpec]) -> dict[str, SourceSpec]:
    return dict(zip(distinct_names(spec.label for spec in specs), specs, strict=True))


def _marked(specs: list[SourceSpec], config: Config) -> list[SourceSpec]:
    return [replace(spec, lacks_secret=spec.path in config.job.stored_without_secrets) for spec in specs]


def held_out_sources(config: Config) -> dict[str, SourceSpec]:
    """Returns every set that `[validation]` names, by its name in the metrics."""
    share = config.validation.split
    sides = [
        replace(spec, split=SplitSide(share, held_out=True) if spec.split else None, fim=None)
        for spec in training_sources(config)
        if share
    ]
    return _by_name([*sides, *_named_sets(config)])


def _named_sets(config: Config) -> list[SourceSpec]:
    settings, field, specs = config.validation, config.data.text_field, []
    if settings.dataset or settings.dataset_path:
        keys = ("validation.dataset", "validation.dataset_path")
        specs.append(SourceSpec(settings.dataset, settings.dataset_path, field, *keys, held_out=True))
    for index, source in enumerate(settings.sources):
        keys = (f"validation.sources[{index}].dataset", f"validation.sources[{index}].path")
        spec = SourceSpec(source.dataset, source.path, source.text_field or field, *keys, held_out=True)
        specs.append(replace(spec, alias=source.name, token_dtype=source.token_dtype))
    return _marked(specs, config)


def validation_sources(config: Config) -> dict[str, SourceSpec]:
    """Returns the sets that a training job scores."""
    if not config.validation.enable:
        return {}
    keys = ("validation.dataset", "validation.dataset_path")
    default = SourceSpec(None, None, config.data.text_field, *keys, held_out=True)
    return held_out_sources(config) or {default.label: default}


def check_datasets(config: Config) -> None:
    """Checks the sources' names. One that a plugin may yet register passes, and is checked again when it opens."""
    for key in ("data", "validation"):
        for index, source in enumerate(getattr(config, key).sources):
            if not (source.path or source.dataset):
                raise InputError(f"{key}.sources[{index}] names no data. Give it a path or a dataset.")
    labels = [spec.label for spec in training_sources(config)]
    for source in config.data.sources:
        if source.name and labels.count(source.name) > 1:
            raise InputError(f"Two sources are called {shown(source.name)}. Rename one in data.sources.")
    for name, spec in held_out_sources(config).items():
        if spec.alias not in (None, name) and spec.path_key.startswith("validation."):
            raise InputError(f"Two held-out sets are called {shown(spec.alias)}. Rename one in validation.sources.")
    if config.validation.enable and config.validation.steps == 0:
        raise InputError("validation.steps = 0 would score nothing. Use at least 1, or -1 for all the held-out data.")
    for spec in [*training_sources(config), *validation_sources(config).values()]:
        spec.check(plugins_pending=bool(config.job.plugins))
