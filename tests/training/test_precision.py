"""What `auto` computes in, on each kind of processor and after a resume on another."""

import contextlib
import dataclasses
import functools
from unittest import mock

import pytest
import torch

from tests.jobs import finish
from torchtitan.checkpoint.state import State
from torchtitan.config.loading import load_config
from torchtitan.runtime import compat, device

AMD, INTEL = "AuthenticAMD", "GenuineIntel"
KEY = "training.mixed_precision_param"


@contextlib.contextmanager
def processor(vendor, unit, world=None):
    with (
        mock.patch.object(device, "_vendor", lambda: vendor),
        mock.patch.object(compat, "cpu_bfloat16_unit", lambda: unit),
    ):
        yield


@contextlib.contextmanager
def recording_only_auto(world):
    files = State.files

    def unresolved(state, *arguments, **options):
        return files(dataclasses.replace(state, settings={**state.settings, KEY: "auto"}), *arguments, **options)

    with processor(AMD, "avx512"), mock.patch.object(State, "files", unresolved):
        yield


def run_on(machine, dump, steps, precision="auto"):
    tamper = machine if callable(machine) else functools.partial(processor, *machine)
    log = finish(dump, tamper, steps=steps, precision=precision, layers=1, checkpoint__enable=True)
    return load_config([f"--job.config_file={dump / 'config.toml'}"]).training.mixed_precision_param, log


@pytest.mark.parametrize(
    ("vendor", "unit", "expected"),
    [
        (AMD, "avx512", torch.bfloat16),
        (AMD, None, torch.float32),
        (INTEL, "amx", torch.bfloat16),
        (INTEL, "avx512", torch.float32),
        ("HygonGenuine", "avx512", torch.float32),
        ("", None, torch.float32),
    ],
)
def test_auto_goes_by_the_table(vendor, unit, expected):
    with processor(vendor, unit):
        assert device.compute_dtype("auto", torch.device("cpu")) == expected


def test_a_resumed_run_keeps_its_dtype_until_it_is_asked_for_another(tmp_path):
    dtype, log = run_on((INTEL, "avx512"), tmp_path, 1)
    assert dtype == "float32" and "is faster with" not in log
    dtype, log = run_on((AMD, "avx512"), tmp_path, 2)
    assert dtype == "float32" and "), float32," in log and f'is faster with {KEY} = "bfloat16"' in log
    dtype, log = run_on(("", None), tmp_path, 3, "bfloat16")
    assert dtype == "bfloat16" and f"Changed since the checkpoint: {KEY}" in log and "is faster with" not in log


def test_a_checkpoint_that_says_only_auto_goes_on_by_the_old_rule(tmp_path):
    run_on(recording_only_auto, tmp_path, 1)
    dtype, log = run_on((INTEL, "avx512"), tmp_path, 2)
    assert dtype == "bfloat16" and "), bfloat16," in log and f"Changed since the checkpoint: {KEY}" not in log
