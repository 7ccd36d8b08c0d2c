"""`check [EXTRA]`: has this interpreter the dependencies? `create [EXTRA]`: make `.venv`, unless it is current."""

import fcntl
import hashlib
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROJECT, CONSTRAINTS, VENV = ROOT / "pyproject.toml", ROOT / "constraints.txt", ROOT / ".venv"


def check(extras: list[str]) -> bool:
    project = tomllib.loads(PROJECT.read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    try:
        from packaging.requirements import Requirement  # it comes with the dependencies

        wanted = map(Requirement, lines)
        return all(each.specifier.contains(metadata.version(each.name), prereleases=True) for each in wanted)
    except ImportError:  # of which a missing distribution is one kind
        return False


def create(extras: list[str]) -> bool:
    digest = hashlib.sha256(bytes(ROOT) + PROJECT.read_bytes() + CONSTRAINTS.read_bytes()).hexdigest()[:16]
    stamps = [VENV / f"installed-{digest}-{part}" for part in ("base", *extras)]
    python = VENV / "bin" / "python"
    # Several hosts may start at once from one shared checkout.
    with (ROOT / ".venv.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if python.exists() and all(stamp.exists() for stamp in stamps):
            return True
        print(f"Installing the dependencies into {VENV}. This happens once, and takes a few minutes.", flush=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "--constraint", CONSTRAINTS.name]
        torch = next(line for line in CONSTRAINTS.read_text().splitlines() if line.startswith("torch=="))
        try:
            if not (python.exists() and (VENV / "bin" / "pip").exists()):
                venv.create(VENV, symlinks=True, with_pip=True, clear=not python.exists())
            # torch goes first and alone, so that no other package's range picks another build.
            subprocess.run([*install, torch], cwd=ROOT, check=True)
            subprocess.run([*install, "--editable", f".[{','.join(['report', *extras])}]"], cwd=ROOT, check=True)
        except (OSError, subprocess.CalledProcessError):
            print(f"error: could not set up {VENV}. It needs Python's venv module and a package index; see above.")
            return False
        for stamp in stamps:
            stamp.touch()
    return True


if __name__ == "__main__":
    sys.exit(not {"check": check, "create": create}[sys.argv[1]](sys.argv[2:]))
