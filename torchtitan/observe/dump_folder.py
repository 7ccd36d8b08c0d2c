"""The files that describe a run: `config.toml`, `metrics.jsonl`, `recoveries.jsonl`, and its W&B id."""

import contextlib
import fcntl
import itertools
import json
import os
import secrets
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from torchtitan.config.keys import flatten
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.observe.outputs import Output, RecordFile, write_whole
from torchtitan.observe.report.history import MAX_ROW_LENGTH, RECOVERIES
from torchtitan.runtime.log import logger
from torchtitan.text_files import user_path

_HEADER = "# The resolved configuration of the run in this folder. Running it repeats the job.\n"
_RUN_ID = ".wandb_run_id"
_BLOCK_BYTES = 2**16


class DumpFolder:
    def __init__(self, location: str) -> None:
        self.path = user_path(location)
        self._metrics = self.path / "metrics.jsonl"
        self._output = Output(f"config.toml and metrics.jsonl in {self.path}")
        self._rows = RecordFile(self._metrics, self._output)
        self._unwritten: dict[str, bytes] = {}

    @contextlib.contextmanager
    def claimed(self, job: str = "") -> Iterator[None]:
        """Keeps a second job out. The system drops the lock when its process dies, however that happens.

        A job that has a name takes the lock over from its own earlier rank 0, whose node may be frozen or cut off.
        """
        with contextlib.ExitStack() as stack:
            with self._opening():
                self.path.mkdir(parents=True, exist_ok=True)
                lock, holder = self.path / ".lock", f"process {os.getpid()} on {socket.gethostname()}"
                if job and lock.is_file() and lock.read_bytes().endswith(job.encode()):
                    lock.unlink()
                self._lock(stack.enter_context(lock.open("a+")), f"{holder}, of job {job}" if job else holder)
            stack.callback(self._catch_up)
            yield

    def _lock(self, lock: IO[str], holder: str) -> None:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike `flock`, not inherited by a forked worker
        except (BlockingIOError, PermissionError):
            lock.seek(0)
            raise InputError(
                f"job.dump_folder = {str(self.path)!r} is in use by a running job ({lock.read()}). "
                "Stop that job, or choose another folder."
            ) from None
        except OSError as error:
            logger.warning(f"Cannot lock {self.path} ({error.strerror}), so a second job there would go unseen.")
        lock.truncate(0)
        os.write(lock.fileno(), holder.encode())

    def _opening(self) -> contextlib.AbstractContextManager[None]:
        return self._output.opening(f"Cannot write to job.dump_folder = {str(self.path)!r}")

    def saved_config(self) -> str | None:
        """That of the run before, if there was one here."""
        with contextlib.suppress(OSError, ValueError):
            file = self.path / "config.toml"
            if file.is_file() and (text := file.read_text(encoding="utf-8")).startswith(_HEADER):
                return text.removeprefix(_HEADER)
        return None

    def held(self, config: Config, seed_drawn: bool) -> bool:
        """Whether the previous run here was this job. It compares values, since an older version wrote fewer keys."""
        free = ("job.config_file", "debug.seed") if seed_drawn else ("job.config_file",)
        with contextlib.suppress(InputError):
            if self.saved_config() is not None:
                before = flatten(load_config([f"--job.config_file={self.path / 'config.toml'}"]))
                return all(value == before[name] for name, value in flatten(config).items() if name not in free)
        return False

    def begin(self, config_toml: str, resumed: bool) -> None:
        """A new run moves an earlier one's files aside, and never overwrites a `config.toml` of the user's own."""
        config = self.path / "config.toml"
        with self._opening():
            earlier_run = not resumed and self._metrics.exists() and self._metrics.stat().st_size > 0
            foreign = config.exists() and self.saved_config() is None
            if earlier_run or foreign:
                self._set_aside([config, self._metrics, self.path / RECOVERIES] if earlier_run else [config])
            if not resumed:
                (self.path / _RUN_ID).unlink(missing_ok=True)
            self._drop_partial_line()
            self.write("config.toml", _HEADER + config_toml)

    def write(self, name: str, text: str) -> None:
        """If there is no room now, it is written with a later row."""
        self._unwritten[name] = text.encode(errors="backslashreplace")
        with self._opening():
            self._write_files()

    def _write_files(self) -> None:
        for name in list(self._unwritten):
            write_whole(self.path / name, self._unwritten[name])
            del self._unwritten[name]

    def _catch_up(self) -> None:
        self._rows.flush()
        with self._output.writing():
            self._write_files()

    def wandb_run_id(self, in_checkpoint: str | None) -> str:
        """After `begin`. A checkpoint has it too, since a job may resume from one where this folder is gone."""
        kept = None
        with contextlib.suppress(OSError, ValueError):
            kept = (self.path / _RUN_ID).read_text().strip()
        run_id = os.environ.get("WANDB_RUN_ID") or in_checkpoint or kept or secrets.token_hex(6)
        self.write(_RUN_ID, run_id)
        return run_id

    def _set_aside(self, files: list[Path]) -> None:
        for number in itertools.count(1):
            targets = {file: file.with_stem(f"{file.stem}.{number}") for file in files}
            if not any(target.exists() for target in targets.values()):
                break
        moved = [file.rename(target).name for file, target in targets.items() if file.exists()]
        logger.info(f"Kept the earlier files in {self.path} as {' and '.join(moved)}.")

    def _lines_backwards(self) -> Iterator[bytes]:
        """First comes what follows the last newline. A row of many sources is longer than a block."""
        if not self._metrics.is_file():
            return
        with self._metrics.open("rb") as file:
            position, line = file.seek(0, os.SEEK_END), b""
            while position and len(line) <= MAX_ROW_LENGTH:
                size = min(position, max(_BLOCK_BYTES, len(line)))
                position = file.seek(position - size)
                line, *whole = (file.read(size) + line).split(b"\n")
                yield from reversed(whole)
            yield line

    def _drop_partial_line(self) -> None:
        """A job that died in mid-row would otherwise spoil the next row too."""
        if partial := next(self._lines_backwards(), b""):
            os.truncate(self._metrics, self._metrics.stat().st_size - len(partial))

    def last_row(self) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            for line in self._lines_backwards():
                with contextlib.suppress(ValueError, RecursionError):
                    if isinstance(row := json.loads(line), dict):
                        return row
        return {}

    def append_row(self, row: dict[str, Any]) -> None:
        self._rows.append(f"{json.dumps(row)}\n".encode())
        with self._output.writing():
            self._write_files()

    def append_recovery(self, figures: dict[str, Any]) -> None:
        with self._output.writing(), (self.path / RECOVERIES).open("a") as file:
            file.write(json.dumps({**figures, "format_version": 1}) + "\n")
