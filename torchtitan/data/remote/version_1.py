"""A remote source as a stream's checkpoint of version 1 knows it: with the shards and records of `datasets`.

Nothing else reads it this way. Every rank lists the files, at the newest commit, and nothing is cached.
"""

import functools
import glob
import io
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import datasets
import fsspec

from torchtitan.data.documents.reader import ShardedText, trimmed
from torchtitan.data.documents.records import text_of
from torchtitan.data.files.listing import ARROW, JSON, PARQUET, TABLE, TEXT, kind_of
from torchtitan.data.files.selection import excluded_indices
from torchtitan.data.old_files import old_files
from torchtitan.data.remote.hub import load_from_hub
from torchtitan.data.remote.iterables import (
    configure_datasets,
    identified,
    iterable_text,
    listed_files_exist,
    name_the_fault,
)
from torchtitan.data.remote.records import RetriedRecords, is_network_fault
from torchtitan.data.remote.urls import numbered
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, shown
from torchtitan.storage.errors import error_for, is_transient, short_message
from torchtitan.storage.locations import is_url
from torchtitan.storage.text import decoded


def version_1_text(spec: SourceSpec) -> ShardedText:
    configure_datasets()
    if spec.hub_name:
        return iterable_text(spec, load_from_hub(spec, spec.hub_name))
    assert spec.path
    if is_url(spec.path):
        if kind_of(PurePosixPath(urlsplit(spec.path).path)) == TEXT:
            return _plain_texts(spec, numbered(spec.path))
        return iterable_text(spec, _from_files(spec, numbered(spec.path)))
    assert spec.named
    files = old_files(spec, spec.named, duplicates=True)  # as that version counted linked files
    text = iterable_text(spec, _from_files(spec, files), files)
    return text._replace(excluded=excluded_indices(spec, spec.named, files))


def _plain_texts(spec: SourceSpec, urls: list[str]) -> ShardedText:
    """Each file is one document. `datasets` cannot open an uncompressed one over HTTP."""

    def rows(shard: int, skip: int) -> Iterator[str]:
        with fsspec.open(urls[shard], "rb", compression="infer") as file:
            text = decoded(io.BytesIO(file.read())).read()
        return iter([trimmed(text)][skip:])

    def diagnose(shard: int, error: Exception) -> None:
        if isinstance(error, UnicodeDecodeError):
            raise InputError(f"{urls[shard]} is not text at byte {error.start}. Save it as UTF-8.") from None
        if not is_network_fault(error):
            raise InputError(f"Cannot read {urls[shard]}: {short_message(error)}. Check {spec.path_key}.") from None

    return identified(
        spec,
        RetriedRecords(spec.label, rows, functools.partial(text_of, field=spec.text_field), diagnose),
        len(urls),
        [],
    )


def _from_files(spec: SourceSpec, files: Sequence[Path | str]) -> Any:
    first = PurePosixPath(urlsplit(files[0]).path) if isinstance(files[0], str) else files[0]
    readers: dict[str | None, dict[str, Any]] = {
        JSON: {},
        PARQUET: {},
        ARROW: {},
        TEXT: {"sample_by": "document"},
        TABLE: {
            "sep": "," if ".csv" in first.name.lower() else "\t",
            "converters": {spec.text_field: str},
            "keep_default_na": False,
        },
    }
    if (kind := kind_of(first)) not in readers:
        raise InputError(
            f"{spec.path_key} = {shown(spec.path)} should name files of text here, such as "
            "https://host/c4-train.{00000..01023}-of-01024.json.gz."
        )
    try:
        names = [glob.escape(str(file)) if isinstance(file, Path) else file for file in files]
        with listed_files_exist():
            return datasets.load_dataset(kind, data_files=names, split="train", streaming=True, **readers[kind])
    except Exception as error:
        if isinstance(files[0], Path):
            name_the_fault(files[0], spec)
        cause = _real_cause(error, files)
        raise error_for(
            cause,
            f"Cannot read {spec.path_key} = {shown(spec.path, 200)}: {short_message(cause)}. Check the address and the "
            f"connection; or name a local copy of the files, and leave {spec.dataset_key} unset.",
        ) from None


def _real_cause(error: Exception, files: Sequence[Path | str]) -> Exception:
    """`datasets` calls a file missing if its server is down or busy, so this asks for that file again."""
    if isinstance(error, FileNotFoundError) and not is_transient(error):
        for file in [file for file in map(str, files) if file in str(error)][:1]:
            try:
                system, path = fsspec.url_to_fs(file)
                system.info(path)
            except Exception as cause:
                return (cause.__cause__ if isinstance(cause.__cause__, Exception) else None) or cause
            return ConnectionError(f"{file} did not answer for a moment")
    return error
