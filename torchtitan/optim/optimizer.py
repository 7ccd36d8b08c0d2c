"""Applies the update rules to this rank's shards, and keeps their state by name."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchtitan.config.schema import OptimizerConfig
from torchtitan.errors import InputError
from torchtitan.models.specs.params import ParamSpec
from torchtitan.optim.exchange import Levels, MatrixExchange
from torchtitan.optim.groups import group_of
from torchtitan.optim.owners import bucket_size
from torchtitan.optim.rules.adamw import AdamW, implementation_of
from torchtitan.optim.rules.base import Compute, MatrixRule, ParameterShard, ShardRule, State, UpdateStep
from torchtitan.optim.rules.registry import RULES
from torchtitan.optim.rules.specs import ADAM, RuleSpec, rule_name, spec_of
from torchtitan.runtime.device import synchronize
from torchtitan.runtime.shards import local

Observer = Callable[[str, Tensor], None]


class _ParamGroup(NamedTuple):
    """The settings of one weight. Weights with equal settings are updated together."""

    lr_scale: float
    weight_decay: float
    offload_state: bool


def _param_group(name: str, param: ParamSpec | None, settings: OptimizerConfig) -> _ParamGroup:
    """Multiplies what the job and its groups set for a weight by the multipliers of the weight's spec."""
    group = group_of(name, settings.groups)
    lr_scale = group.lr_scale
    weight_decay = settings.weight_decay if group.weight_decay is None else group.weight_decay
    if param is not None:
        lr_scale, weight_decay = lr_scale * param.lr_scale, weight_decay * param.decay_scale
    return _ParamGroup(lr_scale, weight_decay, group.offload_state)


