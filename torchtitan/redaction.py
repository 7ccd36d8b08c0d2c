"""Takes the user, the password and the query out of a URL, before it is printed or stored.

A configuration keeps its locations whole, since they are needed to read the data. `public` gives the form of one
location that may be written down, `public_values` that of a JSON document, and `without_secrets` that of a message.
"""

import itertools
import re
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

# `pathlib` turns the two slashes into one.
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,31}://?"
# A password may hold an unescaped `/`, `?` or `@`. What follows a colon is a password unless it is a port.
_USER = r"(?:[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@)?(?:[^/?#]*@)?"
_URL = re.compile(rf"(?P<scheme>{_SCHEME})(?P<user>{_USER})(?P<rest>.*)", re.DOTALL)
_START = re.compile(rf"(\w+::)*{_SCHEME}")
_METRIC = re.compile(rf"(\w+/)((?:\w+::)*{_SCHEME}.*)(/\w+)", re.DOTALL)  # as `data/SOURCE/tokens`
_CHAIN = re.compile(r"(::)(?=[A-Za-z][A-Za-z0-9+.-]+(?::/|::))")  # as in fsspec's `zip://a.txt::https://host/a.zip`
# A trailing `#2` tells two sources of one name apart. Outside HTTP, a `?` with no `=` after it is a glob's.
_HTTP_QUERY = re.compile(r"(?:\?|#(?!\d+$)).*?(?=(?:#\d+)?$)", re.DOTALL)
_OTHER_QUERY = re.compile(r"\?[^/=?]*=.*?(?=(?:#\d+)?$)", re.DOTALL)
_AZURE = ("abfs:", "abfss:", "wasb:", "wasbs:")  # these have the container where others have the user
_URL_IN_TEXT = re.compile(rf"{_SCHEME}[^\s'\"`<>]*[^\s'\"`<>\\.,:;)]")
_QUERY_IN_TEXT = re.compile(r"(?<![^\s'\"(])(/[^\s'\"?]*)\?[\w.%-]+=[^\s'\"]*")  # urllib3 leaves out the host
_CREDENTIAL = re.compile(
    r"x-(amz|goog|oss)-.*|.*(signature|token|secret|password|credentials?)|(api|access)[_-]?key(_?id)?"
    r"|(aws|google)access(key)?id|key-pair-id|auth|expires|policy|sig|s[eprstv]|spr|sk[a-z]+",
    re.IGNORECASE,
)
_SHORTEST_SECRET = 8  # a shorter one is removed only beside its `@` or `?`, since other text may spell it by chance
_MASK = "***"

_known: dict[str, str] = {}  # the secrets of this process's locations, each with what replaces it


class UrlParts(NamedTuple):
    """One URL of a chain. Joined, the parts give it back. Text that is no URL is all `address`."""

    scheme: str  # with its `://`
    user: str  # with the password and the `@`
    address: str
    query: str  # with its `?`
    number: str = ""  # as in `#2`


def url_parts(location: str) -> Iterator[UrlParts]:
    for link in _CHAIN.split(location):
        if not (url := _URL.fullmatch(link)):
            yield UrlParts("", "", link, "")
            continue
        scheme, user, rest = url.groups()
        if scheme.lower().startswith("file:") or (scheme.lower().startswith(_AZURE) and ":" not in user):
            user, rest = "", user + rest
        if query := (_HTTP_QUERY if scheme.lower().startswith("http") else _OTHER_QUERY).search(rest):
            yield UrlParts(scheme, user, rest[: query.start()], query[0], rest[query.end() :])
        else:
            yield UrlParts(scheme, user, rest, "")


def public(location: str) -> str:
    """Returns the location without its user, password and query. A path or a hub id stays as it is."""
    if not _may_hold_secrets(location):
        return location
    return "".join(part.scheme + part.address + part.number for part in url_parts(location))


def _may_hold_secrets(text: str) -> bool:
    return "@" in text or "?" in text or "#" in text


def has_query(location: str) -> bool:
    return _may_hold_secrets(location) and any(part.query for part in url_parts(location))


def query_may_select(location: str) -> bool:
    """Says whether its query has a field that is not known as a part of a signature, and so may choose the data."""
    return any(not _CREDENTIAL.fullmatch(name) for part in url_parts(location) for name, _ in _fields(part.query))


def _fields(query: str) -> list[tuple[str, str]]:
    return [field.partition("=")[::2] for field in query[1:].split("&") if field]


def is_whole_url(text: str) -> bool:
    """Says whether `text` is a URL or a chain of them, and no sentence that holds one. It may have been a `Path`."""
    return _START.match(text) is not None


def public_values(value: Any) -> Any:
    """Copies a string, or nested lists and tables, so that no key or value has a URL's secret."""
    if isinstance(value, str):
        if ":/" not in value:
            return value
        return public(value) if is_whole_url(value) else without_secrets(value)
    if isinstance(value, Mapping):
        table: dict[Any, Any] = {}
        for key, item in value.items():
            table[next(name for name in _public_names(key) if name not in table)] = public_values(item)
        return table
    return type(value)(map(public_values, value)) if type(value) in (list, tuple) else value


def _public_names(key: Any) -> Iterator[Any]:
    """Yields the plain name, then numbered ones for a key that differs from an earlier key only in its secret."""
    metric = _METRIC.fullmatch(key) if isinstance(key, str) else None
    start, end = (metric[1] + public(metric[2]), metric[3]) if metric else (public_values(key), "")
    yield start + end if end else start
    yield from (f"{start}#{number}{end}" for number in itertools.count(1))


def remember_secrets(value: Any) -> None:
    """Notes the secrets of the locations in `value`, since a library's error may quote one outside of its URL."""
    if isinstance(value, Mapping):
        value = [*value.items()]
    if isinstance(value, list | tuple):
        for item in value:
            remember_secrets(item)
    elif isinstance(value, str | PurePath) and is_whole_url(str(value)):
        for part in url_parts(str(value)):
            _remember(part)


def _remember(part: UrlParts) -> None:
    global _known
    found = {}
    user, _, password = part.user.removesuffix("@").partition(":")
    if part.user:
        found[f"/{part.user}"] = "/"
    if password:
        found[part.user] = ""
    if len(part.query) > 1:
        found[part.address[-1:] + part.query] = part.address[-1:]
    # A token may stand in the user's place over HTTP. Elsewhere a user's name is a word that any text may have.
    token = user if part.scheme.lower().startswith("http") else ""
    for secret in (password or token, *(value for name, value in _fields(part.query) if _CREDENTIAL.fullmatch(name))):
        if len(secret) >= _SHORTEST_SECRET and not secret.isdecimal():
            found |= dict.fromkeys((secret, unquote(secret), quote(secret, safe="")), _MASK)
    if found.keys() - _known.keys():
        # The longest goes first. The table is replaced whole, since other threads are reading it.
        _known = dict(sorted((_known | found).items(), key=lambda item: -len(item[0])))


def without_known_secrets(text: str) -> str:
    """Cleans a command's result, in which a URL may be a part of a document or of a model's answer."""
    for secret, replacement in _known.items():
        text = text.replace(secret, replacement)
    return text


def without_secrets(text: str) -> str:
    """Cleans a message or a traceback, also of URLs that the job never named, such as a redirect's."""
    text = without_known_secrets(text)
    if _may_hold_secrets(text):
        text = _QUERY_IN_TEXT.sub(r"\1", _URL_IN_TEXT.sub(lambda url: public(url[0]), text))
    return text
