"""Tells a path, a URL and an id on the Hugging Face hub apart."""

import re
from pathlib import Path
from typing import NamedTuple

from torchtitan.faults import exists
from torchtitan.redaction import url_parts

HUB_SCHEME = "hf://"
_HUB_ID = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^:@\s]+))?"
    r"(:(?P<configuration>[^:@]*)(:(?P<split>[^:@]*))?)?(?(revision)|(@(?P<last>[^:@\s]+))?)",
    re.ASCII,
)
# What people call their folders, and what jobs call their files. Anybody may register such a name on the hub.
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
        """`owner/name@revision:configuration:split`. The revision may also come last."""
        if not (found := _HUB_ID.fullmatch(text)):
            return None
        revision = found["revision"] or found["last"]
        return cls(found["repository"], revision, found["configuration"] or None, found["split"] or "train")


def is_url(location: str) -> bool:
    return "://" in location


def is_hub_id(location: str) -> bool:
    """Whether `location`, which may also be a relative path, names a repository.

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
    """`url` with the user and password that `signed` has for the same server, and with no others."""
    users = {(part.scheme, part.address.partition("/")[0]): part.user for part in url_parts(signed)}
    return "".join(
        "".join(part._replace(user=users.get((part.scheme, part.address.partition("/")[0]), "")))
        for part in url_parts(url)
    )
