"""Takes back the changes that a command has made to local files, if it is refused part of the way through."""

import contextlib
import functools
import os
import shutil
from collections.abc import Callable
from pathlib import Path


class Rollback:
    """Records how to reverse each change. Tell it of a change beforehand, and call `run` to reverse them all."""

    def __init__(self) -> None:
        self._actions: list[Callable[[], object]] = []

    def rename(self, path: Path, target: Path) -> None:
        self.before_making(target.parent)
        target.parent.mkdir(exist_ok=True)
        path.rename(target)
        self._actions.append(functools.partial(target.rename, path))

    def before_making(self, folder: Path) -> None:
        """Arranges to remove the folder and its parents, where they are new and still empty."""
        self._actions += [each.rmdir for each in (*reversed(folder.parents), folder) if not os.path.lexists(each)]

    def before_filling(self, folder: Path) -> None:
        """Arranges to remove the folder with its contents, if it is new."""
        if not os.path.lexists(folder):
            self.before_making(folder.parent)
            self._actions.append(functools.partial(shutil.rmtree, folder))

    def before_writing(self, file: Path) -> None:
        if file.is_file():
            self._actions.append(functools.partial(file.write_bytes, file.read_bytes()))
        else:
            self.before_appending(file)

    def before_appending(self, file: Path) -> None:
        if file.is_file():
            self._actions.append(functools.partial(os.truncate, file, file.stat().st_size))
        elif not os.path.lexists(file):
            self.before_making(file.parent)
            self._actions.append(file.unlink)

    def before_truncating(self, file: Path, end: bytes) -> None:
        def put_back() -> None:
            with file.open("ab") as stream:
                stream.write(end)

        self._actions.append(put_back)

    def run(self) -> None:
        while self._actions:
            with contextlib.suppress(OSError):  # it was never made, or holds something by now
                self._actions.pop()()
