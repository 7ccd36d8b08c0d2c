"""Records what one rank holds at its peak and what it sends, whether by formula or from a dry run."""

from dataclasses import dataclass

from torchtitan.formula.device import DeviceMemory

KINDS = ("parameters", "gradients", "optimizer", "activations", "buffers")
DIMENSIONS = ("pp", "dp_replicate", "dp_shard", "cp", "tp")

# A guess at what CUDA's caching allocator reserves beyond the live tensors, with expandable segments.
_CUDA_SLACK = 0.05
_CPU_SLACK = 0.12  # typical of the heaps that dry runs replay


@dataclass(frozen=True)
class Footprint:
    rank: int
    memory: dict[str, int]  # bytes of each of KINDS, at the moment when their sum peaks
    # Bytes sent in a step along each of DIMENSIONS and any `ep`, and by any `optimizer`. FSDP's count as `dp_shard`.
    traffic: dict[str, int]
    host_memory: int = 0  # offloaded from an accelerator
    gaps: int | None = None  # what the allocator holds between the tensors, if that was worked out

    @property
    def tensors(self) -> int:
        return sum(self.memory.values())

    def overhead(self, device: DeviceMemory) -> int:
        """Returns the bytes of the runtime itself, and of the gaps that its allocator leaves."""
        usual = int(self.tensors * (_CPU_SLACK if device.is_cpu else _CUDA_SLACK))
        return device.overhead + (usual if self.gaps is None else self.gaps)

    def peak(self, device: DeviceMemory) -> int:
        return self.tensors + self.overhead(device)

    def fits(self, device: DeviceMemory) -> bool:
        return self.peak(device) <= device.capacity
