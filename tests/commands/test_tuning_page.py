import json

import pytest

from tests.helpers import ROOT, rows, run
from tests.manual import blocks

PAGE = ROOT / "docs" / "tuning.md"
SHORTER = {
    "train_configs/sweep.toml": "train_configs/sweep.toml --training.total_tokens 15000 --validation.steps 8",
    "train --job.config_file outputs/large.toml": "train --job.config_file outputs/large.toml --validation.steps 8",
}


def test_the_page_quotes_the_shipped_sweep():
    assert (ROOT / "train_configs" / "sweep.toml").read_text().endswith(blocks(PAGE, "toml")[0])


@pytest.mark.slow
def test_the_page_leads_from_a_small_sweep_to_a_large_job(tmp_path):
    (tmp_path / "train_configs").symlink_to(ROOT / "train_configs")
    (outputs := tmp_path / "outputs").mkdir()
    (outputs / "large.toml").write_text(blocks(PAGE, "toml")[1].replace("240_000", "30_000"))
    commands = "\n".join(blocks(PAGE, "sh"))
    for whole, short in SHORTER.items():
        assert whole in commands
        commands = commands.replace(whole, short)
    result = run(["bash", "-ec", commands], cwd=tmp_path, timeout=3000)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all((outputs / name).is_file() for name in ("sweep/report.html", "large/transfer.svg"))
    small = [json.loads(file.read_text())["loss"] for file in outputs.glob("sweep/trials/*/result.json")]
    *_, last = rows(outputs / "large").values()
    assert len(small) == 16 and last["val_loss"] < min(filter(None, small))
