"""Tells a path, a URL and an id on the Hugging Face hub apart, and parses each."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from torchtitan.redaction import url_parts
from torchtitan.storage.files import exists

HUB_SCHEME = "hf://"
_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:@\s]+))?"
    r"(:(?P<configuration>[^:@]*)(:(?P<split>[^:@]*))?)?(?(revision)|(@(?P<last>[^:@\s]+))?)",
    re.ASCII,
)
_HUB_DATASET_URL = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/(.+)")
# These match what people call their folders and jobs call their files. Anybody may register such a name on the hub.
_FOLDER = re.compile(
    r"((my|local|pre)[_-]?)?"
    r"(artifact|asset|cache|checkpoint|ckpt|corpora|corpus|data|dataset|download|dump|exp|experiment|export|hf|home|job"
    r"|log|mnt|model|out|output|project|result|run|save|saved|scratch|snapshot|temp|tmp|tokenizer|train|trained"
    r"|training|weight|work|workspace)s?([_-]?(\d+|dir|folder))?",
    re.IGNORECASE,
)
_FILE = re.compile(r"(step|checkpoint)[_-]?\d+|checkpoints?|.*\.(bin|csv|gz|jsonl?|parquet|pth?|safetensors|txt|zst)")


class HubName(NamedTuple):
    """A repository on the hub. Only a dataset has a configuration and a split."""

    repository: str
    revision: str | None
    configuration: str | None
    split: str

    @classmethod
    def parse(cls, text: str) -> "HubName | None":
        """Parses `owner/name@revision:configuration:split`. The revision may also come last."""
        if not (found := _HUB_ID.fullmatch(text)):
            return None
        revision = found["revision"] or found["last"]
        return cls(found["repository"], revision, found["configuration"] or None, found["split"] or "train")


class HubPath(NamedTuple):
    """A file or a glob in a dataset on the hub."""

    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, url: str) -> "HubPath | None":
        """Parses `hf://datasets/owner/name@revision/path`."""
        if not (found := _HUB_DATASET_URL.fullmatch(url)):
            return None
        repository, revision, path = found.groups()
        return cls(repository, unquote(revision) if revision else None, path)


def user_path(location: str | Path) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it keeps a `~name` that is no user's, as the shell does."""
    return Path(os.path.expanduser(location))


def user_cache() -> Path:
    return user_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "torchtitan"


def is_url(location: str) -> bool:
    return "://" in location


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def path_of(url: str) -> str:
    """Returns the path that a URL names, with no signature. That of a `file://` URL is a local path."""
    return urlsplit(url).path if is_http(url) else url.partition("::")[0].removeprefix("file://")


def is_hub_id(location: str) -> bool:
    """Says whether `location`, which may also be a relative path, names a repository.

    `runs/llama` has the form of an id. In the wrong working folder it must be a missing path, and not a stranger's
    model. So it is a path if its parts have the usual names of folders or files, if its first part is here, or if a
    folder above this one holds it.
    """
    if not (name := HubName.parse(location)):
        return False
    owner, _, rest = name.repository.partition("/")
    if location == name.repository and (_FOLDER.fullmatch(owner) or _FILE.fullmatch(rest)):
        return False
    return not (exists(owner) or any(exists(str(folder / location)) for folder in Path.cwd().parents))


def with_credentials(url: str, signed: str) -> str:
    """Returns `url` with the user and password that `signed` has for the same server, and with no others."""
    users = {(part.scheme, part.address.partition("/")[0]): part.user for part in url_parts(signed)}
    return "".join(
        "".join(part._replace(user=users.get((part.scheme, part.address.partition("/")[0]), "")))
        for part in url_parts(url)
    )
