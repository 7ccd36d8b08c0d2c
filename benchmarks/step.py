"""Times a training step beside a tuned `transformers` loop: `python -m benchmarks.step`.

Only ratios from one run mean anything, since machines differ and drift.
"""

import argparse
import contextlib
import dataclasses
import itertools
import statistics
from collections.abc import Callable, Sequence

import torch

from benchmarks.sides import OTHER_DTYPES, SHAPES, SIDES, Process, Shape
from benchmarks.targets import MEMORY, Comparison, Result, fastest_baseline, print_targets
from torchtitan.models.families import FAMILIES
from torchtitan.observe.metrics.peak import matmul_flops, peak_flops
from torchtitan.runtime.device import device_name, dtype_name, has_bfloat16
from torchtitan.runtime.machine import thread_count

WARM_UP_STEPS = 3


def measure(
    shape: Shape,
    sides: Sequence[str],
    rounds: int,
    steps: int,
    warm_up: int,
    between: Callable[[], None] = lambda: None,
) -> dict[str, Result]:
    """Returns each side's median step time. A side that dies, as from lack of memory, is left out."""
    # One GPU cannot hold two sides at once.
    groups = [sides] if shape.device == "cpu" else [[side] for side in sides]
    results = {}
    for group in groups:
        with contextlib.ExitStack() as stack:
            running = {side: stack.enter_context(contextlib.closing(Process(side, shape))) for side in group}
            seconds: dict[str, list[float]] = {side: [] for side in group}
            for count in (warm_up, *[steps] * rounds):
                for side, process in list(running.items()):
                    try:
                        seconds[side] += process.run(count)
                    except (EOFError, OSError):
                        del running[side]
                between()
        for side, process in running.items():
            timed = seconds[side][warm_up:]
            each = [statistics.median(timed[start : start + steps]) for start in range(0, len(timed), steps)]
            results[side] = Result(statistics.median(timed), process.peak_memory, each)
    return results


def compare(name: str, shape: Shape, sides: Sequence[str], rounds: int, steps: int) -> Comparison:
    device, dtype = torch.device(shape.device), getattr(torch, shape.dtype)
    limits = []

    def measure_limit() -> None:
        if shape.device == "cpu":  # in each round, since a machine's best moments are few
            limits.append(matmul_flops(device, dtype, 1))

    results = measure(shape, sides, rounds, steps, WARM_UP_STEPS, measure_limit)
    limit = max([peak_flops(device, dtype, 1), *limits])
    threads = f", {torch.get_num_threads()} threads" if shape.device == "cpu" else ""
    setting = f"{shape.family}, {shape.dtype}, {device_name(device)}{threads}"
    print(f"\nShape {name}, {setting}; limit {limit / 1e9:,.0f} GFLOP/s\n")
    print("| Loop | Step, s | Tokens/s | Speed-up | Share of the limit | MFU | Peak memory, MB | Memory ratio |")
    print("|-|-|-|-|-|-|-|-|")
    baseline = results.get(fastest_baseline(results) or "")
    for side in sides:
        if side not in results:
            print(f"| {side} | failed | | | | | | |")
            continue
        seconds, memory, _ = result = results[side]
        ratios = (result.speed_up(baseline), f"{memory / baseline.peak_memory:.2f}") if baseline else ("", "")
        # The limit is that of the shape's dtype.
        shares = ["" if side in OTHER_DTYPES else f"{shape.flops(share) / seconds / limit:.0%}" for share in (0.5, 1)]
        print(
            f"| {side} | {seconds:.3f} | {shape.tokens / seconds:,.0f} | {ratios[0]} "
            f"| {shares[0]} | {shares[1]} "
            f"| {memory / 1e6:,.0f} | {ratios[1]} |",
            flush=True,
        )
    return Comparison(results, shape.flops(0.5) / limit)


