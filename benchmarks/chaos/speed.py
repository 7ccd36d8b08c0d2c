"""What failures cost a job on two ranks, and what snapshots cost it when nothing fails."""

import random
import statistics
import time
from pathlib import Path

from benchmarks.chaos.runs import Run, launched
from benchmarks.chaos.storm import LAYOUTS, TINY

WINDOW = 6  # steps
# Shape S. A step takes about a second on two cores.
JOB = """--ranks 2 --job.device cpu --model.dim 256 --model.n_layers 8 --model.n_heads 16 --model.ffn_hidden_dim 768
--model.vocab_size 2256 --training.dataset synthetic --training.seq_len 512 --training.local_batch_size 4
--training.mixed_precision_param float32 --activation_checkpoint.mode none --training.steps 100000 --debug.seed 1"""
FROM_MEMORY = ["--fault_tolerance.enable"]
FROM_DISK = ["--max-restarts=1000", "--checkpoint.interval=5", "--checkpoint.async_mode=async"]


def _killed_each_minute(run: Run, minutes: int) -> None:
    """In the middle of each, give or take a few seconds, so that kills fall on any moment of a step."""
    chance = random.Random(0)
    for minute in range(minutes):
        time.sleep(max(0.0, 60 * minute + chance.uniform(25, 35) - run.now))
        if not run.strike(minute):
            run.finish()
    time.sleep(60 * minutes - run.now)
    run.stop()


def goodput(folder: Path, minutes: int, disk_minutes: int) -> bool:
    """The undisturbed run takes no snapshots, so their cost counts as lost."""
    with launched(folder / "memory", [*JOB.split(), *FROM_MEMORY]) as memory:
        _killed_each_minute(memory, minutes)
    with launched(folder / "calm", [*JOB.split(), f"--checkpoint.interval={memory.step}"]) as calm:
        calm.wait_for(memory.step + 1)
        calm.stop()
    identical = memory.is_identical_to(calm)
    print(f"An undisturbed step takes {calm.reached[memory.step] / memory.step:.2f} s.")
    lost, redone = ([each[name] for each in memory.recoveries] for name in ("seconds_lost", "steps_redone"))
    print(
        f"From memory: goodput {calm.reached[memory.step] / memory.reached[memory.step]:.1%} with {len(lost)} kills; "
        f"by the job's own account each cost {statistics.mean(lost):.2f} s and at most {max(redone)} steps; "
        + ("bit-identical" if identical else "DIFFERENT"),
        flush=True,
    )
    if disk_minutes:
        with launched(folder / "disk", [*JOB.split(), *FROM_DISK]) as disk:
            _killed_each_minute(disk, disk_minutes)
        step = min(disk.step, calm.step)
        print(f"From disk:   goodput {calm.reached[step] / disk.reached[step]:.1%} with {disk_minutes} kills")
    return identical


def restarts(folder: Path, kills: int) -> None:
    """A cold start lasts from the launch of a plain job to the end of its first step."""
    tiny = f"{TINY} {LAYOUTS['fsdp']} --training.steps 1000000"
    every_step = {
        "memory": [*FROM_MEMORY, "--fault_tolerance.snapshot_interval=1"],
        "disk": [*FROM_DISK, "--checkpoint.interval=1"],
    }
    for name, job in (("tiny", tiny), ("S", JOB)):
        cold = []
        for turn in range(3):
            with launched(folder / f"{name}-{turn}", job.split()) as run:
                run.wait_for(2)
                run.stop()
            cold.append(run.reached[1])
        start, chance = statistics.median(cold), random.Random(0)
        print(f"{name}: a cold start takes {start:.2f} s.")
        for source, flags in every_step.items():
            with launched(folder / f"{name}-{source}", [*job.split(), *flags]) as run:
                waits = [_kill_to_new_step(run, turn, chance) for turn in range(kills)]
                run.stop()
            redone = (
                f"; at most {max(each['steps_redone'] for each in run.recoveries)} redone" if run.recoveries else ""
            )
            wait = statistics.median(waits)
            print(
                f"  from {source}: {wait:.2f} s from a kill to the next new step (at most {max(waits):.2f}), "
                f"which is {wait / start:.2f} of that{redone}",
                flush=True,
            )


def _kill_to_new_step(run: Run, choice: int, chance: random.Random) -> float:
    run.wait_for(run.step + 4)
    time.sleep(chance.random() * (run.reached[run.step] - run.reached[run.step - 1]))
    killed = run.now
    run.strike(choice)
    time.sleep(0.05)  # a line that was on its way is no new step
    run.wait_for(step := run.step + 1)
    return run.reached[step] - killed


def snapshot_cost(folder: Path, pairs: int) -> None:
    with launched(folder / "windows", [*JOB.split(), *FROM_MEMORY, "--job.plugins=benchmarks.chaos.windows"]) as run:
        run.wait_for(WINDOW * (2 * pairs + 4))
        run.stop()

    def seconds(window: int) -> float:
        """A snapshot delays the step after its own."""
        return run.reached[WINDOW * (window + 1)] - run.reached[WINDOW * window]

    # The first windows make the slots, and measure the cost.
    ratios = [2 * seconds(on) / (seconds(on - 1) + seconds(on + 1)) for on in range(4, 2 * pairs + 3, 2)]
    low, middle, high = statistics.quantiles(ratios, n=4)
    print(f"Snapshots cost {middle - 1:.1%}, with quartiles of {low - 1:.1%} and {high - 1:.1%} over {pairs} windows.")
