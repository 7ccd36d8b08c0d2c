import pytest

from torchtitan.training.rounding import rounding_changes

CP, BALANCER = "parallelism.context_parallel_degree", "parallelism.context_parallel_load_balancer"
BEFORE = {"training.bitwise": True, "compile.enable": False, "hardware": "NVIDIA H100", "torch": "2.13.0"}


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ({}, {"parallelism.pipeline_parallel_degree": 2, "activation_checkpoint.mode": "full"}, []),
        ({}, {BALANCER: "none", "compile.backend": "eager", "parallelism.disable_loss_parallel": True}, []),
        ({CP: 2}, {CP: 2, BALANCER: "none"}, [f"{BALANCER} = 'none', was 'headtail'"]),
        ({CP: 2}, {BALANCER: "none"}, [f"{CP} = 1, was 2"]),
        ({}, {"compile.enable": True}, ["compile.enable = true, was false"]),
        ({}, {"training.bitwise": False}, ["training.bitwise = false, was true"]),
        ({}, {"hardware": "NVIDIA B200", "kernels": "new"}, ["hardware = 'NVIDIA B200', was 'NVIDIA H100'"]),
    ],
)
def test_only_what_changes_the_bits_is_named(before, now, expected):
    assert rounding_changes(BEFORE | before, BEFORE | now) == expected
