"""Virtual environments that hold only what some of the project's requirements bring."""

import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT, run

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def brought_by(lines):
    """The installed distributions that pip would install for these requirements."""
    found, waiting = {}, [Requirement(line) for line in lines]
    while waiting:
        wanted = waiting.pop()
        for extra in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), extra)) not in found:
                found[key] = metadata.distribution(wanted.name)
                needs = map(Requirement, found[key].requires or ())
                waiting += [each for each in needs if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name: distribution for (name, _), distribution in found.items()}


def python_with(home, requirements):
    """Makes a Python that sees only what the requirements bring. They are linked from here, with no network."""
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": home}))
    for distribution in brought_by(requirements).values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    python = home / "bin" / "python"
    assert "No module named 'pytest'" in run([python, "-c", "import pytest"]).stderr
    return python
