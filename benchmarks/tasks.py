"""Times multiple-choice tasks beside lm-eval's own `transformers` back end: `python -m benchmarks.tasks`.

Both answer the same requests in one process, on the same weights, tokenising included. The baseline first tries each
batch size, and then the two run in turn with the best one. The questions are runs of words from Python's documentation.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from torchtitan.harness import TorchtitanLM
from torchtitan.runtime.device import device_name

WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]


class Kind(NamedTuple):
    documents: int
    context: range  # in words
    choice: range | None  # None: the answer is a letter, for which the baseline reads the context only once too


KINDS = {
    "endings": Kind(6, range(20, 70), range(10, 40)),  # as in HellaSwag
    "answers": Kind(10, range(15, 45), range(2, 9)),  # as in ARC
    "letters": Kind(14, range(50, 130), None),  # as in MMLU with no shots
}


class Timing(NamedTuple):
    wall: float
    cpu: float

    def __str__(self) -> str:
        return f"{self.wall:5.2f} s ({self.cpu:5.2f} s of CPU)"


def requests_of(kind: Kind, scale: float) -> list[Any]:
    chance = random.Random(0)

    def words(lengths: range) -> str:
        first = chance.randrange(len(WORDS) - lengths.stop)
        return " ".join(WORDS[first : first + chance.choice(lengths)])

    contexts = [f"{words(kind.context)}\nAnswer:" for _ in range(max(1, round(scale * kind.documents)))]
    pairs = [(text, f" {words(kind.choice) if kind.choice else letter}") for text in contexts for letter in "ABCD"]
    return [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]


def timed(side: Callable[[list[Any]], list[Any]], requests: list[Any]) -> tuple[Timing, list[float]]:
    wall, cpu = time.perf_counter(), time.process_time()
    answers = side(requests)
    return Timing(time.perf_counter() - wall, time.process_time() - cpu), [value for value, _ in answers]


def median(timings: list[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*timings, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=list(KINDS))
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 4, 16, 64])
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the number of documents")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    keys: dict[str, Any] = {"training.mixed_precision_param": arguments.precision}
    ours = TorchtitanLM(arguments.checkpoint, device=device.type, **keys).loglikelihood
    baseline = HFLM(arguments.checkpoint, device=device.type, dtype=arguments.precision)

    def theirs(requests: list[Any]) -> list[Any]:
        return baseline.loglikelihood(requests, disable_tqdm=True)

    for side in (ours, theirs):  # loads the weights, and warms up
        side(requests_of(KINDS["answers"], 0.1))
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, {arguments.precision}, {arguments.checkpoint}")
    for name in arguments.kinds:
        requests, tried = requests_of(KINDS[name], arguments.scale), {}
        for baseline.batch_size_per_gpu in arguments.batch_sizes:
            tried[baseline.batch_size], _ = timed(theirs, requests)
            print(f"{name}: transformers at batch size {baseline.batch_size:2}  {tried[baseline.batch_size]}")
        baseline.batch_size_per_gpu = min(tried, key=tried.__getitem__)
        rounds = [(timed(ours, requests), timed(theirs, requests)) for _ in range(arguments.rounds)]
        own, other = (median([each[side][0] for each in rounds]) for side in (0, 1))
        error = max(abs(a - b) for a, b in zip(rounds[0][0][1], rounds[0][1][1], strict=True))
        print(
            f"{name}: {len(requests)} requests, ours {own}, transformers at batch size {baseline.batch_size} {other}: "
            f"{other.wall / own.wall:.2f} times as fast ({other.cpu / own.cpu:.2f} by CPU time). "
            f"The log-likelihoods differ by up to {error:.1e}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
