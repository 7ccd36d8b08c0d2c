"""Lists the files that a URL names."""

import functools
import re
from concurrent.futures import Future
from urllib.parse import urlsplit

import fsspec
import xxhash

from torchtitan.data.files import TOKENS
from torchtitan.data.names import SourceSpec
from torchtitan.data.remote.listing import Listing
from torchtitan.data.remote.patience import Patience
from torchtitan.data.remote.transport import Entry, describe, entry_of, fetch, is_http, kind_at
from torchtitan.errors import InputError, RunError, shown
from torchtitan.faults import failure, gist
from torchtitan.runtime.background import Background

_MAX_URLS = 2**16
_AT_ONCE = 8
_EXCERPT_BYTES = 2**14
_NUMBER_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")


def numbered(pattern: str) -> list[str]:
    """`shard-{00..15}.json.gz` names sixteen, since a web server need not list its files."""
    found = _NUMBER_RANGE.search(pattern)
    if not found:
        return [pattern]
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < len(numbers) <= _MAX_URLS:
        raise InputError(f"{found[0]} in {shown(pattern)} should name from 1 to {_MAX_URLS:,} files.")
    return [f"{pattern[: found.start()]}{number:0{len(found[1])}}{pattern[found.end() :]}" for number in numbers]


def list_urls(spec: SourceSpec, patterns: list[str]) -> Listing:
    try:
        # The first goes alone, so that a wrong address costs one request.
        entries = _entries(patterns[0], answered=False)
        threads = [Background("listing") for _ in patterns[1 : 1 + _AT_ONCE]]
        for first in range(1, len(patterns), _AT_ONCE):
            some = zip(threads, patterns[first : first + _AT_ONCE], strict=False)
            found: list[Future[list[Entry]]] = [thread.submit(functools.partial(_entries, url)) for thread, url in some]
            entries += [entry for future in found for entry in future.result()]
        if not entries:
            raise InputError(
                f"{spec.path_key} = {shown(spec.path)} should name files of text here, such as "
                "https://host/c4-train.{00000..01023}-of-01024.json.gz."
            )
        first_entry = entries[0]
        unversioned = first_entry.size and not first_entry.version
        excerpt = Patience(first_entry.url).until_done(lambda: _excerpt(first_entry)) if unversioned else ""
    except RunError:
        raise
    except (OSError, ValueError, ImportError) as error:  # the last two: a scheme that `fsspec` does not have
        reason = f"there is no {gist(error)}" if isinstance(error, FileNotFoundError) else gist(error)
        raise failure(
            error,
            f"Cannot read {spec.path_key} = {shown(spec.path, 200)}: {reason}. Check the address and your access to "
            "it; or name a local copy of the files.",
        ) from None
    return Listing.of(spec.label, [entry[:3] for entry in entries], excerpt=excerpt)


def _entries(pattern: str, answered: bool = True) -> list[Entry]:
    return Patience(pattern, answered).until_done(lambda: _find(pattern))


def _find(pattern: str) -> list[Entry]:
    """Those of text."""
    is_glob = "*" in urlsplit(pattern).path if is_http(pattern) else re.search(r"[*?[]", pattern)
    if not is_glob and (is_http(pattern) or _is_text(pattern)):
        return [describe(pattern)] if _is_text(pattern) else []
    system, path = fsspec.url_to_fs(pattern)
    system.invalidate_cache()
    found = system.glob(path, detail=True) if is_glob else system.find(path, detail=True)
    files = [(name, info) for name, info in sorted(found.items()) if info["type"] == "file" and _is_text(name)]
    # An index page has no sizes, and a listing may round a time that is all the version there is.
    tagged = ((system.unstrip_protocol(name), info, info.get("ETag") or info.get("etag")) for name, info in files)
    return [entry_of(url, info) if tag else _describe(url) for url, info, tag in tagged]


def _describe(url: str) -> Entry:
    return Patience(url).until_done(lambda: describe(url))


def _is_text(url: str) -> bool:
    return kind_at(url) not in (None, TOKENS)


def _excerpt(entry: Entry) -> str:
    size, held = min(entry.size, _EXCERPT_BYTES), b""
    for _, data in fetch(entry, 0, size):
        if len(held := held + data) >= size:
            break
    return xxhash.xxh3_128_hexdigest(held[:size])
