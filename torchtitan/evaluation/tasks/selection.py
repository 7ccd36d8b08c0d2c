"""Says which tasks to score. This file imports no torch or lm-eval, so that a mistake is reported in a moment."""

import importlib.util
from dataclasses import dataclass
from typing import NamedTuple

from torchtitan.config.schema import ValidationConfig
from torchtitan.errors import InputError, shown
from torchtitan.storage.locations import user_path


class SettingNames(NamedTuple):
    """Holds the flag or key by which the user knows each setting, for messages."""

    tasks: str
    include_path: str
    num_fewshot: str
    seq_len: str


FLAGS = SettingNames("--tasks", "--include-path", "--num-fewshot", "--seq-len")
KEYS = SettingNames(
    "validation.tasks", "validation.task_include_path", "validation.task_num_fewshot", "validation.seq_len"
)


@dataclass(frozen=True)
class TaskSelection:
    tasks: tuple[str, ...]
    include_path: str | None = None
    limit: int | None = None
    num_fewshot: int | None = None
    names: SettingNames = FLAGS

    @classmethod
    def of(cls, settings: ValidationConfig) -> "TaskSelection":
        return cls(
            tuple(settings.tasks), settings.task_include_path, settings.task_limit, settings.task_num_fewshot, KEYS
        )

    def check(self) -> None:
        if importlib.util.find_spec("lm_eval") is None:
            raise InputError(f"{self.names.tasks} needs the eval extra. Run `pip install lm-eval`.")
        if self.include_path is not None and not user_path(self.include_path).is_dir():
            raise InputError(f"{self.names.include_path} {shown(self.include_path)} should be a folder of task files.")
