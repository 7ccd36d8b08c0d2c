"""Chooses the kernels by hardware and shape, never by timing, so that a run repeats."""

from dataclasses import dataclass, field, replace

import torch

from torchtitan.errors import InputError, shown
from torchtitan.kernels import compat
from torchtitan.kernels.attention import BACKENDS, AttentionBackend
from torchtitan.kernels.backends import cudnn
from torchtitan.kernels.delta_rule import fla
from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.loss import NATIVE_SOFTMAX, ChunkedLoss, Softmax
from torchtitan.kernels.native import library
from torchtitan.kernels.options import check_attention
from torchtitan.kernels.pointwise import Pointwise
from torchtitan.runtime.device import is_amd


@dataclass(frozen=True)
class Workload:
    dtype: torch.dtype = torch.float32
    head_dim: int = 64
    document_masking: bool = False
    context_parallel: bool = False
    sliding_window: bool = False  # on any layer
    # Op-level activation checkpointing saves every other matmul, and would save more if they were fused.
    separate_projections: bool = False
    # A pipeline asks for input and weight gradients separately. Only PyTorch's own linear computes just one.
    split_backward: bool = False
    # As in generation. cuDNN builds a graph for each new length, which takes far longer than the attention.
    varying_length: bool = False
    value_dim: int | None = None  # of latent attention; otherwise the values have `head_dim` channels
    bitwise: bool = False  # the native kernels are then preferred, since threads never change their results
    linear_attention: str = "auto"  # as `model.linear_attention` asks

    @property
    def padded_dim(self) -> int:
        return max(self.head_dim, self.value_dim or 0)


@dataclass(frozen=True)
class Kernels:
    attention: AttentionBackend
    matmul: Matmul
    loss: ChunkedLoss | None  # None: whole logits, then PyTorch's cross-entropy
    pointwise: Pointwise = field(default_factory=Pointwise)
    missing: str | None = None  # why the native kernels, which would have been chosen, are not
    grouped_experts: bool = False  # otherwise a plain loop over the experts
    native_experts: bool = False
    recompute_experts: bool = False  # their hidden channels, under op-level activation checkpointing
    serial_attention: bool = False  # as `runtime/threads.py` runs SDPA
    linear_attention: str = "chunked"  # the back end of the gated delta rule

    def __str__(self) -> str:
        loss = "chunked" if self.loss else "plain"
        windows = f" ({self.attention.for_windows.name} in windows)" if self.attention.for_windows else ""
        lengths = ""
        if other := self.attention.for_other_lengths:
            lengths = f" ({other.name} at lengths that {self.attention.length_multiple} does not divide)"
        serial = " (on one thread, for training.bitwise)" if self.serial_attention else ""
        text = f"{self.attention.name} attention{windows}{lengths}{serial}, {self.matmul} matmuls, {loss} loss"
        return f"{text} (slower than the native kernels, but {self.missing})" if self.missing else text


def choose_kernels(
    device: torch.device, attention: str = "auto", reference: bool = False, work: Workload | None = None
) -> Kernels:
    work = work or Workload()
    check_attention(attention, work.document_masking, work.context_parallel, work.sliding_window)
    # Without wide vectors, PyTorch's own kernels are the safer guess.
    wanted = device.type == "cpu" and not reference and library.target() != "portable"
    missing = library.obstacle() if wanted else None
    native = wanted and not missing

    name = attention.lower()
    if name == "auto":
        name = "reference" if reference else _fastest_attention(device, work, native)
    elif obstacle := _obstacle(name, device, work):
        raise InputError(f'model.attention = {shown(attention)} cannot run here: {obstacle}. Use "auto".')
    backend = _backend(name, device, work)
    if attention.lower() == "auto" and work.sliding_window and not reference:
        masking = _fastest_attention(device, replace(work, document_masking=True), native)
        if masking != name:
            backend = replace(backend, for_windows=_backend(masking, device, work))
    any_threads = work.bitwise and device.type == "cpu"
    pointwise, serial_attention = Pointwise(native, real_rotation=any_threads), any_threads and name == "sdpa"
    linear_attention = _linear_attention(device, reference, work)
    if reference:
        return Kernels(
            backend, Matmul(), None, pointwise, serial_attention=serial_attention, linear_attention=linear_attention
        )

    # MKL, PyTorch's default, takes slower paths on AMD processors than on Intel's.
    past_mkl = wanted and (is_amd() or any_threads)
    has_onednn = library.target() == "AVX512" and torch.backends.mkldnn.is_available()
    onednn = past_mkl and not native and has_onednn and not any_threads
    # On a GPU each projection fills the device alone, so joining their weights would only add a copy.
    matmul = Matmul(onednn, past_mkl and native, not work.separate_projections, join_weights=device.type == "cpu")
    loss = ChunkedLoss(matmul, softmax=NATIVE_SOFTMAX if native else Softmax())
    # PyTorch's grouped matmul divides each small matmul among the threads, and in bfloat16 builds a kernel for each
    # count of rows. Only Intel's tile unit makes up for that.
    grouped = native and not _prefers_tiles(work)
    return Kernels(
        attention=backend,
        matmul=Matmul() if work.split_backward else matmul,
        loss=loss,
        pointwise=pointwise,
        missing=missing,
        grouped_experts=True,
        native_experts=grouped,
        recompute_experts=work.separate_projections,
        serial_attention=serial_attention,
        linear_attention=linear_attention,
    )


