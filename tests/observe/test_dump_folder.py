import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import ROOT
from torchtitan.config.keys import replace
from torchtitan.config.loading import load_config
from torchtitan.config.public import to_toml
from torchtitan.observe import record
from torchtitan.observe.dump_folder import DumpFolder


@given(st.lists(st.integers(0, 40), max_size=4), st.integers(0, 40))
def test_the_last_row_and_a_cut_one_are_found_whatever_their_length(tmp_path_factory, lengths, cut):
    folder, rows = tmp_path_factory.mktemp("run"), [{"step": 1, "x": "x" * length} for length in lengths]
    whole = "".join(json.dumps(row) + "\n" for row in rows)
    (folder / "metrics.jsonl").write_text(whole + ('{"x": "' + "x" * 40)[:cut])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(record, "_BLOCK_BYTES", 8)
        dump = DumpFolder(str(folder))
        dump.begin("", resumed=True)
        assert dump.last_row() == (rows[-1] if rows else {})
    assert (folder / "metrics.jsonl").read_text() == whole


def test_a_row_of_many_sources_survives_a_resume(tmp_path):
    dump, row = DumpFolder(str(tmp_path)), {"step": 1} | {f"data/{'long/' * 30}{n}/tokens": n for n in range(600)}
    dump.append_row(row)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(row)[:-5])
    dump.begin("", resumed=True)
    assert dump.last_row() == row == json.loads((tmp_path / "metrics.jsonl").read_text())


def test_a_configuration_that_an_older_version_saved_is_still_the_same_job(tmp_path):
    saved = shutil.copy(ROOT / "tests" / "stored" / "v1" / "run" / "config.toml", tmp_path)
    config, earlier = load_config([f"--job.config_file={saved}"]), record.RunRecord(tmp_path)
    assert earlier.changes(to_toml(config)) == {}
    assert earlier.changes(to_toml(replace(config, {"optimizer.lr": 0.5}))) == {"optimizer.lr": config.optimizer.lr}
