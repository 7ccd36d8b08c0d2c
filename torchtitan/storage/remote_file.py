"""A remote file that reads like a local one. It is fetched a block at a time, when a block is first read."""

import contextlib
import io
import os
from dataclasses import dataclass
from typing import IO, Any

from torchtitan.redaction import public, url_parts
from torchtitan.storage.block_cache import BlockCache
from torchtitan.storage.files import digest_of
from torchtitan.storage.retry import RetryPolicy
from torchtitan.storage.transport import RemoteEntry, fetch

FIRST_BLOCK_BYTES, BLOCK_BYTES = 2**18, 2**22  # they double in between: a stream begins many files at once
_UNASKED_SHARE = 8  # of the cache, that one answer from a server that ignores ranges may fill


@dataclass(frozen=True)
class RemoteFile:
    entry: RemoteEntry
    cache: BlockCache
    listing_id: str  # stands in for a version that the server does not give
    kind: str | None = None  # the file's format, for its reader

    @property
    def name(self) -> str:
        return public(self.entry.url)

    @property
    def identity(self) -> object:
        return self._key(0)

    def open(self) -> io.RawIOBase:
        return _BlockReader(self)

    def block(self, start: int, cached: bool = True) -> IO[bytes]:
        """Opens a block: on disk if the cache has room for it, so that an open file costs no memory."""
        if cached and (kept := self._from_cache(start)):
            return kept
        data = self._download(start)
        kept = self._from_cache(start) if cached else None
        return kept or io.BytesIO(data)

    def _key(self, start: int) -> str:
        """The user and the query may choose the data, so they count. A digest of a password could be guessed at."""
        url = "".join("".join(part._replace(user=part.user.partition(":")[0])) for part in url_parts(self.entry.url))
        return digest_of(url, self.entry.size, self.entry.version or self.listing_id, start, self.length(start))

    def length(self, start: int) -> int:
        return min(max(start, FIRST_BLOCK_BYTES), BLOCK_BYTES, self.entry.size - start)

    def _from_cache(self, start: int) -> IO[bytes] | None:
        if kept := self.cache.open(self._key(start)):
            with contextlib.suppress(OSError):
                if os.fstat(kept.fileno()).st_size == self.length(start):  # a crash may have cut it short
                    return kept
            kept.close()
        return None

    def _download(self, start: int) -> bytearray:
        """Downloads the blocks, and keeps any others that arrive. After a fault it asks only for the rest."""
        retry, end = RetryPolicy(self.name), start + self.length(start)
        at, held = start, bytearray()  # the block that is arriving, and its bytes so far
        furthest, wanted = 0, None
        while wanted is None:
            try:
                for offset, data in fetch(self.entry, at + len(held), end):
                    if offset != at + len(held):
                        if offset:
                            raise OSError(f"the server sent byte {offset:,} in place of {at + len(held):,}")
                        at, held = 0, bytearray()
                    held += data
                    while 0 < (length := self.length(at)) <= len(held):
                        block, held = held[:length], held[length:]
                        self.cache.keep(self._key(at), block)
                        if at == start:
                            wanted = block
                        at += length
                    if at + len(held) > furthest:
                        furthest = at + len(held)
                        retry.reset()
                    if at + len(held) > end + self.cache.bound // _UNASKED_SHARE:
                        break
                if wanted is None:
                    raise ConnectionError(f"the answer ended at byte {at + len(held):,}")
            except Exception as error:
                if wanted is None:
                    retry.wait(error)
        return wanted


def _block_start(position: int) -> int:
    if position >= BLOCK_BYTES:
        return position - position % BLOCK_BYTES
    return 2 ** (position.bit_length() - 1) if position >= FIRST_BLOCK_BYTES else 0


class _BlockReader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._position = file, 0
        self._block: IO[bytes] = io.BytesIO()
        self._start: int | None = None  # of that block

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._file.entry.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills the buffer, since PyArrow takes a short read for the end."""
        view = memoryview(buffer).cast("B")
        count, filled = min(len(view), self._file.entry.size - self._position), 0
        while filled < count:
            start = _block_start(self._position)
            within = self._position - start
            data = self._read(start, within, min(count - filled, self._file.length(start) - within))
            view[filled : filled + len(data)] = data
            filled, self._position = filled + len(data), self._position + len(data)
        return filled

    def _read(self, start: int, within: int, count: int) -> bytes:
        if start != self._start:
            self._hold(start, cached=True)
        with contextlib.suppress(OSError):  # on a shared file system, another node may have evicted it
            self._block.seek(within)
            if data := self._block.read(count):
                return data
        self._hold(start, cached=False)
        self._block.seek(within)
        return self._block.read(count)

    def _hold(self, start: int, cached: bool) -> None:
        self._block.close()
        self._start = None
        self._block = self._file.block(start, cached)
        self._start = start

    def close(self) -> None:
        self._block.close()
        super().close()
