"""Parquet and Arrow: only the text's column is read, a batch of rows at a time."""

from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from torchtitan.data.chat.records import conversation_columns, conversation_of
from torchtitan.data.readers.records import Malformed, clean, find_column, missing_column, titled
from torchtitan.faults import is_passing
from torchtitan.runtime.progress import advance

_ROWS, _BATCH_BYTES = 256, 2**20
_Wanted = Callable[[Any], list[str]]  # from a schema to the columns that are read


def read_columns(raw: IO[bytes], field: str, title: str | None, messages: str, skip: int) -> Iterator[str]:
    """From row `skip` on."""
    fields, is_chat = [title, field] if title else [field], False

    def wanted(schema: Any) -> list[str]:
        nonlocal is_chat
        chat = [] if find_column(schema.names, field) else conversation_columns(schema.names, messages)
        is_chat = bool(chat)
        return chat or [_column(schema, field) for field in fields]

    try:
        magic = raw.read(6)
        raw.seek(0)
        names, batches, skip = (
            _parquet(raw, wanted, skip) if magic.startswith(b"PAR1") else _arrow(raw, wanted, skip, magic)
        )
        for batch in batches:
            for start in range(skip, len(batch), _ROWS):
                if is_chat:
                    rows = zip(
                        *(map(_decoded, batch.column(name)[start : start + _ROWS]) for name in names), strict=True
                    )
                    yield from (conversation_of(dict(zip(names, row, strict=True)), messages) for row in rows)
                    continue
                columns = [_texts(batch.column(name)[start : start + _ROWS], name) for name in names]
                yield from map(titled, *columns) if title else columns[0]
            if skip:
                advance()
            skip = max(0, skip - len(batch))
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and is_passing(error):
            raise
        raise Malformed(f"the file is cut short, or is not Parquet or Arrow: {str(error).rstrip('.')}") from None


def _texts(values: Any, name: str) -> Iterator[str]:
    return (clean(_decoded(value), repr(name)) for value in values)


def _column(schema: Any, field: str) -> str:
    if (name := find_column(schema.names, field)) is None:
        raise missing_column(schema.names, field)
    return name


def _parquet(raw: IO[bytes], wanted: _Wanted, skip: int) -> tuple[list[str], Iterator[Any], int]:
    file, first = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False), 0
    names = wanted(file.schema_arrow)
    while first < file.num_row_groups and skip >= (rows := file.metadata.row_group(first).num_rows):
        first, skip = first + 1, skip - rows
    groups = (
        file.iter_batches(_batch_rows(file.metadata.row_group(group)), [group], names, False)
        for group in range(first, file.num_row_groups)
    )
    return names, (batch for group in groups for batch in group), skip


def _batch_rows(group: Any) -> int:
    """Fewer where each row is a book."""
    return max(1, min(_ROWS, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))


def _arrow(raw: IO[bytes], wanted: _Wanted, skip: int, magic: bytes) -> tuple[list[str], Iterator[Any], int]:
    if magic == b"ARROW1":
        file = pa.ipc.open_file(raw)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = file = pa.ipc.open_stream(raw)
    return wanted(file.schema), batches, skip


def _decoded(scalar: Any) -> Any:
    try:
        value = scalar.as_py()
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise Malformed(f"the value is not text at its byte {error.start}. Save it as UTF-8") from None
