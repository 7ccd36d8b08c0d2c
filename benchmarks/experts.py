"""How forward and backward grow with the number of experts, at shape E's top-k: `python -m benchmarks.experts`."""

import argparse
import dataclasses
import statistics
import time

from benchmarks.sides import SHAPES, allocate_as_in_training
from torchtitan.runtime.world import join_world
from torchtitan.training.job import Job, build_job


def forward_and_backward(job: Job) -> float:
    (batch,) = job.feed.next().local_batches
    start = time.perf_counter()
    job.model.runner.run(batch, 1 / batch.tokens.numel(), last=True)
    seconds = time.perf_counter() - start
    job.model.stages[0].zero_grad()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, nargs="+", default=[8, 32, 128])
    parser.add_argument("--rounds", type=int, default=9, help="after three to warm up")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    arguments = parser.parse_args()
    shapes = [dataclasses.replace(SHAPES["E"], experts=count, dtype=arguments.dtype) for count in arguments.experts]
    configs = [shape.config() for shape in shapes]
    with join_world("cpu", configs[0].comm) as world:
        jobs = [build_job(config, world) for config in configs]
        allocate_as_in_training(configs[0])
        rounds = [list(map(forward_and_backward, jobs)) for _ in range(3 + arguments.rounds)]
    medians = [statistics.median(seconds) for seconds in zip(*rounds[3:], strict=True)]
    print("| Experts | Forward and backward, s | Over the row above |\n|-|-|-|")
    for index, (count, seconds) in enumerate(zip(arguments.experts, medians, strict=True)):
        print(f"| {count} | {seconds:.3f} | {f'{seconds / medians[index - 1]:.2f}' if index else ''} |")


if __name__ == "__main__":
    main()
