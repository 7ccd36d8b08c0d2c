"""Finds the device that a job is planned for: in the table of accelerators, in a TOML file, or on this machine."""

from pathlib import Path

import psutil
import tomli
from pydantic import ValidationError

from torchtitan.errors import InputError, either, nearest, shown
from torchtitan.formula.device import ACCELERATORS, GIB, Cpu, Device
from torchtitan.runtime.machine import host_memory, thread_count
from torchtitan.storage.text import read_small_text

_MAX_FILE_BYTES = 2**16
# What a training process on a CPU holds beyond its imports: library code that steps page in, and the tokenizer.
_CPU_RUNTIME_GIB = 0.09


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
    """Returns what `job.device` would train on here, or an H100 if it asks for CUDA and there is no GPU."""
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
