"""The best learning rate at each width and depth, by parametrization: `python -m benchmarks.transfer CORPUS`.

`benchmarks.corpora` makes the corpus. Each size is a sweep in factors of 2, which grows until its best rate has a worse
one on either side. A second call runs only what is missing. It exits with 1 if CompleteP's best rate moves further
than a factor of 2. Further flags go to every job.
"""

import argparse
import contextlib
import io
import json
import math
import sys
from pathlib import Path

from benchmarks.corpora import data_flags
from torchtitan.commands.main import run

SIZES = [(64, 2), (64, 4), (64, 8), (128, 2), (256, 2), (512, 2)]  # widths and depths
HEAD_DIM, FIRST_POWER = 32, -7
JOB = {
    "training.seq_len": 64,
    "training.local_batch_size": 16,
    "training.global_batch_size": 16,
    "lr_scheduler.warmup_ratio": 0.2,
    "validation.freq": 10**6,
    "validation.steps": 32,
    "validation.local_batch_size": 16,
    "model.base_n_layers": 2,
}

Losses = dict[int, float]  # by the learning rate's power of 2


def losses_at(powers: range, flags: list[str]) -> Losses:
    grid = f'--sweep.grid={{"optimizer.lr" = {[2.0**power for power in powers]}}}'
    with contextlib.redirect_stdout(io.StringIO()) as output:
        if status := run(["sweep", "--json", grid, *flags]):
            sys.exit(status)
    trials = json.loads(output.getvalue())["trials"]
    return {round(math.log2(each["settings"]["optimizer.lr"])): each["loss"] or math.inf for each in trials}


def best_of(losses: Losses) -> int:
    return min(sorted(losses), key=losses.__getitem__)


def bracket(middle: int, flags: list[str]) -> Losses:
    low, high = middle - 1, middle + 1
    while (best := best_of(losses := losses_at(range(low, high + 1), flags))) in (low, high):
        low, high = min(low, best - 1), max(high, best + 1)
    return losses


def measure(
    arguments: argparse.Namespace, optimizer: str, parametrization: str, size: tuple[int, int], guess: int
) -> int:
    """Prints a row of the table, and returns the best power."""
    dim, layers = size
    rules = "completep" if size == (arguments.base_dim, 2) else parametrization  # one sweep serves both at the base
    settings = JOB | {
        "job.dump_folder": arguments.output / f"{optimizer}-{rules}-{dim}x{layers}",
        "optimizer.name": optimizer,
        "model.parametrization": rules,
        "model.base_dim": arguments.base_dim,
        "model.dim": dim,
        "model.n_layers": layers,
        "model.n_heads": dim // HEAD_DIM,
        "model.ffn_hidden_dim": 2 * dim,
        "training.steps": arguments.steps,
        "debug.seed": arguments.seed,
    }
    flags = [*data_flags(arguments.corpus), *(f"--{key}={x}" for key, x in settings.items()), *arguments.flags]
    losses = bracket(guess, flags)
    tried = ", ".join(f"2^{power}: {loss:.3f}" for power, loss in sorted(losses.items()))
    print(f"| {optimizer} | {parametrization} | {dim} | {layers} | 2^{best_of(losses)} | {tried} |", flush=True)
    return best_of(losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--output", type=Path, default=Path("outputs/transfer"))
    parser.add_argument("--optimizers", nargs="+", default=["AdamW", "Muon"])
    parser.add_argument("--parametrizations", nargs="+", default=["completep", "standard"])
    parser.add_argument("--base-dim", type=int, default=64)
    parser.add_argument("--steps", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    arguments, flags = parser.parse_known_args()
    arguments.flags, verdicts, status = flags, [], 0
    print("| Optimizer | Parametrization | Width | Depth | Best rate | Held-out loss by rate |\n|-|-|-|-|-|-|")
    for optimizer in arguments.optimizers:
        for parametrization in arguments.parametrizations:
            best: dict[tuple[int, int], int] = {}
            for dim, layers in SIZES:
                guess = best.get((dim // 2, layers), best.get((dim, layers // 2), FIRST_POWER))
                best[dim, layers] = measure(arguments, optimizer, parametrization, (dim, layers), guess)
            factor = 2 ** (max(best.values()) - min(best.values()))
            verdicts.append(f"{optimizer}, {parametrization}: the best rates lie within a factor of {factor}.")
            status |= parametrization == "completep" and factor > 2
    print("", *verdicts, sep="\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
