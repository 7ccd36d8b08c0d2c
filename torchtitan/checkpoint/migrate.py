"""Brings what earlier releases have stored into today's form as it is opened, so that other code knows one version.

It works in memory, and never changes a checkpoint's files. Two parts need more than the checkpoint, and are migrated by
the one call that opens each: a position in the data in `data/migrate.py`, and a tokenizer in `tokenizer/migrate.py`.
Launchers read checkpoints too, so it needs no torch.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal

from torchtitan.checkpoint.format.manifest import METADATA, SHARDS, Checksum, read_checked
from torchtitan.checkpoint.state import Progress, State
from torchtitan.config.public import public_settings
from torchtitan.redaction import public_values
from torchtitan.storage.folders import Folder

_PRECISION = "training.mixed_precision_param"
# Earlier releases recorded these keys as they were given, and not what they came to.
_UNRESOLVED = {"job.device": "auto", "parallelism.data_parallel_shard_degree": -1}

# This says when a run has checked its token files against its tokenizer. A resume must not refuse what it has accepted.
TokenCheck = Literal["always", "if a tokenizer is named", "never"]


def migrate_state(state: State, has_bfloat16: Callable[[], bool] | None = None) -> State:
    """Returns the state as today's release would have stored it.

    `has_bfloat16` asks the job's device. Without it, a precision that the checkpoint has left open stays open.
    """
    # Earlier releases stored the secrets of URLs. They end here, so that nothing copies them.
    settings = public_settings(state.settings)
    if state.progress is None:
        return dataclasses.replace(state, settings=settings)
    for name, unresolved in _UNRESOLVED.items():
        if settings.get(name) == unresolved:
            del settings[name]
    if has_bfloat16 and settings.get(_PRECISION) == "auto":
        # It once meant bfloat16 on every device that has it, also where float32 is faster.
        settings[_PRECISION] = "bfloat16" if has_bfloat16() else "float32"
    return dataclasses.replace(state, settings=settings, progress=_without_secrets(state.progress))


def _without_secrets(progress: Progress) -> Progress:
    data: dict[str, Any] | None = progress.data
    if data:
        # The lists of remote files split each URL in two, and are cleaned when a job takes them over.
        data = {name: value if name == "listings" else public_values(value) for name, value in data.items()}
    return dataclasses.replace(progress, data=data, row=public_values(progress.row))


def metadata_of_unindexed(folder: Folder, files: Mapping[str, Checksum]) -> bytes | None:
    """Reads PyTorch's own metadata, which alone finds the tensors of version 1. Returns None if there is our index.

    Version 1 has a checksum only for each whole file, so reading a tensor from it checks nothing.
    """
    return read_checked(folder, METADATA, files[METADATA]) if _is_version_1(files) else None


def token_check_of(state: State, files: Mapping[str, Checksum]) -> TokenCheck:
    from torchtitan.tokenizer.rule import RULE_FILE

    if _is_version_1(files):
        return "never"
    return "if a tokenizer is named" if state.tokenizer and RULE_FILE not in state.tokenizer else "always"


def _is_version_1(files: Mapping[str, Checksum]) -> bool:
    return SHARDS not in files
