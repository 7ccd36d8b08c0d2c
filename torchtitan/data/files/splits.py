"""Chooses the files of one configuration and split, by a dataset's card, its `save_to_disk` folders, or their names."""

import functools
import os
import posixpath
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import NamedTuple

from torchtitan.errors import InputError, either
from torchtitan.storage.errors import short_message

CARD, DATASET_DICT = "README.md", "dataset_dict.json"
TRAIN, VALIDATION, TEST, OTHER = "train", "validation", "test", "other"
# Those of `datasets`, which takes a second to import. A test compares the two.
KEYWORDS = {
    TRAIN: ["train", "training"],
    VALIDATION: ["validation", "valid", "dev", "val"],
    TEST: ["test", "testing", "eval", "evaluation"],
}
_ROLES = {word: role for role, words in KEYWORDS.items() for word in words}
_WORD = r"(?<![^\W\d_])({})(?![^\W\d_])"
_KEYWORD = re.compile(_WORD.format("|".join(_ROLES)))
# The name of a plain text file is often a title, such as `the-test-of-time.txt`, so the keyword must end it.
_LAST_KEYWORD = re.compile(_KEYWORD.pattern + r"(?=[-_ \d]*(?:of[-_\d]+)?[./])")
PLAIN_TEXT_NAME = re.compile(r"\.te?xt(\.\w+)?($|[?#])", re.IGNORECASE)  # of a file or URL, compressed or not

Read = Callable[[str], bytes]  # gives the start of a file, by its name
_Splits = dict[str, list[str]]  # the files of each


class WantedSplit(NamedTuple):
    """The files that a source asks for. Only one that names a hub dataset has a configuration or a split."""

    configuration: str | None = None
    split: str | None = None
    held_out: bool = False


def files_of_split(
    files: Sequence[str], listed: Container[str], wanted: WantedSplit, read: Read, given: str
) -> list[str]:
    """Returns the wanted ones of `files`, which are the data among the `listed` paths at the location `given`."""
    root = os.path.commonprefix(list(files)).rfind("/") + 1  # noqa: RUF071 (URLs too)
    declared, rest = _declared(files, listed, wanted, read)
    if wanted.configuration:
        rest = _of_configuration(rest, root, wanted.configuration, bool(declared), given)
    roles = {name: _role(name[root:]) for name in rest}
    for splits in declared:
        for split, names in splits.items():
            if not split:
                rest += names
                roles |= {name: _role(name[root:]) for name in names}
                continue
            role = _role(split)
            if TRAIN in splits and split != TRAIN and role in (TRAIN, None):
                role = OTHER
            roles |= {name: role for name in names if roles.get(name) in (None, TRAIN, OTHER)}

    def having(*kinds: str | None) -> list[str]:
        return [name for name, role in roles.items() if role in kinds]

    present = sorted({role for role in roles.values() if role})
    if wanted.split:
        found = [name for splits in declared for name in splits.get(wanted.split, [])]
        if wanted.split == TRAIN:
            found = found or having(TRAIN) or having(None)
        else:
            word = re.compile(_WORD.format(re.escape(wanted.split)), re.IGNORECASE)
            found = found or [name for name in rest if word.search(name[root:])]
            found = found or having(_ROLES.get(wanted.split, wanted.split))
        if not found and present and len(roles) > 1:
            raise InputError(f"{given} has files of the {either(present)} split. Add those of {wanted.split!r}.")
    elif wanted.held_out:
        found = (having(VALIDATION) or having(TEST)) if TRAIN in present else []
    else:
        found = having(TRAIN, None)
        if not found and len(present) > 1:
            raise InputError(
                f"{given} has no training split, only {either(present)}. To train on one of those, name its own files."
            )
    kept = set(found or roles)
    return [name for name in files if name in kept]


def _role(name: str) -> str | None:
    """Returns the split that a path's last keyword names, if it has one."""
    name = name.lower()
    words = (_LAST_KEYWORD if PLAIN_TEXT_NAME.search(name) else _KEYWORD).findall(name)
    return _ROLES[words[-1]] if words else None


