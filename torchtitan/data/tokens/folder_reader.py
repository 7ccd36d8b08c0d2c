"""Reads a token folder: the output of `torchtitan tokenize`, or an entry of the cache."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.files.listing import MANIFEST, MASK_FILE, NAMES_FILE, ORIGINS_FILE, STARTS_FILE, TOKEN_FILE
from torchtitan.data.tokens.corpus import Corpus
from torchtitan.data.tokens.disk_array import DiskArray, StampedFile
from torchtitan.data.tokens.manifest import RUN_TYPE, STARTS_TYPE, Place, TokenManifest, place_in, read_manifest
from torchtitan.data.tokens.token_file import IndexedFile, Origin
from torchtitan.errors import InputError
from torchtitan.storage.errors import reading


class TokenFolder(IndexedFile):
    def __init__(self, folder: Path, text: ShardedText | None = None) -> None:
        """A cache gives the `text`: it is keyed by content, so the files may have had other names when it was made."""
        self.folder, self.text = folder, text
        self.manifest = manifest = read_manifest(folder)
        if manifest.resume_at is not None:
            raise InputError(f"{folder} is unfinished. Run the same `torchtitan tokenize` again, and it will go on.")
        with reading(folder):
            tokens = DiskArray(StampedFile.at(folder / TOKEN_FILE), np.dtype(manifest.dtype), manifest.tokens)
            starts = DiskArray(StampedFile.at(folder / STARTS_FILE), STARTS_TYPE, manifest.documents)
            if manifest.conversations:
                self.mask = DiskArray(StampedFile.at(folder / MASK_FILE), np.dtype(bool), manifest.tokens)
        for stored in filter(None, (tokens, starts, self.mask)):
            stored.check_size(MANIFEST)
        super().__init__(tokens, starts)

    @property
    def is_cached(self) -> bool:
        return self.text is not None

    def origins(self, low: int, high: int) -> list[Origin]:
        """Only this opens the files of origins, and training never calls it."""
        documents = self._documents(low, high)
        if not self.manifest.has_origins:
            return self._numbered(documents)
        places = [self._place(document) for document in documents]
        if not all(0 <= shard < len(self._names) for shard, _ in places):
            raise self._damaged(ORIGINS_FILE)
        return [Origin(self._names[shard], record) for shard, record in places]

    def places(self) -> np.ndarray:
        """Returns the shard and the record of every document, as [documents, 2]."""
        runs, documents = self._runs.read(0, self._runs.length), np.arange(self.manifest.documents)
        firsts, shards, records = runs[runs[:, 0].searchsorted(documents, "right") - 1].T
        return np.stack([shards, records + documents - firsts], axis=1)

    def _place(self, document: int) -> Place:
        if not (count := self._runs.count_below(document + 1)):
            raise self._damaged(ORIGINS_FILE)
        return place_in(self._runs.read(count - 1, count)[0], document)

    @functools.cached_property
    def _runs(self) -> DiskArray:
        with reading(self.folder):
            runs = DiskArray(StampedFile.at(self.folder / ORIGINS_FILE), RUN_TYPE, self.manifest.runs)
        runs.check_size(MANIFEST)
        return runs

    @functools.cached_property
    def _names(self) -> Sequence[str]:
        if self.text:
            return self.text.names
        try:
            with reading(self.folder):
                names = json.loads((self.folder / NAMES_FILE).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError):
            names = None
        if not isinstance(names, list):
            raise self._damaged(NAMES_FILE)
        return names

    def _damaged(self, name: str) -> InputError:
        return InputError(f"{self.folder / name} is damaged. Copy it or make it again.")


def folders_of(corpus: Corpus) -> list[TokenFolder]:
    """Returns those of its files that this package wrote."""
    return [file for file in corpus.files if isinstance(file, TokenFolder)]


def manifests_of(corpus: Corpus) -> list[TokenManifest]:
    return [folder.manifest for folder in folders_of(corpus)]
