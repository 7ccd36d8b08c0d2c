"""An environment made with no network: the running Python's packages, and what it lacks from a folder of wheels."""

import importlib.util
import site
import subprocess
import sysconfig
import tomllib
import venv
from collections.abc import Callable
from pathlib import Path

from scripts.gpu_check.checks import ROOT

# Each is needed by only some checks, so the others run without it.
OPTIONAL = ("torchao", "transformers", "pytest", "hypothesis")


def borrowing_environment(home: Path) -> Path:
    """Its Python. `--system-site-packages` would miss the packages of a running Python that is itself virtual."""
    venv.create(home, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    folders = [*[site.getusersitepackages()] * bool(site.ENABLE_USER_SITE), *site.getsitepackages()]
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": home}))
    (packages / "borrowed.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in folders))
    return home / "bin" / "python"


def install(python: Path, wheels: Path, requirements: list[str]) -> str | None:
    """Why they could not be installed."""
    # --isolated: no index or folder from the user's settings is consulted.
    pip = [str(python), "-m", "pip", "install", "--isolated", "--quiet", "--disable-pip-version-check", "--no-compile"]
    result = subprocess.run(
        [*pip, "--no-index", "--find-links", str(wheels), *requirements], capture_output=True, text=True
    )
    reason = (result.stderr.strip().splitlines() or ["pip failed"])[-1].removeprefix("ERROR: ")
    return reason if result.returncode else None


def complete(python: Path, wheels: Path, say: Callable[[str], None]) -> str | None:
    """Installs all that it can. Returns why training itself cannot run, if it cannot."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if reason := install(python, wheels, project["dependencies"]):
        return reason
    for line in project["optional-dependencies"]["dev"]:
        if line.partition(">")[0] in OPTIONAL and (reason := install(python, wheels, [line])):
            say(f"note: the checks that need {line} will fail. {reason}")
    return None
