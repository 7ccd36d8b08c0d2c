"""Records that `datasets` or a plugin's loader reads."""

import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets

from torchtitan.data.chat.records import MESSAGES, RestoredRecord, conversation_columns, conversation_of, document_of
from torchtitan.data.documents.arrow import restorer
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.documents.records import FileCursor, Malformed, after, clean, text_of, titled
from torchtitan.data.documents.texts import CountingReader, sampled_identity
from torchtitan.data.files.listing import files_at
from torchtitan.data.registry import REGISTERED
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, RunError, either
from torchtitan.progress import advance
from torchtitan.storage.errors import error_for, is_transient, short_message
from torchtitan.storage.files import digest_of
from torchtitan.storage.hub import retrying_hub_requests
from torchtitan.storage.locations import is_url
from torchtitan.storage.retry import RetryPolicy

_MAX_EARLY_ENDS = 3  # a file that ends at the same record this often is truncated; the connection is not at fault
_NETWORK_PACKAGES = ("aiohttp", "httpcore", "httpx", "urllib3")
_ROWS = 256
_MOST_SHARDS = 256


def is_network_fault(error: Exception) -> bool:
    # A compressed file that stops early raises EOFError.
    lost = isinstance(error, OSError | EOFError) or type(error).__module__.startswith(_NETWORK_PACKAGES)
    return lost or is_transient(error)


@dataclass
class _RetriedRecords:
    """Opens shards of records that come from someone else's code, perhaps over a connection that drops."""

    name: str
    rows: Callable[[int, int], Iterator[Any]]  # of a shard, after skipping so many
    text_of: Callable[[Any], str]
    diagnose: Callable[[int, Exception], None]  # raises an error of its own, if it knows a better one
    answered: bool = False

    def open(self, shard: int, start: FileCursor) -> CountingReader:
        return CountingReader(self._texts(shard, start.records), start)

    def _texts(self, shard: int, skip: int) -> Iterator[str]:
        for number, row in enumerate(self._retried(shard, skip), skip + 1):
            try:
                yield self.text_of(row)
            except Malformed as error:
                raise InputError(f"{self.name}, shard {shard}, record {number}: {error}.") from None

    def _retried(self, shard: int, done: int) -> Iterator[Any]:
        retry, early_ends = RetryPolicy(f"shard {shard} of {self.name}", self.answered), 0
        while True:
            before = done
            try:
                for row in self.rows(shard, done):
                    done, self.answered = done + 1, True
                    yield row
                return
            except Exception as error:
                self.diagnose(shard, error)
                if not is_network_fault(error):
                    raise
                if done > before:
                    retry.reset()
                    early_ends = 0
                early_ends += isinstance(error, EOFError)
                if early_ends == _MAX_EARLY_ENDS:
                    raise InputError(
                        f"{self.name}, shard {shard} is cut short after record {done:,}: {short_message(error)}. "
                        "Replace it."
                    ) from None
                retry.back_off(error)


def configure_datasets() -> None:
    datasets.disable_progress_bars()
    # Its own retries would hold a dead connection for minutes before ours open a new one.
    for action in ("READ", "OPEN"):
        setattr(datasets.config, f"STREAMING_{action}_MAX_RETRIES", 2)
        setattr(datasets.config, f"STREAMING_{action}_RETRY_INTERVAL", 0.2)
    # It would report each use of a file reader to a counter on the internet, even for local files.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False  # sizes from a second server, which a stream does not need


def registered_text(spec: SourceSpec, messages: str = MESSAGES) -> ShardedText:
    """Opens the dataset that a plugin has registered. An iterable that is not of `datasets` is one shard."""
    loaded = load_registered(spec)
    if isinstance(loaded, datasets.IterableDataset):
        return iterable_text(spec, loaded, messages)

    def rows(shard: int, skip: int) -> Iterator[Any]:
        return after(skip, loaded if isinstance(loaded, Sequence) else _call_loader(spec))

    return _text_of(spec, _RetriedRecords(spec.label, rows, _processing(spec, messages), lambda shard, error: None), 1)


