"""Brings what earlier releases have stored into today's form as it is opened, so that other code knows one version.

It works in memory, and never changes a checkpoint's files. Two parts need more than the checkpoint, and are migrated by
the one call that opens each: a position in the data in `data/migrate.py`, and a tokenizer in `tokenizer/migrate.py`.
Launchers read checkpoints too, so torch is imported only where a rank needs it.
"""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from torchtitan.checkpoint.format.manifest import METADATA, SHARDS, Checksum, read_checked
from torchtitan.checkpoint.state import Progress, State
from torchtitan.config.public import public_settings
from torchtitan.errors import RunError
from torchtitan.redaction import public_values
from torchtitan.storage.errors import reported_as
from torchtitan.storage.folders import Folder

if TYPE_CHECKING:
    import torch

    from torchtitan.checkpoint.tensors import TensorSource

_PRECISION = "training.mixed_precision_param"
# Earlier releases recorded these keys as they were given, and not what they came to.
_UNRESOLVED = {"job.device": "auto", "parallelism.data_parallel_shard_degree": -1}

# This says when a run has checked its token files against its tokenizer. A resume must not refuse what it has accepted.
TokenCheck = Literal["always", "if a tokenizer is named", "never"]


def migrate_state(state: State, device: "torch.device | None" = None) -> State:
    """Returns the state as today's release would have stored it.

    Without the `device` that the job goes on with, a precision that the checkpoint has left open stays open.
    """
    # Earlier releases stored the secrets of URLs. They end here, so that nothing copies them.
    settings = public_settings(state.settings)
    if state.progress is None:
        return dataclasses.replace(state, settings=settings)
    for name, unresolved in _UNRESOLVED.items():
        if settings.get(name) == unresolved:
            del settings[name]
    if device is not None and settings.get(_PRECISION) == "auto":
        settings[_PRECISION] = _earlier_auto_precision(device)
    return dataclasses.replace(state, settings=settings, progress=_without_secrets(state.progress))


def _earlier_auto_precision(device: "torch.device") -> str:
    """`auto` once meant bfloat16 on every device that has it, also where float32 is faster."""
    from torchtitan.runtime.device import has_bfloat16

    return "bfloat16" if has_bfloat16(device) else "float32"


def _without_secrets(progress: Progress) -> Progress:
    data: dict[str, Any] | None = progress.data
    if data:
        # The lists of remote files split each URL in two, and are cleaned when a job takes them over.
        data = {name: value if name == "listings" else public_values(value) for name, value in data.items()}
    return dataclasses.replace(progress, data=data, row=public_values(progress.row))


def open_unindexed_tensors(folder: Folder, files: Mapping[str, Checksum]) -> "TensorSource | None":
    """Opens the tensors of version 1 by PyTorch's own metadata. Returns None for a checkpoint that has our index.

    Version 1 has a checksum only for each whole file, so reading a tensor from it checks nothing.
    """
    if not _is_version_1(files):
        return None
    from torchtitan.checkpoint.format.dcp import DcpSource

    with reported_as(RunError, f"Cannot read {folder}"):
        metadata = read_checked(folder, METADATA, files[METADATA])
    return DcpSource(folder, metadata=metadata)


def token_check_of(state: State, files: Mapping[str, Checksum]) -> TokenCheck:
    from torchtitan.tokenizer.rule import RULE_FILE

    if _is_version_1(files):
        return "never"
    return "if a tokenizer is named" if state.tokenizer and RULE_FILE not in state.tokenizer else "always"


def _is_version_1(files: Mapping[str, Checksum]) -> bool:
    return SHARDS not in files
