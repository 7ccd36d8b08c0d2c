"""The devices that a job can be planned for: a table of accelerators, a TOML file, or this machine."""

import math
from pathlib import Path
from typing import Annotated

import psutil
import tomli
from pydantic import Field, ValidationError

from torchtitan.config.schema import ModelConfig
from torchtitan.errors import InputError, either, nearest, shown
from torchtitan.formula.device import GIB, DeviceMemory, HostMemory, Rate
from torchtitan.layout.degrees import divisors
from torchtitan.runtime.machine import host_memory, thread_count
from torchtitan.text_files import read_small_text

_MAX_FILE_BYTES = 2**16
# What a training process on a CPU holds beyond its imports: library code that steps page in, and the tokenizer.
_CPU_RUNTIME_GIB = 0.09


class Device(DeviceMemory):
    """One rank's hardware. TFLOPS are dense peaks, and links count one direction."""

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
        """On each of the fewest nodes that share so many ranks equally."""
        return max(count for count in divisors(ranks) if count <= self.per_host)

    def domain(self, ranks: int) -> int:
        """How many neighbouring ranks NVLink joins, if the job's nodes lie evenly in the fewest domains."""
        most, nodes = (self.nvlink_domain or 0) // self.per_host, math.ceil(ranks / self.per_host)
        return self.per_host * (max(count for count in divisors(nodes) if count <= most) if most > 1 else 1)

    def converted_tflops(self, model: ModelConfig) -> float | None:
        """The rate of the 8-bit linears that `model.converters` asks for, or None if they run in bfloat16."""
        return self.float8_tflops if model.uses_float8 or (model.converters and self.has_mxfp8) else None

    def peak_flops(self, value_bytes: int) -> float:
        """For a matmul of bfloat16 or float32 values."""
        return 1e12 * (self.bfloat16_tflops if value_bytes == 2 else self.float32_tflops or self.bfloat16_tflops / 16)


class Cpu(Device, HostMemory):
    """An equal share of this machine."""

    has_bfloat16: bool  # and it is the faster dtype

    def value_bytes(self, precision: str) -> int:
        return 4 if precision == "auto" and not self.has_bfloat16 else super().value_bytes(precision)


def _accelerator(name: str, *figures: float | None, **others: int) -> Device:
    fields = ["memory_gib", "bfloat16_tflops", "float8_tflops", "float32_tflops", "memory_gb_per_second"]
    fields += ["within_host_gb_per_second", "between_hosts_gb_per_second"]
    return Device.model_validate({"name": name, **dict(zip(fields, figures, strict=True)), **others})


# The SXM cards, eight to a node, and one GPU of an NVL72 rack. docs/planning.md gives the sources.
ACCELERATORS = {
    "a100": _accelerator("A100", 80, 312, None, 19.5, 2039, 300, 25),
    "h100": _accelerator("H100", 80, 989, 1979, 67, 3350, 450, 50),
    "h200": _accelerator("H200", 141, 989, 1979, 67, 4800, 450, 50),
    "b200": _accelerator("B200", 180, 2250, 4500, 75, 8000, 900, 50, has_mxfp8=True),
    "gb200": _accelerator("GB200", 186, 2500, 5000, 80, 8000, 900, 50, has_mxfp8=True, per_host=4, nvlink_domain=72),
}
DEVICE_HELP = either(["cpu", *ACCELERATORS, "a TOML file"])


def find_device(asked: str, ranks: int) -> Device:
    if asked.lower() == "cpu":
        return this_cpu(ranks)
    if asked.lower() in ACCELERATORS:
        return ACCELERATORS[asked.lower()]
    if asked.lower().endswith(".toml") or Path(asked[:255]).is_file():
        return read_device(Path(asked))
    raise InputError(f"--device {shown(asked)} is unknown. Use {DEVICE_HELP}.")


def local_device(job_device: str, ranks: int) -> Device:
    """What `job.device` would train on here. With CUDA asked for and no GPU, an H100."""
    import torch

    if job_device == "cpu" or (job_device == "auto" and not torch.cuda.is_available()):
        return this_cpu(ranks)
    if not torch.cuda.is_available():
        return ACCELERATORS["h100"]
    card = torch.cuda.get_device_properties(0)
    # An unlisted card keeps an H100's speeds, which no memory estimate reads.
    named = [device for device in ACCELERATORS.values() if device.name in card.name]
    like = max(named, key=lambda device: len(device.name), default=ACCELERATORS["h100"])  # "GB200" contains "B200"
    return like.model_copy(update={"name": card.name, "memory_gib": card.total_memory / GIB})


def read_device(path: Path) -> Device:
    text = read_small_text(path, "the device file", _MAX_FILE_BYTES)
    try:
        table = tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid TOML: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: a value is too long or nested too deeply.") from None
    base = {}
    if "like" in table:
        if (like := str(table.pop("like")).lower()) not in ACCELERATORS:
            raise InputError(f"{path}: like = {shown(like)} is unknown. Use {either(ACCELERATORS)}.")
        base = ACCELERATORS[like].model_dump()
    if unknown := next((key for key in table if key not in Device.model_fields), None):
        guess = nearest(unknown, Device.model_fields)
        fix = f"Did you mean {guess}?" if guess else f"Use {either(['like', *Device.model_fields])}."
        raise InputError(f"{path}: unknown key {shown(unknown)}. {fix}")
    try:
        device = Device.model_validate({**base, "name": path.stem, **table})
    except ValidationError as error:
        first = error.errors()[0]
        key = first["loc"][0]
        if first["type"] == "missing":
            raise InputError(f'{path}: {key} is missing. Set it, or start from a card with like = "h100".') from None
        raise InputError(f"{path}: {key} = {shown(first['input'])} {first['msg'].removeprefix('Input ')}.") from None
    if device.nvlink_domain and device.nvlink_domain % device.per_host:
        raise InputError(
            f"{path}: nvlink_domain = {device.nvlink_domain} should be a multiple of per_host, {device.per_host}."
        )
    return device


def this_cpu(ranks: int) -> Cpu:
    """Measures the interpreter and a matmul. The bandwidths are rough, and are not measured."""
    import torch
    import torch._dynamo

    import torchtitan.training.loop  # noqa: F401  (so that this process takes as much memory as a rank would)
    from torchtitan.observe.metrics.peak import peak_flops
    from torchtitan.runtime.device import faster_dtype

    interpreter = psutil.Process().memory_info().rss / GIB
    torch.set_num_threads(thread_count(ranks))
    types = (torch.bfloat16, torch.float32)
    bfloat16, float32 = (peak_flops(torch.device("cpu"), dtype, ranks) / 1e12 for dtype in types)
    return Cpu(
        name="cpu",
        memory_gib=host_memory() / ranks / GIB,
        bfloat16_tflops=max(bfloat16, 1e-6),
        float32_tflops=max(float32, 1e-6),
        memory_gb_per_second=15,
        per_host=ranks,
        within_host_gb_per_second=1.5,
        between_hosts_gb_per_second=1.5,
        overhead_gib=interpreter + _CPU_RUNTIME_GIB,
        has_bfloat16=faster_dtype(torch.device("cpu")) == "bfloat16",
    )
