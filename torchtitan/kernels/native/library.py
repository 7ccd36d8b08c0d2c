"""Builds the C++ sources once per machine, and calls them. A plain C interface spares the build PyTorch's headers."""

import contextlib
import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from torchtitan.storage.locations import user_cache
from torchtitan.storage.locks import lock_file

DTYPES = (torch.float32, torch.bfloat16)
TARGETS = {
    "AVX512": ("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"),
    "AVX2": ("-mavx2", "-mfma"),
    "portable": (),
}
# The loader resolves OpenMP to the copy that PyTorch has loaded, so both use one pool of threads.
_FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-fPIC", "-shared")
_SOURCES = Path(__file__).parent
Argument = Tensor | list[Tensor] | int | float | None


class BuildError(Exception):
    """The message says why there is no library."""


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("is_bfloat16", ctypes.c_int64),
        ("size", ctypes.c_int64 * 4),
        ("stride", ctypes.c_int64 * 4),
    )


def target() -> str:
    """Returns the instructions that PyTorch itself uses here, which `ATEN_CPU_CAPABILITY` can lower."""
    capability = torch.backends.cpu.get_cpu_capability()
    return capability if capability in TARGETS else "portable"


def obstacle() -> str | None:
    """Says why the kernels cannot run here, if they cannot. The first call builds them if need be."""
    library = _library()
    return str(library) if isinstance(library, BuildError) else None


def call(name: str, *arguments: Argument) -> None:
    """The caller has checked the tensors, since the kernels do not."""
    library = _library()
    if isinstance(library, BuildError):
        raise RuntimeError(f"The native kernels are not built: {library}.")
    getattr(library, name)(*map(_for_c, arguments), ctypes.c_int64(torch.get_num_threads()))


def require(condition: bool, operator: str, rule: str, *tensors: Tensor) -> None:
    if not condition:
        found = "; ".join(f"{tuple(x.shape)} of {x.dtype} with strides {x.stride()}" for x in tensors)
        raise ValueError(f"torchtitan::{operator} needs {rule}, but got {found}.")


def require_floats(operator: str, *tensors: Tensor) -> None:
    alike = all(x.is_cpu and x.dtype == tensors[0].dtype for x in tensors)
    require(alike and tensors[0].dtype in DTYPES, operator, "CPU tensors, all float32 or all bfloat16", *tensors)


def unit_stride(*tensors: Tensor) -> list[Tensor]:
    """Raw kernels assume that channels are adjacent, and read wrong values silently if they are not."""
    return [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _described(tensor: Tensor) -> _Tensor:
    return _Tensor(tensor.data_ptr(), tensor.dtype == torch.bfloat16, tensor.shape, tensor.stride())


def _for_c(argument: Argument) -> object:
    if isinstance(argument, Tensor):
        return ctypes.byref(_described(argument))
    if isinstance(argument, list):
        return (_Tensor * len(argument))(*map(_described, argument))
    if argument is None:
        return None
    return ctypes.c_double(argument) if isinstance(argument, float) else ctypes.c_int64(argument)


@functools.cache
def _library() -> ctypes.CDLL | BuildError:
    try:
        return load(target())
    except BuildError as error:
        return error


def load(instructions: str) -> ctypes.CDLL:
    return build_once(instructions.lower(), _SOURCES, (*_FLAGS, *TARGETS[instructions]))


def build_once(name: str, sources: Path, flags: tuple[str, ...]) -> ctypes.CDLL:
    """Returns the library of the C++ files in the folder `sources`, from the cache if it is there."""
    text = b"".join(path.read_bytes() for path in sorted([*sources.glob("*.cpp"), *sources.glob("*.h")]))
    key = xxhash.xxh3_64_hexdigest(text + repr((flags, platform.machine(), platform.libc_ver())).encode())
    folder = user_cache() / "kernels"
    path = folder / f"{name}-{key}.so"
    with contextlib.suppress(OSError):
        return _open(path)
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            lock_file(lock.fileno(), wait=True)
            with contextlib.suppress(OSError):
                return _open(path)  # another rank built it meanwhile
            return _build(path, sources, flags)
    try:  # the cache is read-only, or does not allow code
        with tempfile.TemporaryDirectory() as elsewhere:
            return _build(Path(elsewhere, path.name), sources, flags)
    except OSError as error:
        raise BuildError(f"the library could not be written or loaded ({error})") from None


def _open(path: Path) -> ctypes.CDLL:
    # Loading a file that was cut short would kill the process.
    if xxhash.xxh3_64_hexdigest(path.read_bytes()).encode() != path.with_suffix(".sum").read_bytes():
        raise OSError(f"{path} is damaged")
    return ctypes.CDLL(str(path))


def find_compiler() -> list[str]:
    asked = shlex.split(os.environ.get("CXX", ""))
    choices = [asked] if asked else [["g++"], ["clang++"], ["c++"]]
    compiler = next((words for words in choices if shutil.which(words[0])), None)
    if compiler is None:
        raise BuildError(f"CXX names {asked[0]}, which was not found" if asked else "no C++ compiler was found")
    return compiler


def working_compiler() -> list[str]:
    """Returns what `find_compiler` does, after checking that it can build a library with OpenMP."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text("#include <omp.h>\nint threads() { return omp_get_max_threads(); }\n")
        with contextlib.suppress(OSError):  # the folder may not allow code, which is no fault of the compiler
            _build(Path(folder, "probe.so"), Path(folder), _FLAGS)
    return find_compiler()


def _build(path: Path, sources: Path, flags: tuple[str, ...]) -> ctypes.CDLL:
    compiler = find_compiler()
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        command = [*compiler, *map(str, sorted(sources.glob("*.cpp"))), *flags, "-o", str(built)]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if result.returncode or not built.exists():
            reason = next((line for line in result.stderr.splitlines() if "error" in line), "no library came of it")
            raise BuildError(f"{compiler[0]} failed ({reason.strip()})")
        path.with_suffix(".sum").write_text(xxhash.xxh3_64_hexdigest(built.read_bytes()))
        built.replace(path)
    return _open(path)
