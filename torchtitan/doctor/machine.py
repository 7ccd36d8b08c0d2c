"""`torchtitan doctor`'s checks of the machine. Each imports what it needs, so that a broken install is a finding."""

import importlib
import logging
import multiprocessing
import os
import platform
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from torchtitan import __version__
from torchtitan.config.schema import Config
from torchtitan.doctor.finding import Finding, Status
from torchtitan.errors import RunError
from torchtitan.storage.files import free_bytes, nearest_existing
from torchtitan.storage.locations import user_path

if TYPE_CHECKING:
    from torchtitan.runtime.world import World

_OLDEST_TORCH = (2, 11)
_REQUIRED = ["datasets", "fsspec", "huggingface_hub", "numpy", "pyarrow", "safetensors", "tensorboard"]
_REQUIRED += ["rich", "tiktoken", "tokenizers", "torchdata", "xxhash", "zstandard"]
# A package, what it is for, and whether a job needs it.
_OPTIONAL: tuple[tuple[str, str, Callable[[Config], bool]], ...] = (
    ("torchao", "float8", lambda config: bool(config.model.converters)),
    ("wandb", "Weights & Biases", lambda config: config.metrics.enable_wandb),
    ("s3fs", "checkpoints on S3", lambda config: config.checkpoint.folder.startswith("s3://")),
    ("lm_eval", "downstream tasks", lambda config: config.validation.enable and bool(config.validation.tasks)),
    ("matplotlib", "`torchtitan report`", lambda config: False),
)
_REINSTALL = "Run `pip install --constraint constraints.txt .` in the checkout."
_LOW_DISK_BYTES = 2**30


def examine(config: Config, ranks: int = 1) -> Iterator[Finding]:
    versions = _versions()
    yield versions
    yield (dependencies := _dependencies())
    yield from _optional_packages(config)
    yield _dump_folder(config)
    if versions.status == dependencies.status == "ok":
        devices = _devices(config)
        yield devices
        yield _compiler(config)
        yield _collective(config if devices.status == "ok" else Config())

        from torchtitan.doctor.preflight import examine_job

        yield from examine_job(config, ranks)


def import_error(name: str) -> str | None:
    logging.disable(logging.WARNING)  # torchao warns of every GPU extension that it cannot load
    try:
        importlib.import_module(name)
    except Exception as error:  # a broken package can raise anything
        missing = isinstance(error, ModuleNotFoundError) and error.name == name
        return f"{name} is not installed" if missing else f"{name} fails to import ({_last_line(error)})"
    finally:
        logging.disable(logging.NOTSET)
    return None


def _last_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[-1]


def _versions() -> Finding:
    if error := import_error("torch"):
        return Finding("versions", "failed", error, _REINSTALL)
    import torch

    detail = f"torchtitan {__version__}, Python {platform.python_version()}, torch {torch.__version__}"
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < _OLDEST_TORCH:
        return Finding("versions", "failed", f"{detail}, which is older than 2.11", _REINSTALL)
    if not (torch.distributed.is_available() and torch.distributed.is_gloo_available()):
        return Finding("versions", "failed", f"{detail}, built without torch.distributed or gloo", _REINSTALL)
    return Finding("versions", "ok", detail + (f", CUDA {torch.version.cuda}" if torch.version.cuda else ""))


def _dependencies() -> Finding:
    if errors := list(filter(None, map(import_error, _REQUIRED))):
        return Finding("dependencies", "failed", "; ".join(errors), _REINSTALL)
    return Finding("dependencies", "ok", "all import")


def _optional_packages(config: Config) -> Iterator[Finding]:
    for name, purpose, is_needed in _OPTIONAL:
        if error := import_error(name):
            fix = f"For {purpose}, run `pip install {name}`."
            yield Finding(name, "failed" if is_needed(config) else "note", error, fix)
        else:
            version = next((found.version for found in metadata.distributions(name=name)), "installed")
            yield Finding(name, "ok", f"{version}, for {purpose}")


