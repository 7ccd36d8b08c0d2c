"""Trains a small job for a few steps on one batch, and measures what should not depend on the model's size.

A matrix is measured by what it multiplies the RMS of its input by. Its initial values are unrelated to the input, so
that is their RMS times the root of the fan-in. Its update is aligned with the input, so that follows the spectral norm.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.models.specs.attention import AttentionSpec
from torchtitan.models.specs.decoder import EMBEDDING, HEAD, DecoderSpec
from torchtitan.models.specs.gated_delta import GatedDeltaSpec
from torchtitan.models.specs.params import ParamSpec
from torchtitan.runtime.shards import local
from torchtitan.runtime.world import World
from torchtitan.training.job import Job, build_job
from torchtitan.verify.transfer.curves import Measure, Measures
from torchtitan.verify.transfer.plan import STEPS, SmallJob

_POWER_ITERATIONS = 12
_POOLS = {"norm": "norms", "bias": "biases"}


class _Training(NamedTuple):
    gradients: dict[str, float]  # the RMS of each in the first step
    updates: dict[str, Tensor]  # of the first step, since later ones may cancel it by chance
    activations: dict[str, float]  # the RMS of their change, from the first forward pass to the last


def measure_all(world: World, jobs: Sequence[SmallJob]) -> list[Measures]:
    return [_measure(build_job(small.config, world), small.names) for small in jobs]


def _measure(job: Job, names: Mapping[str, str]) -> Measures:
    spec = job.recipe.description.spec
    assert spec is not None
    initial = {name: local(weight).clone() for name, weight in job.model.weights.items()}
    gradients, updates, activations = _train(job, initial)
    return {
        **_weights(spec, names, initial, updates),
        **_settings(job, spec, names, gradients),
        **{(name, "activation"): change for name, change in activations.items()},
    }


def _weights(
    spec: DecoderSpec, names: Mapping[str, str], initial: Mapping[str, Tensor], updates: Mapping[str, Tensor]
) -> Measures:
    """Layers of one kind give one value: the sum for what they add to the residual stream, and otherwise the mean."""
    reach, summed = _reach(spec, initial), {names[name] for name in _branch_outputs(spec)}
    found: dict[tuple[str, Measure], list[float]] = defaultdict(list)
    for name, param in spec.tensors(with_tied=True).items():  # a tied matrix counts in both of its roles
        kind, stored = names.get(name, name), param.tied_to or name
        if param.role != "other":  # which may follow the index, as a head's rate of decay does
            found[kind, "initial value"].append(reach[name] * _initial_size(initial[stored], param))
        found[kind, "update"].append(reach[name] * _update_size(updates[stored], param))
    return {key: sum(values) if key[0] in summed else statistics.fmean(values) for key, values in found.items()}


def _settings(job: Job, spec: DecoderSpec, names: Mapping[str, str], gradients: Mapping[str, float]) -> Measures:
    """Measures what a few steps cannot show. Where gradients are too noisy alone, several tensors give one value."""
    found: dict[tuple[str, Measure], list[float]] = defaultdict(list)
    settings, params = job.recipe.config.optimizer, spec.tensors()
    for name, group in job.optimizer.groups.items():
        if decay := settings.lr * group.lr_scale * group.weight_decay:
            found[names[name], "decay"].append(decay)
        if name in job.optimizer.matrices or not 0 < gradients[name] < math.inf:
            continue
        param, unit = params[name], job.recipe.description.unit_of(name)
        kind, share = names[name], settings.eps * group.eps_scale / gradients[name]
        assert unit is not None
        if isinstance(unit.mixer, GatedDeltaSpec):
            # Its heads' outputs start below their norm's epsilon, so at first their scale shows in the gradients.
            share *= unit.mixer.key_dim**-0.5
        if unit.mixer and not isinstance(unit.mixer, AttentionSpec):  # a few heads' decays decide each gradient
            kind = unit.mixer.name
        elif not param.is_linear and param.role != "embedding":
            place = "in" if unit.layer in range(len(spec.layers)) else "after"
            kind = f"the {_POOLS.get(param.role, 'other tensors')} {place} the layers"
        found[kind, "epsilon"].append(share)
    return {key: statistics.harmonic_mean(values) for key, values in found.items()}


def _train(job: Job, initial: Mapping[str, Tensor]) -> _Training:
    gradients: dict[str, float] = {}
    seen: list[dict[str, Tensor]] = []
    weights = job.model.weights

    def observe_gradient(name: str, gradient: Tensor) -> None:
        gradients.setdefault(name, _rms(gradient))

    def observe_norm(_: object, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        logits = output.detach() @ local(weights.get(HEAD, weights[EMBEDDING])).T
        seen.append({"the last residual stream": inputs[0].detach().clone(), "the logits": logits})

    job.optimizer.observers.append(observe_gradient)
    job.model.stages[0].get_submodule("norm").register_forward_hook(observe_norm)
    job.step(batch := job.feed.next())
    updates = {name: local(weight) - initial[name] for name, weight in weights.items()}
    for _ in range(STEPS - 1):
        job.step(batch)
    return _Training(gradients, updates, {name: _rms(seen[-1][name] - first) for name, first in seen[0].items()})


def _branch_outputs(spec: DecoderSpec) -> Iterator[str]:
    for index, layer in enumerate(spec.layers):
        if layer.post_norm is None or layer.post_norm.has_weight:
            yield from (f"layers.{index}.{name}" for name in layer.output_tensors(spec.dim))


def _reach(spec: DecoderSpec, initial: Mapping[str, Tensor]) -> dict[str, float]:
    """Returns what the forward pass multiplies each tensor's output by, on its way to the scores, stream or logits."""
    reach = defaultdict[str, float](lambda: 1.0, {EMBEDDING: spec.embedding_scale})
    for index, layer in enumerate(spec.blocks):
        if isinstance(mixer := layer.attention, AttentionSpec):
            reach |= {f"layers.{index}.attention.{name}": mixer.largest_score for name in mixer.query_tensors(spec.dim)}
    # The head and the gain before it are two factors of the logits. So the head takes the gain, relative to which the
    # gain's own changes count.
    gains = {name: _rms(initial[name] + spec.final_norm.zero_centered) for name in spec.head_gains}
    reach |= dict.fromkeys(gains, 1 / gains["norm.weight"])
    reach[HEAD] = gains.get("norm.weight", 1.0)
    return reach


def _initial_size(values: Tensor, param: ParamSpec) -> float:
    if param.role == "norm":  # the gain of a zero-centred one is 1 + weight, and its standard weight is 0
        return _rms(values + (1 - param.init.mean))
    if not param.is_linear:
        return _rms(values)
    # The outputs of the head and of a router must start as small as their updates can make them.
    return _rms(values) * values.size(-1) ** (0.5 if param.is_matrix else 1)


def _update_size(update: Tensor, param: ParamSpec) -> float:
    if not param.is_linear:
        return _rms(update)
    outputs, inputs = update.shape[-2:]
    return _spectral_norm(update.reshape(-1, outputs, inputs)) * (inputs / outputs) ** 0.5


def _spectral_norm(matrices: Tensor) -> float:
    """Returns the largest among matrices [count, outputs, inputs], since an expert may have had no token."""
    vectors = torch.randn(len(matrices), matrices.size(2), 1, generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATIONS):
        vectors = matrices.mT @ torch.nn.functional.normalize(matrices @ vectors, dim=1, eps=1e-30)
    return torch.linalg.vector_norm(vectors, dim=1).max().item()


def _rms(values: Tensor) -> float:
    return values.double().square().mean().sqrt().item()
