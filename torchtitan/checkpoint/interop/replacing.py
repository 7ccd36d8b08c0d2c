"""Decides whether an export may replace what its destination holds."""

import contextlib
import json
import os
from pathlib import Path

import torch
import xxhash

from torchtitan.checkpoint.interop.export import FILES_MARK, MARK, RUN_MARK, Export
from torchtitan.checkpoint.interop.hf_config import CONFIG, GENERATION, INDEX
from torchtitan.checkpoint.interop.peft_adapter import ADAPTER_CONFIG, AdapterExport
from torchtitan.checkpoint.tensors import TensorSource
from torchtitan.errors import InputError
from torchtitan.storage.errors import reported_as
from torchtitan.tokenizer.settings import HF_FILES

_BASE_MARK = "base_of_adapters.txt"


def mark_as_base(folder: Path) -> None:
    """Keeps a later export of the same run from replacing this one, if it is one, since adapters now need it."""
    # No export can replace a folder that cannot be written.
    if os.access(folder, os.W_OK) and not (folder / _BASE_MARK).exists() and _shards_in(folder):
        with reported_as(InputError, f"Cannot mark {folder} as the adapters' base"):
            (folder / _BASE_MARK).write_text("LoRA adapters need these weights. Only --overwrite replaces them.\n")


def check_only_an_export(folder: Path) -> None:
    """Refuses a folder that holds anything but the files of an export."""
    with reported_as(InputError, f"Cannot export to {folder}"):
        entries = sorted(folder.iterdir()) if folder.exists() else []
        if os.path.ismount(folder) or folder == Path.cwd():
            raise InputError(f"{folder} is a mount point or the current folder. Export to a new folder inside it.")
        ours = {file.name for file in _shards_in(folder)}
    if ours:
        ours |= {CONFIG, GENERATION, INDEX, ADAPTER_CONFIG, _BASE_MARK, *HF_FILES}
    if others := [entry.name for entry in entries if entry.name not in ours or not entry.is_file()]:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        raise InputError(f"{folder} holds {others[0]}{more}, which no export wrote. Choose a new or empty folder.")


def check_same_model(folder: Path, export: Export | AdapterExport, source: TensorSource, run_id: str | None) -> None:
    """Refuses to replace an export that is of neither that run nor those weights, or that someone has edited."""
    with reported_as(InputError, f"Cannot export to {folder}"):
        if not (shards := _shards_in(folder)):
            return
        metadata = next(iter(shards.values()))
        if (folder / ADAPTER_CONFIG).exists() != isinstance(export, AdapterExport):
            lost = "a whole model" if isinstance(export, AdapterExport) else "an adapter"
        elif (folder / _BASE_MARK).exists():
            lost = "the base of a job's adapters"
        elif not ((run_id and metadata.get(RUN_MARK) == run_id) or _has_weights(list(shards), export, source)):
            lost = "the export of another model"
        elif edited := _edited(folder, {file.name for file in shards}, metadata):
            lost = f"{edited[0]} as it was changed since the export"
        else:
            return
    raise InputError(f"{folder} holds {lost}, which would be lost. Choose a new folder, or add --overwrite.")


def _shards_in(folder: Path) -> dict[Path, dict[str, str]]:
    """Returns the files of weights that an export wrote, each with its header's metadata."""
    from safetensors import SafetensorError, safe_open

    shards = {}
    for file in sorted(folder.glob("*.safetensors")):
        with contextlib.suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:
            if MARK in (metadata := tensors.metadata() or {}):
                shards[file] = metadata
    return shards


def _has_weights(shards: list[Path], export: Export | AdapterExport, source: TensorSource) -> bool:
    """Says whether the source gives every tensor in those files, in the dtype that they have."""
    from safetensors import safe_open

    readers = export.readers(source)
    for file in shards:
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it is no mapping)
                stored = tensors.get_tensor(name)
                if name not in readers or not torch.equal(readers[name]().to(stored.dtype).flatten(), stored.flatten()):
                    return False
    return True


def _edited(folder: Path, shards: set[str], metadata: dict[str, str]) -> list[str]:
    """An older version wrote no digests, and its files count as unchanged."""
    if FILES_MARK not in metadata:
        return []
    digests, files = json.loads(metadata[FILES_MARK]), sorted(folder.iterdir())
    small = [file for file in files if file.name not in shards]
    return [file.name for file in small if digests.get(file.name) != xxhash.xxh3_64_hexdigest(file.read_bytes())]