def load_registered(spec: SourceSpec) -> Any:
    """Returns what the plugin's loader gives, with a `datasets.Dataset` made iterable."""
    spec.check_secret()
    configure_datasets()
    try:
        loaded = _call_loader(spec)
    except Exception as error:
        if not is_network_fault(error):
            raise  # a fault in the plugin keeps its traceback
        message = f"The loader of {spec.dataset!r} failed: {short_message(error)}. Check {spec.path_key}."
        raise error_for(error, message) from None
    if isinstance(loaded, Mapping):
        raise InputError(f"The loader of {spec.dataset!r} returns the splits {either(loaded)}. Return one of them.")
    if isinstance(loaded, datasets.Dataset):
        return loaded.to_iterable_dataset(max(1, min(len(loaded) // _ROWS, _MOST_SHARDS)))
    return loaded


def _call_loader(spec: SourceSpec) -> Any:
    loader = REGISTERED[spec.name or ""].loader
    arguments = [spec.path] if inspect.signature(loader).parameters else []
    with retrying_hub_requests(spec.label):
        return loader(*arguments)


def _processing(spec: SourceSpec, messages: str) -> Callable[[Any], str]:
    if (entry := REGISTERED.get(spec.name or "")) and (processor := entry.processor):
        return lambda record: _processed(processor(record))
    if title := spec.title_field:
        return functools.partial(_article, title=title)
    return functools.partial(document_of, field=spec.text_field, messages=messages)


def _article(record: Any, title: str) -> str:
    text = text_of(record, "text")
    return titled(text_of(record, title), text) if text else ""


def _processed(result: Any) -> str:
    if isinstance(result, list) and result and isinstance(result[0], Mapping):
        return conversation_of({MESSAGES: result})
    return clean(result, "what its processor returns")


def _restorers(spec: SourceSpec, features: Any, messages: str) -> dict[str, Callable[[Any], Any]]:
    """Returns a `restorer` for each column of a conversation. A plugin's processor gets its records unchanged."""
    if not features or ((entry := REGISTERED.get(spec.name or "")) and entry.processor):
        return {}
    schema = features.arrow_schema
    return {name: restorer(schema.field(name).type, True) for name in conversation_columns(schema.names, messages)}


def iterable_text(spec: SourceSpec, dataset: Any, messages: str = MESSAGES) -> ShardedText:
    """Opens a `datasets.IterableDataset`, with the shards that it has."""
    count, restorers = dataset.num_shards, _restorers(spec, dataset.features, messages)

    def batches(shard: int) -> Iterator[dict[str, Any]]:
        # Plain iteration would divide the shard again among loader workers.
        rest = dataset.shard(count, shard).iter(_ROWS)
        while True:
            with listed_files_exist(), retrying_hub_requests(spec.label, answered=True):
                batch = next(rest, None)
            if batch is None:
                return
            yield batch

    def rows(shard: int, skip: int) -> Iterator[Any]:
        for batch in batches(shard):
            columns = [column[skip:] for column in batch.values()]
            if skip:
                advance()
            skip = max(0, skip - len(next(iter(batch.values()), ())))
            records = (dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True))
            yield from (RestoredRecord(record, restorers) for record in records) if restorers else records

    def diagnose(shard: int, error: Exception) -> None:
        if not (isinstance(error, RunError) or spec.name in REGISTERED or is_network_fault(error)):
            raise InputError(f"`datasets` cannot read shard {shard} of {spec.label}: {short_message(error)}.") from None

    return _text_of(spec, _RetriedRecords(spec.label, rows, _processing(spec, messages), diagnose), count)


@contextlib.contextmanager
def listed_files_exist() -> Iterator[None]:
    """`datasets` checks a file that it has listed once more, and takes any failure of that request for absence."""
    try:
        yield
    except FileNotFoundError as error:
        if type(error) is FileNotFoundError and not error.__cause__ and re.match(r"\w+://", str(error)):
            raise ConnectionError(
                f"{str(error).rpartition('::')[2]} is listed, but the server did not send it"
            ) from None
        raise


def _text_of(spec: SourceSpec, records: _RetriedRecords, shards: int) -> ShardedText:
    has_files = spec.name in REGISTERED and not is_url(spec.path or "")
    files = files_at(spec.path) if has_files and spec.path else []  # a plugin's loader presumably reads these
    names = [f"{spec.label}, shard {shard}" for shard in range(shards)]
    text = ShardedText("", [1] * shards, records.open, names, sampled=files, may_change=True, has_sizes=False)
    return text._replace(identity=identity_by_excerpt(spec, first_texts(text), shards, files))


def first_texts(text: ShardedText) -> list[str]:
    return [chunk.text for chunk in itertools.islice(text.open(0, FileCursor()), _ROWS)]


def identity_by_excerpt(spec: SourceSpec, excerpt: list[str], shards: int, files: Sequence[Path]) -> str:
    """The first records stand for the content, since reading all of it would take days."""
    return digest_of(spec.name, sampled_identity(files, "") if files else "", spec.text_field, shards, excerpt)
