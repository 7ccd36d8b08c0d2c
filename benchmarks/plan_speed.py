"""Sets the planner's speed beside published H100 results: torchtitan's of December 2024, and two of a sparse model.

python benchmarks/plan_speed.py [--fit]
"""

import argparse
import dataclasses
from typing import Any, NamedTuple

from torchtitan.config.keys import replace
from torchtitan.config.schema import Config
from torchtitan.formula.compute_time import Efficiency
from torchtitan.formula.device import ACCELERATORS, Device
from torchtitan.formula.time_model import step_time
from torchtitan.planning.search import Search
from torchtitan.recipe.resolve import Recipe, check_recipe

H100 = ACCELERATORS["h100"]
# torchtitan's cards had more and slower memory than the usual H100, and a limit of 500 W.
DEVICE = H100.model_copy(update={"memory_gib": 96.0, "memory_gb_per_second": 2400.0})

EAGER = {"activation_checkpoint.selective_ac_option": "op", "training.local_batch_size": 2, "compile.enable": False}
COMPILED = EAGER | {"compile.enable": True}
FLOAT8 = COMPILED | {"model.converters": ["float8"], "quantize.linear.float8.enable_fsdp_float8_all_gather": True}
FULL = FLOAT8 | {"activation_checkpoint.mode": "full"}
TP, CP = "parallelism.tensor_parallel_degree", "parallelism.context_parallel_degree"
LONG = FULL | {"training.local_batch_size": 1}
# The results do not give the number of microbatches. That version's default was the pipeline degree.
PIPELINE = FULL | {
    TP: 8,
    "training.local_batch_size": 32,
    "parallelism.enable_async_tensor_parallel": True,
    "parallelism.pipeline_parallel_degree": 8,
    "parallelism.pipeline_parallel_microbatches": 8,
}
INTERLEAVED = PIPELINE | {"parallelism.pipeline_parallel_schedule": "Interleaved1F1B"}


class Run(NamedTuple):
    flavor: str
    ranks: int
    layout: str
    settings: dict[str, Any]
    published: int  # tokens a second per GPU
    sets: str | None = None  # the constant that is fitted to it


RUNS = (
    Run("8B", 8, "FSDP, eager", EAGER, 5762, "eager_sweeps"),
    Run("8B", 8, "FSDP, compiled", COMPILED, 6667, "matmul"),
    Run("8B", 8, "FSDP, compiled, float8", FLOAT8, 8532, "float8_matmul"),
    Run("8B", 8, "CP 8, sequence 262,144", LONG | {CP: 8, "training.seq_len": 2**18}, 548, "attention"),
    Run("8B", 8, "FSDP 4, CP 2, sequence 65,536", LONG | {CP: 2, "training.seq_len": 2**16}, 2540),
    Run("8B", 128, "FSDP, compiled", COMPILED, 6514),
    Run("70B", 256, "FSDP 32, TP 8", FULL | {TP: 8, "training.local_batch_size": 16}, 829),
    Run("405B", 512, "FSDP 8, async TP 8, PP 8, 1F1B", PIPELINE, 100),
    Run("405B", 512, "The same, Interleaved1F1B", INTERLEAVED, 128),
)


class Ceiling(NamedTuple):
    """A run of Qwen3 30B-A3B with kernels that we lack, so that no layout of ours may be predicted to beat it."""

    trainer: str
    ranks: int
    layout: str
    settings: dict[str, Any]
    published: int  # tokens a second per GPU


QWEN3 = {"model.name": "qwen3", "model.flavor": "30B-A3B", "model.vocab_size": 151_936, "training.seq_len": 4096}
QWEN3 |= {"compile.enable": True, "activation_checkpoint.mode": "none"}
EP, GLOBAL, LOCAL = "parallelism.expert_parallel_degree", "training.global_batch_size", "training.local_batch_size"
CEILINGS = (
    Ceiling("NeMo Automodel", 8, "FSDP 8, EP 8, bfloat16", {EP: 8, GLOBAL: 512, LOCAL: 4}, 12_040),
    # The batch and the degrees are those of its recipe for these GPUs.
    Ceiling(
        "Megatron-Bridge", 16, "EP 16, float8", {EP: 16, GLOBAL: 1024, LOCAL: 1, "model.converters": ["float8"]}, 8826
    ),
)


def in_their_layout(run: Ceiling) -> float:
    """Predicts a published run in its own layout, with nothing recomputed, whether or not that would fit."""
    return _speed(check_recipe(replace(Config(), QWEN3 | run.settings), run.ranks), H100, Efficiency())


def in_our_best_layout(run: Ceiling) -> float:
    (best,) = Search(replace(Config(), QWEN3 | run.settings), run.ranks, H100).best(run.ranks, top=1)
    return best.tokens_per_second / run.ranks


def _speed(recipe: Recipe, device: Device, efficiency: Efficiency) -> float:
    tokens = recipe.batch.global_size * recipe.config.training.seq_len
    return tokens / step_time(recipe, device, efficiency).total / recipe.layout.ranks


def predicted(run: Run, efficiency: Efficiency) -> float:
    model = {"model.flavor": run.flavor, "model.vocab_size": 128_256, "training.seq_len": 8192}
    return _speed(check_recipe(replace(Config(), model | run.settings), run.ranks), DEVICE, efficiency)


def fit() -> Efficiency:
    """Nudges each constant by its own run's error, until all four agree."""
    efficiency = Efficiency()
    for _ in range(60):
        for run in RUNS:
            if run.sets:
                too_fast = predicted(run, efficiency) / run.published
                factor = too_fast**3 if run.sets == "eager_sweeps" else 1 / too_fast
                efficiency = dataclasses.replace(efficiency, **{run.sets: getattr(efficiency, run.sets) * factor})
    return efficiency


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true", help="fit the constants anew, and print them")
    efficiency = fit() if parser.parse_args().fit else Efficiency()
    print(f"{efficiency}\n\n| Model | GPUs | Layout | Published | Formula | Error | Sets |\n|-|-|-|-|-|-|-|")
    for run in RUNS:
        throughput = predicted(run, efficiency)
        figures = f"{run.published:,} | {throughput:,.0f} | {round(100 * (throughput / run.published - 1)):+}%"
        print(f"| {run.flavor} | {run.ranks} | {run.layout} | {figures} | {f'`{run.sets}`' if run.sets else ''} |")
    print("\n| Trainer | GPUs | Its layout | Published | Formula, in that layout | In our best |\n|-|-|-|-|-|-|")
    for ceiling in CEILINGS:
        figures = f"{ceiling.published:,} | {in_their_layout(ceiling):,.0f} | {in_our_best_layout(ceiling):,.0f}"
        print(f"| {ceiling.trainer} | {ceiling.ranks} | {ceiling.layout} | {figures} |")


if __name__ == "__main__":
    main()
