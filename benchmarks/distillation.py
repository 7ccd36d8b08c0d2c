"""Times distillation beside a tuned loop over two `transformers` models: `python -m benchmarks.distillation`.

The teacher is SmolLM2-135M, which the first run downloads. Only ratios from one run mean anything.
"""

import argparse
import contextlib
import dataclasses

import torch
import torch.nn.functional as F

from benchmarks.sides import BASELINES, SHAPES, Shape, Step, our_step, their_model, their_step
from benchmarks.step import measure
from benchmarks.targets import print_comparison
from torchtitan.runtime.device import device_name, dtype_name, keep_freed_memory
from torchtitan.runtime.machine import thread_count

TEACHER, SPEED_UP, MEMORY = "HuggingFaceTB/SmolLM2-135M", 1.5, 0.5


@dataclasses.dataclass(frozen=True)
class Student(Shape):
    teacher: str = TEACHER
    weight: float = 0.5
    temperature: float = 1.0

    def open(self, side: str) -> contextlib.AbstractContextManager[Step]:
        if side in BASELINES:
            keep_freed_memory()
            return contextlib.nullcontext(self._baseline(compiled=side == "transformers-compiled"))
        from huggingface_hub import hf_hub_download

        keys = (f"--distillation.{name}={getattr(self, name)}" for name in ("teacher", "weight", "temperature"))
        return our_step(self.config(*keys, f"--model.tokenizer_path={hf_hub_download(self.teacher, 'tokenizer.json')}"))

    def _baseline(self, compiled: bool) -> Step:
        """The teacher is held in the compute dtype, and runs with no gradients and no cache."""
        from transformers import AutoModelForCausalLM

        student, dtype = their_model(self), getattr(torch, self.dtype)
        teacher = AutoModelForCausalLM.from_pretrained(self.teacher, dtype=dtype, attn_implementation="sdpa")
        teacher.requires_grad_(False).eval()

        def objective(logits: torch.Tensor, theirs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            log_q = log_softmax = F.log_softmax(logits, -1, dtype=torch.float32)
            if self.temperature != 1:
                log_q, theirs = (
                    F.log_softmax(logits / self.temperature, -1, dtype=torch.float32),
                    theirs / self.temperature,
                )
            log_p = F.log_softmax(theirs, -1, dtype=torch.float32)
            divergence = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
            return (1 - self.weight) * F.nll_loss(log_softmax, labels) + self.weight * self.temperature**2 * divergence

        loss_of = torch.compile(objective) if compiled else objective
        if compiled:  # the layers of a model share one graph
            for layer in (*student.model.layers, *teacher.model.layers):
                layer.compile(dynamic=False)

        def loss(tokens: torch.Tensor) -> torch.Tensor:
            with torch.no_grad(), torch.autocast(self.device, enabled=False):
                theirs = teacher(input_ids=tokens, use_cache=False).logits
            logits = student(input_ids=tokens).logits
            return loss_of(logits.flatten(0, 1), theirs.flatten(0, 1), tokens.roll(-1, 1).flatten())

        return their_step(self, student, loss)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baselines", nargs="*", choices=BASELINES, default=BASELINES)
    parser.add_argument("--batch", type=int, default=SHAPES["V"].batch)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    parser.add_argument("--steps", type=int, default=2, help="in each turn")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.steps, arguments.batch) < 1 or not arguments.temperature > 0:
        parser.error("--batch, --rounds and --steps must be at least 1, and --temperature above 0")
    device, sides = torch.device("cpu"), ["torchtitan", *arguments.baselines]
    settings = {"dtype": dtype_name("auto", device), "batch": arguments.batch, "temperature": arguments.temperature}
    student = Student(**dataclasses.asdict(SHAPES["V"]) | settings)
    results = measure(student, sides, arguments.rounds, arguments.steps, warm_up=2)

    setting = f"{student.dtype}, {device_name(device)}, {thread_count(1)} threads"
    print(f"\n{TEACHER} into shape V, {student.tokens:,} tokens a step; {setting}\n")
    print_comparison(results, student.tokens, SPEED_UP, MEMORY)
    raise SystemExit(len(results) < len(sides))


if __name__ == "__main__":
    main()
