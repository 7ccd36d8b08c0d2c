"""Writes a run's record in its dump folder, and sets an earlier run's record aside."""

import contextlib
import glob
import itertools
import json
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torchtitan.errors import InputError
from torchtitan.log import logger
from torchtitan.observe.outputs import AppendOnlyFile, BestEffortOutput, LogFile, is_console
from torchtitan.observe.record import (
    CONFIG,
    CONFIG_HEADER,
    FILES,
    LOG,
    METRICS,
    PARETO_PLOTS,
    RECOVERIES,
    ROW_VERSION,
    RUN_INFO,
    Row,
    RunRecord,
    records_in,
    settings_in,
)
from torchtitan.progress import advance
from torchtitan.redaction import public_values
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically
from torchtitan.storage.locations import user_path
from torchtitan.storage.rollback import Rollback

_RUN_ID = ".wandb_run_id"
_ROWS_AT_ONCE = 256
_CONFIG_COPY = "job.save_config_file"
_PROFILE_FOLDERS = ("profiling.save_traces_folder", "profiling.save_memory_snapshot_folder")


class DumpFolder:
    def __init__(self, location: str) -> None:
        self.path = user_path(location)
        self.rollback = Rollback()
        self._output = BestEffortOutput(f"config.toml, metrics.jsonl and log.txt in {self.path}")
        self._rows, self._log = AppendOnlyFile(self.path / METRICS, self._output), LogFile()
        self._unwritten: dict[str, bytes] = {}
        self._check_lock: Callable[[], None] = lambda: None
        self.has_begun = self._is_kept = False

    @contextlib.contextmanager
    def claimed(self, lock: contextlib.AbstractContextManager[Callable[[], None]]) -> Iterator[None]:
        """Keeps a second job out, and collects the log. `lock` makes the folder, and gives a check that it holds."""
        with contextlib.ExitStack() as stack:
            with self._opening():
                self._check_lock = stack.enter_context(lock)
            stack.callback(self._catch_up)
            stack.enter_context(self._log.listening())
            yield

    def _opening(self) -> contextlib.AbstractContextManager[None]:
        return self._output.opening(f"Cannot write to job.dump_folder = {str(self.path)!r}")

    def saved_config(self) -> str | None:
        """Returns the configuration of the current run here, if there is one."""
        return RunRecord(self.path).config_toml

    def last_row(self) -> Row:
        return RunRecord(self.path).last_row()

    def begin(self, config_toml: str, resumed: bool, keeps_wandb_run: bool = False) -> RunRecord:
        """Opens the record for this launch, and returns the place where an earlier run's record was set aside.

        The current record is set aside unless the launch has `resumed` it. So is any file of the user's own that has
        the name of one of a run's.
        """
        with self._opening():
            self._check_lock()  # another job may have started at the same moment
        current, settings, self.has_begun = RunRecord(self.path), settings_in(config_toml), True
        failure = f"Cannot keep the earlier files in job.dump_folder, {self.path}"
        with reported_as(InputError, failure, catching=OSError):
            aside = self._set_aside(current, settings, resumed)
        with self._opening():
            if not (resumed or keeps_wandb_run):
                self.rollback.before_writing(self.path / _RUN_ID)
                (self.path / _RUN_ID).unlink(missing_ok=True)
            self._drop_partial_line()
            for name in (METRICS, RECOVERIES):
                self.rollback.before_appending(self.path / name)
            self.write(CONFIG, CONFIG_HEADER + config_toml)
            if not is_console(self.path / LOG):
                self.rollback.before_appending(self.path / LOG)
                self._log.write_to(AppendOnlyFile(self.path / LOG, self._output))
        return aside

    def keep(self) -> None:
        """Marks the launch as having trained, so that its record stays however it ends."""
        self._is_kept = True

    def roll_back(self) -> None:
        """Leaves the folder as it was before `begin`, and stops writing. After `keep`, it does nothing."""
        if self._is_kept:
            return
        self._log.write_to(None)
        self._rows, self._unwritten = AppendOnlyFile(self.path / METRICS, self._output), {}
        self.rollback.run()
        self.has_begun = False

    def _set_aside(self, current: RunRecord, settings: Mapping[str, Any], resumed: bool) -> RunRecord:
        earlier = current.settings
        if resumed:
            names = [] if current.config_toml is not None else [CONFIG]
            names += [] if current.info else [RUN_INFO, LOG]
        else:
            names = list(FILES)
        if (copy := settings.get(_CONFIG_COPY)) and not (resumed and copy == earlier.get(_CONFIG_COPY)):
            names.append(copy)
        files = [name for name in dict.fromkeys(names) if _is_movable(self.path / name)]
        for number in itertools.count((max(each.number or 0 for each in records_in(self.path))) + 1):
            aside = RunRecord(self.path, number)
            moves = {self.path / name: aside.path(name) for name in files}
            for profile in () if resumed else self._profiles(earlier, settings):
                moves[profile] = profile.parent / f"earlier.{number}" / profile.name
            if not any(map(os.path.lexists, [*moves.values(), *map(aside.path, FILES)])):
                break
        for path, target in moves.items():
            self.rollback.rename(path, target)
        if files:
            logger.info(
                f"Kept the earlier files in {self.path} as {', '.join(aside.path(name).name for name in files)}."
            )
        return aside

    def _profiles(self, *runs: Mapping[str, Any]) -> set[Path]:
        """Finds the profiles, plots and flight records here that runs with those settings would have written."""
        patterns = [(run.get(key), "iteration_*") for run in runs for key in _PROFILE_FOLDERS]
        patterns.append((PARETO_PLOTS, "memory_budget_pareto*.svg"))
        for run in runs:
            prefix = glob.escape(str(run.get("comm.save_traces_file_prefix", "")))
            patterns.append((run.get("comm.save_traces_folder"), f"{prefix}[0-9]*"))
        folders = [((self.path / folder).resolve(), pattern) for folder, pattern in patterns if folder]
        return {folder / name for folder, pattern in folders for name in glob.glob(pattern, root_dir=folder)}

    def new_folder(self, name: str) -> Path:
        """Returns a path that no other launch has written in: that name, or that name with a number."""
        paths = (self.path / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
        path = next(path for path in paths if not os.path.lexists(path))
        self.rollback.before_filling(path)
        return path

    def write(self, name: str, text: str) -> None:
        """Writes a whole file. If there is no room now, it tries again with each later row."""
        self._unwritten[name] = text.encode(errors="backslashreplace")
        with self._opening():
            self.rollback.before_writing(self.path / name)
            self._write_files()

    def _write_files(self) -> None:
        for name in list(self._unwritten):
            write_atomically(self.path / name, self._unwritten[name])
            del self._unwritten[name]

    def _catch_up(self) -> None:
        self._rows.flush()
        with self._output.writing():
            self._write_files()

    def wandb_run_id(self, in_checkpoint: str | None) -> str:
        """Chooses and stores the W&B run's id. Call it after `begin`.

        A checkpoint has the id too, since a job may resume from one where this folder is gone.
        """
        kept = None
        with contextlib.suppress(OSError, ValueError):
            kept = (self.path / _RUN_ID).read_text().strip()
        run_id = os.environ.get("WANDB_RUN_ID") or in_checkpoint or kept or secrets.token_hex(6)
        self.write(_RUN_ID, run_id)
        return run_id

    def _drop_partial_line(self) -> None:
        """Removes the half row of a job that died in writing it, which would spoil the next row too."""
        if partial := next(RunRecord(self.path).lines_backwards(), b""):
            self.rollback.before_truncating(self.path / METRICS, partial)
            os.truncate(self.path / METRICS, (self.path / METRICS).stat().st_size - len(partial))

    def copy_rows(self, name: str, rows: Iterable[Row]) -> None:
        """Appends an earlier record's metrics or recoveries."""
        file, lines = (
            self._rows if name == METRICS else AppendOnlyFile(self.path / name, self._output),
            map(_line, rows),
        )
        while some := b"".join(itertools.islice(lines, _ROWS_AT_ONCE)):
            file.append(some)
            advance()

    def append_row(self, row: Row) -> None:
        self._rows.append(_line(row))
        with self._output.writing():
            self._write_files()

    def append_recovery(self, figures: Row) -> None:
        row = {**public_values(figures), "format_version": ROW_VERSION}
        AppendOnlyFile(self.path / RECOVERIES, self._output).append(_line(row))


def _line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _is_movable(path: Path) -> bool:
    """Whether to set the file aside. An empty one has nothing to keep, and a device or the console stays."""
    return path.is_file() and path.stat().st_size > 0 and not is_console(path)
