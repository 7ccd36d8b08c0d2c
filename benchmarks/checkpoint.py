"""The stall of each save mode beside a memory copy, and a verified load beside plain DCP, at about 1 GB of state.

python -m benchmarks.checkpoint
"""

import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from benchmarks.kills import MODES, stored_tensors
from torchtitan.checkpoint.open import open_native
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime.world import World
from torchtitan.storage.folders import open_folder
from torchtitan.training.run import train

JOB = """--model.dim 1024 --model.n_layers 6 --model.vocab_size 4096 --training.dataset synthetic --training.seq_len 64
--training.local_batch_size 4 --checkpoint.enable --checkpoint.keep_latest_k 1"""
SAVES, REPEATS = 5, 5
# The steps between two saves outlast the write, as in a real job. Otherwise the stall would be the disk's.
INTERVAL = {"disabled": 1, "async": 8, "async_with_pinned_mem": 8}


def stall(mode: str, dump: Path) -> float:
    """Returns the median stall over all saves but the first."""
    interval = INTERVAL[mode]
    flags = [f"--checkpoint.async_mode={mode}", f"--checkpoint.interval={interval}", f"--job.dump_folder={dump}"]
    run_ranks(1, "cpu", train, load_config([*JOB.split(), *flags, f"--training.steps={SAVES * interval}"]))
    rows = map(json.loads, (dump / "metrics.jsonl").read_text().splitlines())
    return statistics.median([row["checkpoint_stall_seconds"] for row in rows if "checkpoint_stall_seconds" in row][1:])


def copy_and_load(world: World, folder: Path) -> dict[str, float]:
    state = stored_tensors(folder)
    copies = {name: tensor.clone() for name, tensor in state.items()}
    warnings.simplefilter("ignore")

    def copy() -> None:
        for name, tensor in state.items():
            copies[name].copy_(tensor)

    def verified() -> None:
        open_native(open_folder(str(folder)), world).tensors.read(
            {name: TensorShard.of(t) for name, t in state.items()}
        )

    ways: dict[str, Callable[[], object]] = {
        "copy": copy,
        "plain": lambda: dcp.load(state, checkpoint_id=folder),
        "verified": verified,
    }
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(REPEATS):
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            seconds[name].append(time.perf_counter() - start)
    gigabytes = sum(tensor.nbytes for tensor in state.values()) / 1e9
    return {"gigabytes": gigabytes, **{name: statistics.median(times) for name, times in seconds.items()}}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        stalls = {mode: stall(mode, Path(folder, mode)) for mode in MODES}
        (figures,) = run_ranks(1, "cpu", copy_and_load, Path(folder, "disabled", "checkpoint", f"step-{SAVES}"))
    print(f"{figures['gigabytes']:.2f} GB of state, one rank of {torch.get_num_threads()} threads")
    print(f"{'memory copy':<30}{figures['copy']:.3f} s")
    for mode, seconds in stalls.items():
        print(f"{'stall, ' + mode:<30}{seconds:.3f} s  {seconds / figures['copy']:.2f} times the copy")
    print(f"{'plain DCP load':<30}{figures['plain']:.3f} s")
    print(f"{'verified load':<30}{figures['verified']:.3f} s  {figures['verified'] / figures['plain']:.2f} times plain")


if __name__ == "__main__":
    main()
