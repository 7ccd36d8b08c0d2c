"""The build: each instruction set, the cache, a race, and a machine with no compiler."""

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.kernels.attention_checks import SIZES, check_whole
from tests.kernels.checks import check_loss, check_native_matmul, check_native_steps
from torchtitan.errors import InputError
from torchtitan.kernels.choice import choose_kernels
from torchtitan.kernels.linear import Matmul
from torchtitan.kernels.loss import NATIVE_SOFTMAX, ChunkedLoss
from torchtitan.kernels.native import library

CPU = torch.device("cpu")


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """An empty cache, and a process that has loaded nothing."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(library, "_library", functools.cache(library._library.__wrapped__))
    return tmp_path / "cache"


@pytest.fixture
def builds(fresh, monkeypatch, tmp_path):
    """Counts the runs of the compiler, on a source that builds at once."""
    sources, log, script = tmp_path / "sources", tmp_path / "log", tmp_path / "compiler"
    sources.mkdir()
    (sources / "one.cpp").write_text('extern "C" int answer() { return 42; }')
    script.write_text(f'#!/bin/sh\necho >> "{log}"\nexec "{shutil.which("c++")}" "$@"\n')
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setattr(library, "_SOURCES", sources)
    return lambda: len(log.read_text())


@pytest.mark.parametrize("target", ["AVX2", "portable"])
def test_narrower_instruction_sets(target, fresh, monkeypatch):
    if list(library.TARGETS).index(target) <= list(library.TARGETS).index(library.target()):
        pytest.skip("the other tests use it, or this processor lacks it")
    monkeypatch.setattr(library, "target", lambda: target)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.bfloat16, 3e-2)):
        for size in SIZES:
            check_whole("native", size, dtype, masked=True)
        check_native_steps(dtype, tolerance, 38)
        check_loss(ChunkedLoss(Matmul(use_native=True), softmax=NATIVE_SOFTMAX), 4099, dtype, tolerance)
    check_native_matmul()
    assert [path.name.partition("-")[0] for path in fresh.rglob("*.so")] == [target.lower()]


def test_racing_ranks_build_once(builds):
    with ThreadPoolExecutor(4) as pool:
        assert [loaded.answer() for loaded in pool.map(library.load, ["portable"] * 4)] == [42] * 4
    assert builds() == 1


def test_a_changed_source_or_damaged_file_is_built_again(builds, fresh):
    library.load("portable")
    (built,) = fresh.rglob("*.so")
    content = built.read_bytes()
    built.unlink()  # it is mapped, so it must not change in place
    built.write_bytes(content[:2000])
    assert (library.load("portable").answer(), builds()) == (42, 2)
    (library._SOURCES / "one.cpp").write_text('extern "C" int answer() { return 43; }')
    assert (library.load("portable").answer(), builds()) == (43, 3)


def test_an_unwritable_cache_only_costs_a_build(builds, fresh):
    fresh.write_text("a file where the folder should be")
    assert library.load("portable").answer() == 42


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"PATH": "", "CXX": ""}, "no C++ compiler was found"),
        ({"CXX": "no-such-compiler"}, "no-such-compiler, which was not found"),
        ({"CXX": "false"}, "false failed"),
    ],
)
def test_without_a_compiler_auto_says_so_and_uses_sdpa(fresh, monkeypatch, variables, reason):
    monkeypatch.setattr(library, "target", lambda: "AVX2")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    kernels = choose_kernels(CPU)
    assert kernels.attention.name == "sdpa"
    assert not kernels.matmul.use_native and not kernels.pointwise.use_native
    assert reason in str(kernels)
    with pytest.raises(InputError, match="'native' cannot run here") as refusal:
        choose_kernels(CPU, "native")
    assert reason in str(refusal.value)
