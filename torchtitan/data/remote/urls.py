"""Lists the files that a URL names."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import TypeVar
from urllib.parse import urlsplit

import fsspec
import xxhash

from torchtitan.data.files.listing import MAX_CARD_BYTES, kind_of, select
from torchtitan.data.remote.listing import Listing
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, RunError, shown
from torchtitan.runtime.background import BackgroundThread
from torchtitan.storage.errors import error_for, short_message
from torchtitan.storage.locations import is_http, path_of
from torchtitan.storage.retry import RetryPolicy
from torchtitan.storage.transport import EXACT_VERSION_KEYS, RemoteEntry, describe, entry_of, fetch

T = TypeVar("T")
_MAX_URLS = 2**16
_AT_ONCE = 8
_EXCERPT_BYTES = 2**14
_NUMBER_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def numbered(pattern: str) -> list[str]:
    """Expands a range such as `shard-{00..15}.json.gz`, since a web server need not list its files."""
    found = _NUMBER_RANGE.search(pattern)
    if not found:
        return [pattern]
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < len(numbers) <= _MAX_URLS:
        raise InputError(f"{found[0]} in {shown(pattern)} should name from 1 to {_MAX_URLS:,} files.")
    return [f"{pattern[: found.start()]}{number:0{len(found[1])}}{pattern[found.end() :]}" for number in numbers]


def list_urls(spec: SourceSpec, patterns: list[str], with_excerpt: bool) -> Listing:
    try:
        found = {url: entry for each in _for_each(_find, patterns) for url, entry in each.items()}
        urls = {path_of(url): url for url in found}
        selection = select(
            list(urls),
            spec.wanted(spec.hub_dataset),
            lambda name: _head(_describe(urls[name]), MAX_CARD_BYTES),
            f"{spec.path_key} = {shown(spec.path, 200)}",
            tokens=False,
        )
        kept = set(selection.kept)
        wanted = [url for url in found if path_of(url) in kept]
        # A pattern with no glob is first asked for here.
        unknown = [url for url in wanted if not found[url]]
        found |= zip(unknown, _for_each(describe, unknown, answered=unknown[:1] != patterns[:1]), strict=True)
        entries = [entry for url in wanted if (entry := found[url])]
        if not entries:
            raise InputError(
                f"{spec.path_key} = {shown(spec.path)} should name files of text here, such as "
                "https://host/c4-train.{00000..01023}-of-01024.json.gz."
            )
        first_entry = entries[0]
        with_excerpt = bool(first_entry.size) and (with_excerpt or not first_entry.version)
        excerpt = xxhash.xxh3_128_hexdigest(_head(first_entry, _EXCERPT_BYTES)) if with_excerpt else ""
    except RunError:
        raise
    except (OSError, ValueError, ImportError) as error:  # the last two: a scheme that `fsspec` does not have
        reason = f"there is no {short_message(error)}" if isinstance(error, FileNotFoundError) else short_message(error)
        raise error_for(
            error,
            f"Cannot read {spec.path_key} = {shown(spec.path, 200)}: {reason}. Check the address and your access to "
            "it; or name a local copy of the files.",
        ) from None
    selection.report(spec.label)
    return Listing.of(spec.label, [entry[:3] for entry in entries], excerpt=excerpt)


def _for_each(ask: Callable[[str], T], urls: Sequence[str], answered: bool = False) -> list[T]:
    """Asks about several URLs at once. The first goes alone, so that a wrong address costs one request."""

    def answer(url: str, answered: bool = True) -> T:
        return RetryPolicy(url, answered).call(lambda: ask(url))

    answers = [answer(url, answered) for url in urls[:1]]
    threads = [BackgroundThread("listing") for _ in urls[1 : 1 + _AT_ONCE]]
    for first in range(1, len(urls), _AT_ONCE):
        some = zip(threads, urls[first : first + _AT_ONCE], strict=False)
        futures = [thread.submit(functools.partial(answer, url)) for thread, url in some]
        answers += [future.result() for future in futures]
    return answers


def _find(pattern: str) -> dict[str, RemoteEntry | None]:
    """Returns the files of any kind, each with its size and version if the listing gives those."""
    is_glob = "*" in urlsplit(pattern).path if is_http(pattern) else re.search(r"[*?[]", pattern)
    if not is_glob and (is_http(pattern) or kind_of(PurePosixPath(path_of(pattern)))):
        return {pattern: None}
    system, path = fsspec.url_to_fs(pattern)
    system.invalidate_cache()
    found = system.glob(path, detail=True) if is_glob else system.find(path, detail=True)
    # The file systems of FTP, SFTP and HDFS keep the host to themselves, so their paths do not name it.
    address = urlsplit(pattern)
    has_host = address.netloc and path.startswith("/") and not path.lstrip("/").startswith(address.netloc)
    has_host = has_host and address.scheme != "file" and "::" not in pattern
    entries: dict[str, RemoteEntry | None] = {}
    for name, info in sorted(found.items()):
        if info["type"] == "file":
            url = f"{address.scheme}://{address.netloc}{name}" if has_host else system.unstrip_protocol(name)
            # An index page has no sizes, and a listing may round a time that is all the version there is.
            entries[url] = entry_of(url, info) if any(map(info.get, EXACT_VERSION_KEYS)) else None
    return entries


def _describe(url: str) -> RemoteEntry:
    return RetryPolicy(url).call(lambda: describe(url))


def _head(entry: RemoteEntry, most: int) -> bytes:
    def attempt() -> bytes:
        size, held = min(entry.size, most), bytearray()
        for _, data in fetch(entry, 0, size) if size else ():
            held += data
            if len(held) >= size:
                break
        return bytes(held[:size])

    return RetryPolicy(entry.url).call(attempt)
