"""Shows a checkpoint as that of a grown model. Each shard is made as it is read, from the stored part that it needs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch

from torchtitan.checkpoint.tensors import (
    EMA,
    OPTIMIZER,
    Box,
    TensorShard,
    TensorShards,
    TensorSource,
    moment_name,
    read_box,
)
from torchtitan.models.growth import GrowthPlan
from torchtitan.models.init import fill_shard
from torchtitan.models.specs.params import ParamSpec
from torchtitan.models.upcycling import NewTensor, Origin

# The power of the gradient that each slot of a built-in rule averages. A count is a power of 0.
_POWERS = {"step": 0, "exp_avg": 1, "momentum_buffer": 1, "exp_avg_sq": 2}


class GrownSource:
    """Shows the grown model's weights, and their optimizer state and running average if the checkpoint has those."""

    def __init__(
        self,
        source: TensorSource,
        plan: GrowthPlan,
        params: Mapping[str, ParamSpec],
        seed: int,
        state_keys: Mapping[str, bool],
    ) -> None:
        """`state_keys` has the slots and counters that the job's rules use, and says of each whether it is a slot."""
        self._source, self._params, self._seed = source, params, seed
        self._keys: dict[str, list[str]] = defaultdict(list)  # of each stored weight's optimizer state
        for name in source.shapes:
            if name.startswith(OPTIMIZER):
                weight, _, key = name.removeprefix(OPTIMIZER).rpartition(".")
                self._keys[weight].append(key)
        has_state, has_average = bool(self._keys), any(name.startswith(EMA) for name in source.shapes)

        spent = {stored for name in plan.spent for stored in self._related(name, name).values()}
        self.shapes = {name: shape for name, shape in source.shapes.items() if name not in spent}
        self.dtypes = {name: source.dtypes[name] for name in self.shapes}
        self._readers: dict[str, Callable[[TensorShard], object]] = {}
        for name, origin in plan.copies.items():
            for new, stored in self._related(name, origin).items():
                self._add_copy(new, stored)
            if has_state and name in params and origin not in self._keys:  # it was frozen
                self._add_state(name, None, state_keys)
        for name, tensor in plan.new.items():
            for prefix in ("", EMA) if has_average else ("",):
                self._add(prefix + name, params[name].shape, functools.partial(self._make, name, tensor, prefix))
            if has_state:
                self._add_state(name, tensor.origin, state_keys)

    def read(self, shards: TensorShards) -> None:
        self._source.read({name: shard for name, shard in shards.items() if name not in self._readers})
        for name, shard in shards.items():
            if name in self._readers and shard.values.numel():
                self._readers[name](shard)

    def _related(self, name: str, origin: str) -> dict[str, str]:
        """Maps a weight, its average and its state to those of `origin`, as far as they are stored."""
        names = {name: origin, EMA + name: EMA + origin}
        names |= {moment_name(name, key): moment_name(origin, key) for key in self._keys.get(origin, ())}
        return {new: stored for new, stored in names.items() if stored in self._source.shapes}

    def _add(self, name: str, shape: tuple[int, ...], reader: Callable[[TensorShard], object]) -> None:
        self.shapes[name], self.dtypes[name], self._readers[name] = torch.Size(shape), torch.float32, reader

    def _add_copy(self, name: str, stored: str) -> None:
        self._add(name, self._source.shapes[stored], lambda shard: self._source.read({stored: shard}))
        self.dtypes[name] = self._source.dtypes[stored]

    def _add_state(self, name: str, origin: Origin | None, state_keys: Mapping[str, bool]) -> None:
        """One count serves a whole tensor's bias correction, so its state comes along for all of it or for none."""
        param = self._params[name]
        keys = self._keys.get(origin.name, []) if origin and _fills(origin, param) else []
        if not (origin and keys and _POWERS.keys() >= set(keys)):
            for key, is_slot in state_keys.items():
                self._add(moment_name(name, key), param.shape if is_slot else (), lambda shard: shard.values.zero_())
            return
        for key in keys:
            stored, power = moment_name(origin.name, key), _POWERS[key]
            if not power:
                self._add_copy(moment_name(name, key), stored)
                continue
            # A gradient is mostly noise, whose variance falls with the number of tokens and not with its square.
            factor = (origin.share / origin.scale) ** power / origin.tokens ** (power - 1)
            self._add(moment_name(name, key), param.shape, functools.partial(self._copy_units, origin, stored, factor))

    def _make(self, name: str, tensor: NewTensor, prefix: str, shard: TensorShard) -> None:
        param, origin = self._params[name], tensor.origin
        if tensor.constant is not None:
            shard.values.fill_(tensor.constant)
        elif tensor.equal_rows > 1:  # a router, which is small
            whole = TensorShard.of(torch.empty(param.shape))
            fill_shard(whole.values, whole.shape, whole.box, name, param.init, self._seed)
            shard.take(whole.box, whole.values[:: tensor.equal_rows].repeat_interleave(tensor.equal_rows, 0))
        elif not (origin and _fills(origin, param)):
            fill_shard(shard.values, shard.shape, shard.box, name, param.init, self._seed)
        if origin:
            stored = prefix + origin.name
            self._copy_units(origin, stored if stored in self._source.shapes else origin.name, origin.scale, shard)

    def _copy_units(self, origin: Origin, stored: str, factor: float, shard: TensorShard) -> None:
        """Reads each slice once, however many of the shard's experts take it."""
        is_stack = len(shard.shape) > len(self._source.shapes[stored])
        experts, box = (shard.box[0], shard.box[1:]) if is_stack else (range(1), shard.box)
        stack, count = shard.values if is_stack else shard.values[None], len(origin.units)
        for at, expert in enumerate(experts[:count]):
            wanted = _stored_box(box, origin.axis, origin.units[expert % count])
            if all(wanted):
                values = read_box(self._source, stored, wanted, torch.float32).mul_(factor)
                stack[(slice(at, None, count), *(slice(len(axis)) for axis in wanted))] = values.to(stack)


def _stored_box(box: Box, axis: int | None, units: range) -> Box:
    """Returns the stored indices of those hidden units that lie in `box`. They are the first ones there."""
    return tuple(units[each.start : each.stop] if at == axis else each for at, each in enumerate(box))


def _fills(origin: Origin, param: ParamSpec) -> bool:
    """Whether the origin supplies every element of the tensor."""
    return origin.axis is None or all(len(units) == param.shape[origin.axis + param.routed] for units in origin.units)
