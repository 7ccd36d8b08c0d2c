"""No command replaces what it did not write for the same run or model, without --overwrite."""

import json
import shutil

import pytest

from tests.checkpoint.foreign_models import command, refusal
from tests.observe.records import SAVES, contents, launch

MODEL = {"model__dim": 48, "model__head_dim": None, "model__vocab_size": None}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, lr in (("a", 0.01), ("b", 0.02)):
        launch(folder / name, **SAVES, **MODEL, lr=lr)
    return folder


def assert_needs_overwrite(capsys, folder, lost, *words):
    before, error = contents(folder), refusal(capsys, *words)
    assert lost in error and "--overwrite" in error and contents(folder) == before
    assert command(*words, "--overwrite") == 0 and contents(folder) != before


def test_an_export_replaces_only_that_of_its_own_run_or_weights(runs, tmp_path, capsys):
    export, target = ("checkpoint", "export"), tmp_path / "export"
    for source in (runs / "a/checkpoint/step-2", runs / "a/checkpoint/step-4"):
        assert command(*export, source, target) == 0
    assert_needs_overwrite(capsys, tmp_path, "another model", *export, runs / "b/checkpoint/step-4", target)

    for name in "ab":  # an import belongs to no run
        assert command("checkpoint", "import", runs / name / "checkpoint/step-4", tmp_path / name) == 0
    assert command(*export, tmp_path / "b", target, "--dtype=bfloat16") == command(*export, tmp_path / "b", target) == 0
    assert_needs_overwrite(capsys, tmp_path, "another model", *export, tmp_path / "a", target)

    (target / "generation_config.json").write_text('{"temperature": 0.5}')
    assert_needs_overwrite(capsys, tmp_path, "generation_config.json", *export, tmp_path / "a", target)
    (target / "README.md").write_text("mine")
    assert "README.md" in refusal(capsys, *export, tmp_path / "a", target, "--overwrite")


@pytest.mark.parametrize("action", [["import"], ["average", "--output"]], ids=["import", "average"])
def test_a_checkpoint_is_replaced_only_on_request_and_never_with_a_users_file(runs, tmp_path, capsys, action):
    def words(run):
        return "checkpoint", action[0], runs / run / "checkpoint/step-4", *action[1:], tmp_path / "step-0"

    assert command(*words("a")) == 0
    assert_needs_overwrite(capsys, tmp_path, "a checkpoint of step 0", *words("b"))
    assert command("checkpoint", "verify", tmp_path / "step-0") == 0 and len([*tmp_path.iterdir()]) == 1
    (tmp_path / "step-0" / "notes.txt").write_text("mine")
    assert "is not empty" in refusal(capsys, *words("a"), "--overwrite")


def test_a_report_replaces_only_one_of_the_same_run(runs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torchtitan.observe.report.page.chart", lambda *_: None)  # drawing takes most of the time
    page = tmp_path / "page.html"
    page.write_text("<p>mine</p>")
    assert_needs_overwrite(capsys, tmp_path, "no report", "report", runs / "a", "--output", page)
    assert_needs_overwrite(capsys, tmp_path, "other runs", "report", runs / "b", "--output", page)
    assert command("report", runs / "a", runs / "b", "--output", page) == 0

    dump = shutil.copytree(runs / "a", tmp_path / "dump")
    assert command("report", dump) == 0
    first = (dump / "report.html").read_text()
    launch(dump, steps=1, checkpoint__enable=False)
    assert command("report", dump) == 0 and (dump / "report.1.html").read_text() == first
    assert command("report", dump / "metrics.1.jsonl") == 0
    assert "run's own file" in refusal(capsys, "report", dump, "--output", dump / "log.txt", "--overwrite")


def test_samples_replace_only_those_of_the_same_checkpoint(runs, tmp_path, capsys):
    def words(run):
        options = "--prompt=a", "--max-new-tokens=2", "--job.device=cpu", "--debug.reference_kernels"
        return "generate", "--checkpoint", runs / run / "checkpoint/step-4", *options, "--output", tmp_path / "out.json"

    assert command(*words("a")) == command(*words("a")) == 0
    assert_needs_overwrite(capsys, tmp_path, "out.json", *words("b"))
    assert json.loads((tmp_path / "out.json").read_text())["checkpoint"] == str(runs / "b/checkpoint/step-4")


def test_an_export_has_the_packaged_tokenizer_for_many_more_rows_only_if_it_is_named(tmp_path):
    launch(tmp_path, **SAVES, **MODEL | {"model__vocab_size": 8192}, steps=1)
    words = "checkpoint", "export", (step := tmp_path / "checkpoint/step-1"), tmp_path / "export"
    assert command(*words) == 0 and not (tmp_path / "export/tokenizer.json").exists()
    assert command(*words, "--model.tokenizer_path", step) == 0 and (tmp_path / "export/tokenizer.json").exists()
