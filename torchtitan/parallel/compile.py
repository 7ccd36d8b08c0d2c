"""Applies `torch.compile` to each block and to the loss. The blocks share one graph."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from torchtitan.config.schema import ActivationCheckpointConfig, CompileConfig
from torchtitan.errors import InputError, either, shown
from torchtitan.kernels.divergence import Divergence
from torchtitan.kernels.loss import Softmax
from torchtitan.kernels.native.library import BuildError, find_compiler
from torchtitan.kernels.wrappable import Forward, wrap_forward
from torchtitan.log import logger
from torchtitan.models.description import ModelDescription
from torchtitan.parallel import compat
from torchtitan.parallel.accumulation import LocalBatch, Runner, RunnerWrapper
from torchtitan.parallel.parts import blocks_of, module_at


def _compiler(settings: CompileConfig) -> Callable[..., Forward]:
    if settings.backend not in torch.compiler.list_backends(exclude_tags=()):
        usual = either(["inductor", "aot_eager", "eager"])
        raise InputError(f"compile.backend = {shown(settings.backend)} is unknown. Use {usual}.")
    return functools.partial(torch.compile, backend=settings.backend, dynamic=False)


def check_toolchain(settings: CompileConfig, device: torch.device, uses_mx: bool = False) -> None:
    if settings.is_on and settings.backend == "inductor" and device.type == "cpu":
        if uses_mx and settings.covers_blocks:
            raise InputError(
                'Inductor cannot compile MXFP8 for a CPU. Set compile.backend = "aot_eager", or turn compile off.'
            )
        try:
            find_compiler()
        except BuildError as error:
            raise InputError(
                f"compile.enable needs a C++ compiler, but {error}. Install g++, or turn it off."
            ) from None


def toolchain_fault(settings: CompileConfig, device: torch.device) -> str | None:
    """Compiles one small kernel, and returns why that failed if it did: no Triton, no C compiler or an old GPU."""
    try:
        _compiler(settings)(lambda x: x * 2 + 1)(torch.ones(8, device=device))
    except (OSError, RuntimeError) as error:
        return compat.compiler_failure(error) or repr(error)
    return None


def apply_compile(
    model: nn.Module,
    description: ModelDescription,
    settings: CompileConfig,
    recompute: ActivationCheckpointConfig,
    shapes: int = 1,
    bitwise: bool = False,
) -> None:
    if not settings.is_on:
        return
    options = compat.bitwise_options() if bitwise and settings.backend == "inductor" else {}
    compiled = functools.partial(_compiler(settings), options=options or None)
    compat.configure_compiler(recompute.memory_budget if recompute.mode == "memory_budget" else 1.0, shapes)
    if settings.covers_blocks:
        for block in blocks_of(model, description).values():
            wrap_forward(block, compiled)
    head = module_at(model, description.head.module)
    if "loss" in settings.components and head is not None:
        if getattr(head, "fused_loss", None) is None:
            wrap_forward(head, compiled)
        else:
            # The loop over chunks stays in Python: unrolled, its compile time would grow with the batch.
            steps = head.fused_loss.softmax
            if bitwise and head.fused_loss.mostly_ignored:
                # Kernels for any number of rows are tuned to the first that a rank meets, which follows the layout.
                logger.warning("note: with conversations, training.bitwise leaves the loss uncompiled.")
                return
            if settings.backend == "inductor" and compat.overlaps_tensor_parallel():
                compiled = functools.partial(compiled, options=options | compat.WITHOUT_OVERLAP)
            if head.fused_loss.mostly_ignored:  # the last chunk has another number of rows each time
                compiled = functools.partial(compiled, dynamic=None)
            softmax = Softmax(compiled(steps.log_total), compiled(steps.to_gradient))
            head.fused_loss = dataclasses.replace(head.fused_loss, softmax=softmax)


def compile_divergence(divergence: Divergence, settings: CompileConfig, any_rows: bool, bitwise: bool) -> None:
    """Fuses distillation's passes over a chunk of logits. `any_rows` says that the chunks differ in size."""
    if not settings.is_on or "loss" not in settings.components or bitwise:
        return
    overlaps = settings.backend == "inductor" and compat.overlaps_tensor_parallel()
    options = {"options": compat.WITHOUT_OVERLAP if overlaps else None, "dynamic": None if any_rows else False}
    divergence.tempered_total = _compiler(settings)(divergence.tempered_total, **options)
    divergence.blend, divergence.is_fused = _compiler(settings)(divergence.blend, **options), True


def compile_backward(runner: Runner, model: nn.Module, settings: CompileConfig) -> Runner:
    wanted = settings.is_on and settings.enable_compiled_autograd
    return _CompiledAutograd(runner, model, _compiler(settings)) if wanted else runner


class _CompiledAutograd(RunnerWrapper):
    """Traces each backward call as a whole, across blocks."""

    def __init__(self, inner: Runner, model: nn.Module, compiler: Callable[..., Forward]) -> None:
        super().__init__(inner)
        self._model, self._compiler = model, compiler

    def run(self, batch: LocalBatch, scale: float, last: bool, fields: Sequence[str] = ()) -> torch.Tensor:
        with compat.compiled_autograd(self._compiler):
            loss = super().run(batch, scale, last, fields)
        if isinstance(self._model, FSDPModule):
            compat.finish_fsdp_backward(self._model)
        return loss
