"""What `torch.save` puts around a tensor's values, which is the form in which DCP expects each shard.

A call of it takes most of a millisecond in Python, and a rank of a large model has thousands of shards. But its zip
archives of tensors of one dtype and shape differ only in the values and their CRC, so one call serves them all.
"""

import functools
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchtitan.checkpoint.folders import PIECE_BYTES

_MEMBER = b"archive/data/0"
_END_BYTES = 2**13  # more than stands before or after the values
_DESCRIPTOR = b"PK\x07\x08"  # follows a member's content, and is followed by its CRC
_CRC_BEFORE_NAME = 30  # in the archive's directory
_CRC_BYTES = 4


class Frame(NamedTuple):
    head: bytes
    tail: tuple[bytes, ...]  # the CRC goes between these
    length: int  # with the values

    def around(self, values: Tensor) -> Iterator[bytes | memoryview]:
        """The archive of a contiguous tensor on the host, in pieces that share its memory."""
        content, crc = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data, 0
        yield self.head
        for start in range(0, len(content), PIECE_BYTES):
            piece = content[start : start + PIECE_BYTES]
            crc = zlib.crc32(piece, crc)
            yield piece
        yield crc.to_bytes(_CRC_BYTES, "little").join(self.tail)


class _Ends:
    """A stream that keeps only how it begins and ends."""

    def __init__(self) -> None:
        self.first, self.last, self.length = b"", b"", 0

    def write(self, data: Any) -> int:
        self.first += bytes(data[: _END_BYTES - len(self.first)])
        self.last = (self.last + bytes(data[-_END_BYTES:]))[-_END_BYTES:]
        self.length += len(data)
        return len(data)

    def flush(self) -> None:
        """`torch.save` calls it."""


@functools.cache
def frame_of(dtype: torch.dtype, shape: torch.Size) -> Frame:
    zeros, ends = np.zeros(shape.numel() * dtype.itemsize, np.uint8), _Ends()  # never written, so it takes no memory
    torch.save(torch.from_numpy(zeros).view(dtype).view(shape), ends)  # type: ignore[arg-type]
    # In a member's header, its name stands between a length and a field of that length.
    name = ends.first.index(_MEMBER)
    header = name + len(_MEMBER) + int.from_bytes(ends.first[name - 2 : name], "little")
    tail = ends.last[header + zeros.nbytes - ends.length :]
    second = tail.index(_MEMBER) - _CRC_BEFORE_NAME
    between, rest = tail[len(_DESCRIPTOR) + _CRC_BYTES : second], tail[second + _CRC_BYTES :]
    assert tail[second : second + _CRC_BYTES].join([_DESCRIPTOR, between, rest]) == tail, "torch.save has changed"
    return Frame(ends.first[:header], (_DESCRIPTOR, between, rest), ends.length)