def grow(name: str, shape: Shape, steps: int) -> bool:
    one = dataclasses.replace(shape, batch=1)
    lengths = [dataclasses.replace(one, seq_len=factor * one.seq_len) for factor in (1, 5, 10)]
    wider = [dataclasses.replace(one, experts=10 * one.experts)] if one.experts else []
    print(f"\nShape {name} with one sequence, longer and deeper\n")
    print("| Sequence | Layers | Step, s | Peak memory, MB | Experts |\n|-|-|-|-|-|")
    results = []
    for grown in (*lengths, dataclasses.replace(one, layers=10 * one.layers), *wider):
        result = measure(grown, ["torchtitan"], 1, steps, warm_up=1).get("torchtitan")
        figures = f"{result.seconds:.3f} | {result.peak_memory / 1e6:,.0f}" if result else "failed |"
        print(f"| {grown.seq_len:,} | {grown.layers} | {figures} | {grown.experts} |", flush=True)
        results.append(result)
    short, middle, long = results[:3]
    if short and middle and long:  # differences leave out what does not grow, such as the optimizer and the libraries
        print()
        for span, less, more, factor in (("1 to 5", short, middle, 4), ("5 to 10", middle, long, 5)):
            tokens = factor * one.seq_len
            seconds, memory = (more.seconds - less.seconds) / tokens, (more.peak_memory - less.peak_memory) / tokens
            print(f"From {span} times the length, each token adds {seconds * 1e6:.0f} µs and {memory / 1e3:.0f} kB.")
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["D", "X", "S", "V", "M", "E"])
    parser.add_argument("--sides", nargs="*", choices=SIDES, help="default: all that suit the device")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=[None], help="default: the shape's")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the one that a job takes here")
    parser.add_argument("--batch", type=int, help="default: the shape's")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--steps", type=int, default=2, help="in each turn")
    parser.add_argument("--growth", action=argparse.BooleanOptionalAction, default=True, help="longer and deeper")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps, 1 if arguments.batch is None else arguments.batch) < 1:
        parser.error("--batch, --rounds and --steps must be at least 1")
    if not torch.cuda.is_available() and any(SHAPES[name].device == "cuda" for name in arguments.shapes):
        parser.error("shape G needs a GPU")
    torch.set_num_threads(thread_count(1))
    ok, targeted = True, {}
    for name, family in itertools.product(arguments.shapes, arguments.families):
        shape = dataclasses.replace(SHAPES[name], family=family or SHAPES[name].family)
        default = dataclasses.replace(SHAPES[name], dtype=dtype_name("auto", torch.device(shape.device)))
        shape = dataclasses.replace(shape, dtype=arguments.dtype or default.dtype, batch=arguments.batch or shape.batch)
        # A CPU only emulates float8, and a GPU has no room for the reference kernels' scores.
        # With no flag, a job is eager on a CPU and compiled on a GPU.
        if shape.device == "cpu":
            unsuited = ["torchtitan-float8", "torchtitan-eager", f"torchtitan-{shape.dtype}"]
        else:
            unsuited = ["torchtitan-reference", "torchtitan-compiled", *OTHER_DTYPES]
        if shape.device == "cpu" and not has_bfloat16(torch.device("cpu")):
            unsuited.append("torchtitan-bfloat16")  # emulated, a step would take minutes
        if name == "M":  # all the sides at once would need over 25 GB
            unsuited += ["torchtitan-compiled", "torchtitan-reference"]
        sides = [side for side in SIDES if side not in unsuited] if arguments.sides is None else arguments.sides
        if sides:
            comparison = compare(name, shape, sides, arguments.rounds, arguments.steps)
            ok &= len(comparison.sides) == len(sides)
            has_both = "torchtitan" in comparison.sides and fastest_baseline(comparison.sides)
            if name in MEMORY and shape == default and has_both:
                targeted[name] = comparison
        if arguments.growth and name != "M":  # ten times as deep, it would need over 20 GB
            ok &= grow(name, shape, arguments.steps)
    if targeted:
        print_targets(targeted)
    raise SystemExit(not ok)


if __name__ == "__main__":
    main()
