"""Hugging Face `datasets`, streamed: from the hub, from URLs, from local copies, and from a plugin's loader."""

import contextlib
import functools
import glob
import inspect
import io
import itertools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit

import datasets
import fsspec

from torchtitan.data.files import ARROW, JSON, PARQUET, TABLE, TEXT, files_at, find_files, is_url, kind_of
from torchtitan.data.names import HUB_ID, ON_THE_HUB, SourceSpec, is_hub_id
from torchtitan.data.readers.documents import Documents, Reading, trimmed
from torchtitan.data.readers.records import FileCursor, after, clean, text_of
from torchtitan.data.readers.texts import sampled_identity
from torchtitan.data.registry import REGISTERED, Registered
from torchtitan.data.streaming.remote import Records, is_network_fault
from torchtitan.data.tokens.cache import digest_of
from torchtitan.data.tokens.token_folder import Text
from torchtitan.errors import InputError, RunError, either, shown
from torchtitan.faults import failure, gist, is_passing
from torchtitan.runtime.log import logger
from torchtitan.runtime.progress import advance
from torchtitan.text_files import decoded

_ROWS = 256
_FEW_SHARDS = 256
_MAX_URLS = 2**16
_NUMBER_RANGE = re.compile(r"\{(\d{1,9})\.\.(\d{1,9})\}")
_SPLITS = ("train", "validation", "test")


def dataset_text(spec: SourceSpec) -> Text:
    _configure()
    name, files, processor = spec.name or "", [], None
    hub_id = HUB_ID.fullmatch(ON_THE_HUB.get(name) or spec.dataset or "")
    if name in REGISTERED:
        return _registered(spec, REGISTERED[name])
    if name == "wikipedia":
        processor = _article
    if spec.path and is_url(spec.path):
        if kind_of(PurePosixPath(urlsplit(spec.path).path)) == TEXT:
            return _plain_texts(spec, _urls(spec.path))
        dataset = _from_files(spec, _urls(spec.path))
    elif hub_id and (not spec.path or is_hub_id(spec.path)):
        dataset = _from_hub(spec, spec.path or hub_id["repository"], hub_id["configuration"], hub_id["split"])
    else:
        assert hub_id and spec.path
        files = local_copy(find_files(spec.path, spec.path_key), hub_id["configuration"], hub_id["split"])
        dataset = _from_files(spec, files)
    return _text(spec, dataset, processor, files)


def _configure() -> None:
    datasets.disable_progress_bars()
    # Its own retries would hold a dead connection for minutes before ours open a new one.
    for action in ("READ", "OPEN"):
        setattr(datasets.config, f"STREAMING_{action}_MAX_RETRIES", 2)
        setattr(datasets.config, f"STREAMING_{action}_RETRY_INTERVAL", 0.2)
    # It would report each use of a file reader to a counter on the internet, even for local files.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    datasets.config.USE_PARQUET_EXPORT = False  # sizes from a second server, which a stream does not need


def _article(record: Mapping[str, Any]) -> str:
    text = text_of(record, "text")
    return text and f"{text_of(record, 'title')}\n\n{text}"


def _plain_texts(spec: SourceSpec, urls: list[str]) -> Text:
    """Each file is one document. `datasets` cannot open an uncompressed one over HTTP."""

    def rows(shard: int, skip: int) -> Iterator[str]:
        with fsspec.open(urls[shard], "rb", compression="infer") as file:
            text = decoded(io.BytesIO(file.read())).read()
        return iter([trimmed(text)][skip:])

    def diagnose(shard: int, error: Exception) -> None:
        if isinstance(error, UnicodeDecodeError):
            raise InputError(f"{urls[shard]} is not text at byte {error.start}. Save it as UTF-8.") from None
        if not is_network_fault(error):
            raise InputError(f"Cannot read {urls[shard]}: {gist(error)}. Check {spec.path_key}.") from None

    return _identified(spec, Records(spec.label, rows, _processing(spec, None), diagnose), len(urls), [])


def _from_hub(spec: SourceSpec, repository: str, configuration: str | None, split: str | None) -> Any:
    try:
        with _listed_files_exist():
            return datasets.load_dataset(repository, configuration or None, split=split or "train", streaming=True)
    except Exception as error:
        passing = _passing_cause(error)
        if passing:
            fix = "Try again later, and check the connection and HF_ENDPOINT"
        elif isinstance(error, datasets.exceptions.DatasetNotFoundError) or re.search(r"gated|\b40[13]\b", str(error)):
            fix = "Check the name. If it is gated or private, ask for access on its page, then set HF_TOKEN"
        elif is_network_fault(error):
            fix = "Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE"
        else:
            fix = "Write it as owner/name:configuration:split"
        raise (RunError if passing else InputError)(
            f"{spec.dataset_key} = {shown(spec.dataset)}: cannot stream {repository} from the hub: "
            f"{gist(passing or error)}. "
            f"{fix}; or download its files, and name them in {spec.path_key}.",
        ) from None


