"""What a load reads and generates, and damage that shows only while it runs."""

import contextlib
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoint.disturbances import flip
from tests.checkpoint.foreign_models import command
from tests.helpers import ROOT, case_id, curve, ranks_of, tiny
from tests.jobs import SAVING, assert_identical, attempt, finish, saved, tensors_at
from torchtitan.checkpoint.format import dcp as our_dcp
from torchtitan.config.loading import load_config
from torchtitan.launch.ranks import run_ranks
from torchtitan.models import init
from torchtitan.storage.folders import LocalFolder
from torchtitan.training.resume import resume_job
from torchtitan.training.saving import optimizer_shards, weight_shards
from torchtitan.training.start import find_start

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@contextlib.contextmanager
def counted_bytes():
    read, ranges, reading = Counter(), LocalFolder.ranges, LocalFolder.reading

    @contextlib.contextmanager
    def counted_ranges(folder, name):
        with ranges(folder, name) as read_into:
            yield lambda at, buffer: (read.update({name: len(buffer)}), read_into(at, buffer))

    @contextlib.contextmanager
    def counted_reading(folder, name):
        with reading(folder, name) as file:
            yield file
            read[name] += file.tell()

    with mock.patch.multiple(LocalFolder, ranges=counted_ranges, reading=counted_reading):
        yield read


def watched_resume(world, config):
    with (
        counted_bytes() as read,
        mock.patch.object(init, "_sample", side_effect=AssertionError("a resume generates no weights")),
        mock.patch.object(our_dcp, "_MetadataUnpickler", wraps=our_dcp._MetadataUnpickler) as unpickler,
        mock.patch.object(world.control, "all_gather", side_effect=AssertionError("its cost is the ranks squared")),
        mock.patch("torchtitan.training.job.open_feed", return_value=mock.MagicMock(corpora=[None])),
        mock.patch("torchtitan.training.changes._changes", return_value={}),
    ):
        job, _ = resume_job(config, find_start(config, world), world)
    parts = weight_shards(job, job.model.weights) | optimizer_shards(job, job.model.weights)
    return {name: (part.box, part.values.numpy()) for name, part in parts.items()}, read, unpickler.call_count


def assert_holds(shards, tensors):
    assert set().union(*shards) == tensors.keys()
    for name, (box, values) in (item for own in shards for item in own.items()):
        assert np.array_equal(values, tensors[name][tuple(slice(axis.start, axis.stop) for axis in box)]), name


SLOW_LAYOUTS = [{"shard": 3}, {"shard": 2, "tp": 2}, {"pp": 2, "shard": 2}, {"replicate": 2, "shard": 2}]
SLOW_LAYOUTS += [{"replicate": 2, "tp": 2, "split_mlp": "0", "training__enable_cpu_offload": True}]


@pytest.mark.parametrize(
    "layout",
    [{"replicate": 2}, *(pytest.param(layout, marks=pytest.mark.slow) for layout in SLOW_LAYOUTS)],
    ids=case_id,
)
def test_a_resume_reads_each_byte_once_and_generates_nothing(tmp_path, layout):
    finish(tmp_path, steps=2, **layout)
    config = tiny(**SAVING, dump=tmp_path, **layout)
    shards, reads, unpickled = zip(*run_ranks(ranks_of(layout), "cpu", watched_resume, config), strict=True)
    assert_holds(shards, tensors_at(tmp_path, 2))
    assert not any(unpickled)

    for name, size in LocalFolder(str(tmp_path / "checkpoint" / "step-2")).list().items():
        counts = [own[name] for own in reads if name in own]
        # Each rank that opens a file reads its table of checksums: 8 bytes for each record of at least 1,000.
        assert size <= sum(counts) <= size + (len(counts) - 1) * size // 125, name
        assert len(counts) == 1 or (name.endswith(".distcp") and "replicate" in layout), name
    assert all(any(name.endswith(".distcp") for name in own) for own in reads)  # replicas divide the reading


