"""Parquet and Arrow: only the text's column is read, a batch of rows at a time."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from torchtitan.data.chat.records import RestoredRecord, conversation_columns, conversation_of
from torchtitan.data.documents.json_values import parse_json
from torchtitan.data.documents.records import Malformed, clean, find_column, missing_column, titled
from torchtitan.progress import advance
from torchtitan.storage.errors import is_transient

_ROWS, _BATCH_BYTES = 256, 2**20
_Wanted = Callable[[Any], list[str]]  # from a schema to the columns that are read


def read_columns(raw: IO[bytes], field: str, title: str | None, messages: str, skip: int) -> Iterator[str]:
    """Yields each row's text or conversation, from row `skip` on."""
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
                    restorers = {name: restorer(batch.column(name).type) for name in names}
                    for row in rows:
                        yield conversation_of(RestoredRecord(dict(zip(names, row, strict=True)), restorers), messages)
                    continue
                columns = [_texts(batch.column(name)[start : start + _ROWS], name) for name in names]
                yield from map(titled, *columns) if title else columns[0]
            if skip:
                advance()
            skip = max(0, skip - len(batch))
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and is_transient(error):
            raise
        raise Malformed(f"the file is cut short, or is not Parquet or Arrow: {str(error).rstrip('.')}") from None


def _texts(values: Any, name: str) -> Iterator[str]:
    return (clean(_decoded(value), repr(name)) for value in values)


def restorer(kind: Any, is_parsed: bool = False) -> Callable[[Any], Any]:
    """Returns a function from a value of that Arrow type, as Python, to the JSON value that was stored.

    A struct has the fields of all rows, so its nulls are dropped. Those within Arrow's JSON type are data.
    `is_parsed` says that `datasets` has parsed the values of that type already.
    """
    restore: Callable[[Any], Any]
    if isinstance(kind, pa.BaseExtensionType):
        is_text = kind.extension_name == "arrow.json" and not is_parsed
        restore = _from_json if is_text else restorer(kind.storage_type, is_parsed)
    elif pa.types.is_struct(kind):
        members = {field.name: restorer(field.type, is_parsed) for field in kind}

        def restore(value: Any) -> Any:
            restored = {name: members[name](item) for name, item in value.items() if item is not None}
            # `datasets` stores a text that spells JSON, such as the answer "42", without quotes.
            is_said = restored.get("role") in ("system", "user", "assistant") and isinstance(value.get("content"), str)
            if is_said and not _is_text(restored["content"]):
                restored["content"] = value["content"]
            return restored
    elif pa.types.is_map(kind):
        member = restorer(kind.item_type, is_parsed)

        def restore(value: Any) -> Any:
            return {str(name): member(item) for name, item in value}
    elif pa.types.is_nested(kind) and not pa.types.is_union(kind):
        member = restorer(kind.value_type, is_parsed)

        def restore(value: Any) -> Any:
            return [*map(member, value)]
    else:
        return _text_if_bytes
    return lambda value: None if value is None else restore(value)


def _is_text(content: Any) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and "type" in part for part in content)
    return isinstance(content, str)


def _from_json(text: Any) -> Any:
    try:
        return parse_json(text) if isinstance(text, str) else text
    except json.JSONDecodeError as error:
        raise Malformed(f"a value of Arrow's JSON type is not JSON: {error.msg}. Mend or remove it") from None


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
    """Returns how many rows to read at once, which is fewer where each row is a book."""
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
        return _text_if_bytes(scalar.as_py())
    except UnicodeDecodeError as error:
        raise _not_text(error) from None


def _text_if_bytes(value: Any) -> Any:
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise _not_text(error) from None


def _not_text(error: UnicodeDecodeError) -> Malformed:
    return Malformed(f"the value is not text at its byte {error.start}. Save it as UTF-8")
