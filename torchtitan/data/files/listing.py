"""Finds the files that a path, folder or glob names, and has the one filter for local and remote files."""

import collections
import fnmatch
import glob
import heapq
import os
import re
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from torchtitan.data.files.splits import CARD, DATASET_DICT, Read, WantedSplit, files_of_split
from torchtitan.errors import InputError, count_of, either
from torchtitan.log import logger
from torchtitan.progress import advance
from torchtitan.storage.errors import ignore_missing, reading
from torchtitan.storage.files import exists

TEXT, JSON, TABLE, PARQUET, ARROW, TOKENS = "text", "json", "csv", "parquet", "arrow", "tokens"
KINDS = {
    **dict.fromkeys([".txt", ".text"], TEXT),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], JSON),
    **dict.fromkeys([".csv", ".tsv", ".tab"], TABLE),
    **dict.fromkeys([".parquet", ".pq"], PARQUET),
    **dict.fromkeys([".arrow", ".feather", ".ipc"], ARROW),
    **dict.fromkeys([".npy", ".bin", ".ds"], TOKENS),
}
_USUAL = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".npy", ".bin", ".ds")
_COMPRESSED = (".gz", ".gzip", ".zst", ".zstd", ".xz", ".bz2")
MAX_CARD_BYTES = 2**24
_MAX_VISITS = 1000

# What `torchtitan tokenize` writes.
TOKEN_FILE, STARTS_FILE, MANIFEST, LOCK_FILE = "tokens.bin", "tokens.starts", "tokens.manifest", ".lock"
ORIGINS_FILE, NAMES_FILE = "tokens.origins", "tokens.sources"
MASK_FILE = "tokens.mask"
# These describe the data beside them. The first two are `datasets`' own.
_SIDE_FILES = ("dataset_info.json", DATASET_DICT, STARTS_FILE, MANIFEST, ORIGINS_FILE, NAMES_FILE)
_CHAT_SIDE_FILES = (MASK_FILE, "chat_template.jinja", "chat_templates.json")
_DATATROVE_SIDE_FILES = (".ds.index", ".ds.metadata", ".ds.loss")
# OLMo's fine-tuning data: the name of each file of ids, of its mask, and of what lies beside them.
_IDS, _MASK = re.compile(r"(token|input)_ids(?=[^/]*\.npy$)"), re.compile(r"labels?_mask(?=[^/]*\.npy$)")
_BESIDE_MASKS = re.compile(r"(dataset_statistics\.\w+|tokenizer/[^/]+)$")

# Is told of each link to a folder that is listed already. None: the folder is listed again, and a cycle ends only at
# the system's limit on the links in a path.
OnRepeat = Callable[[str], None] | None


def _ignore(_: str) -> None:
    pass


def kind_of(path: PurePath) -> str | None:
    if path.suffix.lower() in _COMPRESSED:
        kind = kind_of(path.with_suffix(""))
        # pandas suggests `a.parquet.gzip` for a Parquet file whose columns are compressed.
        return kind if kind in (TEXT, JSON, TABLE, PARQUET) else None
    return KINDS.get(path.suffix.lower())


def files_at(location: str, on_repeat: OnRepeat = _ignore) -> list[Path]:
    """Returns all files that a path, folder or glob names, of any kind."""
    expanded = os.path.expanduser(location)
    # Megatron names a pair of files by their prefix.
    exact = [name for name in (expanded, f"{expanded}.bin") if exists(name)]
    matches = exact[:1] or matching(expanded, on_repeat)
    return sorted({file for match in matches for file in _files_under(Path(match), on_repeat)})


class FileSelection(NamedTuple):
    kept: list[str]
    left_out: dict[str, list[str]]  # by the reason

    def report(self, location: str) -> None:
        for reason, names in self.left_out.items():
            logger.warning(f"Leaving out {count_of(len(names), 'file')} {reason} under {location}, such as {names[0]}.")


