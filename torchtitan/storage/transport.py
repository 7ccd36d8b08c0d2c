"""Makes single attempts at a remote file: HTTP through `requests`, and any other scheme through `fsspec`.

`fsspec` does not show an HTTP answer's headers, which say whether the file has changed and how long to wait.
"""

import contextlib
import os
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import fsspec
import requests
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from torchtitan.errors import InputError, RunError
from torchtitan.storage.locations import is_http

TIMEOUT_SECONDS = 20  # of silence; well within comm.train_timeout_seconds
GATED = "If the dataset is gated or private, ask for access on its page, then set HF_TOKEN"
_CHUNK = 2**16
_REMEMBERED_REDIRECTS = 256
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)?")  # a server may write `*` for the size
# GCS changes `etag` with a file's metadata too, and `generation` only with its content.
EXACT_VERSION_KEYS = ("generation", "ETag", "etag")
_VERSION_KEYS = (*EXACT_VERSION_KEYS, "LastModified", "last_modified", "mtime", "created")
_local = threading.local()


class RemoteEntry(NamedTuple):
    """A remote file, as it was when it was listed."""

    url: str
    size: int
    version: str  # empty if the server gives none
    pinned: bool = False  # the URL names a commit, so its content cannot change


def entry_of(url: str, info: Mapping[str, Any]) -> RemoteEntry:
    """Builds an entry from what `fsspec` says of a file."""
    return RemoteEntry(url, info["size"], next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))


def _info(url: str) -> Mapping[str, Any]:
    system, path = fsspec.url_to_fs(url)
    system.invalidate_cache()
    return system.info(path)


def describe(url: str) -> RemoteEntry:
    if not is_http(url):
        return entry_of(url, _info(url))
    with _request("HEAD", url) as response:
        if response.status_code == 429 or response.status_code > 501:
            response.raise_for_status()
        if response.ok and (size := _size(response)):
            return RemoteEntry(url, size, _version(response))
    # A signed URL allows only GET.
    with _request("GET", url, "bytes=0-0") as response:
        if response.status_code == 416:
            return RemoteEntry(url, 0, _version(response))
        response.raise_for_status()
        if response.status_code != 206 or _size(response):
            return _measured(url, response)
    with _request("GET", url) as response:  # the answer to a range did not give the whole size
        response.raise_for_status()
        return _measured(url, response)


def _measured(url: str, response: Any) -> RemoteEntry:
    return RemoteEntry(url, _size(response) or sum(map(len, _body(response))), _version(response))


def fetch(entry: RemoteEntry, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """Yields those bytes in parts, each with its offset. A server that ignores ranges sends the whole file."""
    if not is_http(entry.url):
        system, path = fsspec.url_to_fs(entry.url)
        try:
            data = system.cat_file(path, start=start, end=end)
        finally:  # a range past the end of a shorter file is an error in some stores
            try:
                now = entry_of(entry.url, info := _info(entry.url))
                # A checkpoint may hold another of the file's versions than the one that a new listing takes.
                is_same = entry.version in {str(info.get(key)) for key in EXACT_VERSION_KEYS}
                _check(entry, now._replace(version=entry.version) if is_same else now)
            except FileNotFoundError:
                raise _changed(entry, "deleted") from None
        yield start, data
        return
    with _get(entry, f"bytes={start}-{end - 1}") as response:
        if response.status_code in (404, 410, 416):
            raise _changed(entry, "emptied or cut short" if response.status_code == 416 else "deleted")
        if response.status_code in (401, 403) and entry.pinned:
            # After a redirect the hub has granted access, and it signs the address anew each time.
            if not response.url.startswith(f"{constants.ENDPOINT}/"):
                raise ConnectionError(f"the hub's file store answered with status {response.status_code}")
            raise InputError(f"The hub refuses {entry.url}. {GATED}.")
        response.raise_for_status()
        size = _size(response)
        _check(entry, RemoteEntry(entry.url, entry.size if size is None else size, _version(response)))
        part = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        asked = start if response.status_code == 206 else 0
        offset = int(part[1]) if part else asked
        for data in _body(response):
            yield offset, data
            offset += len(data)


def _check(listed: RemoteEntry, now: RemoteEntry) -> None:
    versions = {listed.version, now.version} - {""}
    if now.size != listed.size or (len(versions) > 1 and not listed.pinned):
        raise _changed(listed, "replaced" if now.size else "emptied")


def _changed(entry: RemoteEntry, fate: str) -> RunError:
    remedy = "Name another commit as owner/name@revision, and add" if entry.pinned else "Put it back and resume, or add"
    return RunError(
        f'{entry.url} was {fate} since the run listed it. {remedy} "dataset" to checkpoint.accept_changes to train '
        "on the files as they are now."
    )


@contextlib.contextmanager
def _get(entry: RemoteEntry, span: str) -> Iterator[Any]:
    """Remembers redirects, since the hub's rate limit does not count requests to the store that it redirects to."""
    redirects = _client().redirects
    if target := redirects.pop(entry.url, None):
        with _request("GET", target, span) as response:
            if response.ok:  # else its signature may have expired
                redirects[entry.url] = target
                yield response
                return
            if response.status_code == 429 or response.status_code >= 500:
                response.raise_for_status()
    with _request("GET", entry.url, span) as response:
        if entry.pinned and response.history and response.ok:
            redirects[entry.url] = response.url
            if len(redirects) > _REMEMBERED_REDIRECTS:
                del redirects[next(iter(redirects))]
        yield response


def _request(method: str, url: str, span: str | None = None) -> Any:
    headers = {"Accept-Encoding": "identity", "Range": span}
    if url.startswith(f"{constants.ENDPOINT}/"):
        if constants.HF_HUB_OFFLINE:
            raise InputError(f"{url} is not in the download cache, and HF_HUB_OFFLINE is set. Unset it.")
        headers |= build_hf_headers(library_name="torchtitan")  # `requests` drops the token at another host
    return _client().session.request(method, url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS)


def _client() -> Any:
    """Returns this thread's own session, and never one that a loader worker has inherited."""
    if getattr(_local, "pid", None) != os.getpid():
        _local.pid, _local.session, _local.redirects = os.getpid(), requests.Session(), {}
    return _local


def _body(response: Any) -> Iterator[bytes]:
    """Yields the body as it is stored, since a range counts the bytes before any `Content-Encoding` is undone."""
    return response.raw.stream(_CHUNK, decode_content=False)


def _size(response: Any) -> int | None:
    if response.status_code == 206:
        part = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        return int(part[2]) if part and part[2] else None
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def _version(response: Any) -> str:
    return response.headers.get("ETag", "").removeprefix("W/").strip('"') or response.headers.get("Last-Modified", "")
