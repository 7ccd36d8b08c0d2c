"""Tokens and seconds to a held-out loss, for AdamW and Muon: `python -m benchmarks.time_to_loss FILE...`.

The files are text or JSON Lines, and the last twentieth of each one's lines is held out. Each optimizer's learning
rate is doubled or halved until both neighbours are worse. The target is the best final loss of the optimizer that
does worse. The other then trains for fewer steps, each time with a whole schedule, until it misses the target.
"""

import argparse
import json
import math
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.sides import Shape, allocate_as_in_training
from torchtitan.config.schema import Config
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.device import device_name
from torchtitan.runtime.world import World
from torchtitan.training.job import build_job

SHAPE = Shape(dim=96, layers=3, heads=3, kv_heads=3, ffn=256, vocab=2256, seq_len=128, batch=16)
NAMES = ("AdamW", "Muon")
FIRST_LR, SHORTER = 8e-3, (0.8, 0.65, 0.5, 0.35, 0.2)


def final_loss(world: World, config: Config) -> float:
    torch.set_num_threads(1)
    job = build_job(config, world)
    allocate_as_in_training(config)
    for _ in range(config.training.steps):
        job.step(job.feed.next())
    loss = job.validation.run().loss
    return loss if math.isfinite(loss) else math.inf


def step_seconds(world: World, configs: list[Config]) -> list[float]:
    """Returns the median step time of each job. The jobs take turns."""
    torch.set_num_threads(1)
    jobs, seconds = [build_job(config, world) for config in configs], [list[float]() for _ in configs]
    allocate_as_in_training(configs[0])
    for _ in range(33):
        for job, own in zip(jobs, seconds, strict=True):
            start = time.perf_counter()
            job.step(job.feed.next())
            own.append(time.perf_counter() - start)
    return [statistics.median(own[3:]) for own in seconds]


def split_files(files: list[Path], folder: Path) -> None:
    """Holds out the last twentieth of each file's lines."""
    for index, file in enumerate(files):
        lines = file.read_bytes().splitlines(keepends=True)
        held = max(1, len(lines) // 20)
        for part, its in (("train", lines[:-held]), ("held_out", lines[-held:])):
            (folder / part).mkdir(exist_ok=True)
            (folder / part / f"{index}{file.suffix}").write_bytes(b"".join(its))


class Runs:
    def __init__(self, files: list[Path], folder: Path, record: Path | None, seed: int) -> None:
        self._folder, self._record, self._seed = folder, record, seed
        self._known = json.loads(record.read_text()) if record and record.exists() else {}
        split_files(files, folder)

    def config(self, name: str, lr: float, steps: int) -> Config:
        data = f"--training.dataset_path={self._folder / 'train'}", f"--data.cache_dir={self._folder / 'cache'}"
        held_out = "--validation.enable", f"--validation.dataset_path={self._folder / 'held_out'}"
        schedule = f"--training.steps={steps}", f"--lr_scheduler.warmup_steps={steps // 10}", f"--optimizer.lr={lr}"
        others = "--training.dataset=", f"--optimizer.name={name}", f"--debug.seed={self._seed}"
        return SHAPE.config(*data, *held_out, *schedule, *others)

    def loss(self, name: str, lr: float, steps: int) -> float:
        if (key := f"{name} {lr:g} {steps} {self._seed}") not in self._known:
            self._known[key] = run_ranks(1, "cpu", final_loss, self.config(name, lr, steps))[0]
            if self._record:
                self._record.write_text(json.dumps(self._known, indent=1))
        print(f"| {name} | {lr:g} | {steps} | {self._known[key]:.3f} |", flush=True)
        return self._known[key]

    def best(self, name: str, steps: int) -> tuple[float, float]:
        """Returns the best learning rate and its loss."""
        losses, lr = {FIRST_LR: self.loss(name, FIRST_LR, steps)}, FIRST_LR
        while untried := [each for each in (lr / 2, lr * 2) if each not in losses]:
            losses |= {each: self.loss(name, each, steps) for each in untried}
            lr = min(losses, key=lambda each: losses[each])
        return lr, losses[lr]

    def steps_to(self, target: float, name: str, lr: float, steps: int, loss: float) -> float:
        """Interpolates the steps to a loss, between the last run that reaches it and the first that does not.

        `steps` is the length of the run that gave `loss`.
        """
        for fewer in [round(share * steps) for share in SHORTER]:
            if (worse := self.loss(name, lr, fewer)) > target:
                return steps - (steps - fewer) * (target - loss) / (worse - loss)
            steps, loss = fewer, worse
        return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, default=250)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--record", type=Path, help="keeps these files' losses, so that a rerun only times the steps")
    arguments = parser.parse_args()
    if arguments.steps < 40 or not all(file.is_file() for file in arguments.files):
        parser.error("it needs files that exist, and at least 40 steps")
    with tempfile.TemporaryDirectory() as folder:
        runs, steps = Runs(arguments.files, Path(folder), arguments.record, arguments.seed), arguments.steps
        print("| Optimizer | Learning rate | Steps | Held-out loss |\n|-|-|-|-|")
        best = {name: runs.best(name, steps) for name in NAMES}
        target = max(loss for _, loss in best.values())
        needed = [
            runs.steps_to(target, name, lr, steps, loss) if loss < target else steps
            for name, (lr, loss) in best.items()
        ]
        (seconds,) = run_ranks(1, "cpu", step_seconds, [runs.config(name, best[name][0], steps) for name in NAMES])
    print(f"\nTo a held-out loss of {target:.3f}; {device_name(torch.device('cpu'))}, one thread\n")
    print("| Optimizer | Learning rate | Tokens | Step, s | Seconds |\n|-|-|-|-|-|")
    for name, count, each in zip(NAMES, needed, seconds, strict=True):
        print(f"| {name} | {best[name][0]:g} | {count * SHAPE.tokens:,.0f} | {each:.4f} | {count * each:.1f} |")


if __name__ == "__main__":
    main()