def _of_configuration(files: list[str], root: int, configuration: str, has_card: bool, given: str) -> list[str]:
    """With no card, a folder has the configuration's name: `en`, or `sample/10BT` for `sample-10BT`."""
    folder = re.compile(rf"(^|/){'[-/]'.join(map(re.escape, configuration.split('-')))}(/[^/]+){{1,3}}$")
    if (found := [name for name in files if folder.search(name)]) or has_card:
        return found
    folders = {posixpath.dirname(name[root:]) for name in files}
    kinds = {re.sub(r"[\W\d_]", "", _KEYWORD.sub("", each.lower())) for each in folders}
    if len(kinds) > 1 and configuration != "default":
        raise InputError(
            f"{given} has the folders {either(sorted(each or '.' for each in folders)[:8])}, and neither their names "
            f"nor a {CARD} say which hold the configuration {configuration!r}. Name its folder; or, to read all of "
            "them, name no dataset."
        )
    return files


def _declared(
    files: Sequence[str], listed: Container[str], wanted: WantedSplit, read: Read
) -> tuple[list[_Splits], list[str]]:
    """Returns the splits of each dataset that says what they are, and the files that belong to no such dataset."""

    @functools.cache
    def owner(folder: str) -> str | None:
        """Returns the nearest file that describes the folder, which is empty or ends in a slash."""
        if folder + DATASET_DICT in listed:
            return folder + DATASET_DICT
        if folder + CARD in listed and re.match(rb"(?s)\s*---.*?\nconfigs *:", card(folder + CARD)):
            return folder + CARD
        return owner(folder[: folder.rfind("/", 0, -1) + 1]) if folder else None

    card, groups = functools.cache(read), dict[str | None, list[str]]()
    for name in files:
        groups.setdefault(owner(name[: name.rfind("/") + 1]), []).append(name)
    declared, rest = [], []
    for description, names in groups.items():
        splits: _Splits = {}
        if description and description.endswith(CARD):
            splits = _by_card(description, card(description), names, wanted.configuration)
        elif description:
            for name in names:
                splits.setdefault(name[description.rfind("/") + 1 :].partition("/")[0], []).append(name)
        if splits:
            declared.append(splits)
        else:
            rest += names
    return declared, rest


def _by_card(card: str, content: bytes, files: Sequence[str], configuration: str | None) -> _Splits:
    """Returns the files of each split, or none if the card describes none of them. A copy may be partial."""
    patterns, default = _read_card(card, content)
    root = card.rfind("/") + 1

    def splits_of(splits: Mapping[str, re.Pattern[str]]) -> _Splits:
        found = {}
        for split, pattern in splits.items():
            if names := [name for name in files if pattern.match(name, root)]:
                found[split] = names
        return found

    if splits := splits_of(patterns.get(configuration or default or "", {})):
        return splits
    present = {name: splits for name, each in patterns.items() if (splits := splits_of(each))}
    if present and configuration:
        raise InputError(
            f"By {card}, the files are of the configuration {either(list(present)[:8])}. Name one of those, or add "
            f"the files of {configuration!r}."
        )
    first = next(iter(present.values()), {})
    if any(splits != first for splits in present.values()):
        raise InputError(
            f"{card} has the configurations {either(list(present)[:8])}, and no default among them. Choose the files "
            "by a glob, or also name the dataset as owner/name:configuration."
        )
    return first


def _read_card(card: str, content: bytes) -> tuple[dict[str, dict[str, re.Pattern[str]]], str | None]:
    """Returns the pattern of each configuration and split, and the default configuration."""
    from datasets.data_files import sanitize_patterns
    from datasets.utils.metadata import MetadataConfigs
    from fsspec.utils import glob_translate
    from huggingface_hub import DatasetCard

    try:
        configs = MetadataConfigs.from_dataset_card_data(DatasetCard(content.decode(errors="replace")).data)
        patterns: dict[str, dict[str, re.Pattern[str]]] = {}
        for name, options in configs.items():
            folder = options.get("data_dir") or ""
            # With a folder alone, the files' names give their splits.
            splits = sanitize_patterns(options["data_files"]) if options.get("data_files") else {"": ["**"]}
            patterns[str(name)] = {}
            for split, globs in splits.items():
                paths = (posixpath.normpath(posixpath.join(folder, glob)) for glob in globs)
                patterns[str(name)][split] = re.compile("|".join(map(glob_translate, paths)))
        return patterns, configs.get_default_config_name()
    except Exception as error:  # YAML of any shape reaches both libraries
        raise InputError(
            f"Cannot read the configurations in {card}: {short_message(error)}. Mend it, or choose the files by a glob."
        ) from None
