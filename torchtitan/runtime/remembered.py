"""Results that a node's launcher keeps for the ranks that replace this one."""

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
FOLDER = "TORCHTITAN_REMEMBERED"  # only the launcher of a job that recovers sets it


def remembered(name: Callable[[], str], compute: Callable[[], T]) -> T:
    """The result must come back from JSON as it was, and `name` must hold all that it depends on."""
    if FOLDER not in os.environ:
        return compute()
    file = Path(os.environ[FOLDER], name())
    with contextlib.suppress(FileNotFoundError):
        return json.loads(file.read_text())
    result, draft = compute(), file.with_name(f"draft-{os.getpid()}")
    with contextlib.suppress(OSError):  # if the folder is full, the next attempt computes it again
        draft.write_text(json.dumps(result))
        draft.replace(file)
    return result
