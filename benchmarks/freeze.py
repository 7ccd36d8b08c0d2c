"""A step of SmolLM2-135M's shape with the lower half of its layers frozen: `python -m benchmarks.freeze`.

That model ties its output matrix to its embedding, so freezing the embedding freezes both. If the embedding trains,
backward must pass through the frozen layers to reach it.
"""

import argparse
import dataclasses
import statistics
import time

from benchmarks.sides import SHAPES, Shape, allocate_as_in_training
from torchtitan.config.schema import Config
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import check_recipe
from torchtitan.runtime.world import World
from torchtitan.training.job import build_job

TARGET = 0.75  # with the embedding frozen


def configs_of(shape: Shape) -> dict[str, Config]:
    layers = rf"^layers\.({'|'.join(map(str, range(shape.layers // 2)))})\."
    patterns = {"Nothing": "", "Lower half, embedding": f"{layers},tok_embeddings", "Lower half": layers}
    return {
        name: shape.config("--model.tie_embeddings", f"--training.freeze={each}") for name, each in patterns.items()
    }


def rounds_on_a_rank(world: World, configs: list[Config], rounds: int) -> list[list[float]]:
    """Returns each job's seconds in each round. The jobs take turns, so that a machine's drift reaches them alike."""
    jobs = [build_job(config, world) for config in configs]
    allocate_as_in_training(configs[0])
    seconds: list[list[float]] = [[] for _ in jobs]
    for _ in range(1 + rounds):
        for job, times in zip(jobs, seconds, strict=True):
            batch, start = job.feed.next(), time.perf_counter()
            job.step(batch).loss.item()
            times.append(time.perf_counter() - start)
    return [times[1:] for times in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="M")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    parser.add_argument("--rounds", type=int, default=3, help="after one to warm up")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    shape = dataclasses.replace(SHAPES[arguments.shape], dtype=arguments.dtype)
    configs = configs_of(shape)
    (seconds,) = run_ranks(1, shape.device, rounds_on_a_rank, list(configs.values()), arguments.rounds)
    flops = [check_recipe(config, 1).flops_per_token(0, 1) for config in configs.values()]
    print("| Frozen | Step, s | Share of the time | Range | Share of the FLOPs |\n|-|-|-|-|-|")
    medians = []
    for name, times, counted in zip(configs, seconds, flops, strict=True):
        shares = [own / whole for own, whole in zip(times, seconds[0], strict=True)]
        medians.append(statistics.median(shares))
        print(
            f"| {name} | {statistics.median(times):.3f} | {medians[-1]:.3f} | {min(shares):.3f} to {max(shares):.3f} "
            f"| {counted / flops[0]:.3f} |"
        )
    print(f"\nWith the embedding frozen, the target of {TARGET} is {'met' if medians[1] <= TARGET else 'missed'}.")


if __name__ == "__main__":
    main()
