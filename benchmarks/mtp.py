"""One depth of multi-token prediction beside one more block and one more loss: `python -m benchmarks.mtp`."""

import argparse
import dataclasses
import statistics
import time

import torch

from benchmarks.option_cost import seconds_of_a_step
from benchmarks.sides import SHAPES, Shape, allocate_as_in_training
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.device import dtype_name
from torchtitan.runtime.world import World
from torchtitan.training.job import Job, build_job


def seconds_of_a_loss(job: Job, shape: Shape) -> float:
    """Times the output matrix and the cross-entropy, forward and backward, for the tokens of one step."""
    dtype, loss = getattr(torch, shape.dtype), job.kernels.loss
    assert loss is not None
    hidden = torch.randn(shape.tokens, shape.dim, dtype=dtype, requires_grad=True)
    weight = (0.02 * torch.randn(shape.vocab, shape.dim, dtype=dtype)).requires_grad_()
    labels, start = torch.randint(shape.vocab, (shape.tokens,)), time.perf_counter()
    loss(hidden, weight, labels, None).backward()
    return time.perf_counter() - start


def rounds_on_a_rank(world: World, shape: Shape, rounds: int) -> list[tuple[float, ...]]:
    """Returns each round's seconds: of a step, one with a further block, one with a depth, and of a loss."""
    deeper = dataclasses.replace(shape, layers=shape.layers + 1)
    configs = shape.config(), deeper.config(), shape.config("--model.mtp.depth=1")
    jobs = [build_job(config, world) for config in configs]
    allocate_as_in_training(configs[0])
    return [
        (*(seconds_of_a_step(job, None) for job in jobs), seconds_of_a_loss(jobs[0], shape)) for _ in range(1 + rounds)
    ][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list("DXSVME"), default=["D", "X"])
    parser.add_argument("--rounds", type=int, default=10, help="after one to warm up")
    arguments = parser.parse_args()
    if arguments.rounds < 2:
        parser.error("--rounds must be at least 2")
    print("| Shape | Step, s | A block adds | A loss takes | A depth adds | Its step over theirs | Quartiles |")
    print("|-|-|-|-|-|-|-|")
    for name in arguments.shapes:
        shape = dataclasses.replace(SHAPES[name], dtype=dtype_name("auto", torch.device("cpu")))
        (rounds,) = run_ranks(1, "cpu", rounds_on_a_rank, shape, arguments.rounds)
        plain, deeper, with_depth, loss = map(statistics.median, zip(*rounds, strict=True))
        low, median, high = statistics.quantiles([own / (block + loss) for _, block, own, loss in rounds], n=4)
        print(
            f"| {name} | {plain:.3f} | {deeper - plain:.3f} | {loss:.3f} | {with_depth - plain:.3f} "
            f"| {median:.3f} | {low:.3f} to {high:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
