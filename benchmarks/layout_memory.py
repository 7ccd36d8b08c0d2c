"""Peak resident memory of the worst rank as each degree grows, and what the optimizer in backward saves.

python -m benchmarks.layout_memory
"""

import json
import tempfile
from pathlib import Path

from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import check_recipe
from torchtitan.training.run import train

JOB = """--model.dim 768 --model.n_layers 12 --model.vocab_size 4096 --training.dataset synthetic --training.steps 2
--training.seq_len 256 --training.global_batch_size 4 --training.mixed_precision_param float32
--checkpoint.enable false"""
DEGREES = {
    "dp_replicate": "data_parallel_replicate_degree",
    "dp_shard": "data_parallel_shard_degree",
    "cp": "context_parallel_degree",
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
}
MIB = 2**20


def peak_mib(ranks: int, *flags: str) -> float:
    with tempfile.TemporaryDirectory() as dump:
        run_ranks(ranks, "cpu", train, load_config([*JOB.split(), f"--job.dump_folder={dump}", *flags]))
        return json.loads(Path(dump, "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_bytes"] / MIB


def main() -> None:
    parameters = check_recipe(load_config(JOB.split()), 1).shape.parameter_count
    print(f"{parameters:,} parameters; MiB per rank, with the interpreter\n{'degree':<14}{1:>7}{2:>7}{4:>7}")
    alone = peak_mib(1)
    for name, key in DEGREES.items():
        peaks = [alone, *(peak_mib(degree, f"--parallelism.{key}={degree}") for degree in (2, 4))]
        print(f"{name:<14}" + "".join(f"{peak:7.0f}" for peak in peaks), flush=True)

    full, gradients = "--activation_checkpoint.mode=full", 4 * parameters / MIB
    after, inside = peak_mib(1, full), peak_mib(1, full, "--optimizer.early_step_in_backward")
    print(f"Full activation checkpointing: {after:.0f} MiB; with the optimizer in backward, {inside:.0f} MiB.")
    print(f"That saves {(after - inside) / gradients:.0%} of the gradients' {gradients:.0f} MiB.")


if __name__ == "__main__":
    main()
