"""What the memory formula needs to know of the device that a rank computes on."""

import math
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from torchtitan.runtime.machine import host_memory

GIB = 2**30
_CPU_PROCESS_GIB = 0.5  # the interpreter, with PyTorch imported

Rate = Annotated[float, Field(ge=1e-6, le=1e9)]


class DeviceMemory(BaseModel):
    """One rank's memory on an accelerator."""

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
        """The size of one value under `training.mixed_precision_param`."""
        return 4 if precision == "float32" else 2


class HostMemory(DeviceMemory):
    """One rank's share of a machine's main memory."""

    @property
    def is_cpu(self) -> bool:
        return True


def memory_at_hand(on_cpu: bool, local_ranks: int) -> DeviceMemory:
    """The capacity is the total and not what is free now, so that the same job always makes the same choices."""
    if on_cpu:
        return HostMemory(memory_gib=host_memory() / local_ranks / GIB, overhead_gib=_CPU_PROCESS_GIB)
    import torch

    ranks_on_a_gpu = math.ceil(local_ranks / torch.cuda.device_count())
    return DeviceMemory(memory_gib=torch.cuda.get_device_properties(None).total_memory / ranks_on_a_gpu / GIB)
