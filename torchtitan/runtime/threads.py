"""Makes PyTorch's CPU operators give, on any number of threads, the bits that they give on one.

The native kernels do so by themselves, as do PyTorch's exactly rounded operators and most that work row by row. Each
of the others is wrapped where PyTorch dispatches it, so that backward passes and compiled blocks are covered too. The
wrapper only chooses how many threads the operator may use.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchtitan.runtime import compat

# A pointwise loop takes up to this many elements at a time. It leaves the rest to scalar code, which rounds otherwise.
_VECTOR = 64
_GRAIN = 32768  # PyTorch starts a thread for each so many elements
_SMALL_MATMUL = 2**20  # multiplications

ThreadRule = Callable[..., int]  # (most threads, kernel, args, kwargs) -> threads


def _one(*_: Any) -> int:
    return 1


def _for_pointwise(most: int, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Each thread's share must be whole vectors, so that the same elements are left to scalar code as on one."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    shape, size = tensors[0].shape, tensors[0].numel()
    if size < 2 * _GRAIN or any(x.shape != shape for x in tensors):
        return 1
    has_whole_rows = shape[-1] % _VECTOR == 0 and all(x.stride(-1) == 1 for x in tensors)
    if not (has_whole_rows or all(x.is_contiguous() for x in tensors)):
        return 1
    return next((count for count in range(min(most, size // _GRAIN), 1, -1) if size % (count * _VECTOR) == 0), 1)


def _for_reduction(most: int, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Threads may share the rows of a sum along them. Any other sum's order depends on how it is divided."""
    x, dims = args[0], next((each for each in args[1:] if isinstance(each, list)), None)
    by_rows = dims in ([-1], [x.ndim - 1]) and x.ndim > 1 and x.is_contiguous() and x.numel() > x.size(-1)
    return most if by_rows or not x.is_floating_point() else 1


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")


def _for_matmul(most: int, kernel: Any, args: Sequence[Tensor], kwargs: dict[str, Any]) -> int:
    if args[-2].numel() * args[-1].size(-1) <= _SMALL_MATMUL or any(0 in x.stride() for x in args):
        return 1
    named = tuple((name, _layout(value) if name == "out" else value) for name, value in kwargs.items())
    return _tried_on_matmul(most, kernel, tuple(map(_layout, args)), named)


def _layout(x: Tensor) -> _Layout:
    return _Layout(tuple(x.shape), x.stride(), x.dtype)


@functools.lru_cache(maxsize=2**14)
def _tried_on_matmul(most: int, kernel: Any, layouts: tuple[_Layout, ...], named: tuple[tuple[str, Any], ...]) -> int:
    """Halves the threads until they sum in the same order as one does.

    oneDNN and MKL choose that order by the processor, the shapes and the threads, but never by the values.
    """
    *added, left, right = _cancelling_operands(layouts)

    def result(threads: int) -> Tensor:
        copies = [layouts[0].empty().copy_(each) for each in added]  # an operator in place writes its result there
        options = {name: value.empty() if name == "out" else value for name, value in named}
        with limited_threads(threads):
            return kernel(*copies, left, right, **options)

    expected = result(1)
    while most > 1 and not torch.equal(result(most), expected):
        most //= 2
    return most


def as_if_alone(matmul: Callable[..., Tensor], *operands: Tensor, **factors: float) -> Tensor:
    """Calls `torch.bmm` or `torch.baddbmm` so that each matrix gets the bits that it would in a batch of its own."""
    cannot_differ = len(operands[0]) == 1 or compat.is_fake(operands[0])
    if cannot_differ or _batches_alike(matmul, tuple(map(_layout, operands)), tuple(factors.items())):
        return matmul(*operands, **factors)
    return one_at_a_time(functools.partial(matmul, **factors), *operands)


def one_at_a_time(function: Callable[..., Tensor], *batches: Tensor) -> Tensor:
    """Each matrix is copied out, since libraries also choose their kernels by alignment."""
    return torch.cat([function(*(x[index : index + 1].clone() for x in batches)) for index in range(len(batches[0]))])


