"""What some flags add to a step, from pairs of steps in turn: `python -m benchmarks.option_cost --training.bitwise`."""

import argparse
import contextlib
import dataclasses
import statistics
import time

from benchmarks.sides import SHAPES, allocate_as_in_training
from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.seeds import set_determinism
from torchtitan.runtime.world import World
from torchtitan.training.audit import Auditor
from torchtitan.training.job import Job, build_job


def seconds_of_a_step(job: Job, auditor: Auditor | None) -> float:
    """Times the second of two steps, since the first chooses its kernels again after the other job's turn."""
    set_determinism(job.recipe.config, job.world.device)  # it holds for the process, which the two jobs share
    for _ in range(2):
        batch, start = job.feed.next(), time.perf_counter()
        with auditor.around_step(job.step.done + 1, batch) if auditor else contextlib.nullcontext():
            job.step(batch).loss.item()
    return time.perf_counter() - start


def ratios_on_a_rank(world: World, configs: list[Config], pairs: int) -> list[float]:
    jobs = [build_job(config, world) for config in configs]
    allocate_as_in_training(configs[0])
    auditors = [Auditor(job, 0) if job.recipe.config.fault_tolerance.audit_interval else None for job in jobs]
    ratios = []
    for pair in range(1 + pairs):
        seconds = {side: seconds_of_a_step(jobs[side], auditors[side]) for side in (pair % 2, 1 - pair % 2)}
        ratios.append(seconds[1] / seconds[0])
    return ratios[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["V"])
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--microbatches", type=int, default=1, help="for each rank, of 2,048 tokens each")
    parser.add_argument("--pairs", type=int, default=20, help="after one to warm up")
    arguments, flags = parser.parse_known_args()
    for name in arguments.shapes:
        size = max(1, 2048 // SHAPES[name].seq_len)
        batch = size * arguments.microbatches * arguments.ranks
        shape = dataclasses.replace(SHAPES[name], dtype=arguments.dtype, batch=batch, micro_batch=size)
        configs = [shape.config(), replace(shape.config(*flags), {"training.bitwise_microbatch_size": size})]
        ratios = run_ranks(arguments.ranks, shape.device, ratios_on_a_rank, configs, arguments.pairs)[0]
        low, median, high = statistics.quantiles(ratios, n=4)
        print(f"On {name}, a step takes {median:.3f} of the time (quartiles {low:.3f} and {high:.3f}).", flush=True)


if __name__ == "__main__":
    main()
