"""Describes the device that a rank computes on: its memory, speeds and links."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from torchtitan.config.schema import ModelConfig
from torchtitan.layout.degrees import divisors
from torchtitan.runtime.machine import host_memory

GIB = 2**30
_CPU_PROCESS_GIB = 0.5  # the interpreter, with PyTorch imported

Rate = Annotated[float, Field(ge=1e-6, le=1e9)]


class DeviceMemory(BaseModel):
    """Describes one rank's memory on an accelerator, which is all that the memory formula needs."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    memory_gib: Rate
    overhead_gib: Annotated[float, Field(ge=0, le=1e9)] = 3.0  # held outside tensors: the CUDA context and NCCL

    @property
    def capacity(self) -> int:
        return int(self.memory_gib * GIB)

    @property
    def overhead(self) -> int:
        return int(self.overhead_gib * GIB)

    @property
    def is_cpu(self) -> bool:
        return False

    def value_bytes(self, precision: str) -> int:
        """Returns the size of one value under `training.mixed_precision_param`."""
        return 4 if precision == "float32" else 2


class HostMemory(DeviceMemory):
    """Describes one rank's share of a machine's main memory."""

    @property
    def is_cpu(self) -> bool:
        return True


class Device(DeviceMemory):
    """Describes one rank's hardware. TFLOPS are dense peaks, and links count one direction."""

    format_version: Annotated[int, Field(ge=1, le=1)] = 1
    name: str
    bfloat16_tflops: Rate
    float8_tflops: Rate | None = None
    has_mxfp8: bool = False  # at the rate of float8
    float32_tflops: Rate | None = None  # unset: a sixteenth of the bfloat16 rate
    memory_gb_per_second: Rate
    per_host: Annotated[int, Field(ge=1, le=2**24)] = 8
    nvlink_domain: Annotated[int, Field(ge=1, le=2**24)] | None = None  # the GPUs that NVLink joins; unset: a node's
    within_host_gb_per_second: Rate  # and between the nodes of one NVLink domain
    between_hosts_gb_per_second: Rate

    def ranks_each(self, ranks: int) -> int:
        """Returns the ranks on each node, if the fewest nodes share so many ranks equally."""
        return max(count for count in divisors(ranks) if count <= self.per_host)

    def domain(self, ranks: int) -> int:
        """Returns how many neighbouring ranks NVLink joins, if the job's nodes lie evenly in the fewest domains."""
        most, nodes = (self.nvlink_domain or 0) // self.per_host, math.ceil(ranks / self.per_host)
        return self.per_host * (max(count for count in divisors(nodes) if count <= most) if most > 1 else 1)

    def converted_tflops(self, model: ModelConfig) -> float | None:
        """Returns the rate of the 8-bit linears that `model.converters` asks for, or None if they run in bfloat16."""
        return self.float8_tflops if model.uses_float8 or (model.converters and self.has_mxfp8) else None

    def peak_flops(self, value_bytes: int) -> float:
        """Returns the peak rate of a matmul of bfloat16 or float32 values."""
        return 1e12 * (self.bfloat16_tflops if value_bytes == 2 else self.float32_tflops or self.bfloat16_tflops / 16)


class Cpu(Device, HostMemory):
    """Describes an equal share of this machine."""

    has_bfloat16: bool  # and it is the faster dtype

    def value_bytes(self, precision: str) -> int:
        return 4 if precision == "auto" and not self.has_bfloat16 else super().value_bytes(precision)


def _accelerator(name: str, *figures: float | None, **others: int) -> Device:
    fields = ["memory_gib", "bfloat16_tflops", "float8_tflops", "float32_tflops", "memory_gb_per_second"]
    fields += ["within_host_gb_per_second", "between_hosts_gb_per_second"]
    return Device.model_validate({"name": name, **dict(zip(fields, figures, strict=True)), **others})


# The SXM cards, eight to a node, and one GPU of an NVL72 rack. The manual gives the sources.
ACCELERATORS = {
    "a100": _accelerator("A100", 80, 312, None, 19.5, 2039, 300, 25),
    "h100": _accelerator("H100", 80, 989, 1979, 67, 3350, 450, 50),
    "h200": _accelerator("H200", 141, 989, 1979, 67, 4800, 450, 50),
    "b200": _accelerator("B200", 180, 2250, 4500, 75, 8000, 900, 50, has_mxfp8=True),
    "gb200": _accelerator("GB200", 186, 2500, 5000, 80, 8000, 900, 50, has_mxfp8=True, per_host=4, nvlink_domain=72),
}


def local_memory(on_cpu: bool, local_ranks: int) -> DeviceMemory:
    """Returns a rank's total memory here, not what is free now, so that a job always makes the same choices."""
    if on_cpu:
        return HostMemory(memory_gib=host_memory() / local_ranks / GIB, overhead_gib=_CPU_PROCESS_GIB)
    import torch

    ranks_on_a_gpu = math.ceil(local_ranks / torch.cuda.device_count())
    return DeviceMemory(memory_gib=torch.cuda.get_device_properties(None).total_memory / ranks_on_a_gpu / GIB)
