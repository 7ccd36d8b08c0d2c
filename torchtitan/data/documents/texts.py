"""Local text as shards of documents: the user's files, and `sample`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import xxhash

from torchtitan.data.documents.local import LocalFile
from torchtitan.data.documents.reader import DocumentReader, ReadOptions, ShardedText, TextChunk
from torchtitan.data.documents.records import FileCursor, after
from torchtitan.data.documents.sample import read_sample
from torchtitan.data.files.stamp import readable_stat
from torchtitan.progress import advance
from torchtitan.storage.errors import reading
from torchtitan.storage.files import digest_of

_PROBED_FILES, _PROBES, _PROBE_BYTES = 64, 16, 2**14


class CountingReader:
    """A `ShardReader` whose cursor is just the number of texts read so far."""

    bytes_read = 0

    def __init__(self, texts_from_start: Iterable[str], start: FileCursor) -> None:
        self._texts, self._records = texts_from_start, start.records

    def __iter__(self) -> Iterator[TextChunk]:
        for text in self._texts:
            self._records += 1
            yield TextChunk(text, record=self._records)

    def tell(self) -> FileCursor:
        return FileCursor(self._records)


def files_text(files: Sequence[Path], options: ReadOptions, identity: str | Callable[[], str]) -> ShardedText:
    """Opens local files, which must not change from now on. A function for the identity is called after that."""
    local = [LocalFile(file) for file in files]
    return ShardedText(
        identity if isinstance(identity, str) else identity(),
        [file.size for file in local],
        lambda index, start: DocumentReader(local[index], options, start),
        _names(files),
    )


def sample_text(files: Sequence[Path], identity: str) -> ShardedText:
    def open_shard(index: int, start: FileCursor) -> CountingReader:
        with reading(files[index]):
            return CountingReader(after(start.records, read_sample(files[index])), start)

    return ShardedText(identity, _sizes(files), open_shard, _names(files))


def sampled_identity(files: Sequence[Path], variant: str) -> str:
    """Returns a digest of the files' sizes and of excerpts, since a stream starts without reading them all."""
    sizes, digest = _sizes(files), xxhash.xxh3_128()
    for index in range(0, len(files), -(-len(files) // _PROBED_FILES)):
        with reading(files[index]), files[index].open("rb") as file:
            for start in range(0, sizes[index], max(_PROBE_BYTES, sizes[index] // _PROBES)):
                file.seek(start)
                digest.update(file.read(_PROBE_BYTES))
                advance()
    return digest_of(variant, sizes, digest.hexdigest())


def _names(files: Sequence[Path]) -> list[str]:
    return [*map(str, files)]


def _sizes(files: Sequence[Path]) -> list[int]:
    return [readable_stat(file).st_size for file in files]
