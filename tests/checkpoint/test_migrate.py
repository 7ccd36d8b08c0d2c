"""What earlier releases left open in a checkpoint is resolved as it is opened."""

import pytest

from tests.helpers import ROOT
from torchtitan.checkpoint.migrate import migrate_state
from torchtitan.checkpoint.open import open_native
from torchtitan.checkpoint.state import Progress, State
from torchtitan.runtime.world import single_process_world
from torchtitan.storage.folders import open_folder

PRECISION = "training.mixed_precision_param"
LEFT_OPEN = {PRECISION: "auto", "job.device": "auto", "parallelism.data_parallel_shard_degree": -1, "debug.seed": -1}


@pytest.mark.parametrize(("has_bfloat16", "precision"), [(True, "bfloat16"), (False, "float32")])
def test_an_open_precision_becomes_what_it_meant_and_an_open_layout_is_unknown(has_bfloat16, precision):
    old = State({}, settings=dict(LEFT_OPEN), progress=Progress(step=1, scheduled=1, tokens=5))
    assert migrate_state(old, lambda: has_bfloat16).settings == {PRECISION: precision, "debug.seed": -1}
    assert old.settings == LEFT_OPEN


def test_initial_weights_leave_the_precision_to_the_job_that_trains_them():
    assert migrate_state(State({}, settings=LEFT_OPEN), lambda: True).settings == LEFT_OPEN


@pytest.mark.parametrize(
    ("name", "check"), [("v1", "never"), ("v2", "if a tokenizer is named"), ("v4-tokens", "always")]
)
def test_a_checkpoint_says_whether_its_run_has_checked_its_token_files(name, check):
    folder = open_folder(f"{ROOT}/tests/stored/{name}/run/checkpoint/step-2")
    assert open_native(folder, single_process_world()).token_check == check