def select(
    names: Sequence[str], wanted: WantedSplit | None, read: Read, given: str, tokens: bool = True
) -> FileSelection:
    """Selects the data among the paths that a local or remote location lists. `given` names it in messages.

    `wanted` is None if the split has been chosen already. Without `tokens`, token files count as of another type.
    """
    root = os.path.commonprefix(list(names)).rfind("/") + 1  # noqa: RUF071 (URLs too)
    names = [name for name in names if "/." not in f"/{name[root:]}"] or names
    listed = set(names)
    described = _metadata_files(names, listed)
    kinds = {name: kind_of(PurePosixPath(name)) for name in names if name not in described}
    typed = [name for name, kind in kinds.items() if kind and (tokens or kind != TOKENS)]
    saved = {_folder(name) for name in typed if kinds[name] == ARROW and not _is_cache(name)}
    kept = fresh = [name for name in typed if not (_is_cache(name) and _folder(name) in saved)]
    if wanted and fresh:
        if all(kinds[name] == TOKENS for name in fresh):  # they are no copy of the dataset that they were made from
            wanted = WantedSplit(held_out=wanted.held_out)
        kept = files_of_split(fresh, listed, wanted, read, given)
    left_out = {
        "of other types": {*kinds} - {*typed},
        "that `datasets` cached": {*typed} - {*fresh},
        "of other splits or configurations": {*fresh} - {*kept},
    }
    return FileSelection(kept, {reason: sorted(each) for reason, each in left_out.items() if each})


def _metadata_files(names: Sequence[str], listed: Container[str]) -> set[str]:
    """Returns the files that describe the data beside them."""
    masks = [name for name in names if _MASK.search(name)]
    for mask in masks:
        if not any(_MASK.sub(ids, mask) in listed for ids in ("token_ids", "input_ids")):
            raise InputError(
                f"{mask} is a loss mask, but {_MASK.sub('token_ids', mask)} is not among the files. Name that file, "
                "and its mask is applied."
            )
    masked = {_folder(mask) for mask in masks}
    return {
        name
        for name in names
        if is_side_file(name, listed)
        or name.rpartition("/")[2] in (CARD, "dataset_infos.json")
        or (masked and (found := _BESIDE_MASKS.search(name)) and name[: found.start()] in masked)
    } | {*masks}


def _folder(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _is_cache(name: str) -> bool:
    """`map` and `filter` write their results beside a dataset that was loaded from disk."""
    return name.endswith(".arrow") and name.rpartition("/")[2].startswith("cache-")


def mask_of(file: Path) -> Path | None:
    """Returns the loss mask that datatrove or OLMo wrote beside a token file, if there is one."""
    if file.suffix.lower() == ".ds":
        names = [f"{file.name}.loss"]
    elif _IDS.search(file.name):
        names = [_IDS.sub(mask, file.name) for mask in ("labels_mask", "label_mask")]
    else:
        return None
    return next((mask for mask in map(file.with_name, names) if exists(str(mask))), None)


def listed_at(files: Iterable[Path]) -> dict[str, Path]:
    """Returns the files by name and in order, with Megatron's data in place of its index."""
    return {str(file): file for file in sorted(set(map(_data_of, files)))}


def find_files(
    location: str,
    key: str = "training.dataset_path",
    without: Path | None = None,
    duplicates: bool = False,
    wanted: WantedSplit = WantedSplit(),  # noqa: B008 (a tuple)
    quiet: bool = False,
) -> list[Path]:
    """Returns the data files at a location by name, which is the same order on every node. The user set `key`.

    `without` is a token folder that may lie among them. With `duplicates`, a file counts once for each way to it.
    """
    again: list[str] = []
    listed = listed_at(files_at(location, None if duplicates else again.append))
    if not listed and not os.path.isdir(os.path.expanduser(location)):
        raise InputError(f"{key} = {location!r} does not exist. Give a file, a folder or a glob.")
    own = without and without.resolve()
    names = [name for name, file in listed.items() if file.name != TOKEN_FILE or own not in file.resolve().parents[:2]]
    selection = select(names, wanted, _read_card, f"{key} = {location!r}")
    if not (files := [listed[name] for name in selection.kept]):
        raise InputError(
            f"{key} = {location!r} has no {either(_USUAL)} file. Text may also be in .gz, .zst, .xz or .bz2."
        )
    if not quiet:
        selection.report(location)
    if len({kind_of(file) == TOKENS for file in files}) > 1:
        raise InputError(f"{key} = {location!r} has both text and token files. Choose one by a glob.")
    return files if duplicates else distinct(files, again, quiet)


def _read_card(name: str) -> bytes:
    with reading(name), open(name, "rb") as file:
        return file.read(MAX_CARD_BYTES)


def distinct(files: Sequence[Path], folders_left_out: Sequence[str] = (), quiet: bool = False) -> list[Path]:
    """Returns each file once, under the name with the fewest links, so that a new link leaves the order as it was."""
    kept: dict[object, Path] = {}
    for file in dict.fromkeys(files):
        if (other := kept.setdefault(identity := identity_of(file), file)) != file:
            kept[identity] = min(other, file, key=_links_in)
        advance()
    names = set(kept.values())
    if not quiet and (repeated := [*folders_left_out, *(file for file in files if file not in names)]):
        logger.warning(
            f"Leaving out {repeated[0]} and whatever else links reach a second time. To resume a run that counted "
            "those files again, set data.keep_duplicate_files."
        )
    return [file for file in dict.fromkeys(files) if file in names]


def identity_of(path: Path | str) -> object:
    """Returns a value that is the same for all symbolic and hard links to the path."""
    with ignore_missing(path):
        stat = os.stat(path)
        # Some FUSE mounts have no inode numbers.
        return (stat.st_dev, stat.st_ino) if stat.st_ino else os.path.realpath(path)
    return path


def _links_in(path: Path) -> int:
    return sum(map(os.path.islink, (path, *path.parents)))


def sibling(path: Path, suffix: str) -> Path:
    return path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)


