"""What the z-loss adds to a step, from pairs of steps in turn: `python -m benchmarks.z_loss`."""

import argparse
import statistics
import time

from benchmarks.sides import SHAPES, allocate_as_in_training
from torchtitan.config.keys import replace
from torchtitan.runtime.world import join_world
from torchtitan.training.job import Job, build_job


def seconds_of_a_step(job: Job) -> float:
    batch = job.feed.next()
    start = time.perf_counter()
    job.step(batch).loss.item()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="V")
    parser.add_argument("--pairs", type=int, default=20, help="after two to warm up")
    arguments = parser.parse_args()
    config = SHAPES[arguments.shape].config()
    with join_world("cpu", config.comm) as world:
        jobs = [build_job(replace(config, {"training.z_loss_weight": weight}), world) for weight in (0.0, 1e-4)]
        allocate_as_in_training(config)
        ratios = []
        for pair in range(2 + arguments.pairs):
            seconds = {side: seconds_of_a_step(jobs[side]) for side in (pair % 2, 1 - pair % 2)}
            ratios.append(seconds[1] / seconds[0])
    low, median, high = statistics.quantiles(ratios[2:], n=4)
    print(f"With the z-loss, a step takes {median:.3f} of the time (quartiles {low:.3f} and {high:.3f}).")


if __name__ == "__main__":
    main()
