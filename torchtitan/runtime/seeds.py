"""Seeds what is random in a training pass, and makes PyTorch's operators repeat."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torchtitan.config.schema import Config
from torchtitan.runtime import compat
from torchtitan.runtime.keyed_seeds import derive_seed
from torchtitan.runtime.mesh import Meshes
from torchtitan.runtime.threads import set_thread_invariance


def set_determinism(config: Config, device: torch.device) -> None:
    debug, bitwise = config.debug, config.training.bitwise
    set_thread_invariance(bitwise and device.type == "cpu")
    must_repeat = bitwise or config.fault_tolerance.audit_interval > 0
    deterministic = debug.deterministic or (must_repeat and device.type != "cpu")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # Setting it imports the compiler, which costs seconds.
    if deterministic or torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic, warn_only=debug.deterministic_warn_only and not must_repeat)
        # Filling new tensors only helps to find a kernel that reads them, and costs a pass over each.
        compat.fill_new_tensors(debug.deterministic or not deterministic)


class Selection:
    """The consecutive sequences of a step that the model is running on. `length` is that of a whole sequence.

    The last `blanks` of its rows only fill a short share, and are no sequences of the step.
    """

    def __init__(self, step_seed: int, first: int, rows: int, length: int, blanks: int = 0) -> None:
        self.step_seed, self.first, self.rows, self.length, self.blanks = step_seed, first, rows, length, blanks
        # A compiled block takes a tensor as an input, whereas it would be compiled again for each new number.
        self.key = torch.tensor([step_seed, first], device="cpu")


@dataclass
class _Current:
    selection: Selection | None = None


# What dropout reads. It is not local to a thread, since a GPU's backward pass recomputes on a thread of its own.
CURRENT = _Current()


@contextlib.contextmanager
def selecting(selection: Selection | None) -> Iterator[None]:
    before, CURRENT.selection = CURRENT.selection, selection
    try:
        yield
    finally:
        CURRENT.selection = before


def selecting_microbatch(index: int, rows: int) -> contextlib.AbstractContextManager[None]:
    """Narrows the selection to one of a pipeline's microbatches, each of which has so many rows."""
    if (whole := CURRENT.selection) is None:
        return selecting(None)
    blanks = min(rows, max(0, (index + 1) * rows - (whole.rows - whole.blanks)))
    return selecting(Selection(whole.step_seed, whole.first + index * rows, rows, whole.length, blanks))


def blank_rows() -> int:
    """Returns how many of the last rows that the model is running on are blank."""
    return CURRENT.selection.blanks if CURRENT.selection else 0


class RuntimeSeeds:
    """Seeds what is random in a training pass: dropout, and PyTorch's own generators, which a plugin may draw from."""

    def __init__(self, seed: int, meshes: Meshes, has_dropout: bool) -> None:
        self._seed, self._has_dropout, self._cp_degree = seed, has_dropout, meshes.cp.size()
        # Ranks with the same tokens (a tensor-parallel group) get the same random numbers, and all others differ.
        self._place = meshes.pp.get_local_rank(), meshes.cp.get_local_rank()
        group_seed = seed + meshes.pp.get_local_rank()
        torch.manual_seed(group_seed)
        compat.seed_dtensor_generator(group_seed, meshes.tp)

    @contextlib.contextmanager
    def for_pass(self, step: int, first: int, tokens: Tensor, blanks: int = 0) -> Iterator[None]:
        """Holds for one forward and backward pass over `tokens`, whose rows are the step's sequences from `first` on.

        Any data-parallel rank that runs those sequences draws the same numbers.
        """
        step_seed = derive_seed(self._seed, step) >> 1
        seed = derive_seed(step_seed, first, *self._place)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would record a stack for each absent device
        if tokens.is_cuda:
            torch.cuda.manual_seed(seed)
        rows, columns = tokens.shape
        is_read = self._has_dropout or blanks
        with selecting(Selection(step_seed, first, rows, columns * self._cp_degree, blanks) if is_read else None):
            yield
