import json
import sys

import pytest

from tests.helpers import tiny, torchtitan
from torchtitan.doctor import machine as health


def test_this_environment_is_healthy(tmp_path):
    result = torchtitan("doctor", "--json", f"--job.dump_folder={tmp_path / 'new'}")
    assert result.returncode == 0, result.stdout + result.stderr
    statuses = {check["check"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    assert {statuses[name] for name in ("versions", "dependencies", "dump folder", "collective")} == {"ok"}
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_each_failure_comes_with_its_fix(tmp_path):
    (tmp_path / "file").touch()
    job = [f"--job.dump_folder={tmp_path / 'file' / 'run'}", "--job.device=cuda", "--compile.enable"]
    broken = {"CXX": "no-such-compiler", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "no-such-card"}
    result = torchtitan("doctor", *job, **broken)
    assert result.returncode == 1 and "Traceback" not in result.stdout + result.stderr
    lines = result.stdout.splitlines()
    failed = {line[8:22].strip(): lines[index + 1] for index, line in enumerate(lines) if line.startswith("failed")}
    assert failed.keys() == {"dump folder", "disk space", "devices", "compiler", "collective"}
    assert all("fix: " in fix for fix in failed.values())


def test_an_optional_package_fails_only_the_job_that_needs_it(monkeypatch):
    for name in ("torchao", "wandb", "s3fs", "lm_eval", "matplotlib"):
        monkeypatch.setitem(sys.modules, name, None)
    findings = {finding.check: finding for finding in health._optional_packages(tiny(metrics__enable_wandb=True))}
    assert [name for name, finding in findings.items() if finding.status == "failed"] == ["wandb"]
    assert findings["torchao"].status == "note" and "pip install torchao" in findings["torchao"].fix


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(("package", "check"), [("torch", "versions"), ("pyarrow", "dependencies")])
def test_a_broken_package_is_a_finding(tmp_path, package, check):
    (tmp_path / f"{package}.py").write_text("raise OSError('libstdc++.so.6: version not found')")
    result = torchtitan("doctor", "--json", cwd=tmp_path)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    finding = next(found for found in json.loads(result.stdout)["checks"] if found["check"] == check)
    assert f"{package} fails to import (libstdc++.so.6" in finding["detail"] and "pip install" in finding["fix"]


def test_a_compiler_that_builds_nothing_fails(monkeypatch):
    monkeypatch.setenv("CXX", "false")
    assert health._compiler(tiny(compile__enable=True)).status == "failed"
