"""Kills and freezes ranks at random moments, and compares the job's end with an undisturbed one's."""

import random
import signal
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.chaos.runs import launched
from benchmarks.stream_server import write_corpus

TINY = """--job.device cpu --model.dim 64 --model.n_layers 2 --model.n_heads 4 --model.ffn_hidden_dim 128
--model.dropout 0.1 --training.seq_len 64 --training.global_batch_size 8 --debug.seed 1"""
SYNTHETIC = "--training.dataset synthetic --model.vocab_size 512"
LAYOUTS = {
    "fsdp": f"--ranks 2 {SYNTHETIC}",
    "tp-pp": f"""--ranks 4 {SYNTHETIC} --parallelism.tensor_parallel_degree 2
        --parallelism.pipeline_parallel_degree 2 --parallelism.pipeline_parallel_microbatches 2""",
    "experts-muon-stream": """--ranks 2 --model.moe.n_experts 4 --parallelism.expert_parallel_degree 2
        --optimizer.name Muon --data.streaming""",
}
_RECOVERS = """--fault_tolerance.enable --fault_tolerance.snapshot_interval 1 --checkpoint.interval 25
--comm.train_timeout_seconds 3 --comm.init_timeout_seconds 20"""
_FREEZES, _IN_A_RECOVERY = 0.2, 0.25  # shares of the strikes
_STEPS_EACH = 5


class Storm(NamedTuple):
    kills: int
    freezes: int
    in_a_recovery: int  # of both
    most_redone: int
    identical: bool


def weather(layout: str, strikes: int, folder: Path, seed: int = 0) -> Storm:
    job = f"{TINY} {LAYOUTS[layout]} --training.steps {_STEPS_EACH * strikes + 20}".split()
    if "--data.streaming" in job:
        write_corpus(folder / "corpus", shards=12, documents=600)
        job += [f"--training.dataset_path={folder / 'corpus'}", f"--data.cache_dir={folder / 'cache'}"]
    with launched(folder / "calm", job) as calm:
        calm.finish()
    chance, landed, early = random.Random(seed), list[int](), 0
    with launched(folder / "struck", [*job, *_RECOVERS.split()]) as run:
        # Each round waits for new steps, since a job gives up on a failure that recurs at one step.
        while len(landed) < strikes and run.wait_for(run.step + 3):
            time.sleep(chance.uniform(0, 2) * min(0.1, run.reached[run.step] - run.reached[run.step - 1]))
            number = signal.SIGSTOP if chance.random() < _FREEZES else signal.SIGKILL
            landed += [number] * run.strike(chance.randrange(4), number)
            if number == signal.SIGKILL and chance.random() < _IN_A_RECOVERY and len(landed) < strikes:
                time.sleep(chance.uniform(0.1, 0.5))
                number = signal.SIGSTOP if chance.random() < _FREEZES else signal.SIGKILL
                if run.strike(chance.randrange(4), number):
                    landed, early = [*landed, number], early + 1
        run.finish()
    redone = max(each["steps_redone"] for each in run.recoveries)
    return Storm(landed.count(signal.SIGKILL), landed.count(signal.SIGSTOP), early, redone, run.is_identical_to(calm))
