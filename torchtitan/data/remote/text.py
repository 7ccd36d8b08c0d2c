"""The text of a source that has a dataset's name or a URL."""

from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

import pydantic
from huggingface_hub import hf_hub_url

from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import DocumentReader, ReadOptions, ShardedText
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.documents.texts import files_text, sampled_identity
from torchtitan.data.files.listing import identity_of, kind_of, select
from torchtitan.data.files.selection import (
    checked_exclusions,
    held_out_files,
    local_files,
    note_held_out,
)
from torchtitan.data.registry import REGISTERED
from torchtitan.data.remote.discovery import list_files
from torchtitan.data.remote.listing import Listing
from torchtitan.data.spec import SourceSpec
from torchtitan.data.tokens.cache import cache_folder
from torchtitan.errors import InputError
from torchtitan.redaction import public
from torchtitan.storage.block_cache import BlockCache
from torchtitan.storage.files import digest_of
from torchtitan.storage.locations import is_http, path_of
from torchtitan.storage.remote_file import RemoteFile
from torchtitan.storage.transport import RemoteEntry


def dataset_text(spec: SourceSpec, data: DataConfig, options: ReadOptions) -> ShardedText:
    if spec.name in REGISTERED:
        from torchtitan.data.remote.iterables import registered_text

        return registered_text(spec, options.messages)
    options = options._replace(title=spec.title_field, field="text" if spec.title_field else options.field)
    if not spec.is_remote:
        assert spec.path and spec.hub_dataset
        files = local_files(spec, spec.hub_dataset, data)
        text = files_text(files, options, lambda: sampled_identity(files, repr(options.identity)))
        return text._replace(sampled=files, excluded=spec.overrides.excluded)
    listing, excluded = _without_held_out(spec, _listing(spec))
    if listing.reader == "datasets":
        from torchtitan.data.remote.hub import load_from_hub
        from torchtitan.data.remote.iterables import iterable_text

        assert spec.hub_name
        return iterable_text(
            spec, load_from_hub(spec, spec.hub_name._replace(revision=listing.commit)), messages=options.messages
        )
    text = _listed_text(listing, data, options._replace(by_line=listing.reader == "lines"))
    return text._replace(excluded=excluded)


def _listing(spec: SourceSpec) -> Listing:
    if spec.listing is None:
        return list_files(spec)
    try:
        return Listing.model_validate(spec.listing)
    except pydantic.ValidationError:
        raise InputError(
            f"The checkpoint's list of the files of {spec.label} is of another version. Upgrade torchtitan, or add "
            '"dataloader" to checkpoint.exclude_from_loading to start the data afresh.'
        ) from None


def _without_held_out(spec: SourceSpec, listing: Listing) -> tuple[Listing, frozenset[int]]:
    """Returns the listing without held-out files. An unfiltered one keeps them, and their indices are returned too."""
    if listing.reader == "datasets":  # which has no list of files
        for other in spec.held_out_sets:
            if listing.filtered and other.hub_name == spec.hub_name:
                note_held_out(spec, other, [spec.label], 1)
        return listing, frozenset()
    files = listing.files
    for other in spec.held_out_sets:
        held_out = {identity_of(file) for file in held_out_files(other, spec)}
        if spec.may_share_remote_files(other):
            theirs = _listing(other)
            held_out |= {_identity(theirs, *file) for file in theirs.files if listing.may_share_files(theirs)}
        shared = {file[0] for file in files if held_out and _identity(listing, *file) in held_out}
        if listing.filtered:
            note_held_out(spec, other, sorted(listing.prefix + rest for rest in shared), len(files))
        files = [file for file in files if file[0] not in shared]
    if listing.filtered:
        return listing.model_copy(update={"files": files}), frozenset()
    return listing, _excluded_files(spec, listing, [rest for rest, _, _ in files])


def _identity(listing: Listing, rest: str, size: int, version: str) -> object:
    """Returns a key that a server's file has under any commit or signature. A query may choose another file."""
    name = listing.prefix + rest
    if listing.repository:
        return name
    if is_http(name):
        return unquote(path_of(name)), size, version
    return identity_of(path_of(name)) if name.startswith("file://") else unquote(path_of(name))


def _excluded_files(spec: SourceSpec, listing: Listing, not_held_out: list[str]) -> frozenset[int]:
    if spec.held_out or (spec.split and spec.split.held_out):
        return frozenset()
    names = [path_of(listing.prefix + rest) for rest, _, _ in listing.files]
    try:
        kept = {*select(names, None if spec.hub_name else spec.wanted(spec.hub_dataset), lambda name: b"", "").kept}
    except InputError:  # the files leave the choice open, and this run has made it
        kept = {*names}
    kept &= {path_of(listing.prefix + rest) for rest in not_held_out}
    return checked_exclusions(spec, [name not in kept for name in names])


def _listed_text(listing: Listing, data: DataConfig, options: ReadOptions) -> ShardedText:
    cache = BlockCache(cache_folder(data.cache_dir).with_name("downloads-v1"), int(data.download_cache_gb * 10**9))
    names = urls = [listing.prefix + rest for rest, _, _ in listing.files]
    if listing.repository:
        urls = [hf_hub_url(listing.repository, name, repo_type="dataset", revision=listing.commit) for name in names]
    else:
        names = [urlsplit(public(url)).path for url in urls]  # another host or a new signature gives the same data
    sizes, versions = [size for _, size, _ in listing.files], [version for _, _, version in listing.files]

    def open_shard(index: int, start: FileCursor) -> DocumentReader:
        entry = RemoteEntry(urls[index], sizes[index], versions[index], pinned=bool(listing.commit))
        kind = kind_of(PurePosixPath(path_of(entry.url)))
        return DocumentReader(RemoteFile(entry, cache, listing.id, kind), options, start)

    identity = digest_of(names, sizes, versions, listing.excerpt, *options.identity)
    return ShardedText(identity, sizes, open_shard, [*map(public, urls)], may_change=not all(versions))
