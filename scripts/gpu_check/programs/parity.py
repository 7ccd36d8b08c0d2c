"""Compares one layer at its real width, on one rank and in bfloat16, with a plain reference. It takes a job's flags."""

import argparse
import gc
import json
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from scripts.gpu_check.checks import CAUGHT, FIGURES, PLANTED
from torchtitan.checkpoint.snapshots.folder import CompleteSnapshot, node_folder
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.errors import RunError
from torchtitan.evaluation.tasks.likelihood import Likelihoods
from torchtitan.evaluation.tasks.packing import Continuation
from torchtitan.launch.attempt import SnapshotAttempt
from torchtitan.observe.metrics.goodput import Goodput
from torchtitan.runtime.device import peak_memory
from torchtitan.runtime.shards import local
from torchtitan.runtime.world import World, join_world
from torchtitan.training.job import build_job
from torchtitan.training.recovery import begin_job
from torchtitan.training.saving import open_checkpoints
from torchtitan.training.snapshots import open_snapshots
from torchtitan.verify.comparison import CURVE_TOLERANCE, compare
from torchtitan.verify.trace import trace
from torchtitan.verify.trial import STEPS, VerifyTrial, plan_trial

# A real vocabulary would hold more weights than the layer, and comparing them would take most of the time.
_VOCAB = 8192
_JOB = (
    *("--model.n_layers=1", f"--model.vocab_size={_VOCAB}", "--training.seq_len=2048", "--training.dataset=synthetic"),
    *("--training.local_batch_size=1", "--training.global_batch_size=2", "--training.mixed_precision_param=bfloat16"),
    *("--compile.enable=false", "--activation_checkpoint.mode=none"),
)
_QUESTIONS, _CHOICES, _LONGEST_CHOICE = 24, 4, 8
_SCORE_LIMIT = 0.1  # in nats, for one token


class Finding(NamedTuple):
    ok: bool
    figures: dict[str, Any]
    caught: bool  # the planted error is what differs


def _release(world: World) -> None:
    """Frees a finished job's memory, which the checks that run beside this one may need."""
    gc.collect()
    if world.device.type == "cuda":
        torch.cuda.empty_cache()