def test_version_1_loads_exactly_and_only_rank_0_unpickles_its_metadata(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "v1", tmp_path / "copy"))
    config = load_config(["--job.config_file", "run/config.toml"])
    shards, _, unpickled = zip(*run_ranks(2, "cpu", watched_resume, config), strict=True)
    entries = dcp.FileSystemReader("run/checkpoint/step-2").read_metadata().state_dict_metadata
    expected = {name: torch.empty(entry.size) for name, entry in entries.items()}
    dcp.load(expected, checkpoint_id="run/checkpoint/step-2")
    assert_holds(shards, expected)
    assert unpickled == (1, 0)

    flip(tmp_path / "copy" / "run" / "checkpoint" / "step-2" / "__0_0.distcp")
    assert command("checkpoint", "export", "run/checkpoint/step-2", "exported") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [{"compile__enable": True, "compile__backend": "aot_eager"}, {"pp": 2, "tied": True}], ids=case_id
)
def test_nothing_of_the_memory_before_a_load_stays(tmp_path, case):
    """With `debug.deterministic`, new memory holds NaN, and a compiled job runs a blank batch on it before it loads."""
    job = {**case, "debug__deterministic": True, "steps": 4}
    finish(tmp_path, **job)
    expected = tensors_at(tmp_path, 4)
    finish(tmp_path, **job, checkpoint__load_step=2)
    assert_identical(tensors_at(tmp_path, 4), expected)


@pytest.mark.slow
def test_weights_that_the_checkpoint_lacks_are_those_of_the_seed(cut_short, tmp_path):
    job = {"layers": 3, "lr": 0, "tp": 2}
    finish(cut_short, **job, checkpoint__accept_changes="model", checkpoint__reinitialize="layers.2")
    finish(tmp_path / "new", **job, steps=2)
    found, expected = tensors_at(cut_short, 6), tensors_at(tmp_path / "new", 2)
    fresh = [name for name in expected if name.startswith("layers.2.")]
    assert len(fresh) == 9 and all(torch.equal(found[name], expected[name]) for name in fresh)


@contextlib.contextmanager
def a_request_for_each_record(world):
    """So that all before the damage has reached the tensors when it shows."""
    with mock.patch("torchtitan.checkpoint.format.reader.READ_BYTES", 1000):
        yield


@pytest.mark.parametrize("seed", [7, pytest.param(8, marks=pytest.mark.slow)])
def test_a_load_that_fails_half_way_leaves_nothing_behind(calm, tmp_path, seed):
    """It falls back to a seed checkpoint, which has no moments to overwrite those that were read."""
    finish(tmp_path, checkpoint__create_seed_checkpoint=True)
    finish(tmp_path / "other", seed=seed, steps=2)
    flip(shutil.move(tmp_path / "other/checkpoint/step-2", tmp_path / "checkpoint/step-2") / "__0_0.distcp", 0.9)
    log = finish(tmp_path, a_request_for_each_record, seed=None)
    assert f"{tmp_path}/checkpoint/step-2/__0_0.distcp does not match" in log and "step-0" in log
    assert saved(tmp_path) == ["step-0", "step-2", "step-2.damaged", "step-4", "step-6"]
    assert curve(tmp_path) == curve(calm)
    assert_identical(tensors_at(tmp_path, 6), tensors_at(calm, 6))


@pytest.mark.slow
def test_damaged_tensors_in_all_checkpoints_or_in_a_named_one_stop_the_job(done, tmp_path):
    for step in (2, 4, 6):
        flip(done / "checkpoint" / f"step-{step}" / "__0_0.distcp", 0.1)
    origin = {"checkpoint__initial_load_path": done / "checkpoint" / "step-4"}
    for ran, phrase in [
        (attempt(done, replicate=2), "no good checkpoint"),
        (attempt(done, checkpoint__load_step=4), "Choose another checkpoint.load_step"),
        (attempt(tmp_path / "new", **origin, shard=2), "The checkpoint is damaged"),
    ]:
        assert ran.status == 1 and phrase in ran.error and "step-4/__0_0.distcp" in ran.error
    assert saved(done) == ["step-2", "step-4", "step-6"]


def test_no_command_uses_damaged_weights(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "stored" / "v2", tmp_path / "copy"))
    source = "run/checkpoint/step-2"
    flip(tmp_path / "copy" / source / "__1_0.distcp", 0.05)
    for words in (
        ["eval", "--checkpoint", source, "--data", "tokens", "--seq-len", "16"],
        ["generate", "--checkpoint", source, "--prompt", "a"],
        ["checkpoint", "export", source, "made"],
        ["checkpoint", "import", source, "made"],
    ):
        assert command(*words) == 1
        assert f"The checkpoint is damaged: {source}/__1_0.distcp does not match" in capsys.readouterr().err
        assert not list((tmp_path / "copy").glob("*made*"))
