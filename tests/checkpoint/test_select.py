"""A launcher expects the very checkpoint that its ranks then load."""

import os
import shutil

import pytest

from tests.helpers import flags, tiny
from tests.jobs import SAVING, finish
from torchtitan.launch.elastic import ElasticLayouts
from torchtitan.recipe.from_checkpoint import saved_batch
from torchtitan.runtime.world import single_process_world
from torchtitan.training.start import find_start


@pytest.fixture(scope="module")
def changed(calm, tmp_path_factory):
    """Steps 2 to 6 had batches of 12. Step 7 had one of 24, and step 8, which holds weights alone, one of 36."""
    dump = shutil.copytree(calm, tmp_path_factory.mktemp("changed") / "run")
    finish(dump, steps=7, batch=24)
    finish(dump, steps=8, batch=36, checkpoint__last_save_model_only=True)
    return dump


@pytest.mark.parametrize(
    ("case", "lost", "step", "batch"),
    [
        ({"steps": 8}, None, 8, 36),
        ({"steps": 9}, None, 7, 24),
        ({"steps": 9, "checkpoint__load_step": 4}, None, 4, 12),
        ({"steps": 9}, "step-7/__0_0.distcp", 6, 12),
    ],
    ids=["finished", "weights alone", "rewind", "damage"],
)
def test_the_batch_is_that_of_the_checkpoint_which_is_loaded(changed, tmp_path, case, lost, step, batch):
    dump = shutil.copytree(changed, tmp_path / "run")
    if lost:
        os.remove(dump / "checkpoint" / lost)
    config = tiny(**SAVING, **case, dump=dump, batch=None)
    assert (find_start(config, single_process_world()).step, saved_batch(config)) == (step, batch)


def test_an_elastic_job_keeps_its_batch_if_its_checkpoints_are_at_a_url(calm, tmp_path):
    import fsspec

    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(calm / "checkpoint"), url, recursive=True)
    job = {**SAVING, "dump": tmp_path, "batch": None, "local": 6, "steps": 7}
    whole = {"checkpoint__initial_load_path": f"{url}/step-4", "checkpoint__initial_load_model_only": False}
    for case, batch in (({}, 24), ({"checkpoint__folder": url}, 12), (whole, 12)):
        assert (
            ElasticLayouts(flags(**job, **case), ranks_per_node=1, max_nodes=4).largest.recipe.batch.global_size
            == batch
        )