def _dump_folder(config: Config) -> Finding:
    """Checks the dump folder and leaves nothing behind. A new one is judged by its nearest parent that exists."""
    folder = user_path(config.job.dump_folder).absolute()
    try:
        with tempfile.TemporaryFile(dir=nearest_existing(folder), buffering=0) as file:
            file.write(b"torchtitan")
            os.fsync(file.fileno())
        free = free_bytes(folder)
    except OSError as error:
        fix = "Set job.dump_folder to a folder that you can write to."
        return Finding("dump folder", "failed", f"cannot write to {folder}: {error.strerror}", fix)
    detail = f"{folder} is writable, with {free / 2**30:,.1f} GiB free"
    if free < _LOW_DISK_BYTES:
        return Finding("dump folder", "note", detail, "Free some space: a checkpoint takes 12 bytes a parameter.")
    return Finding("dump folder", "ok", detail)


def _devices(config: Config) -> Finding:
    import psutil
    import torch

    from torchtitan.runtime.device import compute_dtype, device_name
    from torchtitan.runtime.machine import usable_cores

    if config.job.device != "cpu" and torch.cuda.is_available():
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        names = [f"{card.name} ({card.total_memory / 2**30:.0f} GiB)" for card in cards]
        return Finding("devices", "ok", ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)))
    cpu = torch.device("cpu")
    dtype = str(compute_dtype("auto", cpu)).removeprefix("torch.")
    detail = f"{device_name(cpu)}: {usable_cores()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, {dtype}"
    if config.job.device == "cuda" or (config.job.device == "auto" and Path("/dev/nvidiactl").exists()):
        fix = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "Install a CUDA build of torch"
        status: Status = "failed" if config.job.device == "cuda" else "note"
        return Finding("devices", status, f"PyTorch finds no GPU; {detail}", f'{fix}, or set job.device = "cpu".')
    return Finding("devices", "ok", detail)


def _compiler(config: Config) -> Finding:
    from torchtitan.kernels.native import library

    fix = "Install g++ (`apt install g++`), or set CXX to a C++ compiler with OpenMP."
    obstacle = library.obstacle()
    needed = config.compile.is_on or (obstacle and config.model.attention.lower() == "native")
    try:
        compiler = " ".join(library.working_compiler())
    except library.BuildError as error:  # the kernels may be in the cache all the same
        obstacle = str(error)
    if obstacle:
        detail = f"{obstacle}; compile.enable needs one, and so do the fast CPU kernels"
        return Finding("compiler", "failed" if needed else "note", detail, fix)
    return Finding("compiler", "ok", f"{compiler}; the CPU kernels are built for {library.target()}")


def _collective(config: Config) -> Finding:
    import torch

    from torchtitan.launch.ranks import run_ranks
    from torchtitan.runtime.network import missing_interfaces

    if missing := missing_interfaces():  # the ranks below use loopback, but a job on several nodes would fail
        fix = "Unset GLOO_SOCKET_IFNAME, or name an interface that `ip address` lists."
        return Finding("collective", "failed", f"GLOO_SOCKET_IFNAME names {missing[0]}, which is no interface", fix)
    on_gpus = config.job.device != "cpu" and torch.cuda.device_count() >= 2
    backend, seconds = "NCCL" if on_gpus else "gloo", min(config.comm.init_timeout_seconds, 120)
    outcome: list[object] = []

    def attempt() -> None:
        try:
            outcome.append(run_ranks(2, "cuda" if on_gpus else "cpu", _sum_of_ranks))
        except (RunError, OSError) as error:
            outcome.append(_last_line(error))

    # A bad network setting hangs as often as it fails. The ranks die with this process.
    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(seconds)
    if outcome == [[3.0, 3.0]]:
        return Finding("collective", "ok", f"two ranks summed a tensor over {backend}")
    if not outcome:
        for child in multiprocessing.active_children():
            child.kill()
    fix = "Check that the loopback interface is up, and that no firewall blocks it."
    if on_gpus:
        fix = "Run it again with NCCL_DEBUG=INFO. In a container, pass --ipc=host."
    reason = outcome[0] if outcome else f"no answer in {seconds} s"
    return Finding("collective", "failed", f"two ranks could not sum a tensor over {backend}: {reason}", fix)


def _sum_of_ranks(world: "World") -> float:
    import torch

    total = torch.full([1024], world.rank + 1.0, device=world.device)
    torch.distributed.all_reduce(total)
    return total.mean().item()
