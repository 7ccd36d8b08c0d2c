"""The text of a source that has a dataset's name or a URL."""

from urllib.parse import urlsplit

import pydantic
from huggingface_hub import hf_hub_url

from torchtitan.config.data import Data
from torchtitan.data.files import find_files
from torchtitan.data.local_copy import local_copy
from torchtitan.data.names import SourceSpec
from torchtitan.data.readers.documents import Documents, Reading, Text
from torchtitan.data.readers.records import FileCursor
from torchtitan.data.readers.texts import files_text, sampled_identity
from torchtitan.data.registry import REGISTERED
from torchtitan.data.remote.block_cache import BlockCache
from torchtitan.data.remote.listing import Listing
from torchtitan.data.remote.listings import list_files
from torchtitan.data.remote.remote_file import RemoteFile
from torchtitan.data.remote.transport import Entry
from torchtitan.data.tokens.cache import cache_folder, digest_of
from torchtitan.errors import InputError


def dataset_text(spec: SourceSpec, data: Data, reading: Reading) -> Text:
    if spec.name in REGISTERED:
        from torchtitan.data.remote.through_datasets import registered_text

        return registered_text(spec, reading.messages)
    if spec.version_1:
        from torchtitan.data.remote.version_1 import version_1_text

        return version_1_text(spec)
    reading = reading._replace(title=spec.title_field, field="text" if spec.title_field else reading.field)
    if not spec.is_remote:
        assert spec.path and spec.named
        found = find_files(spec.path, spec.path_key, duplicates=data.keep_duplicate_files)
        files = local_copy(found, spec.named.configuration, spec.named.split)
        return files_text(files, reading, lambda: sampled_identity(files, repr(reading.identity)))
    listing = _listing(spec)
    if listing.reader == "datasets":
        from torchtitan.data.remote.hub import load_from_hub
        from torchtitan.data.remote.through_datasets import iterable_text

        assert spec.hub_name
        return iterable_text(
            spec, load_from_hub(spec, spec.hub_name._replace(revision=listing.commit)), messages=reading.messages
        )
    return _listed_text(listing, data, reading._replace(by_line=listing.reader == "lines"))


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


def _listed_text(listing: Listing, data: Data, reading: Reading) -> Text:
    cache = BlockCache(cache_folder(data.cache_dir).with_name("downloads-v1"), int(data.download_cache_gb * 10**9))
    names = urls = [listing.prefix + rest for rest, _, _ in listing.files]
    if listing.repository:
        urls = [hf_hub_url(listing.repository, name, repo_type="dataset", revision=listing.commit) for name in names]
    else:
        names = [urlsplit(url).path for url in urls]  # another host or a new signature gives the same data
    sizes, versions = [size for _, size, _ in listing.files], [version for _, _, version in listing.files]

    def open_shard(index: int, start: FileCursor) -> Documents:
        entry = Entry(urls[index], sizes[index], versions[index], pinned=bool(listing.commit))
        return Documents(RemoteFile(entry, cache, listing.id), reading, start)

    return Text(digest_of(names, sizes, versions, listing.excerpt, *reading.identity), sizes, open_shard, urls)
