"""Times one training loop on one shape, and lists the kernels that take the most time."""

import argparse
import dataclasses
import json
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.sides import SHAPES, SIDES, Step, open_side
from scripts.gpu_check.checks import FIGURES
from torchtitan.errors import RunError
from torchtitan.log import start_logging
from torchtitan.observe.metrics.peak import describe_peak, peak_flops
from torchtitan.runtime.device import memory_use, synchronize
from torchtitan.runtime.environment import set_defaults

_WARM_UP_STEPS, _ROUNDS, _STEPS_IN_A_ROUND = 3, 3, 3
_TOP_KERNELS, _NAME_LENGTH = 15, 100


def _seconds_per_step(step: Step, count: int, device: torch.device) -> float:
    """Times steps as training runs them, with the host not waiting for the device in between."""
    start = time.perf_counter()
    losses = [step() for _ in range(count)]
    synchronize(device)
    seconds = (time.perf_counter() - start) / count
    if not all(math.isfinite(loss.item()) for loss in losses):
        raise RunError(f"The losses are {[loss.item() for loss in losses]}.")
    return seconds


def _kernels(step: Step, device: torch.device) -> list[dict[str, Any]]:
    """Lists the kernels of one step, the longest first. On a CPU they are operators."""
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        _seconds_per_step(step, 1, device)
    rows = []
    for event in profiler.key_averages():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU) and not event.is_user_annotation:
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            rows.append({"name": event.key, "calls": event.count, "milliseconds": microseconds / 1000})
    if not rows:
        raise RunError("The profiler saw no kernel. CUPTI may be missing, or closed to this user.")
    return sorted(rows, key=lambda row: -row["milliseconds"])


def _print_profile(rows: list[dict[str, Any]]) -> None:
    total, launches = sum(row["milliseconds"] for row in rows), sum(row["calls"] for row in rows)
    print(
        FIGURES + json.dumps({"kernel_milliseconds": total, "launches": launches, "top_kernels": rows[:_TOP_KERNELS]})
    )
    print(f"A step's {launches:,} kernels take {total:.1f} ms.\n\n| Share | ms | Calls | Kernel |\n|-|-|-|-|")
    for row in rows[:_TOP_KERNELS]:
        name, milliseconds = row["name"][:_NAME_LENGTH], row["milliseconds"]
        print(f"| {milliseconds / total:.1%} | {milliseconds:.1f} | {row['calls']} | {name} |")


def _measure(arguments: argparse.Namespace) -> None:
    shape = SHAPES[arguments.shape]
    shape = dataclasses.replace(shape, layers=arguments.layers or shape.layers, micro_batch=arguments.micro_batch)
    device, dtype, start = torch.device(shape.device), getattr(torch, shape.dtype), time.perf_counter()
    with open_side(arguments.side, shape) as step:
        _seconds_per_step(step, _WARM_UP_STEPS, device)
        start_up = time.perf_counter() - start
        print(f"Building, compiling and {_WARM_UP_STEPS} steps took {start_up:.0f} s.")
        rounds = [_seconds_per_step(step, _STEPS_IN_A_ROUND, device) for _ in range(_ROUNDS)]
        seconds, memory, peak = statistics.median(rounds), memory_use(device).active, peak_flops(device, dtype, 1)
        figures = {
            "step_seconds": seconds,
            "step_seconds_by_round": rounds,
            "tokens_per_second": shape.tokens / seconds,
            "mfu": shape.flops(1) / seconds / peak,
            "peak_flops": peak,
            "peak_gigabytes": memory / 1e9,
            "start_up_seconds": start_up,
        }
        print(FIGURES + json.dumps(figures))  # before the profile, which may fail
        print(
            f"A step takes {seconds:.3f} s ({min(rounds):.3f} to {max(rounds):.3f}): {shape.tokens / seconds:,.0f} "
            f"tokens/s, and {figures['mfu']:.1%} of {describe_peak(peak, device, dtype)}."
        )
        _print_profile(_kernels(step, device))


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", choices=SIDES)
    parser.add_argument("--shape", choices=SHAPES, default="G")
    parser.add_argument("--layers", type=int, help="default: the shape's")
    parser.add_argument("--micro-batch", type=int, choices=[1, 2, 4], help="sequences at once; default: all")
    set_defaults()
    start_logging(0)
    try:
        _measure(parser.parse_args(words))
    except RunError as error:
        print(f"error: {error}")
        return error.status
    print("OK: it was timed and profiled.")
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
