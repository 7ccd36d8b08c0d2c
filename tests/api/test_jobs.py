import ast
import sys
import time

import psutil
import pytest

import torchtitan
from tests.helpers import ROOT, TINY, run, tiny
from torchtitan import InputError, make_config, run_job


def test_the_public_names_load_lazily_and_are_typed_and_documented():
    assert run([sys.executable, "-c", "import sys, torchtitan; sys.exit('torch' in sys.modules)"]).returncode == 0
    stub = ast.parse((ROOT / "torchtitan" / "__init__.pyi").read_text())
    typed = {name.asname for node in stub.body if isinstance(node, ast.ImportFrom) for name in node.names}
    assert typed == set(torchtitan.__all__)
    manual = (ROOT / "docs" / "extending.md").read_text()
    for name in torchtitan.__all__:
        assert getattr(torchtitan, name).__name__ == name and f"`{name}" in manual


def test_settings_are_read_as_flags_are(tmp_path):
    assert make_config(TINY) == tiny()
    (tmp_path / "job.toml").write_text("optimizer.lr = 0.5\n[[rules]]\nwhen.min_ranks = 2\nset.training.seq_len = 6")
    settings = {"training": {"batch_size": 3}, "job.dump_folder": tmp_path}
    config = make_config(settings, file=tmp_path / "job.toml", ranks=2)
    assert (config.optimizer.lr, config.training.local_batch_size, config.training.seq_len) == (0.5, 3, 6)
    with pytest.raises(InputError, match=r"Did you mean training\.steps"):
        make_config({"training.step": 3})


def test_a_job_runs_in_this_process_or_on_several_and_after_a_failure(tmp_path):
    def losses(name, ranks=None, **more):
        config = make_config({**TINY, "job.dump_folder": tmp_path / name, **more})
        return [row["loss"] for row in run_job(config, ranks)]

    with pytest.raises(InputError):
        losses("failed", model={"tokenizer_path": tmp_path / "missing"})
    alone = losses("one")
    assert len(alone) == TINY["training.steps"]
    assert losses("two", 2) == pytest.approx(alone, abs=1e-5)


def test_start_up_is_counted_from_the_call_and_not_from_the_start_of_the_process(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil.Process, "create_time", lambda self: 1.0)
    began = time.time()
    (row,) = run_job(make_config({**TINY, "job.dump_folder": tmp_path, "training.steps": 1}))
    assert 0 < row["seconds"]["startup"] < time.time() - began
