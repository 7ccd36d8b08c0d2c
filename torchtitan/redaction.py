"""Takes the user, the password and the query out of a URL, before it is printed or stored.

A configuration keeps its locations whole, since they are needed to read the data. `public` gives the form of one
location that may be written down, `public_values` that of a JSON document, and `without_secrets` that of a message.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

# `pathlib` turns the two slashes into one.
_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]{1,31}://?"
# A password may hold an unescaped `/`, `?` or `@`. What follows a colon is a password unless it is a port.
_USER = r"(?:[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@)?(?:[^/?#]*@)?"
_URL = re.compile(rf"(?P<scheme>{_SCHEME})(?P<user>{_USER})(?P<rest>.*)", re.DOTALL)
_CHAIN = re.compile(r"(::)(?=[A-Za-z][A-Za-z0-9+.-]+(?::/|::))")  # as in fsspec's `zip://a.txt::https://host/a.zip`
# A trailing `#2` tells two sources of one name apart. Outside HTTP, a `?` with no `=` after it is a glob's.
_HTTP_QUERY = re.compile(r"(?:\?|#(?!\d+$)).*?(?=(?:#\d+)?$)", re.DOTALL)
_OTHER_QUERY = re.compile(r"\?[^/=?]*=.*?(?=(?:#\d+)?$)", re.DOTALL)
_AZURE = ("abfs:", "abfss:", "wasb:", "wasbs:")  # these have the container where others have the user
_URL_IN_TEXT = re.compile(rf"{_SCHEME}[^\s'\"`<>]*[^\s'\"`<>\\.,:;)]")
_QUERY_IN_TEXT = re.compile(r"(?<![^\s'\"(])(/[^\s'\"?]*)\?[\w.%-]+=[^\s'\"]*")  # urllib3 leaves out the host
_CREDENTIAL = re.compile(
    r"x-(amz|goog|oss)-.*|.*(signature|token|secret|password|credentials?)|(api|access)[_-]?key(_?id)?|(aws|google)access(key)?id"
    r"|key|key-pair-id|auth|expires|policy|sig|s[eprstv]|spr|sk[a-z]+",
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
    """The location without its user, password and query. A path or a hub id stays as it is."""
    return "".join(part.scheme + part.address + part.number for part in url_parts(location))


def without_signature(location: str) -> str:
    """The location with the part of its query that may select data. That may still be a secret, so store a digest."""
    links = []
    for part in url_parts(location):
        fields = [field for field in _fields(part.query) if not _CREDENTIAL.fullmatch(field.partition("=")[0])]
        links.append(part.scheme + part.address + (f"?{'&'.join(fields)}" if fields else ""))
    return "".join(links)


def _fields(query: str) -> list[str]:
    return [field for field in query[1:].split("&") if field]


def public_values(value: Any) -> Any:
    """A copy of a string, or of nested lists and tables, in which no key or value has a URL's secret."""
    if isinstance(value, str):
        if ":/" not in value:
            return value
        return public(value) if _is_location(value) else _URL_IN_TEXT.sub(lambda url: public(url[0]), value)
    if isinstance(value, Mapping):
        table: dict[Any, Any] = {}
        for index, (key, item) in enumerate(value.items()):
            name = public_values(key)
            table[f"{name}#{index}" if name in table else name] = public_values(item)
        return table
    return type(value)(map(public_values, value)) if type(value) in (list, tuple) else value


def _is_location(text: str) -> bool:
    return re.match(rf"(\w+::)*{_SCHEME}", text) is not None


def remember_secrets(value: Any) -> None:
    """Notes the secrets of the locations in `value`, since a library's error may quote one outside of its URL."""
    if isinstance(value, Mapping):
        value = [*value.items()]
    if isinstance(value, list | tuple):
        for item in value:
            remember_secrets(item)
    elif isinstance(value, str) and (start := re.search(_SCHEME, value)):
        urls = [value[start.start() :]] if _is_location(value) else _URL_IN_TEXT.findall(value)
        for part in (part for url in urls for part in url_parts(url)):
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
    fields = [field.partition("=") for field in _fields(part.query)]
    for secret in (password or user, *(value for name, _, value in fields if _CREDENTIAL.fullmatch(name))):
        if len(secret) >= _SHORTEST_SECRET and not secret.isdecimal():
            found |= dict.fromkeys((secret, unquote(secret), quote(secret, safe="")), _MASK)
    # The longest goes first. The table is replaced whole, since other threads are reading it.
    _known = dict(sorted((_known | found).items(), key=lambda item: -len(item[0])))


def without_known_secrets(text: str) -> str:
    """For a command's result, in which a URL may be a part of a document or of a model's answer."""
    for secret, replacement in _known.items():
        text = text.replace(secret, replacement)
    return text


def without_secrets(text: str) -> str:
    """For a message or a traceback. It also cleans URLs that the job never named, such as a redirect's."""
    text = without_known_secrets(text)
    if "@" in text or "?" in text or "#" in text:
        text = _QUERY_IN_TEXT.sub(r"\1", _URL_IN_TEXT.sub(lambda url: public(url[0]), text))
    return text
