"""Reads a token folder: the output of `torchtitan tokenize`, or an entry of the cache."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from torchtitan.data.documents.reader import ShardedText, TextChunk
from torchtitan.data.files.listing import MANIFEST, MASK_FILE, NAMES_FILE, ORIGINS_FILE, STARTS_FILE, TOKEN_FILE
from torchtitan.data.tokens.disk_array import DiskArray, StampedFile
from torchtitan.data.tokens.encoding import encode
from torchtitan.data.tokens.origins import RUN_TYPE, Place, place_in, runs_by_reading
from torchtitan.data.tokens.token_file import IndexedFile, Origin
from torchtitan.data.tokens.token_folder import STARTS_TYPE, read_manifest
from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.storage.errors import reading
from torchtitan.tokenizer.base import Tokenizer
from torchtitan.tokenizer.rule import FIRST_RULE

_COMPARED_TOKENS = 2**15


class TokenFolder(IndexedFile):
    def __init__(self, folder: Path, text: ShardedText | None = None) -> None:
        """A cache gives the `text`: it is keyed by content, so the files may have had other names when it was made."""
        self.folder, self._text = folder, text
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
        return self._text is not None

    def is_made_by(self, tokenizer: Tokenizer) -> bool:
        if self.manifest.tokenizer == tokenizer.fingerprint:
            return True
        if self.manifest.vocabulary:
            return self.manifest.vocabulary == tokenizer.vocabulary_digest
        if alike := self._encodes_alike(tokenizer):
            logger.info(f"{self.folder} is of version 1, and this run's tokenizer reproduces its first tokens.")
        return alike

    def _encodes_alike(self, tokenizer: Tokenizer) -> bool:
        """Version 1 has only the fingerprint, which also differs for a copy with another tokenizer_config.json."""
        stop, tokenizer = min(self.tokens.length, _COMPARED_TOKENS), tokenizer.with_rule(FIRST_RULE)
        tokens = self.tokens.read(0, stop)
        if tokens.max() >= tokenizer.vocab_size:
            return False
        for number, document in enumerate(documents := np.split(tokens, self.starts(0, stop)[1:]), 1):
            ids = document.tolist()
            text = tokenizer.decode([token for token in ids if token not in (tokenizer.bos_id, tokenizer.eos_id)])
            again = encode([TextChunk(text)], tokenizer).tokens.tolist()
            if number == len(documents) and stop < self.tokens.length:  # it may be cut inside a word
                ids, again = ids[: len(ids) // 2], again[: len(ids) // 2]
            if ids != again:
                return False
        return True

    def origins(self, low: int, high: int) -> list[Origin]:
        """Only this opens the files that say so, and training never calls it."""
        documents = self._documents(low, high)
        if self.manifest.format_version == 1 and not self._text:
            return self._numbered(documents)
        places = [self._place(document) for document in documents]
        if not all(0 <= shard < len(self._names) for shard, _ in places):
            raise self._damaged(ORIGINS_FILE)
        return [Origin(self._names[shard], record) for shard, record in places]

    def _place(self, document: int) -> Place:
        if self.manifest.format_version == 1:
            return place_in(self._reread[self._reread[:, 0].searchsorted(document + 1) - 1], document)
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
    def _reread(self) -> np.ndarray:
        assert self._text
        logger.info(f"The cache in {self.folder} does not record its documents' files, so the text is read again.")
        return np.concatenate([*runs_by_reading(self._text)])

    @functools.cached_property
    def _names(self) -> Sequence[str]:
        if self._text:
            return self._text.names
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
