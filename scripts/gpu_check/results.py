"""The log and the JSON file of results, which a later call on the same machine and code goes on with."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from scripts.gpu_check.checks import Check

PASSED, NOT_RUN, INTERRUPTED = "passed", "not run", "interrupted"
_FORMAT_VERSION = 1
# On one H100.
_TARGETS = {"mfu": 0.55, "over_transformers": 1.5, "float8_over_bfloat16": 1.15}
_LABELS = {
    "mfu": "MFU with no flag",
    "over_transformers": "Speed with no flag, over the `transformers` loop",
    "float8_over_bfloat16": "Speed in float8, over bfloat16",
}


class ResultsError(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    verdict: str
    seconds: float = 0.0
    figures: Mapping[str, Any] = field(default_factory=dict)


class Results:
    """`setting` is all that a result depends on. Outcomes that were stored under another are dropped."""

    def __init__(self, log: Path, setting: dict[str, Any], checks: Sequence[Check], resume: bool = True) -> None:
        self.log, self.document = log, log.with_suffix(".json")
        self._setting, self._checks, self._lock = setting, checks, threading.RLock()
        if self.document == log:
            raise ResultsError(f"{log} is where the JSON results would go. Name a text file, such as {log.stem}.txt.")
        try:
            stored_setting, outcomes = self._read()
            self.changed = [name for name in setting if stored_setting and stored_setting.get(name) != setting[name]]
            self._outcomes = outcomes if resume and not self.changed else {}
            log.parent.mkdir(parents=True, exist_ok=True)
            log.touch()
            self._write()
        except OSError as error:
            raise ResultsError(f"cannot write {log}: {error.strerror}.") from None

    def _read(self) -> tuple[dict[str, Any], dict[str, Outcome]]:
        if not self.document.exists():
            return {}, {}
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            stored = json.loads(self.document.read_text())
            if stored["format_version"] == _FORMAT_VERSION:
                return dict(stored["setting"]), {name: Outcome(**each) for name, each in stored["checks"].items()}
        raise ResultsError(f"{self.document} does not hold results that this script can read. Name another file.")

    def _write(self) -> None:
        checks = {check.name: dataclasses.asdict(self._outcome(check.name)) for check in self._checks}
        document = {"format_version": _FORMAT_VERSION, "setting": self._setting, "checks": checks}
        draft = self.document.with_suffix(".json.draft")
        draft.write_text(json.dumps(document | {"speed": self.speed(), "targets": _TARGETS}, indent=1) + "\n")
        draft.replace(self.document)

    def _outcome(self, name: str) -> Outcome:
        return self._outcomes.get(name, Outcome(NOT_RUN))

    def verdict(self, name: str) -> str:
        return self._outcome(name).verdict

    def say(self, text: str) -> None:
        with self._lock:
            with self.log.open("a") as file:
                print(text, file=file)
            with contextlib.suppress(OSError):  # the terminal may be gone
                print(text, flush=True)

    def record(self, check: Check, outcome: Outcome, quietly: bool = False) -> None:
        with self._lock:
            self._outcomes[check.name] = outcome
            self._write()
            if not quietly:
                self.say(f"{check.name}: {outcome.verdict}")

    def to_do(self) -> list[Check]:
        """Returns the checks that have not ended or, once all have, those that have not passed."""
        unfinished = [check for check in self._checks if self.verdict(check.name) in (NOT_RUN, INTERRUPTED)]
        needed = {check.needs for check in unfinished}
        chosen = [check for check in self._checks if not unfinished or check in unfinished or check.name in needed]
        return [check for check in chosen if self.verdict(check.name) != PASSED]

    def _benchmarks(self) -> dict[str, Mapping[str, Any]]:
        found = {check.name: self._outcome(check.name).figures for check in self._checks}
        return {name.removeprefix("benchmark-"): each for name, each in found.items() if "tokens_per_second" in each}

    def speed(self) -> dict[str, float]:
        """Returns the figures that have targets, as far as they were measured."""
        sides = self._benchmarks()
        if "compiled" not in sides:
            return {}
        found, ours = {"mfu": sides["compiled"]["mfu"]}, sides["compiled"]["tokens_per_second"]
        if "transformers" in sides:
            found["over_transformers"] = ours / sides["transformers"]["tokens_per_second"]
        if "float8" in sides:
            found["float8_over_bfloat16"] = sides["float8"]["tokens_per_second"] / ours
        return found

    def summary(self, checks: Sequence[Check]) -> str:
        lines = ["\n## Summary\n", "| Check | What | Result | Seconds |", "|-|-|-|-|"]
        for check in checks:
            outcome = self._outcome(check.name)
            lines.append(f"| {check.name} | {check.title} | {outcome.verdict} | {outcome.seconds:.0f} |")
        if sides := self._benchmarks():
            lines += ["", "| Benchmark | Step, s | Tokens/s | MFU | Peak memory, GB |", "|-|-|-|-|-|"]
            row = "| {0} | {step_seconds:.3f} | {tokens_per_second:,.0f} | {mfu:.1%} | {peak_gigabytes:.1f} |"
            lines += [row.format(side, **figures) for side, figures in sides.items()]
        if speed := self.speed():
            lines += ["", "| Figure | Here | Target for shape G on an H100 |", "|-|-|-|"]
            for name, value in speed.items():
                form = ".1%" if name == "mfu" else ".2f"
                lines.append(f"| {_LABELS[name]} | {value:{form}} | {_TARGETS[name]:{form}} |")
        if rest := [check.name for check in checks if self.verdict(check.name) != PASSED]:
            lines.append(f"\nCall again to go on. To run those that have not passed: --only {' '.join(rest)}")
        return "\n".join(lines)
