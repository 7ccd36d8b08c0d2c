"""What Muon adds to a step, and how ranks share that: `python -m benchmarks.muon`.

The forward and backward passes are the same under both optimizers, so they are timed once, in a whole step of Muon.
Then the two updates take turns on the same model.
"""

import argparse
import dataclasses
import statistics
import time
from typing import NamedTuple
from unittest import mock

import torch

from benchmarks.sides import SHAPES, allocate_as_in_training
from torchtitan.config.schema import Config, OptimizerConfig
from torchtitan.launch.ranks import run_ranks
from torchtitan.optim.optimizer import ModelOptimizer
from torchtitan.optim.rules.muon import MuonRule
from torchtitan.optim.rules.specs import SPECS
from torchtitan.runtime.device import device_name, synchronize
from torchtitan.runtime.shards import local
from torchtitan.runtime.world import World
from torchtitan.training.job import Job, build_job

SHAPE = SHAPES["M"]


class Update(NamedTuple):
    seconds: float
    state_bytes: int
    flops: float  # of the orthogonalisation, by the shapes that this rank was given


def _timed_update(job: Job, optimizer: ModelOptimizer) -> Update:
    flops, transform, count = [0.0], MuonRule.transform, SPECS["Muon"].matrix_flops
    assert count

    def counted(rule: MuonRule, matrices: torch.Tensor) -> torch.Tensor:
        flops.append(len(matrices) * count(matrices.size(1), matrices.size(2), rule.settings))
        return transform(rule, matrices)

    for weight in optimizer.weights.values():
        weight.grad = torch.empty_like(weight)
        local(weight.grad).normal_()
    skip, divisor = (torch.tensor(value, device=job.world.device) for value in (False, 2.0))
    job.world.barrier()
    start = time.perf_counter()
    with mock.patch.object(MuonRule, "transform", counted):
        optimizer.update(list(optimizer.weights), 1e-4, skip, divisor)
    synchronize(job.world.device)
    seconds = time.perf_counter() - start
    return Update(
        seconds, sum(each.nbytes for state in optimizer.state.values() for each in state.values()), sum(flops)
    )


def _passes_seconds(job: Job) -> float:
    """Of one step, without its update."""
    batch, runner, starts = job.feed.next(), job.model.runner, []
    for _ in range(2):  # to warm up
        runner.begin()
        runner.run(batch.local_batches[0], 1.0, last=True)
        runner.finish()
    job.model.stages[0].zero_grad()
    job.optimizer.observers.append(lambda name, grad: starts.append(time.perf_counter()))
    start = time.perf_counter()
    assert job.step(batch).loss.isfinite()
    job.optimizer.observers.pop()
    return starts[0] - start


def measure(world: World, config: Config, rounds: int) -> tuple[float, dict[str, Update]]:
    job = build_job(config, world)
    allocate_as_in_training(config)
    passes = _passes_seconds(job) if world.size == 1 else 0.0
    optimizers = {"AdamW": ModelOptimizer(job.model.weights, OptimizerConfig()), "Muon": job.optimizer}
    turns = [{name: _timed_update(job, optimizer) for name, optimizer in optimizers.items()} for _ in range(rounds)]
    medians = {name: statistics.median(turn[name].seconds for turn in turns) for name in optimizers}
    return passes, {name: turns[0][name]._replace(seconds=medians[name]) for name in optimizers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--global-batch", type=int, default=32)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2], help="only one rank times the passes")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.rounds, *arguments.ranks) < 1:
        parser.error("--ranks and --rounds must be at least 1")
    flags = "--optimizer.name=Muon", f"--training.global_batch_size={arguments.global_batch}"
    config = dataclasses.replace(SHAPE, dtype=arguments.dtype).config(*flags)
    print(f"{arguments.dtype}, a global batch of {arguments.global_batch}, {device_name(torch.device('cpu'))}\n")
    print("| Rank | Optimizer | Update, s | Step, s | Ratio | State, MB | Share of the orthogonalisation |")
    print("|-|-|-|-|-|-|-|")
    for ranks in arguments.ranks:
        results = run_ranks(ranks, "cpu", measure, config, arguments.rounds)
        total = sum(updates["Muon"].flops for _, updates in results)
        for rank, (passes, updates) in enumerate(results):
            for name, (seconds, state, flops) in updates.items():
                ratio = (passes + seconds) / (passes + updates["AdamW"].seconds)
                step = f"{passes + seconds:.1f} | {ratio:.3f}" if passes else "|"
                figures = f"{seconds:.2f} | {step} | {state / 1e6:,.0f} | {flops / total:.1%}"
                print(f"| {rank + 1} of {ranks} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
