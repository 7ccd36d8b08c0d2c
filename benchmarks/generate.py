"""Times greedy generation beside `transformers`' `generate`: `python -m benchmarks.generate`.

The two run in turn in one process, on the same weights and prompts, prompt reading included.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from torchtitan.checkpoint.open import open_any, resolve_model
from torchtitan.config.loading import load_config
from torchtitan.evaluation.generation.request import Sampling
from torchtitan.evaluation.loading import load_generator
from torchtitan.runtime.device import device_name
from torchtitan.runtime.world import World, join_world

Side = Callable[[list[list[int]], int], list[list[int]]]


def ours(world: World, checkpoint: str, precision: str) -> Side:
    config = load_config([f"--training.mixed_precision_param={precision}"])
    opened = open_any(checkpoint, config, world)
    decoder = load_generator(world, resolve_model(config, opened), opened)
    return lambda prompts, count: decoder.generate(prompts, count, Sampling(temperature=0))


def theirs(world: World, checkpoint: str, precision: str) -> Side:
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=getattr(torch, precision)).to(world.device)
    model.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], count: int) -> list[list[int]]:
        width = max(map(len, prompts))
        tokens = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts], device=world.device)
        options = {"max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
        return model.generate(tokens.clamp(min=0), attention_mask=(tokens >= 0).long(), **options)[:, width:].tolist()

    return generate


def compare(sides: list[Side], prompts: list[list[int]], count: int, rounds: int) -> str:
    seconds: list[list[float]] = [[] for _ in sides]
    for side in sides:
        side(prompts, 2)
    for _ in range(rounds):
        made = []
        for side, times in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            made.append(side(prompts, count))
            times.append(time.perf_counter() - start)
    our_rate, their_rate = (len(prompts) * count / statistics.median(times) for times in seconds)
    same = sum(mine == other for mine, other in zip(*made, strict=True))
    return f"{our_rate:.1f} | {their_rate:.1f} | {our_rate / their_rate:.2f} | {same} of {len(prompts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M", help="a Hugging Face folder or hub id")
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--prompt-tokens", type=int, default=64, help="of the longest; others have down to half")
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with join_world("auto", load_config([]).comm) as world:
        print(f"{arguments.checkpoint} on {device_name(world.device)}, {torch.get_num_threads()} threads")
        print("| Precision | Prompts | Ours, tokens/s | `transformers` | Ratio | Same tokens |\n|-|-|-|-|-|-|")
        for precision in arguments.precisions:
            sides = [side(world, arguments.checkpoint, precision) for side in (ours, theirs)]
            for batch in arguments.batches:
                lengths = [arguments.prompt_tokens * (2 * batch - row) // (2 * batch) for row in range(batch)]
                prompts = [torch.randint(20, 100, [length]).tolist() for length in lengths]
                figures = compare(sides, prompts, arguments.new_tokens, arguments.rounds)
                print(f"| {precision} | {batch} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
