import pytest

from tests.helpers import ROOT, rows, run
from tests.manual import blocks


@pytest.mark.slow
def test_the_commands_of_the_page_on_existing_models_work_in_their_order(tmp_path):
    commands = "\n".join(blocks(ROOT / "docs" / "existing-models.md", "sh"))
    result = run(["bash", "-ec", commands], cwd=tmp_path, timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    outputs = tmp_path / "outputs"
    base, cooled, sparse = (rows(outputs / name) for name in ("base", "cooled", "sparse"))
    assert cooled[30]["lr"] < cooled[36]["lr"] <= base[20]["lr"] and max(cooled) == 36
    assert "warms up again" in result.stdout + result.stderr
    assert "branched from" in (outputs / "cooled" / "report.html").read_text()
    assert sparse[21]["loss"] == pytest.approx(cooled[21]["loss"], abs=0.01)
    assert "distillation_loss" in rows(outputs / "student")[10]
    assert (outputs / "adapter" / "adapter_config.json").is_file()
