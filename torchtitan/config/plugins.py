"""Imports the user's own modules before a job is built."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path

from torchtitan.errors import InputError, shown


def import_plugins(names: Iterable[str]) -> None:
    """Imports the modules and files. A plugin that is found but fails keeps its own traceback."""
    for name in names:
        if name.endswith(".py"):
            _import_file(Path(name))
        elif all(part.isidentifier() for part in name.split(".")) and _exists(name):
            importlib.import_module(name)
        else:
            raise InputError(f"job.plugins names {shown(name)}, which is neither a module nor a .py file.")


def _exists(module: str) -> bool:
    parent = module.rpartition(".")[0]
    if parent and not (_exists(parent) and hasattr(importlib.import_module(parent), "__path__")):
        return False
    return importlib.util.find_spec(module) is not None


def _import_file(path: Path) -> None:
    name = f"torchtitan_plugin_{path.resolve().as_posix().replace('.', '_')}"
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"job.plugins names {path}, which does not exist.")
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])
