"""Lists a dataset on the hub at one commit. `datasets` says which files a configuration and a split have."""

import contextlib
import dataclasses
import posixpath
import re
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import datasets
from huggingface_hub import HfApi, HfFileSystem, errors

from torchtitan.data.files.listing import ARROW, JSON, MAX_CARD_BYTES, PARQUET, TABLE, TEXT, kind_of, select
from torchtitan.data.remote.iterables import configure_datasets, is_network_fault, listed_files_exist
from torchtitan.data.remote.listing import Listing
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, RunError, either, shown
from torchtitan.log import logger
from torchtitan.storage.errors import is_transient, short_message
from torchtitan.storage.hub import retrying_hub_requests
from torchtitan.storage.locations import HubName, HubPath
from torchtitan.storage.transport import GATED

# Options in a dataset's card that change no text, or that our readers find out by themselves.
_HARMLESS = {"name", "version", "data_dir", "data_files", "description", "features", "sep", "delimiter", "sample_by"}


def list_dataset(spec: SourceSpec, name: HubName) -> Listing:
    configure_datasets()
    with _explained(spec, name.repository):
        commit = _commit(name.repository, name.revision)
        builder = datasets.load_dataset_builder(name.repository, name.configuration, revision=commit)
        splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
        if name.split not in splits:
            raise ValueError(f"it has no split {name.split!r}, but {either(splits)}")
        paths = [url.partition(f"@{commit}/")[2] for url in splits[name.split]]
        if (reader := _reader(builder, paths)) == "datasets":
            logger.warning(
                f"Only `datasets` can read the files of {spec.label}. Each rank asks the hub for them, and nothing is "
                "cached. For a large job, convert them to JSON Lines or Parquet."
            )
            return Listing(repository=name.repository, commit=commit, reader="datasets", filtered=True)
        selection = select(paths, None, lambda path: b"", spec.label, tokens=False)
        selection.report(spec.label)
        return _listing(spec, name.repository, commit, selection.kept, reader)


def list_hub_url(spec: SourceSpec, patterns: list[str], commit: str | None = None) -> Listing | None:
    """Lists `hf://datasets/owner/name/...`, which would cost each rank API calls if `fsspec` read it."""
    parts = [part for pattern in patterns if (part := HubPath.parse(pattern))]
    if len(parts) < len(patterns) or len({(part.repository, part.revision) for part in parts}) > 1:
        return None
    repository, revision = parts[0].repository, parts[0].revision
    with _explained(spec, repository):
        commit = commit or _commit(repository, revision)
        paths, root = [part.path for part in parts], f"datasets/{repository}@{commit}/"
        system = HfFileSystem()
        if re.search(r"[*?[]", paths[0]):
            found = {
                name: info for path in paths for name, info in sorted(system.glob(root + path, detail=True).items())
            }
            paths = [name.removeprefix(root) for name, info in found.items() if info["type"] == "file"]
        given = f"{spec.path_key} = {shown(spec.path, 200)}"
        selection = select(
            paths,
            spec.wanted(spec.hub_dataset),
            lambda path: system.head(root + path, MAX_CARD_BYTES),
            given,
            tokens=False,
        )
        if not (paths := selection.kept):
            raise InputError(f"{given} names no file of text. End it in a glob.")
        selection.report(spec.label)
        return _listing(spec, repository, commit, paths, "files")


def load_from_hub(spec: SourceSpec, name: HubName) -> Any:
    configure_datasets()
    with _explained(spec, name.repository), listed_files_exist():
        return datasets.load_dataset(
            name.repository, name.configuration, split=name.split, revision=name.revision, streaming=True
        )


def dataset_builder(spec: SourceSpec, name: HubName) -> Any:
    configure_datasets()
    with _explained(spec, name.repository), listed_files_exist():
        return datasets.load_dataset_builder(name.repository, name.configuration, revision=name.revision)


def _commit(repository: str, revision: str | None) -> str:
    """Asks the hub for the commit. `datasets` would download the card, and take a cached one if that failed."""
    return HfApi().dataset_info(repository, revision=revision, expand=["sha"]).sha


def _listing(spec: SourceSpec, repository: str, commit: str, paths: list[str], reader: str) -> Listing:
    folders = {posixpath.dirname(path) for path in paths}
    tree = HfApi().list_repo_tree(
        repository,
        posixpath.commonpath(folders) or None,
        recursive=len(folders) > 1,
        revision=commit,
        repo_type="dataset",
    )
    found = {item.path: (item.path, item.size, item.blob_id[:16]) for item in tree if hasattr(item, "size")}
    if absent := [path for path in paths if path not in found]:
        raise InputError(f"{repository} has no file {absent[0]}. Check {spec.path_key}.")
    logger.info(f"Listed {len(paths):,} files of {repository}@{commit}.")
    return Listing.of(spec.label, [found[path] for path in paths], repository=repository, commit=commit, reader=reader)


def _reader(builder: Any, paths: list[str]) -> str:
    """Returns the `Listing.reader` that gives the records which the dataset's card describes."""
    kinds, config = {kind_of(PurePosixPath(path)) for path in paths}, builder.config
    plain = type(config)()
    options = (field.name for field in dataclasses.fields(config) if field.name not in _HARMLESS)
    if any(getattr(config, option) != getattr(plain, option) for option in options):
        return "datasets"
    if kinds == {TEXT}:
        return {"line": "lines", "document": "files"}.get(getattr(config, "sample_by", ""), "datasets")
    return "files" if kinds <= {JSON, PARQUET, ARROW, TABLE} else "datasets"


@contextlib.contextmanager
def _explained(spec: SourceSpec, repository: str) -> Iterator[None]:
    """Waits out a busy hub, and says what to do about any other fault."""
    try:
        with retrying_hub_requests(f"{repository} on the hub"):
            yield
    except RunError:
        raise
    except Exception as error:
        transient = _transient_cause(error)
        given = f"{spec.dataset_key} = {shown(spec.dataset)}" if spec.dataset else spec.path_key
        raise (RunError if transient else InputError)(
            f"{given}: cannot stream {repository} from the hub: {short_message(transient or error)}. "
            f"{_remedy(error, bool(transient))}; or download its files, and name them in {spec.path_key}.",
        ) from None


def _remedy(error: Exception, transient: bool) -> str:
    if transient:
        return "Try again later, and check the connection and HF_ENDPOINT"
    if isinstance(error, errors.RevisionNotFoundError):
        return "After the @, name a branch, tag or commit that the dataset has"
    refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404)
    if (
        refused
        or isinstance(error, datasets.exceptions.DatasetNotFoundError)
        or re.search(r"gated|\b40[13]\b", str(error))
    ):
        return f"Check the name. {GATED}"
    if is_network_fault(error) and not isinstance(error, FileNotFoundError):
        return "Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE"
    return "Write it as owner/name:configuration:split"


def _transient_cause(error: BaseException | None) -> BaseException | None:
    """`datasets` hides the hub's answer behind its failure to find the dataset anywhere else."""
    while error and not is_transient(error):
        error = error.__context__
    return None if datasets.config.HF_HUB_OFFLINE else error
