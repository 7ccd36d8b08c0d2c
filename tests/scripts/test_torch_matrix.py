"""The script's logic, with an installer that installs nothing."""

import os

import pytest

from tests.helpers import ROOT, assert_refused, run

SCRIPT = ROOT / "scripts" / "torch_matrix.sh"


def executable(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(
    ("program", "fault"), [("torchtitan", "exit 1"), ("torchtitan", "echo warning >&2"), ("python", '[ "$1" = -c ]')]
)
def test_a_mismatch_a_warning_or_a_failed_test_fails_that_torch_alone(tmp_path, program, fault):
    executable(tmp_path / "bin" / "uv", f'echo "$@" >> {tmp_path}/installs')
    for name in ("2.11", "pinned", "newest"):
        for each, body in {"python": f"echo {name}", "torchtitan": ""}.items():
            broken = (name, each) == ("2.11", program)
            executable(tmp_path / f"torch-{name}" / "bin" / each, f"{body}\n{fault * broken}")
    result = run([SCRIPT], TORCH_MATRIX_DIR=str(tmp_path), PATH=f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    assert result.returncode == 1
    assert result.stdout.splitlines()[-3:] == [
        *("| oldest | 2.11 | failed |", "| pinned | pinned | passed |", "| newest | newest | passed |")
    ]
    plain = (tmp_path / "installs").read_text().splitlines()[0]
    assert "torch==2.11.*" in plain and "--exact" in plain and "--extra" not in plain


def test_an_unknown_version_is_refused():
    assert_refused(run([SCRIPT, "--all"]), "follow --")
