"""Runs a plugin's model with random weights on a few tokens, to find out what depends on what."""

import collections
import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchtitan.errors import InputError
from torchtitan.kernels.choice import Workload, choose_kernels
from torchtitan.kernels.dropout import Dropout
from torchtitan.kernels.loss import IGNORE
from torchtitan.models.build import build_module
from torchtitan.models.description import ModelDescription
from torchtitan.models.families import describe
from torchtitan.models.shape import ModelShape
from torchtitan.models.specs.decoder import StageUnit
from torchtitan.parallel.parts import blocks_of, units_of

PROBE_LENGTH = 32
_TOLERANCE = 1e-4  # as a share of a tensor's largest value
_SMALL = 2**16  # a parameter of up to so many elements has values of its own


class UnsuitedModule(Exception):
    """Says what is wrong with the module, and the way out."""


def differ(found: Tensor, expected: Tensor) -> bool:
    return found.shape != expected.shape or bool((found - expected).abs().max() > _TOLERANCE * expected.abs().max())


class TokenwiseAttention:
    """An attention back end whose output for a token depends on its own query, key and value, and on no other's."""

    calls = 0

    def attend(self, q: Tensor, k: Tensor, v: Tensor, positions: Any = None, window: Any = None) -> Tensor:
        self.calls += 1
        k, v = (each.repeat_interleave(q.size(1) // k.size(1), dim=1) for each in (k, v))
        return v + (q + k).tanh().mean(-1, keepdim=True)


class _ParameterReads(TorchFunctionMode):
    """Notes the id of each parameter that is given to a function of PyTorch's, or is taken from its module.

    Only the second shows one that goes straight into a kernel of the plugin's own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.ids: set[int] = set()
        note = self._note

        class Parameters(dict[str, nn.Parameter | None]):
            def __getitem__(self, name: str) -> nn.Parameter | None:
                note(weight := super().__getitem__(name))
                return weight

        for module in model.modules():
            module._parameters = Parameters(module._parameters.items())

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self._note([args, kwargs])
        return func(*args, **kwargs or {})

    def _note(self, value: Any) -> None:
        if isinstance(value, nn.Parameter):
            self.ids.add(id(value))
        elif isinstance(value, list | tuple | Mapping | nn.ParameterList):
            for each in value.values() if isinstance(value, Mapping) else value:
                self._note(each)


class RandomDraws(NamedTuple):
    """What is random in a training pass."""

    by_sequence: set[str]  # the dropout modules that run exactly once, on [batch, seq, ...]
    has_others: bool  # whether anything else draws random numbers


class ModuleProbe:
    """A copy of the module at its real sizes. Its large weights overlap, so it takes the memory of the largest one."""

    def __init__(self, shape: ModelShape, device: torch.device, masking: bool = False, dropout: float = 0.0) -> None:
        self.description = describe(shape)
        kernels = choose_kernels(device, "auto", True, Workload(document_masking=masking))
        self.model = build_module(shape, kernels, dropout)
        self._vocab_size = shape.vocab_size
        self._generator = generator = torch.Generator(device).manual_seed(0)
        _give_random_weights(self.model, self.description, shape.dim, generator)
        self.model.to(device).eval()
        length = min(PROBE_LENGTH, shape.max_positions or PROBE_LENGTH)
        self._columns = torch.arange(length, device=device)
        self._tokens = torch.randint(shape.vocab_size, (length,), generator=generator, device=device)
        self._others = (self._tokens + shape.vocab_size // 2) % shape.vocab_size
        self._kept = self._columns[length // 8 :: 3]

    def sublayers(self, *kinds: str) -> list[tuple[StageUnit, nn.Module]]:
        return units_of(self.model, self.description, *kinds)

    @torch.no_grad()
    def unread(self, length: int) -> list[str]:
        """Returns the trainable parameters that a training pass over so many tokens does not read."""
        device = self._generator.device
        tokens = torch.randint(self._vocab_size, (1, length), generator=self._generator, device=device)
        try:
            with _ParameterReads(self.model) as reads:
                self.model.train()(tokens, torch.arange(length, device=device)[None])
        except Exception:  # it shows nothing, and the job's own batch may well suit the module
            return []
        return [
            name
            for name, weight in self.model.named_parameters()
            if self.description.params[name].trainable and id(weight) not in reads.ids
        ]

    @torch.no_grad()
    def random_draws(self) -> RandomDraws:
        tokens, device = torch.stack([self._tokens, self._others]), self._generator.device
        inputs: dict[str, list[tuple[int, ...]]] = collections.defaultdict(list)

        def note(name: str, module: nn.Module, args: Any) -> None:
            inputs[name].append(args[0].shape[:2] if args else ())

        def generator_states() -> Tensor:
            on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
            return torch.cat([torch.get_rng_state(), *on_gpu])

        before = generator_states()
        with contextlib.ExitStack() as hooks:
            for name, module in self.model.train().named_modules():
                if type(module) in (nn.Dropout, Dropout) and module.p > 0:
                    module.eval()  # so that only other draws move the generators
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, name)))
            try:
                self.model(tokens, self._columns.repeat(2, 1), tokens)
            except Exception:  # it shows nothing, and the job's own batch may well suit the module
                return RandomDraws(set(), has_others=True)
        suited = {name for name, shapes in inputs.items() if shapes == [tokens.shape]}
        return RandomDraws(suited, has_others=suited != inputs.keys() or not before.equal(generator_states()))

    @torch.no_grad()
    def counts_ignored_labels(self) -> bool:
        """Returns whether a training pass in which no label counts has a loss other than zero."""
        tokens = self._tokens[None]
        return bool(self.model.train()(tokens, self._columns[None], torch.full_like(tokens, IGNORE)) != 0)

    def mixing_documents(self) -> str | None:
        """Returns the first part whose output for a second document depends on the first."""
        second = self._columns[len(self._columns) // 3 :]
        return self._first_to_change(second, second, torch.cat([self._columns[: -len(second)], second - second[0]]))

    def mixing_without_attend(self, backend: TokenwiseAttention) -> str | None:
        """Returns the first part whose output for a token depends on more than that token and its given position."""
        for unit, module in self.sublayers("mixer"):
            assert unit.mixer is not None
            unit.mixer.set_attention(module, backend)
        return self._first_to_change(self._kept, self._kept.flip(0) - 1, self._columns)

    def mixing_outside(self, sublayers: list[nn.Module]) -> str | None:
        """Returns the first part, other than those, whose output for a token depends on another token."""
        with contextlib.ExitStack() as hooks:
            for module in sublayers:
                hooks.enter_context(module.register_forward_hook(lambda _, args, __: args[0]))
            return self._first_to_change(self._kept, self._kept, self._columns)

    def calls_of(self, modules: list[nn.Module]) -> dict[nn.Module, tuple[Any, ...]]:
        """Returns the arguments, keywords and output with which each of those modules ran."""
        calls: dict[nn.Module, tuple[Any, ...]] = {}

        def note(module: nn.Module, *call: Any) -> None:
            calls[module] = call

        with contextlib.ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self._read(self._tokens, self._columns)
        return calls

    def _first_to_change(self, kept: Tensor, moved: Tensor, positions: Tensor) -> str | None:
        """Reads two texts. The tokens `kept` of the first are at `moved` in the second, and all others differ."""
        tokens = self._others.index_copy(0, moved, self._tokens[kept])
        texts = (self._tokens, positions), (tokens, positions.index_copy(0, moved, positions[kept]))
        first, second = (self._read(*text) for text in texts)
        pairs = zip(first, second, strict=False)
        return next((part for (part, x), (_, y) in pairs if differ(y[0, moved], x[0, kept])), None)

    @torch.no_grad()
    def _read(self, tokens: Tensor, positions: Tensor) -> list[tuple[str, Tensor]]:
        """Returns each [1, seq, width] that enters or leaves a block or a branch, with the part that made it."""
        seen: list[tuple[str, Tensor]] = []
        root = f"{type(self.model).__name__}.forward"
        blocks = self.description.blocks
        parts = [(f"{blocks}.{layer}", block) for layer, block in blocks_of(self.model, self.description).items()]
        parts += [(unit.module, module) for unit, module in self.sublayers("mixer", "mlp")]

        def note(part: str, module: nn.Module, *values: Any) -> None:
            value = values[-1][0] if isinstance(values[-1], tuple) and values[-1] else values[-1]
            if isinstance(value, Tensor) and value.shape[:2] == (1, len(tokens)):
                seen.append((part, value.clone()))

        with contextlib.ExitStack() as hooks:
            for name, module in parts:
                caller = name.rpartition(".")[0]
                before = functools.partial(note, root if caller == blocks else caller)
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(functools.partial(note, name)))
            try:
                note(root, self.model, self.model(tokens[None], positions[None]))
            except InputError:
                raise
            except Exception as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
                raise UnsuitedModule(
                    f"its forward(tokens, positions) fails on {len(tokens)} tokens: {cause}."
                ) from None
        return seen


def _give_random_weights(model: nn.Module, description: ModelDescription, dim: int, generator: torch.Generator) -> None:
    """Avoids the initial weights, whose zeros may turn a layer off. Gains are positive, so that a logarithm works."""
    names = {weight: name for name, weight in model.named_parameters()}
    normal = functools.partial(torch.randn, generator=generator, device=generator.device)
    step = 64  # between the starts of two large weights, which keeps them aligned
    pool = normal(max(weight.numel() for weight in names) + step * len(names)).mul_(dim**-0.5)
    values = {}
    for index, (weight, name) in enumerate(names.items()):
        if not weight.is_floating_point():
            value = torch.zeros_like(weight, device=generator.device)
        elif weight.ndim < 2:
            value = (
                normal(weight.shape) * 0.02
                if description.params[name].role == "bias"
                else normal(weight.shape).sigmoid()
            )
        elif weight.numel() <= _SMALL:
            value = normal(weight.shape) * max(1, math.prod(weight.shape[1:])) ** -0.5
        else:
            value = pool[step * index :][: weight.numel()].view(weight.shape)
        values[weight] = nn.Parameter(value, requires_grad=False)
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, values[weight])