def _linear_attention(device: torch.device, reference: bool, work: Workload) -> str:
    if work.linear_attention == "fla" and (obstacle := fla.obstacle(device, work.dtype)):
        raise InputError(f'model.linear_attention = "fla" cannot run here: {obstacle}. Use "auto".')
    if work.linear_attention == "auto":
        return "reference" if reference else "chunked"
    return work.linear_attention


def _prefers_tiles(work: Workload) -> bool:
    return work.dtype == torch.bfloat16 and compat.cpu_has_amx() and not work.bitwise


def _backend(name: str, device: torch.device, work: Workload) -> AttentionBackend:
    backend = replace(BACKENDS[name], document_masking=work.document_masking)
    if work.value_dim and not _takes_heads(name, device, work.dtype, work.head_dim, work.value_dim):
        backend = backend.padded()
    # Each call decides, since phases, validation and context parallelism all bring lengths of their own.
    if name == "cudnn" and (multiple := cudnn.length_multiple()) > 1:
        backend = replace(backend, length_multiple=multiple, for_other_lengths=_backend("sdpa", device, work))
    return backend


def _fastest_attention(device: torch.device, work: Workload, native: bool) -> str:
    if device.type == "cpu":
        # SDPA multiplies bfloat16 on Intel's tile unit, which wins once matmuls outweigh the softmax.
        tiles = work.head_dim >= 64 and _prefers_tiles(work)
        return "native" if native and work.dtype in library.DTYPES and not tiles else "sdpa"
    if work.varying_length or not torch.cuda.is_available():
        return "sdpa"
    if work.document_masking:
        return "sdpa" if _obstacle("flex", device, work) else "flex"
    # Before Hopper, SDPA's FlashAttention is as fast. cuDNN's backward pass does not repeat bit for bit.
    suits = torch.cuda.get_device_capability(device) >= (9, 0) and not torch.are_deterministic_algorithms_enabled()
    return "cudnn" if suits and not _obstacle("cudnn", device, work) else "sdpa"


def _obstacle(name: str, device: torch.device, work: Workload) -> str | None:
    dtype = str(work.dtype).removeprefix("torch.")
    if name == "native":
        if device.type != "cpu":
            return "it is a CPU kernel"
        return library.obstacle() if work.dtype in library.DTYPES else f"it has no {dtype}"
    if name in ("cudnn", "flex") and device.type != "cuda":
        return "it needs CUDA"
    if name == "cudnn" and work.dtype != torch.bfloat16:
        return f'it needs training.mixed_precision_param = "bfloat16", not {dtype}'
    exact, padded = (work.head_dim, work.value_dim or work.head_dim), (work.padded_dim, work.padded_dim)
    if any(_takes_heads(name, device, work.dtype, *sizes) for sizes in (exact, padded)):
        return None
    if name == "flex":
        return f"it needs heads of 16 to 256 channels, not {work.padded_dim}"
    return f"cuDNN has no kernel for heads of {work.padded_dim} channels on this GPU, or none that repeats"


def _takes_heads(name: str, device: torch.device, dtype: torch.dtype, head_dim: int, value_dim: int) -> bool:
    if name == "flex":
        return 16 <= head_dim <= 256 and 16 <= value_dim <= 256
    if name == "cudnn" and torch.cuda.is_available():
        return cudnn.takes_heads(device, dtype, head_dim, value_dim)
    return True
