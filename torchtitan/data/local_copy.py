"""Chooses the files of one configuration and split in a local copy of a hub dataset."""

import os
import re
from pathlib import Path

from torchtitan.errors import InputError, either
from torchtitan.runtime.log import logger

_SPLITS = ("train", "validation", "test")


def local_copy(found: list[Path], configuration: str | None, split: str | None) -> list[Path]:
    """A copy of a repository has a folder for each configuration, and the split in each file's name."""
    files = [file for file in found if configuration in file.parts[-3:-1]]
    if configuration and not files and len(folders := sorted({file.parent.name for file in found})) > 1:
        logger.warning(
            f"No folder is named for the configuration {configuration!r}: reading all of {either(folders[:8])}."
        )
    files = files or found
    root = os.path.commonpath([file.parent for file in files])

    def in_split(name: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(name)}(?![a-z])", re.IGNORECASE)
        return [file for file in files if word.search(str(file.relative_to(root)))]

    wanted, present = split or "train", [name for name in _SPLITS if in_split(name)]
    if present and len(files) > 1 and not in_split(wanted):
        raise InputError(f"The files under {root} are of the {either(present)} split. Add those of {wanted!r}.")
    files = in_split(wanted) or files
    if others := sorted({*found} - {*files}):
        logger.warning(f"Leaving out {len(others):,} files of other splits or configurations, such as {others[0]}.")
    return files
