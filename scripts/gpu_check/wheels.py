"""The folder of wheels for a machine with no network: how it is made, and what is taken from it."""

import email
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import zipfile
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

from scripts.gpu_check.checks import ROOT

# What the checks import, apart from torch.
PACKAGES = (
    *("ijson", "numpy", "psutil", "pydantic", "tiktoken", "tomli", "tomli-w", "xxhash"),
    *("hypothesis", "pytest", "torchao", "transformers"),
)
# Those packages require these. torch brings the first two, and the others serve only downloads and command lines.
_LEFT_OUT = {"filelock", "fsspec", "hf-xet", "kernels", "tomlkit", "requests", "urllib3", "charset-normalizer"}
_LEFT_OUT |= {"typer", "annotated-doc", "shellingham", "rich", "markdown-it-py", "mdurl"}
_NEWEST_GLIBC = 28  # torch's own wheels need this one


class WheelError(Exception):
    pass


def _package(text: str) -> str:
    """Returns the normalised name at the start of a requirement."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text)[0]).lower()


def _package_of(wheel: Path) -> str:
    return _package(wheel.name.partition("-")[0])


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def make_folder(folder: Path, python: str, architecture: str) -> list[Path]:
    """Downloads the versions that the tests ran with, for Linux and that Python. Returns the wheels."""
    if any(folder.glob("*.whl")):
        raise WheelError(f"{folder} holds wheels already. Name a new folder.")
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _NEWEST_GLIBC + 1))]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--python-version={python}"]
    pip += [f"--platform={system}_{architecture}" for system in systems]
    with tempfile.TemporaryDirectory() as downloads:
        pip += [f"--constraint={ROOT / 'constraints.txt'}", f"--dest={downloads}", *PACKAGES]
        result = subprocess.run(pip, capture_output=True, text=True)
        if result.returncode:
            errors = [line.removeprefix("ERROR: ") for line in result.stderr.splitlines() if line.startswith("ERROR")]
            reason = errors[0] if errors else result.stderr.strip()
            raise WheelError(f"pip cannot download the wheels for Python {python} on {architecture}: {reason}")
        wheels = [wheel for wheel in sorted(Path(downloads).iterdir()) if _package_of(wheel) not in _LEFT_OUT]
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return [Path(shutil.copy(wheel, folder)) for wheel in wheels]
        except OSError as error:
            raise WheelError(f"cannot write to {folder}: {error.strerror}.") from None


def suits(wheel: str, minor: int, architecture: str, free_threaded: bool = False) -> bool:
    """Whether CPython 3.`minor` on Linux can load the wheel that has this file name."""
    fields = wheel.removesuffix(".whl").split("-")
    if len(fields) < 5:
        return False
    pythons, abis, systems = (set(field.split(".")) for field in fields[-3:])
    if not any(system == "any" or re.fullmatch(rf"(many)?linux\w*_{architecture}", system) for system in systems):
        return False
    if "none" in abis:
        return bool(pythons & {"py3", f"py3{minor}", f"cp3{minor}"})
    if free_threaded:
        return f"cp3{minor}t" in abis
    if "abi3" in abis:
        return any(f"cp3{older}" in pythons for older in range(minor + 1))
    return f"cp3{minor}" in abis


def _is_installed(package: str) -> bool:
    """Whether the package is installed in a version that the project accepts."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        return False
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for line in (*project["dependencies"], *project["optional-dependencies"]["dev"]):
        if _package(line) == package and (oldest := re.search(r">=([\d.]+)", line)):
            return _release(version) >= _release(oldest[1])
    return True


def _unpack(wheel: Path, site: Path) -> list[str]:
    """Returns the packages that it requires."""
    try:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
            name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            lines = email.message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
    except (zipfile.BadZipFile, StopIteration):
        raise WheelError(f"{wheel} is not a whole wheel. Copy it again.") from None
    return [_package(line) for line in lines if "extra" not in line.partition(";")[2]]


def add_missing(folder: Path, site: Path, say: Callable[[str], None]) -> None:
    """Unpacks into `site` the packages that this Python lacks, with the folder's versions of what they require.

    pip would refuse a package for the lack of a requirement that no check imports.
    """
    if not folder.is_dir():
        raise WheelError(f"--wheels {folder} is not a folder.")
    minor, architecture = sys.version_info.minor, platform.machine()
    free_threaded = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
    files = list(folder.glob("*.whl"))
    right = [file for file in files if suits(file.name, minor, architecture, free_threaded)]
    newest = {_package_of(file): file for file in sorted(right, key=lambda file: _release(file.name.split("-")[1]))}
    waiting = [package for package in PACKAGES if not _is_installed(package)]
    seen, absent = {"torch", *waiting}, []
    while waiting:
        package = waiting.pop()
        if package in newest:
            required = set(_unpack(newest[package], site)) - seen
            seen |= required
            waiting += required
        elif not _is_installed(package):
            absent.append(package)

    here = f"Python 3.{minor} on {architecture}"
    wrong = sorted(set(files) - set(right))
    if needed := [file.name for file in wrong if _package_of(file) in absent]:
        raise WheelError(
            f"{folder} has wheels that {here} cannot load: {', '.join(needed)}. Make a new folder with "
            f"--make-wheels FOLDER --python 3.{minor} --arch {architecture}."
        )
    for file in wrong:
        say(f"note: {file.name} is not for {here}. The checks do not need it.")
    for package in sorted(set(absent) & set(PACKAGES)):
        say(f"note: neither {sys.executable} nor {folder} has {package}, so the checks that import it will fail.")
