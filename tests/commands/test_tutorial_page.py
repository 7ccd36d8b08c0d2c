import re
import sys

import pytest

from tests.helpers import ROOT, rows, run
from tests.manual import blocks


@pytest.mark.slow
def test_the_tutorial_ends_in_a_model_that_answers(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = ROOT / "docs" / "tutorial.md"
    result = run(["bash", "-ec", "\n".join(blocks(page, "sh"))], cwd=tmp_path, timeout=1500)
    assert result.returncode == 0, result.stdout + result.stderr
    last = rows(tmp_path / "outputs" / "tutorial" / "base")[200]
    assert float(re.search(r"^bits/byte +(\S+)", result.stdout, re.M)[1]) == pytest.approx(
        last["val_bits_per_byte"], abs=1e-3
    )
    assert float(re.search(r"^word_order +acc +(\S+)", result.stdout, re.M)[1]) > 0.6
    assert re.search(r"^Tuesday\.$", result.stdout, re.M)
    assert run([sys.executable, "-c", *blocks(page, "python")], cwd=tmp_path, timeout=600).stdout.strip() == "February."
