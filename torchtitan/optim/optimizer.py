"""Applies the update rules to this rank's shards, and keeps their state by name."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from torchtitan.config.schema import OptimizerConfig
from torchtitan.errors import InputError
from torchtitan.models.specs.params import ParamSpec
from torchtitan.optim.exchange import Levels, MatrixExchange
from torchtitan.optim.groups import ParamGroup, param_group
from torchtitan.optim.owners import bucket_size
from torchtitan.optim.rules.adamw import AdamW, implementation_of
from torchtitan.optim.rules.base import Compute, MatrixRule, ParameterShard, ShardRule, State, UpdateStep
from torchtitan.optim.rules.registry import RULES
from torchtitan.optim.rules.specs import ADAM, RuleSpec, rule_name, spec_of
from torchtitan.runtime.device import synchronize
from torchtitan.runtime.shards import local, offloaded_from, visiting
from torchtitan.runtime.threads import in_whole_vectors

Observer = Callable[[str, Tensor], None]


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
        self.weights, self._settings, self._bitwise = weights, settings, compute.bitwise
        # The host would round otherwise than the device, so the shards that FSDP offloads then go back for the update.
        self._away = offloaded_from(weights.values()) if compute.bitwise else None
        self._shard_rule = rule if isinstance(rule, ShardRule) else AdamW(settings, compute)
        self._matrix_rule = rule if isinstance(rule, MatrixRule) else None
        taken = {name: weight for name, weight in weights.items() if self._matrix_rule and name in matrices}
        self.matrices = frozenset(taken)  # the weights that are updated as whole matrices
        self.specs = {name: ADAM if self._matrix_rule and name not in taken else spec for name in weights}
        self.exchange = None
        if self._matrix_rule and taken and (flops := spec.matrix_flops):
            dtype, bucket = self._matrix_rule.dtype, bucket_size(compute.on_cpu)
            self.exchange = MatrixExchange(taken, lambda m, n: flops(m, n, settings), dtype, bucket, levels)
        self.groups = {name: param_group(name, params.get(name), settings, name in taken) for name in weights}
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
            if self.groups[name].offload_state and shard.is_cuda:
                return torch.zeros(shard.shape, dtype=shard.dtype, pin_memory=True)
            return torch.zeros_like(shard)

        device = rule.counter_device(shard.new_empty(0, device=self._away) if self._away else shard)
        counters = {key: torch.zeros((), device=device) for key in spec.counters}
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
        def step_of(group: ParamGroup, device: torch.device) -> UpdateStep:  # the device is the host, if FSDP offloads
            return UpdateStep(
                lr * group.lr_scale,
                group.weight_decay,
                skip.to(device),
                None if divisor is None else divisor.to(device),
                group.eps_scale,
            )

        def deliver(name: str, index: slice | None, result: Tensor) -> None:
            shard = local(self.weights[name])[index]
            step = step_of(self.groups[name], self._away or shard.device)
            with visiting({name: shard} if self._away else {}, self._away) as lent:
                self._finish(lent.get(name, shard), result, self.weights[name].shape[-2:], step)

        directions: dict[str, Tensor] = {}
        for group, grads in by_group.items():
            device = self._away or next(iter(grads.values())).device
            # What is offloaded visits the device one parameter at a time.
            for batch in [[name] for name in grads] if group.offload_state or self._away else [list(grads)]:
                directions |= self._begin({name: grads.pop(name) for name in batch}, step_of(group, device))
            if group.offload_state or self._away:
                synchronize(device)  # a checkpoint may read the state next
        for name in names:
            if (group := self.groups[name]).decay_center:  # the rule has decayed it towards 0
                shard = local(self.weights[name])
                pull = lr * group.lr_scale * group.weight_decay * group.decay_center
                shard.add_(torch.where(skip.to(shard.device), 0.0, pull))
        if self._matrix_rule and self.exchange:
            self.exchange.run(directions, self._matrix_rule.transform, deliver)
            if self._away:
                synchronize(self._away)

    def _take_gradients(self, names: Sequence[str]) -> dict[ParamGroup, dict[str, Tensor]]:
        by_group: dict[ParamGroup, dict[str, Tensor]] = {}
        for name in names:
            weight = self.weights[name]
            assert weight.grad is not None
            grad = by_group.setdefault(self.groups[name], {})[name] = local(weight.grad)
            weight.grad = None
            for observer in self.observers:
                observer(name, grad)
        return by_group

    def _begin(self, grads: dict[str, Tensor], step: UpdateStep) -> dict[str, Tensor]:
        """Does all that shards allow, and returns the shards of what must be transformed whole."""
        with contextlib.ExitStack() as stack:
            shards = {name: stack.enter_context(self._on_device(name, grad)) for name, grad in grads.items()}
            alone: list[ParameterShard] = []
            for name, shard in shards.items():
                if name not in self.matrices:
                    alone += (
                        stack.enter_context(_in_pieces(shard, self.specs[name].slots)) if self._bitwise else [shard]
                    )
            if alone:
                self._shard_rule.update_all(alone, step)
            directions = {name: self._direction(name, shards[name], step) for name in shards if name in self.matrices}
            return {name: grads[name].copy_(each) if self._away else each for name, each in directions.items()}

    def _direction(self, name: str, shard: ParameterShard, step: UpdateStep) -> Tensor:
        assert self._matrix_rule
        if not self._bitwise:
            return self._matrix_rule.begin(shard, step)
        with _in_pieces(shard, self.specs[name].slots) as pieces:
            for piece in pieces:
                piece.grad.copy_(self._matrix_rule.begin(piece, step))
        return shard.grad

    def _finish(self, weight: Tensor, result: Tensor, shape: Sequence[int], step: UpdateStep) -> None:
        assert self._matrix_rule
        if not self._bitwise:
            self._matrix_rule.finish(weight, result.to(weight.device), shape, step)
            return
        with in_whole_vectors(weight, result.contiguous()) as pieces:
            for part, transformed in pieces:
                self._matrix_rule.finish(part, transformed, shape, step)

    @contextlib.contextmanager
    def _on_device(self, name: str, grad: Tensor) -> Iterator[ParameterShard]:
        home, weight = self.state[name], local(self.weights[name])
        slots = self.specs[name].slots if self._away or self.groups[name].offload_state else ()
        if self._bitwise:
            grad = grad.to(self._away or grad.device, non_blocking=True).contiguous()
        with (
            visiting({key: home[key] for key in slots}, grad.device) as state,
            visiting({name: weight} if self._away else {}, grad.device) as lent,
        ):
            yield ParameterShard(lent.get(name, weight), grad, home | state)


@contextlib.contextmanager
def _in_pieces(shard: ParameterShard, slots: Sequence[str]) -> Iterator[list[ParameterShard]]:
    """Lends the shard as `in_whole_vectors` does. Each piece counts a step, so only the first has the counters."""
    counters = {key: value for key, value in shard.state.items() if key not in slots}
    with in_whole_vectors(shard.weight, shard.grad, *(shard.state[key] for key in slots)) as pieces:
        own = [counters, *({key: value.clone() for key, value in counters.items()} for _ in pieces[1:])]
        yield [
            ParameterShard(weight, grad, dict(zip(slots, state, strict=True)) | counted)
            for (weight, grad, *state), counted in zip(pieces, own, strict=True)
        ]
