"""The local files of a run that began before splits were told apart. Its saved position counts in all of them."""

import re
from os.path import commonpath
from pathlib import Path

from torchtitan.data.files.listing import TOKENS, distinct, files_at, is_side_file, kind_of, listed_at
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError
from torchtitan.storage.locations import HubName


def old_files(spec: SourceSpec, named: HubName | None, duplicates: bool) -> list[Path]:
    assert spec.path
    listed = listed_at(files_at(spec.path, None) if duplicates else files_at(spec.path))
    files = [
        file
        for name, file in listed.items()
        if kind_of(file) and file.suffix.lower() not in (".xz", ".bz2") and not is_side_file(name, listed)
    ]
    if len({kind_of(file) == TOKENS for file in files}) != 1:
        raise InputError(f"{spec.path_key} = {spec.path!r} no longer has the files that the run began with.")
    files = files if duplicates else distinct(files, quiet=True)
    if not named or kind_of(files[0]) == TOKENS:
        return files
    files = [file for file in files if named.configuration in file.parts[-3:-1]] or files
    root = commonpath([file.parent for file in files])
    word = re.compile(rf"(?<![a-z]){re.escape(named.split)}(?![a-z])", re.IGNORECASE)
    return [file for file in files if word.search(str(file.relative_to(root)))] or files


def old_files_note(label: str, difference: str) -> str:
    return (
        f"{label} goes on as this run began it, since the saved position depends on that. A new run would "
        f"{difference}. To change over, give the source a path that names only the files that you want, and add "
        '"dataset" to checkpoint.accept_changes; it then starts from its beginning.'
    )