@contextlib.contextmanager
def _listed_files_exist() -> Iterator[None]:
    """`datasets` checks a file that it has listed once more, and takes any failure of that request for absence."""
    try:
        yield
    except FileNotFoundError as error:
        if type(error) is FileNotFoundError and not error.__cause__ and re.match(r"\w+://", str(error)):
            raise ConnectionError(
                f"{str(error).rpartition('::')[2]} is listed, but the server did not send it"
            ) from None
        raise


def _passing_cause(error: BaseException | None) -> BaseException | None:
    """`datasets` hides the hub's answer behind its failure to find the dataset anywhere else."""
    while error and not is_passing(error):
        error = error.__context__
    return None if datasets.config.HF_HUB_OFFLINE else error


def _urls(pattern: str) -> list[str]:
    """`shard-{00..15}.json.gz` names sixteen, since a web server need not list its files."""
    found = _NUMBER_RANGE.search(pattern)
    if not found:
        return [pattern]
    numbers = range(int(found[1]), int(found[2]) + 1)
    if not 0 < len(numbers) <= _MAX_URLS:
        raise InputError(f"{found[0]} in {shown(pattern)} should name from 1 to {_MAX_URLS:,} files.")
    return [f"{pattern[: found.start()]}{number:0{len(found[1])}}{pattern[found.end() :]}" for number in numbers]


def local_copy(found: list[Path], configuration: str | None, split: str | None) -> list[Path]:
    """A copy of a repository has a folder for each configuration, and the split in each file's name."""
    files = [file for file in found if configuration in file.parts[-3:-1]]
    if configuration and not files and len(folders := sorted({file.parent.name for file in found})) > 1:
        logger.warning(
            f"No folder is named for the configuration {configuration!r}: reading all of {either(folders[:8])}."
        )
    files = files or found
    root = os.path.commonpath([file.parent for file in files])

    def in_split(name: str) -> list[Path]:
        word = re.compile(rf"(?<![a-z]){re.escape(name)}(?![a-z])", re.IGNORECASE)
        return [file for file in files if word.search(str(file.relative_to(root)))]

    wanted, present = split or "train", [name for name in _SPLITS if in_split(name)]
    if present and len(files) > 1 and not in_split(wanted):
        raise InputError(f"The files under {root} are of the {either(present)} split. Add those of {wanted!r}.")
    files = in_split(wanted) or files
    if others := sorted({*found} - {*files}):
        logger.warning(f"Leaving out {len(others):,} files of other splits or configurations, such as {others[0]}.")
    return files


def _from_files(spec: SourceSpec, files: Sequence[Path | str]) -> Any:
    first = PurePosixPath(urlsplit(files[0]).path) if isinstance(files[0], str) else files[0]
    readers: dict[str | None, dict[str, Any]] = {
        JSON: {},
        PARQUET: {},
        ARROW: {},
        TEXT: {"sample_by": "document"},
        TABLE: {
            "sep": "," if ".csv" in first.name.lower() else "\t",
            "converters": {spec.text_field: str},
            "keep_default_na": False,
        },
    }
    if (kind := kind_of(first)) not in readers:
        raise InputError(
            f"{spec.path_key} = {shown(spec.path)} should name files of text here, such as "
            "https://host/c4-train.{00000..01023}-of-01024.json.gz."
        )
    try:
        names = [glob.escape(str(file)) if isinstance(file, Path) else file for file in files]
        with _listed_files_exist():
            return datasets.load_dataset(kind, data_files=names, split="train", streaming=True, **readers[kind])
    except Exception as error:
        if isinstance(files[0], Path):
            _name_the_fault(files[0], spec)
        cause = _real_cause(error, files)
        raise failure(
            cause,
            f"Cannot read {spec.path_key} = {shown(spec.path, 200)}: {gist(cause)}. Check the address and the "
            f"connection; or name a local copy of the files, and leave {spec.dataset_key} unset.",
        ) from None


