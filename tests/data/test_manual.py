"""The commands of docs/data.md work in the order given."""

import re

import pytest

from tests.helpers import ROOT, run
from tests.manual import blocks


@pytest.mark.slow
def test_the_commands_of_the_data_page(tmp_path):
    for name in ("docs", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    script = "".join(blocks(ROOT / "docs/data.md", "sh"))
    done = run(["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, HF_HUB_OFFLINE="1")
    output = done.stdout + done.stderr
    assert done.returncode == 0, output
    assert "another tokenizer" not in output
    assert len(re.findall(r"step: +1 +loss:", output)) == 3
    whole, parts = re.findall(r"outputs/(?:tokens|parts): ([\d,]+) tokens", output)
    assert whole == parts
