"""Unpacks gzip, zstd, xz and bzip2."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Iterator
from typing import IO, Any

_GZIP, _ZSTD, _ZSTD_SKIPPABLE = b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"
_XZ, _BZIP2 = b"\xfd7zXZ\x00", re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_ZSTD_WINDOW, _ZSTD_INPUT = 2**31, 2**13  # that of `zstd --long=31`; few enough bytes to bound what they unpack to


def decompressed(raw: IO[bytes]) -> Any:
    """Returns the unpacked stream. The content decides, since browsers unpack a download and keep its name."""
    magic = raw.read(10)
    raw.seek(0)
    if magic.startswith(_GZIP):
        return gzip.GzipFile(fileobj=raw)
    if magic[:4] in (_ZSTD, _ZSTD_SKIPPABLE):
        return _Zstd(raw)
    if magic.startswith(_XZ):
        return lzma.LZMAFile(raw)
    if _BZIP2.match(magic):
        return bz2.BZ2File(raw)
    return raw


class _Zstd(io.RawIOBase):
    """Unpacks frame by frame, since `zstandard`'s reader ignores truncation, and PyArrow's refuses long windows."""

    def __init__(self, raw: IO[bytes]) -> None:
        self._parts, self._held, self._offset = self._unpacked(raw), memoryview(b""), 0

    @staticmethod
    def _unpacked(raw: IO[bytes]) -> Iterator[bytes]:
        import zstandard

        decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        frame = decompressor.decompressobj()
        while data := raw.read(_ZSTD_INPUT):
            while data:
                frame = decompressor.decompressobj() if frame.eof else frame
                try:
                    part = frame.decompress(data)
                except zstandard.ZstdError as error:
                    raise OSError(str(error)) from None
                data = frame.unused_data if frame.eof else b""
                if part:
                    yield part
        if not frame.eof:
            raise EOFError("Truncated zstd stream")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._held = self._held or memoryview(next(self._parts, b""))
        count = min(len(buffer), len(self._held))
        buffer[:count], self._held = self._held[:count], self._held[count:]
        self._offset += count
        return count

    def tell(self) -> int:
        return self._offset