def _real_cause(error: Exception, files: Sequence[Path | str]) -> Exception:
    """`datasets` calls a file missing if its server is down or busy, so this asks for that file again."""
    if isinstance(error, FileNotFoundError) and not is_passing(error):
        for file in [file for file in map(str, files) if file in str(error)][:1]:
            try:
                system, path = fsspec.url_to_fs(file)
                system.info(path)
            except Exception as cause:
                return (cause.__cause__ if isinstance(cause.__cause__, Exception) else None) or cause
            return ConnectionError(f"{file} did not answer for a moment")
    return error


def _name_the_fault(file: Path, spec: SourceSpec) -> None:
    """`datasets` says that something is wrong with a file. Our own reader says where."""
    for _ in Documents(file, Reading(spec.text_field), FileCursor()):
        pass


def _registered(spec: SourceSpec, entry: Registered) -> Text:
    def load() -> Any:
        arguments = [spec.path] if inspect.signature(entry.loader).parameters else []
        return entry.loader(*arguments)

    try:
        loaded = load()
    except Exception as error:
        if not is_network_fault(error):
            raise  # a fault in the plugin keeps its traceback
        message = f"The loader of {spec.dataset!r} failed: {gist(error)}. Check {spec.path_key}."
        raise failure(error, message) from None
    if isinstance(loaded, Mapping):
        raise InputError(f"The loader of {spec.dataset!r} returns the splits {either(loaded)}. Return one of them.")
    if isinstance(loaded, datasets.Dataset):
        loaded = loaded.to_iterable_dataset(max(1, min(len(loaded) // _ROWS, _FEW_SHARDS)))
    if isinstance(loaded, datasets.IterableDataset):
        return _text(spec, loaded, entry.processor, [])

    def rows(shard: int, skip: int) -> Iterator[Any]:
        return after(skip, loaded if isinstance(loaded, Sequence) else load())

    records = Records(spec.label, rows, _processing(spec, entry.processor), lambda shard, error: None)
    return _identified(spec, records, 1, [])


def _processing(spec: SourceSpec, processor: Callable[[Any], str | None] | None) -> Callable[[Any], str]:
    if processor is None:
        return functools.partial(text_of, field=spec.text_field)
    return lambda record: clean(processor(record), "what its processor returns")


def _text(spec: SourceSpec, dataset: Any, processor: Callable[[Any], str | None] | None, files: list[Path]) -> Text:
    if dataset.num_shards < _FEW_SHARDS and not files and hasattr(dataset, "reshard"):
        try:
            dataset = dataset.reshard()  # Parquet into its row groups: fewer lanes share one, and a resume rereads less
        except Exception as error:
            raise failure(error, f"`datasets` cannot read {spec.label}: {gist(error)}.") from None
    count = dataset.num_shards

    def batches(shard: int) -> Iterator[dict[str, Any]]:
        with _listed_files_exist():
            # Plain iteration would divide the shard again among loader workers.
            yield from dataset.shard(count, shard).iter(_ROWS)

    def rows(shard: int, skip: int) -> Iterator[Any]:
        for batch in batches(shard):
            columns = [column[skip:] for column in batch.values()]
            if skip:
                advance()
            skip = max(0, skip - len(next(iter(batch.values()), ())))
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*columns, strict=True))

    def diagnose(shard: int, error: Exception) -> None:
        if len(files) == count:
            _name_the_fault(files[shard], spec)
        if spec.name not in REGISTERED and not is_passing(error) and (files or not is_network_fault(error)):
            place = files[shard] if len(files) == count else f"shard {shard} of {spec.label}"
            fix = f" Leave {spec.dataset_key} unset to read the files without it." if files else ""
            raise InputError(f"`datasets` cannot read {place}: {gist(error)}.{fix}") from None

    return _identified(spec, Records(spec.label, rows, _processing(spec, processor), diagnose), count, files)


def _identified(spec: SourceSpec, records: Records, shards: int, files: list[Path]) -> Text:
    """The first records stand for the content, since reading all of it would take days."""
    first = [piece.text for piece in itertools.islice(records.open(0, FileCursor()), _ROWS)]
    local = sampled_identity(files, "") if (files := files or _files_of_a_plugin(spec)) else ""
    names = [f"{spec.label}, shard {shard}" for shard in range(shards)]
    return Text(digest_of(spec.name, local, spec.text_field, shards, first), [1] * shards, records.open, names)


def _files_of_a_plugin(spec: SourceSpec) -> list[Path]:
    """Those that its loader presumably reads."""
    if spec.name not in REGISTERED or not spec.path or is_url(spec.path):
        return []
    return files_at(spec.path)
