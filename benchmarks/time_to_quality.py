"""The time in which `speedrun.toml` reaches a reference's loss: `python -m benchmarks.time_to_quality CORPUS...`.

Each corpus is a folder from `benchmarks.corpora`. A side's time is that of its whole `torchtitan train`, with start-up,
one validation and its last save. The tokens are cached before either starts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.corpora import data_flags

SPEEDRUN = [f"--job.config_file={Path(__file__).parent.parent / 'train_configs' / 'speedrun.toml'}"]
# A plain Muon recipe, which ties with nanochat of July 2026 at this size.
REFERENCE = [
    *("--model.dim=256", "--model.n_layers=4", "--model.n_heads=4", "--model.n_kv_heads=4"),
    *("--model.ffn_hidden_dim=704", "--model.qk_norm=head", "--training.seq_len=512", "--training.steps=263"),
    *("--training.global_batch_size=8", "--training.z_loss_weight=1e-4", "--training.ema_decay=0.9"),
    *("--optimizer.name=Muon", "--optimizer.lr=4.2e-3", "--lr_scheduler.warmup_steps=15"),
    *("--lr_scheduler.decay_ratio=0.2", "--validation.freq=1000", "--metrics.log_freq=10"),
]


class Run(NamedTuple):
    seconds: float
    tokens: int
    bits_per_byte: float  # the better of the weights' and their running average's


def train(flags: list[str]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        command = [sys.executable, "-m", "torchtitan", "train", f"--job.dump_folder={folder}", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        seconds = time.perf_counter() - start
        row = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])
    scores = (row.get(name) for name in ("val_bits_per_byte", "val_ema_bits_per_byte"))
    return Run(seconds, row["tokens"], min(filter(None, scores)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print("| Corpus | Recipe | Seconds | Tokens | Bits per byte | Share of the time |\n|-|-|-|-|-|-|")
    for corpus in arguments.corpora:
        flags = [*data_flags(corpus), f"--debug.seed={arguments.seed}"]
        train([*SPEEDRUN, *flags, "--training.total_tokens=1", "--validation.steps=1"])
        runs = {"Reference": train([*REFERENCE, *flags]), "Speedrun": train([*SPEEDRUN, *flags])}
        for name, run in runs.items():
            figures = f"{run.seconds:.1f} | {run.tokens:,} | {run.bits_per_byte:.3f}"
            print(f"| {corpus.name} | {name} | {figures} | {run.seconds / runs['Reference'].seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