def _data_of(file: Path) -> Path:
    return sibling(file, ".bin") if file.suffix.lower() == ".idx" else file


def is_side_file(path: str, listed: Container[str]) -> bool:
    folder, name = _folder(path), path.rpartition("/")[2]
    if name == "state.json":
        return folder + _SIDE_FILES[0] in listed
    if name in _CHAT_SIDE_FILES:
        return folder + MANIFEST in listed
    if name.endswith(".csv.gz"):  # OLMo's list of the documents in a token file
        return f"{path.removesuffix('.csv.gz')}.npy" in listed
    return name in _SIDE_FILES or name.endswith(_DATATROVE_SIDE_FILES)


def _files_under(path: Path, on_repeat: OnRepeat) -> Iterable[Path]:
    with ignore_missing(path):
        if path.is_dir():
            return (Path(name) for name, is_folder in _below(str(path), on_repeat) if not is_folder)
    return [path]


def matching(pattern: str, on_repeat: OnRepeat = _ignore) -> list[str]:
    """Expands a pattern as a recursive `glob` does, which would leave out in silence a folder that it cannot list."""
    found, parts = ["/" if pattern.startswith("/") else ""], [part for part in pattern.split("/") if part]
    for number, part in enumerate(parts, 1):
        last = number == len(parts) and not pattern.endswith("/")
        if part == "**":
            below = [name for base in found for name, is_folder in _below(base, on_repeat) if is_folder or last]
            found = [*found, *below]
        elif glob.has_magic(part):
            entries = [entry for base in found for entry in _entries(base, hidden=part.startswith("."))]
            wanted = [name for name, is_folder in entries if is_folder or last]
            found = [name for name in wanted if fnmatch.fnmatch(os.path.basename(name), part)]
        else:
            names = [os.path.join(base, part) for base in found]
            found = [name for name in names if exists(name if last else f"{name}/") or (last and os.path.islink(name))]
    return [name for name in found if name]


def _below(top: str, on_repeat: OnRepeat) -> Iterator[tuple[str, bool]]:
    """Yields each path below `top`, and whether it is a folder. Links come last, so a folder keeps its own name."""
    waiting, visits = [(0, top)], collections.Counter[object]()
    while waiting:
        links, folder = heapq.heappop(waiting)
        visits[identity := identity_of(folder or ".")] += 1
        if visits[identity] > 1 and links and on_repeat:
            on_repeat(folder)
            continue
        if visits[identity] > _MAX_VISITS and links:  # two cycles double the paths at each level
            raise InputError(
                f"Links lead to {os.path.realpath(folder)} in more than {_MAX_VISITS:,} ways. Remove them, or turn "
                "data.keep_duplicate_files off."
            )
        for name, is_folder in _entries(folder):
            yield name, is_folder
            if is_folder:
                heapq.heappush(waiting, (links + os.path.islink(name), name))


def _entries(folder: str, hidden: bool = False) -> list[tuple[str, bool]]:
    """Returns each path in the folder, and whether it is a folder. Editors leave hidden files, such as `._a.txt`."""
    found = []
    with ignore_missing(folder or "."), os.scandir(folder or ".") as entries:
        for entry in (entry for entry in entries if hidden or not entry.name.startswith(".")):
            is_folder = False
            with ignore_missing(entry.path):
                is_folder = entry.is_dir()
            found.append((os.path.join(folder, entry.name), is_folder))
            advance()
    return found
