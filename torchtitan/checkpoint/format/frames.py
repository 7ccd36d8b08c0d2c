"""Builds the bytes around a tensor's values that make them a file for `torch.load`, as DCP expects each shard to be.

That file is a zip archive. It is written here and not by `torch.save`, which takes most of a millisecond for each of a
rank's thousands of shards, and whose archives may differ from one version to the next. What `torch.load` reads cannot.
"""

import functools
import pickle
import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.checkpoint.format.index import ALIGNMENT
from torchtitan.storage.folders import PIECE_BYTES

_VALUES = b"archive/data/0"
_ZIP64 = 45  # the version of the zip format that has sizes beyond 4 GiB
_IN_EXTRA_FIELD = 2**32 - 1  # in place of a size or an offset that is given in 64 bits
_CRC_FOLLOWS = 8  # the flag of a member whose CRC comes after its content
_FIRST_DATE = 33  # 1 January 1980
_PADDING_FIELD = b"FB"  # as PyTorch names it
_CRC_BYTES, _CRC_IN_ENTRY = 4, 16


class Frame(NamedTuple):
    head: bytes
    tail: tuple[bytes, ...]  # the CRC goes between these
    length: int  # with the values

    def around(self, values: Tensor) -> Iterator[bytes | memoryview]:
        """Yields the archive of a contiguous tensor on the host, in pieces that share its memory."""
        content, crc = values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data, 0
        yield self.head
        for start in range(0, len(content), PIECE_BYTES):
            piece = content[start : start + PIECE_BYTES]
            crc = zlib.crc32(piece, crc)
            yield piece
        yield crc.to_bytes(_CRC_BYTES, "little").join(self.tail)


@functools.cache
def frame_of(dtype: torch.dtype, shape: torch.Size) -> Frame:
    size, head, directory = shape.numel() * dtype.itemsize, b"", b""
    members = {b"archive/data.pkl": _pickled(dtype, shape), b"archive/byteorder": b"little", b"archive/version": b"3\n"}
    for name, content in members.items():
        fields = _fields(name, 0, zlib.crc32(content), len(content), b"")
        directory += _entry(fields, len(head), name)
        head += b"PK\x03\x04" + fields + name + content

    start = len(head)
    sizes = struct.pack("<2H2Q", 1, 16, size, size)

    def header(padding: int) -> bytes:
        extra = sizes + _PADDING_FIELD + struct.pack("<H", padding) + bytes(padding)
        return b"PK\x03\x04" + _fields(_VALUES, _CRC_FOLLOWS, 0, _IN_EXTRA_FIELD, extra) + _VALUES + extra

    head += header(-(start + len(header(0))) % ALIGNMENT)
    entry = _entry(_fields(_VALUES, _CRC_FOLLOWS, 0, _IN_EXTRA_FIELD, sizes), start, _VALUES + sizes)
    before_crc, after_crc = b"PK\x07\x08", struct.pack("<2Q", size, size)
    directory_start = len(head) + size + len(before_crc) + _CRC_BYTES + len(after_crc)
    end = _end(len(members) + 1, directory_start, len(directory) + len(entry))
    tail = before_crc, after_crc + directory + entry[:_CRC_IN_ENTRY], entry[_CRC_IN_ENTRY + _CRC_BYTES :] + end
    return Frame(head, tail, len(head) + size + len(bytes(_CRC_BYTES).join(tail)))


def _fields(name: bytes, flags: int, crc: int, size: int, extra: bytes) -> bytes:
    """Packs what a member's header and its entry in the directory have in common. Nothing is compressed."""
    return struct.pack("<5H3I2H", _ZIP64, flags, 0, 0, _FIRST_DATE, crc, size, size, len(name), len(extra))


def _entry(fields: bytes, offset: int, name_and_extra: bytes) -> bytes:
    return (
        b"PK\x01\x02" + struct.pack("<H", _ZIP64) + fields + struct.pack("<3H2I", 0, 0, 0, 0, offset) + name_and_extra
    )


def _end(members: int, start: int, length: int) -> bytes:
    """Says where the directory is: in 64 bits, then where that record is, and then in 32 bits."""
    record = struct.pack("<2H2I4Q", _ZIP64, _ZIP64, 0, 0, members, members, length, start)
    return (
        (b"PK\x06\x06" + struct.pack("<Q", len(record)) + record)
        + (b"PK\x06\x07" + struct.pack("<IQI", 0, start + length, 1))
        + (b"PK\x05\x06" + struct.pack("<4H2IH", 0, 0, members, members, length, min(start, _IN_EXTRA_FIELD), 0))
    )


def _pickled(dtype: torch.dtype, shape: torch.Size) -> bytes:
    """Returns the pickle of `_rebuild_tensor_v3(storage, 0, shape, strides, False, OrderedDict(), dtype)`."""

    def plain(*values: object) -> bytes:
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    def named(module: str, name: str) -> bytes:
        return pickle.GLOBAL + f"{module}\n{name}\n".encode()

    strides = tuple(shape[axis + 1 :].numel() for axis in range(len(shape)))
    storage = plain("storage") + named("torch.storage", "UntypedStorage")
    storage += plain("0", "cpu", shape.numel() * dtype.itemsize)
    arguments = pickle.MARK + storage + pickle.TUPLE + pickle.BINPERSID + plain(0, tuple(shape), strides, False)
    arguments += named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments += named("torch", str(dtype).removeprefix("torch."))
    call = named("torch._utils", "_rebuild_tensor_v3") + pickle.MARK + arguments + pickle.TUPLE + pickle.REDUCE
    return pickle.PROTO + bytes([2]) + call + pickle.STOP
