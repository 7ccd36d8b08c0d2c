"""English that every user already has: the documentation inside their own Python."""

import ast
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

_SHORTEST = 80
_HELD_OUT_PACKAGES = ("collections", "http", "json", "logging", "urllib")


def sample_files(held_out: bool = False) -> list[Path]:
    """Returns the standard library's single modules for training, or some of its packages for a held-out set."""
    library = Path(sysconfig.get_path("stdlib"))
    if held_out:
        return [path for package in _HELD_OUT_PACKAGES for path in sorted(library.glob(f"{package}/*.py"))]
    modules = [path for path in sorted(library.glob("*.py")) if not path.name.startswith("_sysconfig")]
    return [*library.glob("pydoc_data/topics.py"), *modules]


def read_sample(path: Path) -> list[str]:
    """Returns a module's docstrings. It is parsed, since importing some modules prints or opens a browser."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(path.read_bytes())
    texts = _strings(tree) if path.parent.name == "pydoc_data" else _docstrings(tree)
    return [text for text in texts if len(text) >= _SHORTEST]


def _strings(tree: ast.Module) -> Iterator[str]:
    return (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str))


def _docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> Iterator[str]:
    yield ast.get_docstring(node) or ""
    for statement in node.body:
        if isinstance(statement, ast.ClassDef | ast.FunctionDef):
            yield from _docstrings(statement)
