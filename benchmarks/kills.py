"""Kills a job with SIGKILL at random moments, and compares its end with an undisturbed one's, bit for bit.

python -m benchmarks.kills [--kills 100] [--ranks 2]
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchtitan.checkpoint.format.dcp import DcpSource
from torchtitan.checkpoint.tensors import TensorShard
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.errors import InputError, RunError
from torchtitan.launch.ranks import run_ranks
from torchtitan.log import logger
from torchtitan.runtime.world import World
from torchtitan.storage.folders import open_folder
from torchtitan.training.run import train

MODES = ("disabled", "async", "async_with_pinned_mem")
# It saves at every step, so that most moments fall inside a save. Dropout shows a lost generator.
JOB = """--model.dim 64 --model.n_layers 2 --model.n_heads 4 --model.ffn_hidden_dim 128 --model.vocab_size 512
--model.dropout 0.1 --training.dataset synthetic --training.seq_len 32 --training.global_batch_size 8 --debug.seed 1
--checkpoint.enable --checkpoint.interval 1 --checkpoint.keep_latest_k 1"""
_MOST_ROWS = 3


class Kill(NamedTuple):
    """Comes once the job has logged `rows` more steps, after `share` of the time that the last one took."""

    rank: int
    rows: int
    share: float


class Outcome(NamedTuple):
    kills: int
    inside_a_save: int
    identical: bool


def stored_tensors(folder: Path | str) -> dict[str, torch.Tensor]:
    source = DcpSource(open_folder(str(folder)))
    tensors = {name: torch.empty(shape) for name, shape in source.shapes.items()}
    source.read({name: TensorShard.of(tensor) for name, tensor in tensors.items()})
    return tensors


def _lines(dump: Path) -> list[str]:
    metrics = dump / "metrics.jsonl"
    return metrics.read_text().splitlines() if metrics.exists() else []


def _train_until(world: World, config: Config, kill: Kill | None) -> None:
    dump = Path(config.job.dump_folder)

    def strike(kill: Kill, before: int) -> None:
        took = 1.0  # with no row to wait for, it strikes during the load
        for row in range(kill.rows):
            start = time.perf_counter()
            while len(_lines(dump)) <= before + row:
                time.sleep(0.002)
            took = time.perf_counter() - start if row else 0.05
        # That step may have been a slow one, and the job must not finish first.
        deadline = time.perf_counter() + kill.share * took
        while time.perf_counter() < deadline and len(_lines(dump)) <= before + kill.rows:
            time.sleep(0.002)
        os.kill(os.getpid(), signal.SIGKILL)

    if kill and kill.rank == world.rank:
        threading.Thread(target=strike, args=(kill, len(_lines(dump))), daemon=True).start()
    logger.disabled = True  # the watchdog would announce every death
    train(world, config)


def ending(dump: Path, steps: int) -> tuple[dict[int, Any], dict[str, bytes]]:
    figures = ("loss", "grad_norm", "lr", "tokens")
    rows = {row["step"]: [row[name] for name in figures] for row in map(json.loads, _lines(dump))}
    rows = {step: row for step, row in rows.items() if step <= steps}
    tensors = stored_tensors(dump / "checkpoint" / f"step-{steps}")
    return rows, {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def survive(mode: str, kills: int, ranks: int, folder: Path, seed: int = 0) -> Outcome:
    chance, steps = random.Random(seed), 5 * kills + 4

    def job(name: str, *flags: str) -> Config:
        return load_config([*JOB.split(), f"--training.steps={steps}", f"--job.dump_folder={folder / name}", *flags])

    run_ranks(ranks, "cpu", _train_until, job("calm", f"--checkpoint.interval={steps}"), None)
    config, landed, inside = job("killed", f"--checkpoint.async_mode={mode}"), 0, 0
    for _ in range(kills):
        kill = Kill(chance.randrange(ranks), chance.randint(0, _MOST_ROWS), chance.random())
        try:
            run_ranks(ranks, "cpu", _train_until, config, kill)
        except InputError:
            raise
        except RunError:  # the death itself, or another rank's broken connection
            landed += 1
            inside += any((folder / "killed" / "checkpoint").glob(".step-*"))
    run_ranks(ranks, "cpu", _train_until, config, None)
    return Outcome(landed, inside, ending(folder / "killed", steps) == ending(folder / "calm", steps))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="in each mode")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    arguments, survived = parser.parse_args(), True
    for mode in arguments.modes:
        with tempfile.TemporaryDirectory() as folder:
            outcome = survive(mode, arguments.kills, arguments.ranks, Path(folder))
        verdict = "bit-identical" if outcome.identical else "DIFFERENT"
        print(f"{mode:<22}{outcome.kills} kills, {outcome.inside_a_save} inside a save: {verdict}", flush=True)
        survived &= outcome.identical
    return not survived


if __name__ == "__main__":
    sys.exit(main())