@functools.lru_cache(maxsize=2**14)
def _batches_alike(matmul: Any, layouts: tuple[_Layout, ...], factors: tuple[tuple[str, float], ...]) -> bool:
    operands, function = _cancelling_operands(layouts), functools.partial(matmul, **dict(factors))
    return torch.equal(function(*operands), one_at_a_time(function, *operands))


def _cancelling_operands(layouts: Sequence[_Layout]) -> list[Tensor]:
    """Returns matrices whose terms cancel in pairs. Their product is all rounding error, so any other order shows."""
    *added, left, right = layouts
    generator, depth = torch.Generator().manual_seed(0), left.shape[-1]
    places = torch.randperm(depth, generator=generator, device="cpu")
    pairs, signs = places // 2, (1 - 2 * (places % 2)) * (places < depth - depth % 2)

    def drawn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=left.dtype, device="cpu")

    # Cubes spread widely enough that even a short sum of bfloat16 products is not exact in float32.
    first = drawn(*left.shape[:-1], (depth + 1) // 2).pow_(3).index_select(-1, pairs)
    second = drawn(*right.shape[:-2], (depth + 1) // 2, right.shape[-1]).pow_(3).index_select(-2, pairs)
    small = [layout.empty().fill_(2**-20 / 3) for layout in added]  # enough not to hide the product's errors
    return [*small, left.empty().copy_(first), right.empty().copy_(second.mul_(signs[:, None]))]


_RULES: dict[ThreadRule, str] = {
    _for_matmul: "mm addmm addmm_ bmm baddbmm baddbmm_",
    _for_reduction: "sum linalg_vector_norm",
    _for_pointwise: "sigmoid sigmoid_ sigmoid_backward silu silu_ silu_backward gelu gelu_backward tanh_backward "
    "exp2 exp2_ softplus softplus_backward logaddexp rsqrt rsqrt_ lerp lerp_",
    _one: "native_layer_norm_backward _softmax_backward_data _log_softmax_backward_data _index_put_impl_ addmv dot "
    "linalg_solve_triangular _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_flash_attention_for_cpu_backward",
}
_installed: list[torch.library.Library] = []  # the wrappers last as long as their library


def set_thread_invariance(enabled: bool) -> None:
    """Turns it on or off for the whole process."""
    if not enabled:
        _installed.clear()
    elif not _installed:
        _installed.append(library := torch.library.Library("aten", "IMPL"))
        for rule, names in _RULES.items():
            for operator in compat.cpu_overloads(names.split()):
                wrapper = _wrapped(torch.library.get_kernel(operator, "CPU"), rule)
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # that a kernel is replaced
                    library.impl(operator, wrapper, "CPU", with_keyset=True)


def _wrapped(original: Any, rule: ThreadRule) -> Callable[..., Any]:
    kernel = functools.partial(original.call_boxed, torch.DispatchKeySet(torch.DispatchKey.CPU))

    def wrapper(keys: Any, *args: Any, **kwargs: Any) -> Any:
        most = torch.get_num_threads()
        if most == 1 or (threads := rule(most, kernel, args, kwargs)) == most:
            return kernel(*args, **kwargs)
        with limited_threads(threads):
            return kernel(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def limited_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    compat.set_own_threads(count)
    try:
        yield
    finally:
        compat.set_own_threads(before)


@contextlib.contextmanager
def in_whole_vectors(*tensors: Tensor) -> Iterator[list[Sequence[Tensor]]]:
    """Lends contiguous tensors of one size in pieces, of which a pointwise operator leaves nothing to scalar code.

    An element is then rounded alike wherever a shard or a thread's share ends. What is written to a piece is kept.
    """
    size, threads = tensors[0].numel(), torch.get_num_threads()
    shared = 0
    if threads > 1 and tensors[0].is_cpu:
        shared = size - size % (threads * _VECTOR if size >= threads * _GRAIN else _GRAIN)
    body = size - size % _VECTOR
    if body == size and shared in (0, size):
        yield [tensors]
        return
    *pieces, tails = zip(*(x.view(-1).tensor_split([shared, body]) for x in tensors), strict=True)
    padded = [torch.constant_pad_nd(tail, (0, -size % _VECTOR)) for tail in tails]
    yield [piece for piece in (*pieces, padded) if len(piece[0])]
    for tail, copy in zip(tails, padded, strict=True):
        tail.copy_(copy[: len(tail)])
