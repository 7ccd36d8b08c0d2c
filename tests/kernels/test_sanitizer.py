"""The native kernels' tests again, with AddressSanitizer watching each access."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from torchtitan.kernels.native import library

pytestmark = pytest.mark.slow
FOLDER = Path(__file__).parent
OVERRUN = """
import torch
from torchtitan.kernels.native.library import call
call("swiglu", torch.ones(3, 37), torch.ones(3, 37), torch.empty(2, 37))
"""


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    compiler = library.find_compiler()
    asked = [[*compiler, f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")]
    runtimes = [subprocess.check_output(command, text=True).strip() for command in asked]
    if not all(map(os.path.isabs, runtimes)):
        pytest.skip("the compiler has no AddressSanitizer")
    variables = {
        "CXX": shlex.join([*compiler, "-fsanitize=address"]),
        "LD_PRELOAD": " ".join(runtimes),  # without the second, it cannot follow PyTorch's exceptions
        "ASAN_OPTIONS": "detect_leaks=0",
        "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("sanitized")),
    }
    options = {"env": os.environ | variables, "capture_output": True, "text": True, "cwd": FOLDER.parents[1]}
    return lambda *words: subprocess.run([sys.executable, *words], check=False, **options)


def test_it_sees_a_write_past_a_tensor(sanitized):
    result = sanitized("-c", OVERRUN)
    assert result.returncode and "heap-buffer-overflow" in result.stderr


def test_no_kernel_leaves_its_tensors(sanitized):
    files = [FOLDER / f"test_{name}.py" for name in ("attention", "experts", "linear", "loss", "pointwise", "thin")]
    chosen = "native or the_kernel or any_sizes or equals_linear"
    result = sanitized("-m", "pytest", "-q", "-s", "-x", "-p", "no:cacheprovider", "-k", chosen, *files)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    assert " passed" in result.stdout and "skipped" not in result.stdout
