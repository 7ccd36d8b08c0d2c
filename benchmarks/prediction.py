"""How well the law of the laptop's ladder predicts larger runs: `python -m benchmarks.prediction [flags]`.

It runs the ladder and fits it. From the fit alone, it chooses two runs with four times the FLOPs of the largest trial,
and prints the losses that it expects. Only then does it train them. One has twice that trial's parameters, and the
other has the law's best size, or the smallest that does not repeat the data too often. Flags go to every run.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchtitan.errors import InputError
from torchtitan.scaling.fit import Fit, fit_law
from torchtitan.scaling.prediction import optimum, predict
from torchtitan.scaling.runs import MAX_EPOCHS
from torchtitan.scaling.trials import read_trials

LADDER = Path(__file__).parents[1] / "train_configs" / "ladder_laptop.toml"
FACTOR, TARGET = 4, 0.02
HEAD_DIM, MLP_RATIO, MAX_HEADS = 16, 3, 16  # the ladder's shapes, continued


def sweep(folder: Path, flags: Sequence[str], variants: Sequence[str] = ()) -> list[dict[str, Any]]:
    words = [f"--job.config_file={LADDER}", f"--job.dump_folder={folder}", "--json", *flags]
    words += [f"--sweep.variants=[{', '.join(variants)}]"] if variants else []
    command = [sys.executable, "-m", "torchtitan", "sweep", *words]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["trials"]


def variant(heads: int, tokens: float) -> str:
    dim = HEAD_DIM * heads
    model = f"dim = {dim}, n_heads = {heads}, ffn_hidden_dim = {MLP_RATIO * dim}"
    return f"{{ model = {{ {model} }}, training.total_tokens = {round(tokens)} }}"


def larger_runs(fit: Fit, folder: Path, flags: Sequence[str]) -> dict[str, str]:
    """Returns the variant of each run, by its description. The two may turn out to be one."""
    runs, heads = fit.runs, range(1, MAX_HEADS + 1)
    budget = FACTOR * runs.flops.max()
    shapes = sweep(folder, [*flags, "--check"], [variant(count, 2**16) for count in heads])
    sizes = {count: shape["parameters"] for count, shape in zip(heads, shapes, strict=True)}
    tokens = {count: budget * shape["tokens"] / shape["flops"] for count, shape in zip(heads, shapes, strict=True)}
    allowed = [count for count in heads if tokens[count] <= MAX_EPOCHS * (runs.epoch_tokens or math.inf)]

    def nearest(size: float) -> int:
        return min(allowed, key=lambda count: abs(math.log(sizes[count] / size)))

    chosen = {
        nearest(math.sqrt(FACTOR) * runs.parameters[runs.flops.argmax()]): "the largest trial, scaled up",
        nearest(optimum(fit, budget).parameters): "nearest the optimum",
    }
    return {name: variant(count, tokens[count]) for count, name in chosen.items()}


def measure(folder: Path, flags: Sequence[str]) -> bool:
    sweep(folder / "ladder", flags)
    fit = fit_law(read_trials(folder / "ladder"))
    print(f"{fit.law}. Half of its {len(fit.runs)} trials are within {fit.typical_error:.2%}.")
    chosen = larger_runs(fit, folder / "shapes", flags)
    planned = sweep(folder / "larger", [*flags, "--check"], list(chosen.values()))
    expected = [predict(fit, trial["parameters"], trial["tokens"]) for trial in planned]
    for name, trial, run in zip(chosen, planned, expected, strict=True):
        print(
            f"{name}: {run.parameters:,} parameters on {run.tokens:,} tokens, "
            f"{trial['flops'] / fit.runs.flops.max():.2f} times the FLOPs. "
            f"Expected {run.loss:.4f} ({run.interval.low:.4f} to {run.interval.high:.4f}).",
            flush=True,
        )
    errors = []
    for name, trial, run in zip(chosen, sweep(folder / "larger", flags, list(chosen.values())), expected, strict=True):
        loss = trial["loss"] or math.nan
        errors.append(run.loss / loss - 1)
        print(f"{name}: reached {loss:.4f}. The prediction was off by {errors[-1]:+.2%}; the target is {TARGET:.0%}.")
    return all(abs(error) <= TARGET for error in errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, help="keeps the runs, so that a second call repeats none")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        try:
            sys.exit(0 if measure(arguments.folder or Path(scratch), flags) else 1)
        except InputError as error:
            sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
