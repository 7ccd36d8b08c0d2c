import pytest

from tests.helpers import ROOT, rows, run
from tests.manual import blocks


@pytest.mark.slow
def test_the_commands_of_the_recipe_page_work_in_their_order(tmp_path):
    (tmp_path / "train_configs").symlink_to(ROOT / "train_configs")
    (commands,) = blocks(ROOT / "docs" / "recipes.md", "sh")
    result = run(["bash", "-ec", commands], cwd=tmp_path, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    first, *_, last = rows(tmp_path / "outputs" / "recipe").values()
    assert last["tokens"] >= 200_000 and last["val_ema_loss"] < first["loss"] - 2 and "layers/3/update_norm" in last
