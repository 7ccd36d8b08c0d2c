"""Sets `torchtitan estimate` beside the measured resident size of real jobs on this CPU. Needs about 8 GiB.

python benchmarks/estimate_memory.py [--only LAYOUT ...] [--section.key value ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = {
    "job.device": "cpu",
    "model.dim": 1024,
    "model.n_layers": 12,
    "model.n_heads": 16,
    "model.n_kv_heads": 4,
    "model.vocab_size": 32000,
    "training.dataset": "synthetic",
    "training.seq_len": 512,
    "training.global_batch_size": 2,
    "training.steps": 3,
    "activation_checkpoint.mode": "none",
    "debug.seed": 0,
}
LAYOUTS = {
    "one": None,
    "fsdp": "data_parallel_shard_degree",
    "tp": "tensor_parallel_degree",
    "cp": "context_parallel_degree",
    "pp": "pipeline_parallel_degree",
}


def torchtitan(*words: str) -> str:
    return subprocess.run(
        [sys.executable, "-m", "torchtitan", *words], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    arguments, extra = parser.parse_known_args()
    print("| Layout | Measured, GiB | Estimated | Of that, tensors | Error |\n|-|-|-|-|-|")
    for name in arguments.only:
        degree = [f"--parallelism.{LAYOUTS[name]}=2"] if LAYOUTS[name] else []
        flags = [f"--ranks={1 + len(degree)}", *(f"--{key}={value}" for key, value in JOB.items()), *degree, *extra]
        estimate = json.loads(torchtitan("estimate", "--device=cpu", "--json", *flags))
        with tempfile.TemporaryDirectory() as dump:
            torchtitan("train", *flags, f"--job.dump_folder={dump}", "--checkpoint.enable=false")
            measured = json.loads(Path(dump, "metrics.jsonl").read_text().splitlines()[-1])["peak_memory_bytes"]
        peak = estimate["peak_memory_bytes"]
        sizes = (measured, peak, peak - estimate["memory_bytes"]["overhead"])
        print(
            f"| {name} | {' | '.join(f'{size / 2**30:.2f}' for size in sizes)} | {peak / measured - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