class ModelOptimizer:
    def __init__(
        self,
        weights: Mapping[str, Tensor],
        settings: OptimizerConfig,
        compute: Compute | None = None,
        params: Mapping[str, ParamSpec] | None = None,
        levels: Levels | None = None,
    ) -> None:
        """`params` gives the weights' roles and multipliers. A weight that it lacks is no matrix, and has none.

        A rule that needs whole matrices takes those, and leaves the rest to AdamW. A frozen weight has an empty spec
        and state, and is not among `self.weights`.
        """
        params = params or {}
        frozen = [name for name, weight in weights.items() if not weight.requires_grad]
        weights = {name: weight for name, weight in weights.items() if weight.requires_grad}
        matrices = {name for name, param in params.items() if param.is_matrix}
        compute, spec = compute or Compute(), spec_of(settings)
        rule = RULES[rule_name(settings.name) or ""](settings, compute)
        self.weights, self._settings = weights, settings
        self._shard_rule = rule if isinstance(rule, ShardRule) else AdamW(settings, compute)
        self._matrix_rule = rule if isinstance(rule, MatrixRule) else None
        taken = {name: weight for name, weight in weights.items() if self._matrix_rule and name in matrices}
        self.matrices = frozenset(taken)  # the weights that are updated as whole matrices
        self.specs = {name: ADAM if self._matrix_rule and name not in taken else spec for name in weights}
        self.exchange = None
        if self._matrix_rule and taken and (flops := spec.matrix_flops):
            dtype, bucket = self._matrix_rule.dtype, bucket_size(compute.on_cpu)
            self.exchange = MatrixExchange(taken, lambda m, n: flops(m, n, settings), dtype, bucket, levels)
        self._groups = {name: _param_group(name, params.get(name), settings) for name in weights}
        self.state = {name: self._zeros(name, self.specs[name]) for name in weights}
        self.specs |= dict.fromkeys(frozen, RuleSpec())
        self.state |= {name: {} for name in frozen}
        # Each sees a parameter's name and this rank's shard of its gradient, before clipping and before its update.
        self.observers: list[Observer] = []

    def __str__(self) -> str:
        adam = implementation_of(self._settings, self._shard_rule.compute)
        if self._matrix_rule:
            return f"{self._settings.name} in {str(self.dtype).removeprefix('torch.')} with {adam} AdamW"
        return f"{adam} {self._settings.name}" if isinstance(self._shard_rule, AdamW) else self._settings.name

    @property
    def dtype(self) -> torch.dtype:
        """The narrowest dtype that an update is computed in."""
        return self._matrix_rule.dtype if self._matrix_rule else torch.float32

    def _zeros(self, name: str, spec: RuleSpec) -> State:
        shard = local(self.weights[name])
        rule = self._matrix_rule if self._matrix_rule and name in self.matrices else self._shard_rule

        def slot() -> Tensor:
            if self._groups[name].offload_state and shard.is_cuda:
                return torch.zeros(shard.shape, dtype=shard.dtype, pin_memory=True)
            return torch.zeros_like(shard)

        counters = {key: torch.zeros((), device=rule.counter_device(shard)) for key in spec.counters}
        return {key: slot() for key in spec.slots} | counters

    def check_gradients(self, names: Iterable[str]) -> None:
        if idle := [name for name in names if self.weights[name].grad is None]:
            more = f" and {len(idle) - 1} more" if len(idle) > 1 else ""
            raise InputError(
                f"The model's parameter {idle[0]}{more} took no part in the loss. Use it in every forward pass, "
                "freeze it with trainable=False in configure_parameter, or remove it."
            )

    def update(self, names: Sequence[str], lr: float, skip: Tensor, divisor: Tensor | None = None) -> None:
        """Uses and frees the gradients of `names`, divided by `divisor`. If `skip` is true, nothing else changes.

        If a rule needs whole matrices, all ranks call it together, with all their names.
        """
        by_group = self._take_gradients(names)

        @functools.cache
        def step_of(group: _ParamGroup, device: torch.device) -> UpdateStep:  # the device is the host, if FSDP offloads
            return UpdateStep(
                lr * group.lr_scale,
                group.weight_decay,
                skip.to(device),
                None if divisor is None else divisor.to(device),
            )

        def deliver(name: str, index: slice | None, result: Tensor) -> None:
            assert self._matrix_rule
            weight, shape = local(self.weights[name])[index], self.weights[name].shape[-2:]
            step = step_of(self._groups[name], weight.device)
            self._matrix_rule.finish(weight, result.to(weight.device), shape, step)

        directions: dict[str, Tensor] = {}
        for group, grads in by_group.items():
            device = next(iter(grads.values())).device
            # With `offload_state`, one parameter's state at a time visits the device.
            for batch in [[name] for name in grads] if group.offload_state else [list(grads)]:
                directions |= self._begin({name: grads.pop(name) for name in batch}, step_of(group, device))
            if group.offload_state:
                synchronize(device)  # a checkpoint may read the state next
        if self._matrix_rule and self.exchange:
            self.exchange.run(directions, self._matrix_rule.transform, deliver)

    def _take_gradients(self, names: Sequence[str]) -> dict[_ParamGroup, dict[str, Tensor]]:
        by_group: dict[_ParamGroup, dict[str, Tensor]] = {}
        for name in names:
            weight = self.weights[name]
            assert weight.grad is not None
            grad = by_group.setdefault(self._groups[name], {})[name] = local(weight.grad)
            weight.grad = None
            for observer in self.observers:
                observer(name, grad)
        return by_group

    def _begin(self, grads: dict[str, Tensor], step: UpdateStep) -> dict[str, Tensor]:
        """Does all that shards allow, and returns the shards of what must be transformed whole."""
        with contextlib.ExitStack() as stack:
            shards = {name: stack.enter_context(self._on_device(name, grad)) for name, grad in grads.items()}
            if alone := [shard for name, shard in shards.items() if name not in self.matrices]:
                self._shard_rule.update_all(alone, step)
            rule = self._matrix_rule
            return {name: rule.begin(shard, step) for name, shard in shards.items() if rule and name in self.matrices}

    @contextlib.contextmanager
    def _on_device(self, name: str, grad: Tensor) -> Iterator[ParameterShard]:
        home = self.state[name]
        away = self.specs[name].slots if self._groups[name].offload_state else ()
        visiting = {key: home[key].to(grad.device, non_blocking=True, copy=True) for key in away}
        yield ParameterShard(local(self.weights[name]), grad, home | visiting)
        for key, slot in visiting.items():
            home[key].copy_(slot, non_blocking=True)
