"""Compares a distilled student with the same one trained alone: `python -m benchmarks.distilled_loss TEXT_FOLDER`.

A teacher is trained on the text first. The two students have the same initial weights and read the same tokens, and
each is tried at every learning rate. All three are scored on text that none has seen.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch

from benchmarks.sides import Shape
from benchmarks.time_to_loss import split_files
from torchtitan.config.schema import Config
from torchtitan.launch.ranks import run_ranks
from torchtitan.log import logger
from torchtitan.models.resolve import resolve_shape
from torchtitan.runtime.world import World
from torchtitan.training.run import train

TEACHER = Shape(dim=128, layers=3, heads=2, kv_heads=2, ffn=320, vocab=2256, seq_len=128, batch=16)
STUDENT = Shape(dim=64, layers=2, heads=2, kv_heads=2, ffn=160, vocab=2256, seq_len=128, batch=16)
TEACHERS_LR, LEARNING_RATES = 8e-3, (3.2e-2, 6.4e-2)


def held_out_loss(world: World, config: Config, threads: int | None) -> float:
    logger.setLevel("WARNING")
    if threads:
        torch.set_num_threads(threads)
    train(world, config)
    return json.loads((Path(config.job.dump_folder) / "metrics.jsonl").read_text().splitlines()[-1])["val_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="+", type=Path, help="files of text, or folders of them")
    parser.add_argument("--teacher-steps", type=int, default=600)
    parser.add_argument("--steps", type=int, default=200, help="of each student")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, help="default: one for each core")
    arguments = parser.parse_args()
    files = [file for path in arguments.text for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    if min(arguments.steps, arguments.teacher_steps) < 10 or not files or not all(file.is_file() for file in files):
        parser.error("it needs files that exist, and at least 10 steps")

    with tempfile.TemporaryDirectory() as name:
        split_files(files, folder := Path(name))

        def loss(run: str, shape: Shape, steps: int, lr: float, *flags: str) -> float:
            data = "--training.dataset=", f"--training.dataset_path={folder / 'train'}"
            places = f"--data.cache_dir={folder / 'cache'}", f"--job.dump_folder={folder / f'{run}-{lr}'}"
            held_out = "--validation.enable", f"--validation.dataset_path={folder / 'held_out'}"
            length = f"--training.steps={steps}", f"--validation.freq={steps}", f"--debug.seed={arguments.seed}"
            schedule = f"--lr_scheduler.warmup_steps={steps // 10}", f"--optimizer.lr={lr}", "--optimizer.name=Muon"
            config = shape.config(*data, *places, *held_out, *length, *schedule, *flags)
            (value,) = run_ranks(1, "cpu", held_out_loss, config, arguments.threads)
            parameters = resolve_shape(config.model).parameter_count
            print(f"| {run} | {parameters:,} | {steps * shape.tokens:,} | {lr:g} | {value:.3f} |", flush=True)
            return value

        print("| Model | Parameters | Tokens | Learning rate | Held-out loss |\n|-|-|-|-|-|")
        loss("teacher", TEACHER, arguments.teacher_steps, TEACHERS_LR)
        teacher = f"--distillation.teacher={folder / f'teacher-{TEACHERS_LR}'}"
        alone = min(loss("alone", STUDENT, arguments.steps, lr) for lr in LEARNING_RATES)
        distilled = min(loss("distilled", STUDENT, arguments.steps, lr, teacher) for lr in LEARNING_RATES)
    print(f"\nAt its best learning rate, the student reaches {distilled:.3f} distilled, and {alone:.3f} alone.")
    raise SystemExit(distilled >= alone)


if __name__ == "__main__":
    main()
