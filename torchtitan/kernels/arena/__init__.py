"""An allocator for a CPU's large tensors. It keeps what they free, so that no step faults the same pages in again."""

import ctypes
import functools
import resource
import sys
from pathlib import Path

import psutil
import torch

from torchtitan.kernels.native.library import BuildError, build_once


@functools.cache
def use_arena() -> bool:
    """Installs it in this process. Returns False where it cannot be built, or where address space is limited."""
    if sys.platform != "linux" or resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:
        return False
    home = Path(torch.__file__).parent
    flags = ("-std=c++20", "-O1", "-fPIC", "-shared", f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10")
    try:
        library = build_once(f"arena-{torch.__version__}", Path(__file__).parent, flags)
    except BuildError:
        return False
    # What start-up freed, such as the activations of the compilation run, would otherwise stay beside the arena.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    library.install.restype = ctypes.c_bool
    return library.install(ctypes.c_size_t(4 * psutil.virtual_memory().total))