def training(world: World, trial: VerifyTrial, plant: bool) -> Finding:
    """Compares the loss, every gradient and every update with float32 on the reference kernels."""
    reference = trace(world, trial.reference)
    print(f"The reference ran in {reference.precision} with {reference.kernels}.")
    _release(world)
    victim = list(reference.gradients)[len(reference.gradients) // 2]
    found = trace(world, trial.layout, {victim: PLANTED["bfloat16"]} if plant else {}, reference.routing)
    print(f"The job ran in {found.precision} with {found.kernels}.")
    _release(world)
    result = compare(reference, [found], found.precision)
    print(result)
    measures = "loss", "grad", "grad_norm", "tensor", "scale", "update", "matrix_update"
    figures = {name: getattr(result, name) for name in (f"max_{measure}_error" for measure in measures)}
    return Finding(result.ok, figures | {"kernels": found.kernels}, result.first_mismatch == victim)


def snapshots(world: World, trial: VerifyTrial, plant: bool) -> Finding:
    """Compares a job that is restored from a snapshot with plain copies of the tensors that were saved."""
    settings = {"fault_tolerance.enable": True, "fault_tolerance.snapshot_interval": 1, "checkpoint.enable": False}
    config, kept = replace(trial.layout, settings), STEPS - 1  # a step runs beside the copy of this one
    job = build_job(config, world)
    victim = list(job.model.weights)[len(job.model.weights) // 2]
    with node_folder(None, 0) as folder:

        def attempt(name: str, held: list[CompleteSnapshot]) -> SnapshotAttempt:
            return SnapshotAttempt(
                name=name, config=config, folder=folder, launched=time.time(), complete_snapshots=held
            )

        with (
            open_checkpoints(job) as checkpoints,
            open_snapshots(job, attempt("0", []), None, checkpoints, Goodput(None)) as writer,
        ):
            assert writer is not None
            for step in range(1, STEPS + 1):
                writer.begin_step(step)
                loss = job.step(job.feed.next()).loss
                if step == kept:
                    expected = {name: part.values.clone() for name, part in checkpoints.capture({})[0].items()}
                    if plant:
                        local(job.model.weights[victim]).detach().view(-1)[0] += 1e-3
                writer.take(step, {})
        del job, checkpoints, writer
        _release(world)
        held = [CompleteSnapshot(snapshot, [("", 0)]) for snapshot in folder.snapshots() if snapshot.step == kept]
        restored = begin_job(config, world, attempt("1", held)).job
    with open_checkpoints(restored) as checkpoints:
        found = checkpoints.capture({})[0]
    differing = [
        name for name, values in expected.items() if name not in found or not torch.equal(values, found[name].values)
    ]
    step = restored.step.done
    loss_error = abs(restored.step(restored.feed.next()).loss.item() - loss.item())
    print(f"The job goes on from step {step}. {len(differing)} of {len(expected)} tensors differ.", *differing[:5])
    print(f"The next step's loss differs by {loss_error:.1e} (limit {CURVE_TOLERANCE:g}).")
    ok = step == kept and not differing and loss_error <= CURVE_TOLERANCE
    figures = {"tensors": len(expected), "differing_tensors": len(differing), "loss_error": loss_error}
    return Finding(ok, figures, len(differing) == 1 and differing[0].endswith(victim))


def _questions(seq_len: int, vocab_size: int) -> list[Continuation]:
    """Makes choices that share a context, as a multiple-choice task has them. Each context has its own length."""
    generator, items = np.random.default_rng(0), []
    for length in np.geomspace(2, seq_len - _LONGEST_CHOICE, _QUESTIONS).astype(int):
        context = generator.integers(vocab_size, size=length)
        for scored in generator.integers(1, _LONGEST_CHOICE + 1, _CHOICES):
            tokens = np.concatenate([context, generator.integers(vocab_size, size=scored)])
            items.append(Continuation(tokens.astype(np.int32), int(scored)))
    return items


def _score(world: World, config: Config, items: list[Continuation]) -> tuple[np.ndarray, float]:
    """Returns the log-likelihoods, and the seconds that they took."""
    job = build_job(config, world)
    # In a new model each token's own embedding outweighs its context, and a wrong mask would hardly show.
    local(job.model.weights["tok_embeddings.weight"]).detach().mul_(0.01)
    likelihoods = Likelihoods.distribute(items, job.recipe, config.training.seq_len, job.meshes, world)
    start = time.perf_counter()
    scores = likelihoods.score(job.validation.scorer)[0]
    seconds = time.perf_counter() - start
    print(f"Scored {'as prefix trees' if likelihoods.trees else 'one to a row'} in {job.dtype}, in {seconds:.1f} s.")
    return scores, seconds


def tasks(world: World, trial: VerifyTrial, plant: bool) -> Finding:
    """Compares log-likelihoods from prefix trees with float32 on the reference kernels, one sequence to a row."""
    items = _questions(trial.layout.training.seq_len, trial.layout.model.vocab_size or _VOCAB)
    expected, _ = _score(world, trial.reference, items)
    _release(world)
    if not (expected < 0).all():
        raise RunError("The reference's log-likelihoods are not all below 0, so a match would prove nothing.")
    victim = len(items) // 2
    if plant:  # as if a mask hid the first half of one context
        tokens, scored = items[victim]
        items[victim] = Continuation(tokens[(len(tokens) - scored) // 2 :], scored)
    found, seconds = _score(world, trial.layout, items)
    errors = np.abs(found - expected) / np.sqrt([item.scored for item in items])  # as rounding errors add up
    print(f"{len(items)} log-likelihoods differ by at most {errors.max():.1e} (limit {_SCORE_LIMIT:g} for one token).")
    figures = {"max_score_error": float(errors.max()), "scoring_seconds": seconds}
    return Finding(
        bool(errors.max() <= _SCORE_LIMIT), figures, np.flatnonzero(errors > _SCORE_LIMIT).tolist() == [victim]
    )


KINDS: dict[str, Callable[[World, VerifyTrial, bool], Finding]] = {
    "training": training,
    "snapshots": snapshots,
    "tasks": tasks,
}


def trial_of(flags: Sequence[str], shrink: bool) -> VerifyTrial:
    config = load_config([*_JOB, *flags], 1)
    return plan_trial(config, 1, _VOCAB, config.job.device == "cpu", as_configured=True, keep_sizes=not shrink)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--shrink", action="store_true", help="use the sizes of `verify`, which suit a CPU")
    parser.add_argument("--plant-error", action="store_true", help="to see the comparison fail")
    arguments, flags = parser.parse_known_args(words)
    try:
        trial = trial_of(flags, arguments.shrink)
        with join_world(trial.layout.job.device, trial.layout.comm) as world:
            ok, figures, caught = KINDS[arguments.kind](world, trial, arguments.plant_error)
            figures["peak_gigabytes"] = peak_memory(world.device) / 1e9
    except RunError as error:
        print(f"error: {error}")
        return error.status
    unwritable = [name for name, value in figures.items() if isinstance(value, float) and not math.isfinite(value)]
    print(FIGURES + json.dumps(figures | dict.fromkeys(unwritable)))
    if arguments.plant_error:
        print(CAUGHT if caught else "The planted error did not stand out.")
    print("OK: it matches the reference." if ok else "MISMATCH: it differs from the reference.")
    return 0 if ok else 1


if __name__ == "__main__":
    raise SystemExit(main())
