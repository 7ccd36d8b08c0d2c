"""What FSDP and expert parallelism cost on two CPU ranks, and compile time by depth: `python -m benchmarks.scaling`."""

import argparse
import contextlib
import dataclasses
import os
import statistics
import tempfile
import time
from unittest import mock

from benchmarks.sides import SHAPES, Process, Shape, allocate_as_in_training
from benchmarks.step import WARM_UP_STEPS
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.world import World
from torchtitan.training.job import build_job

SHAPE = SHAPES["S"]
LAYOUTS = {"fsdp": ("FSDP", SHAPE, 1), "experts": ("expert-parallel", SHAPES["E"], 2)}


def _sharded_and_alone(world: World, shape: Shape, ep: int, rounds: int) -> tuple[float, float]:
    """Returns this rank's median step, and that of an independent job that takes turns with it."""
    job = build_job(shape.config(f"--parallelism.expert_parallel_degree={ep}"), world)
    allocate_as_in_training(job.recipe.config)
    with mock.patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1"):
        independent = Process("torchtitan", shape)
    sharded, alone = [], []
    with contextlib.closing(independent):
        for _ in range(WARM_UP_STEPS + rounds):
            alone += independent.run(1)
            world.sum([0])
            start = time.perf_counter()
            job.step(job.feed.next())
            sharded.append(time.perf_counter() - start)
    return statistics.median(sharded[WARM_UP_STEPS:]), statistics.median(alone[WARM_UP_STEPS:])


def two_ranks(name: str, shape: Shape, ep: int, rounds: int) -> None:
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1", TORCHTITAN_LAUNCHER="benchmark"):
        results = run_ranks(2, "cpu", _sharded_and_alone, shape, ep, rounds)
    sharded, alone = (sum(shape.tokens / seconds for seconds in ranks) for ranks in zip(*results, strict=True))
    print(f"Two {name} ranks: {sharded:,.0f} tokens/s. Independent jobs: {alone:,.0f}. Ratio {sharded / alone:.2f}.")


def _compile_seconds(world: World, layers: int) -> float:
    # The time includes one forward and backward pass, which does grow with depth. One sequence keeps that small.
    config = dataclasses.replace(SHAPE, layers=layers, batch=1).config("--compile.enable")
    return build_job(config, world).compile_seconds


def compile_time() -> None:
    def seconds(layers: int, cache: str) -> float:
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache, TMPDIR=cache):
            return run_ranks(1, "cpu", _compile_seconds, layers)[0]

    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        run_ranks(1, "cpu", id)  # starts the ranks' server, whose own files must outlive these folders
        shallow, deep, again = seconds(4, first), seconds(32, second), seconds(32, second)
    print(f"Compiling 4 layers: {shallow:.1f} s. 32: {deep:.1f} s. Ratio {deep / shallow:.2f}. Again: {again:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=[*LAYOUTS, "compile"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for name, layout in LAYOUTS.items():
        if arguments.only in (None, name):
            two_ranks(*layout, max(1, arguments.rounds))
    if arguments.only in (None, "compile"):
        compile_time()


if __name__ == "__main__":
    main()
