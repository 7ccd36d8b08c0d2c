"""The peak FLOP/s against which MFU is measured."""

import contextlib
import platform
import re
import time

import torch
import xxhash

from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.native import library
from torchtitan.runtime.device import device_name
from torchtitan.runtime.machine import usable_cores
from torchtitan.storage.locations import user_cache

# Dense bfloat16 TFLOP/s, from the makers' data sheets. The first name that the device's name contains wins.
GPU_PEAKS = {
    "GB200": 2500.0,
    "B200": 2250.0,
    "H200 NVL": 835.0,
    "H200": 989.0,
    "H100 NVL": 835.0,
    "H100 PCIe": 756.0,
    "H100": 989.0,
    "A100": 312.0,
    "L40S": 362.0,
    "MI300X": 1307.0,
}
_MEASURE_SECONDS = 0.15
_CLEAR_GAIN = 1.05


def gpu_peak(name: str) -> float | None:
    # An A1000 is no A100, but a GH200 holds an H200.
    return next((tflops * 1e12 for model, tflops in GPU_PEAKS.items() if re.search(rf"{model}\b", name)), None)


def peak_flops(device: torch.device, dtype: torch.dtype, local_ranks: int) -> float:
    """Returns this rank's peak FLOP/s: a listed GPU's, or else the fastest matmul recorded on this machine."""
    if listed := _listed(device):
        return listed
    # One timing can be a third too low on a busy machine, so all runs share a record that only a clear gain replaces.
    setting = platform.node(), device_name(device), library.target(), torch.__version__, dtype
    sharing = usable_cores(), local_ranks, torch.get_num_threads()
    file = user_cache() / "peaks" / xxhash.xxh3_64_hexdigest(repr((setting, sharing)).encode())
    measured = matmul_flops(device, dtype, local_ranks)
    with contextlib.suppress(OSError, ValueError):
        if (record := int(file.read_text())) * _CLEAR_GAIN > measured:
            return float(record)
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(round(measured)))  # whoever reads a part of it sees a lower record
    return float(round(measured))


def describe_peak(flops: float, device: torch.device, dtype: torch.dtype) -> str:
    if _listed(device):
        return f"{flops / 1e12:,.0f} TFLOP/s a rank, the data sheet's dense bfloat16 peak"
    return f"{flops / 1e9:,.0f} GFLOP/s a rank, this machine's fastest {str(dtype).removeprefix('torch.')} matmul"


def _listed(device: torch.device) -> float | None:
    return gpu_peak(device_name(device)) if device.type == "cuda" else None


def matmul_flops(device: torch.device, dtype: torch.dtype, local_ranks: int) -> float:
    """Measures the FLOP/s of the fastest matmul that any library here manages just now."""
    if device.type == "cuda":
        return _measure(Matmul(), 8192, dtype, device)
    onednn, native = torch.backends.mkldnn.is_available(), not library.obstacle()
    libraries = {Matmul(), Matmul(use_onednn=onednn), Matmul(use_native=native)}
    share = min(1.0, usable_cores() / (local_ranks * torch.get_num_threads()))
    size = 512 * round(torch.get_num_threads() ** (1 / 3))
    return share * max(_measure(matmul, size, dtype, device) for matmul in libraries)


def _measure(matmul: Matmul, size: int, dtype: torch.dtype, device: torch.device) -> float:
    matrix = torch.ones(size, size, dtype=dtype, device=device)
    seconds: list[float] = []
    while sum(seconds[1:]) < _MEASURE_SECONDS:
        start = time.perf_counter()
        matmul.mm(matrix, matrix.T)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
