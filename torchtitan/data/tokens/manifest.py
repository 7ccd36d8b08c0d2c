"""The format of a token folder: the output of `torchtitan tokenize`, or an entry of the cache.

`tokens.bin` holds the ids end to end, and `tokens.starts` each document's offset as a little-endian int64. For
conversations, `tokens.mask` has a byte for each token: 1 if the loss leaves it out. The manifest says how much of the
files is good, and is replaced only after they are on disk.

`tokens.sources` names the shards, and `tokens.origins` says which record of which shard each document came from, as
runs. A run is a document's number, a shard and a record, and the documents up to the next run come from the records
after that one. So the index grows with the files and the skipped records, and hardly with the documents.

`migrate.py` opens the folders of earlier versions.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Final, Literal

import numpy as np
import pydantic

from torchtitan.data.documents.records import FileCursor
from torchtitan.data.files.listing import MANIFEST, MASK_FILE, NAMES_FILE, ORIGINS_FILE, STARTS_FILE, TOKEN_FILE
from torchtitan.data.fim.rearranger import Rearrangement
from torchtitan.data.tokens.migrate import migrate_manifest
from torchtitan.data.tokens.parts import CorpusPart
from torchtitan.errors import InputError
from torchtitan.storage.errors import reading
from torchtitan.storage.text import read_small_text
from torchtitan.tokenizer.base import TEMPLATES
from torchtitan.tokenizer.lost_text import describe_loss
from torchtitan.tokenizer.rule import TextRule

# Only a folder that is rearranged for fill-in-the-middle has the later version, so earlier releases read the others.
FORMAT_VERSION: Final = 4
FIM_VERSION: Final = 5
STARTS_TYPE, RUN_TYPE = np.dtype("<i8"), np.dtype(("<i8", (3,)))
Place = tuple[int, int]  # a shard, and a record in it


class TokenManifest(pydantic.BaseModel):
    format_version: Literal[1, 2, 3, 4, 5]
    dtype: Literal["<u2", "<u4"]
    tokenizer: str  # its fingerprint
    vocabulary: str | None = None  # its `vocabulary_digest`, if that is recorded; the cache has none
    conversations: bool = False
    template: str | None = None  # a digest of the chat template that made them
    part: CorpusPart | None = None
    inputs: str  # a digest of the text and of how it is read
    tokens: pydantic.NonNegativeInt = 0
    documents: pydantic.NonNegativeInt = 0
    skipped: pydantic.NonNegativeInt = 0  # records with no text, or with an empty turn
    lost: pydantic.NonNegativeInt = 0  # the tokens of the answers in those
    has_origins: bool = pydantic.Field(default=True, exclude=True)  # whether the folder has the files of origins
    runs: pydantic.NonNegativeInt = 0  # in `tokens.origins`
    resume_at: tuple[int, FileCursor] | None = (0, FileCursor())  # a shard and a place in it; null once all is written
    text_bytes: pydantic.NonNegativeInt = 0  # as in `Encoded`
    lost_bytes: pydantic.NonNegativeInt = 0
    single_separator: bool = False
    spelled_ids: list[int] = []  # those of `special_tokens` that the text does spell
    special_tokens: dict[str, int] = {}  # those that it could spell
    fim: Rearrangement | None = None

    _migrated = pydantic.model_validator(mode="before")(migrate_manifest)

    @property
    def rule(self) -> TextRule:
        return TextRule(tuple(self.special_tokens), self.single_separator)

    def to_json(self) -> str:
        return self.model_dump_json(indent=2, exclude=None if self.fim else {"fim"})

    def file_names(self) -> list[str]:
        """Returns the names of all files that are written beside the manifest."""
        return [*self.sizes(), NAMES_FILE, *(TEMPLATES if self.conversations else ())]

    def sizes(self) -> dict[str, int]:
        """Returns the bytes that are good in each of the files that grow."""
        sizes = {
            TOKEN_FILE: self.tokens * np.dtype(self.dtype).itemsize,
            STARTS_FILE: self.documents * STARTS_TYPE.itemsize,
        }
        if self.conversations:
            sizes[MASK_FILE] = self.tokens
        if self.has_origins:
            sizes[ORIGINS_FILE] = self.runs * RUN_TYPE.itemsize
        return sizes


def read_manifest(folder: Path) -> TokenManifest:
    path = folder / MANIFEST
    try:
        return TokenManifest.model_validate_json(read_small_text(path, "the manifest", 2**20))
    except pydantic.ValidationError as error:
        if error.errors()[0]["loc"] == ("format_version",):
            raise InputError(f"{path} is not of format version 1 to {FIM_VERSION}. Upgrade torchtitan.") from None
        raise InputError(f"{path} is damaged. Run `torchtitan tokenize` again, into a new folder.") from None


def is_finished(folder: Path) -> bool:
    try:
        manifest = read_manifest(folder)
    except InputError:
        return False
    return manifest.resume_at is None and has_files_of(folder, manifest)


def has_files_of(folder: Path, manifest: TokenManifest) -> bool:
    """Whether the folder's files are as long as the manifest says."""
    needed = {folder / name: size for name, size in manifest.sizes().items()}
    with reading(folder):
        return all(path.exists() and path.stat().st_size >= size for path, size in needed.items())


def lost_text(manifests: Sequence[TokenManifest]) -> str | None:
    """Returns a sentence on the text that their tokenizer has lost, if it has lost any."""
    size, lost = sum(each.text_bytes for each in manifests), sum(each.lost_bytes for each in manifests)
    return describe_loss(lost, size, manifests[0].conversations) if lost else None


def runs_of(places: list[Place], first_document: int) -> np.ndarray:
    """Returns the runs of consecutive documents that came from those places, as [runs, 3]."""
    rows = np.empty(len(places), RUN_TYPE)
    rows[:, 0], rows[:, 1:] = np.arange(len(places)) + first_document, np.reshape(places, (-1, 2))
    begins = np.ones(len(rows), bool)
    begins[1:] = (np.diff(rows, axis=0) != (1, 0, 1)).any(axis=1)
    return rows[begins]


def place_in(run: np.ndarray, document: int) -> Place:
    first, shard, record = run.tolist()
    return shard, record + document - first
