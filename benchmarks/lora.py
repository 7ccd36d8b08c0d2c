"""Times LoRA beside a tuned `peft` loop: `python -m benchmarks.lora`.

The base is SmolLM2-135M, which the first run downloads. Only ratios from one run mean anything.
"""

import argparse
import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from benchmarks.sides import BASELINES, SHAPES, Shape, Step, our_step, their_step
from benchmarks.step import measure
from benchmarks.targets import print_comparison
from torchtitan.runtime.device import device_name, dtype_name, keep_freed_memory
from torchtitan.runtime.machine import thread_count

BASE, SPEED_UP, MEMORY = "HuggingFaceTB/SmolLM2-135M", 1.3, 0.6


@dataclasses.dataclass(frozen=True)
class Adapted(Shape):
    """Every linear in the blocks has an adapter."""

    rank: int = 16
    narrow_base: bool = False  # whether the `peft` loop holds its base in the compute dtype, and not in float32

    def open(self, side: str) -> contextlib.AbstractContextManager[Step]:
        if side in BASELINES:
            return self._baseline(compiled=side == "transformers-compiled")
        lora = f"--lora.rank={self.rank}", f"--lora.alpha={2 * self.rank}"
        return our_step(self.config(*lora, "--model.tie_embeddings", f"--checkpoint.initial_load_path={BASE}"))

    @contextlib.contextmanager
    def _baseline(self, compiled: bool) -> Iterator[Step]:
        from peft import LoraConfig, get_peft_model
        from peft.helpers import disable_input_dtype_casting
        from transformers import AutoModelForCausalLM

        keep_freed_memory()
        torch.set_num_threads(thread_count(1))
        dtype = getattr(torch, self.dtype) if self.narrow_base else torch.float32
        base = AutoModelForCausalLM.from_pretrained(BASE, dtype=dtype, attn_implementation="sdpa", use_cache=False)
        settings = LoraConfig(r=self.rank, lora_alpha=2 * self.rank, target_modules="all-linear")
        model = get_peft_model(base, settings).train()
        if compiled:  # the layers share one graph
            for layer in base.model.layers:
                layer.compile(dynamic=False)
            base.loss_function = torch.compile(base.loss_function, dynamic=False)
        with disable_input_dtype_casting(model):  # or each adapter would widen its input, for autocast to narrow again
            yield their_step(self, model, lambda tokens: model(input_ids=tokens, labels=tokens).loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="each is under peft")
    parser.add_argument("--batch", type=int, default=SHAPES["M"].batch)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--narrow-base", action="store_true", help="peft holds the base in the compute dtype")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--steps", type=int, default=2, help="in each turn")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps, arguments.batch, arguments.rank) < 1:
        parser.error("--batch, --rank, --rounds and --steps must be at least 1")
    device, sides = torch.device("cpu"), ["torchtitan", *arguments.baselines]
    settings = {name: getattr(arguments, name) for name in ("batch", "rank", "narrow_base")}
    settings["dtype"] = dtype_name("auto", device)
    shape = Adapted(**dataclasses.asdict(SHAPES["M"]) | settings)
    results = measure(shape, sides, arguments.rounds, arguments.steps, warm_up=2)

    setting = f"{shape.dtype}, {device_name(device)}, {thread_count(1)} threads"
    print(f"\n{BASE} with adapters of rank {shape.rank}, {shape.tokens:,} tokens a step; {setting}\n")
    print_comparison(results, shape.tokens, SPEED_UP, MEMORY)
    raise SystemExit(len(results) < len(sides))


if __name__ == "__main__":
    main()
