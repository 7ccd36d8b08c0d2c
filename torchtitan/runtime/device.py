"""Chooses a rank's device, and says what it can do."""

import contextlib
import ctypes
import os
import platform
import resource
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from torchtitan.errors import InputError
from torchtitan.runtime import compat
from torchtitan.runtime.environment import RankInfo

# It allows several ranks on one GPU. That only slows a job, but it lets a single GPU check a layout.
SHARE_GPUS = "TORCHTITAN_SHARE_GPUS"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
# By vendor and unit for bfloat16. A timing would make the result depend on the machine's load.
_FASTER_DTYPE = {
    ("AuthenticAMD", None): "float32",
    ("AuthenticAMD", "avx512"): "bfloat16",
    ("GenuineIntel", None): "float32",
    ("GenuineIntel", "avx512"): "float32",  # it multiplies bfloat16 at half the rate
    ("GenuineIntel", "amx"): "bfloat16",
}


@dataclass(frozen=True)
class MemoryUse:
    """The peak use of memory, in bytes. On a CPU, `active` and `reserved` are both the resident size."""

    active: int
    reserved: int
    capacity: int
    alloc_retries: int = 0
    ooms: int = 0


def _means_cpu(asked: str) -> bool:
    return asked == "cpu" or (asked == "auto" and not torch.cuda.is_available())


def check_gpus(asked: str, local_ranks: int) -> None:
    """Refuses a job that would train on GPUs, if this node has too few. `asked` is `job.device`."""
    if not (_means_cpu(asked) or has_gpus_for(local_ranks)):
        raise InputError(
            f"job.device = {asked!r} needs a GPU for each of the {local_ranks} ranks here, and PyTorch finds "
            f'{torch.cuda.device_count()}. Launch fewer ranks, or set job.device = "cpu".'
        )


def choose_device(asked: str, place: RankInfo) -> torch.device:
    if _means_cpu(asked):
        return torch.device("cpu")
    check_gpus(asked, place.local_ranks)
    device = torch.device("cuda", claim_gpu(place))
    torch.cuda.set_device(device)
    return device


def _proc_field(file: str, name: str) -> str:
    with contextlib.suppress(OSError), Path("/proc", file).open() as lines:
        return next((line.partition(":")[2].strip() for line in lines if line.startswith(name)), "")
    return ""


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return _proc_field("cpuinfo", "model name") or platform.processor() or platform.machine()


def _vendor() -> str:
    return _proc_field("cpuinfo", "vendor_id")


def hardware_kind(device: torch.device) -> str:
    """Returns what decides the device's kernels: a GPU's name, or a processor's vendor and instructions."""
    if device.type == "cuda":
        return device_name(device)
    unit = compat.cpu_bfloat16_unit()
    vectors = f"{_vendor() or platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    return f"{vectors} with bfloat16 by {unit}" if unit else vectors


def is_amd() -> bool:
    return _vendor() == "AuthenticAMD"


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware has bfloat16, which on a CPU does not make it fast."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return compat.cpu_has_bfloat16()


def faster_dtype(device: torch.device) -> str | None:
    """Returns the dtype that this device multiplies faster, or None for a processor that the table does not know."""
    if device.type == "cuda":
        return "bfloat16" if has_bfloat16(device) else "float32"
    return _FASTER_DTYPE.get((_vendor(), compat.cpu_bfloat16_unit()))


def dtype_name(asked: str, device: torch.device) -> str:
    return (faster_dtype(device) or "float32") if asked == "auto" else asked


def compute_dtype(asked: str, device: torch.device) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float32": torch.float32}[dtype_name(asked, device)]


def keep_freed_memory() -> None:
    """Keeps glibc from returning large blocks to the system, since every step would fault the same pages in again.

    The gaps in its heap can outgrow the tensors, so a process with a limit on its address space keeps nothing.
    """
    if platform.libc_ver()[0] == "glibc" and resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def memory_use(device: torch.device) -> MemoryUse:
    if device.type == "cuda":
        stats = torch.cuda.memory_stats(device)
        torch.cuda.reset_peak_memory_stats(device)
        return MemoryUse(
            stats["active_bytes.all.peak"],
            stats["reserved_bytes.all.peak"],
            torch.cuda.get_device_properties(device).total_memory,
            stats["num_alloc_retries"],
            stats["num_ooms"],
        )
    # On Linux, getrusage would also count the peak of the process that started this one.
    if high_water := _proc_field("self/status", "VmHWM"):
        peak = int(high_water.split()[0]) * 1024
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return MemoryUse(peak, peak, psutil.virtual_memory().total)


def peak_memory(device: torch.device) -> int:
    """Returns `memory_use(device).reserved`, without starting a new interval."""
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else memory_use(device).reserved


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def has_gpus_for(ranks: int) -> bool:
    shared = os.environ.get(SHARE_GPUS, "") not in ("", "0")
    return torch.cuda.device_count() >= (1 if shared else ranks)


def claim_gpu(place: RankInfo) -> int:
    """Returns the index of this rank's GPU. It must be called before NCCL starts."""
    gpus = torch.cuda.device_count()
    if place.local_ranks <= gpus:
        return place.local_rank
    # NCCL refuses two ranks of one node on the same GPU. Posing as nodes of their own, they talk over sockets.
    os.environ["NCCL_HOSTID"] = f"torchtitan-rank-{place.rank}"
    os.environ.setdefault("NCCL_NET", "Socket")
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
    return place.local_rank % gpus
