"""Dropout whose masks depend on the seed, the step, the sequence, the position and the module, not on the layout."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from torchtitan.kernels.wrappable import Wrappable
from torchtitan.runtime.keyed_seeds import derive_seed
from torchtitan.runtime.seeds import CURRENT

_BLOCK = 2048  # so many positions share a seed, so that a rank with part of a long sequence draws little more than that


class Dropout(Wrappable, nn.Dropout):
    """Dropout on [batch, seq, ...], for a module that is called once in a forward pass.

    Until it has a name, and outside a training pass, it draws from PyTorch's generator as `nn.Dropout` does.
    """

    _site: Tensor | None = None  # a tensor, so that blocks share one compiled graph, and on the CPU, to spare a wait
    # It sees these pieces of the sequence, which is cut into `_piece_count` equal ones.
    _pieces: tuple[int, ...] = (0,)
    _piece_count = 1

    def set_name(self, name: str) -> None:
        """Takes the module's name in the whole model, which decides its masks."""
        self._site = torch.tensor([derive_seed(name) >> 1], device="cpu")

    def narrow(self, chunks: Sequence[int], count: int) -> None:
        """Notes that the positions which it saw so far are cut into `count` chunks, of which it now gets `chunks`."""
        finer = [piece * count + part for piece in self._pieces for part in range(count)]
        size = len(self._pieces)
        self._pieces = tuple(piece for chunk in chunks for piece in finer[chunk * size : (chunk + 1) * size])
        self._piece_count *= count

    def follows_sequences(self, x: Tensor) -> bool:
        """Returns whether x holds the selected sequences. A plugin's module may cut a long one into several calls."""
        selection = CURRENT.selection
        if self._site is None or selection is None or x.ndim < 2:
            return False
        return x.size(0) == selection.rows and x.size(1) * self._piece_count == selection.length * len(self._pieces)

    def compute(self, x: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and self.follows_sequences(x)):
            return nn.Dropout.forward(self, x)
        assert CURRENT.selection is not None
        key, pieces = CURRENT.selection.key, list(self._pieces)
        mask = _mask(key, self._site, list(x.shape), pieces, self._piece_count, 1 - self.p, x.device)
        return (x.mul_(mask) if self.inplace else x * mask).mul_(1 / (1 - self.p))


def dropouts_of(model: nn.Module) -> Iterator[Dropout]:
    return (module for module in model.modules() if isinstance(module, Dropout) and module.p > 0)


@torch.library.custom_op("torchtitan::dropout_mask", mutates_args=())
def _mask(
    key: Tensor, site: Tensor, shape: list[int], pieces: list[int], count: int, keep: float, device: torch.device
) -> Tensor:
    """Returns which elements are kept. It is a pure function, so a recomputation needs no generator's state."""
    (seed, first), (name,) = key.tolist(), site.tolist()
    length = shape[1] * count // len(pieces)
    mask, generator = torch.empty(shape, dtype=torch.bool, device=device), torch.Generator(device)
    for sequence, row in enumerate(mask, first):
        filled = 0
        for piece in pieces:
            start, stop = piece * length // count, (piece + 1) * length // count
            for block in range(start // _BLOCK * _BLOCK, stop, _BLOCK):
                generator.manual_seed(derive_seed(seed, sequence, name, block))
                drawn = mask.new_empty(min(_BLOCK, length - block), *shape[2:]).bernoulli_(keep, generator=generator)
                own = drawn[max(0, start - block) : stop - block]
                row[filled : filled + len(own)] = own
                filled += len(own)
    return mask


@_mask.register_fake
def _(
    key: Tensor, site: Tensor, shape: list[int], pieces: list[int], count: int, keep: float, device: torch.device
) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device=device)
