"""The files of tensors on their own: any sharding is written, and any box is read."""

import contextlib
import functools
import io
import itertools
import multiprocessing
import os
import tempfile
import threading
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import scale_state
from tests.jobs import assert_identical
from torchtitan import progress
from torchtitan.checkpoint import saver
from torchtitan.checkpoint.format import reader, writer
from torchtitan.checkpoint.format.dcp import DcpSource
from torchtitan.checkpoint.format.frames import frame_of
from torchtitan.checkpoint.format.index import index_from_json, joined
from torchtitan.checkpoint.format.manifest import SHARDS, Damaged
from torchtitan.checkpoint.state import State
from torchtitan.checkpoint.store import CheckpointStore
from torchtitan.checkpoint.survey import survey
from torchtitan.checkpoint.tensors import TensorShard, read_whole
from torchtitan.checkpoint.writer_process import WriterProcess
from torchtitan.errors import InputError
from torchtitan.runtime.channel import Channel
from torchtitan.runtime.shards import chunk_range
from torchtitan.storage import folders
from torchtitan.storage.folders import LocalFolder

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
BLOCK = 256
SAVE = saver.SaveRequest(1, "weights", State({}))


@pytest.fixture(scope="module", autouse=True)
def small_blocks():
    with mock.patch.object(writer, "BLOCK_BYTES", BLOCK), mock.patch.object(reader, "READ_BYTES", 3 * BLOCK):
        yield


def slices(box):
    return tuple(slice(axis.start, axis.stop) for axis in box)


def write(parent, tensors, degrees):
    """As ranks would that shard the first dimensions by `degrees`. Their shards are views, and some are empty."""
    folder, files = LocalFolder(str(Path(parent, "step-1"))), []
    folder.begin()
    for rank, place in enumerate(itertools.product(*map(range, degrees))):
        parts = {}
        for name, tensor in tensors.items():
            splits = [*zip(degrees, place, strict=True), (1, 0)]
            box = tuple(chunk_range(range(size), *split) for size, split in zip(tensor.shape, splits, strict=False))
            if not any(place[tensor.ndim :]):
                parts[name] = TensorShard(tensor.shape, box, tensor[slices(box)])
        files.append(writer.write_shards(folder.draft, rank, parts))
    saver._complete(folder.draft, SAVE, joined(files))
    folder.publish()
    return folder


def opened(folder):
    return reader.ShardSource(folder, index_from_json(folder.read(SHARDS)))


@contextlib.contextmanager
def recorded_reads():
    reads, ranges = [], LocalFolder.ranges

    @contextlib.contextmanager
    def recording(folder, name):
        with ranges(folder, name) as read_into:
            yield lambda at, buffer: (reads.append((name, range(at, at + len(buffer)))), read_into(at, buffer))

    with mock.patch.object(LocalFolder, "ranges", recording):
        yield reads


shapes = st.lists(st.integers(1, 40), max_size=2) | st.lists(st.integers(1, 9), min_size=3, max_size=3)
dtypes = st.sampled_from([torch.float32, torch.bfloat16, torch.float64])


@settings(max_examples=30)
@given(st.data(), st.lists(st.tuples(shapes, dtypes), min_size=1, max_size=4), st.tuples(*[st.integers(1, 3)] * 2))
def test_any_box_of_any_sharding_reads_back_and_no_byte_is_read_twice(data, kinds, degrees):
    tensors = {f"t{number}": torch.randn(shape).to(dtype) for number, (shape, dtype) in enumerate(kinds * 2)}
    boxes = {
        name: tuple(range(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in tensor.shape)
        for name, tensor in tensors.items()
    }
    with tempfile.TemporaryDirectory() as parent, recorded_reads() as reads:
        folder = write(parent, tensors, degrees)
        plain = {name: torch.full_like(tensor, torch.nan) for name, tensor in tensors.items()}
        dcp.load(plain, checkpoint_id=folder.path)
        assert_identical(plain, tensors)

        for source in (opened(folder), DcpSource(folder)):
            found = {name: torch.full([*map(len, box)], torch.nan, dtype=torch.float64) for name, box in boxes.items()}
            source.read({name: TensorShard(tensors[name].shape, boxes[name], found[name]) for name in tensors})
            assert_identical(found, {name: tensors[name][slices(box)].double() for name, box in boxes.items()})
    positions = [(name, position) for name, span in reads for position in span]
    assert len(positions) == len(set(positions))


def test_some_rows_of_each_expert_are_read_without_the_rest(tmp_path):
    tensors, box = {"experts": torch.randn(2, 32, 2**8)}, (range(2), range(8, 12), range(2**8))
    folder, found = write(str(tmp_path), tensors, (1, 1, 1)), torch.empty(2, 4, 2**8)
    with recorded_reads() as reads:
        opened(folder).read({"experts": TensorShard(tensors["experts"].shape, box, found)})
    assert torch.equal(found, tensors["experts"][:, 8:12])
    assert sum(len(span) for _, span in reads) < 2.1 * found.nbytes


@pytest.mark.parametrize(
    "values",
    [
        *(torch.tensor(3.0), torch.arange(6.0)[2::5], torch.arange(6e3).view(60, 100).T[3:].bfloat16()),
        *(torch.arange(24).view(2, 3, 4), torch.tensor([True, False]), torch.randn(3, 3, dtype=torch.complex64)),
    ],
    ids=["number", "strided", "matrix", "counts", "flags", "complex"],
)
def test_a_framed_tensor_is_a_sound_archive_that_torch_loads_however_torch_saves(values):
    with mock.patch("torch.save", functools.partial(torch.save, _use_new_zipfile_serialization=False)):
        frame = frame_of.__wrapped__(values.dtype, values.shape)
    record = b"".join(frame.around(values.contiguous()))
    archive = zipfile.ZipFile(io.BytesIO(record))
    assert len(record) == frame.length and archive.testzip() is None
    assert record.count(archive.getinfo("archive/data/0").CRC.to_bytes(4, "little")) == 2
    assert_identical(torch.load(io.BytesIO(record), weights_only=True), values)


def test_a_shard_of_over_4_gib_is_a_sound_archive(tmp_path):
    """The file has a hole in place of its values, and is mapped and not read."""
    frame = frame_of(torch.float32, torch.Size([2**15 + 1, 2**15]))
    tail = bytes(4).join(frame.tail)
    with (tmp_path / "shard").open("wb") as file:
        file.write(frame.head)
        file.seek(frame.length - len(tail) - 4)
        file.write(torch.tensor([7.0]).numpy().tobytes() + tail)
    values = torch.load(tmp_path / "shard", weights_only=True, mmap=True)
    assert values.shape == (2**15 + 1, 2**15) and values[-1, -1] == 7


def test_a_few_rows_of_a_large_shard_cost_a_few_blocks(tmp_path):
    tensor = torch.randn(1000, 50)
    source, rows = opened(write(tmp_path, {"t": tensor}, (1, 1))), torch.empty(10, 50)
    with recorded_reads() as reads:
        source.read({"t": TensorShard(tensor.shape, (range(500, 510), range(50)), rows)})
    _table, *blocks = (span for _, span in reads)
    assert torch.equal(rows, tensor[500:510]) and sum(map(len, blocks)) < rows.nbytes + 2 * BLOCK


def test_a_flip_anywhere_is_named_and_reaches_no_tensor(tmp_path):
    tensors = {"matrix": torch.rand(30, 20) + 1, "number": torch.tensor(3.0)}
    folder = write(tmp_path, tensors, (1, 1))
    path = folder.path / "__0_0.distcp"
    content = path.read_bytes()
    for position in [*range(0, len(content), 61), len(content) - 1]:
        path.write_bytes(content[:position] + bytes([content[position] ^ 4]) + content[position + 1 :])
        found = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
        with pytest.raises(Damaged, match=f"{path} does not match its checksum"):
            opened(folder).read({name: TensorShard.of(tensor) for name, tensor in found.items()})
        assert all(((found[name] == 0) | (found[name] == tensors[name])).all() for name in tensors)


def test_a_file_of_another_save_is_damage(tmp_path):
    ours, other = (write(tmp_path / name, {"t": torch.randn(8, 8)}, (2, 1)) for name in "ab")
    (other.path / "__1_0.distcp").replace(ours.path / "__1_0.distcp")
    with pytest.raises(Damaged, match="__1_0"):
        read_whole(opened(ours), "t")


def test_a_tensor_with_a_hole_is_refused(tmp_path):
    folder = LocalFolder(str(tmp_path))
    written = writer.write_shards(folder, 0, {"t": TensorShard(torch.Size([4]), (range(2),), torch.ones(2))})
    with pytest.raises(InputError, match="holds only some of t"):
        read_whole(reader.ShardSource(folder, written.index), "t")


def test_the_index_grows_with_tensors_plus_ranks(tmp_path):
    def size(tensors, ranks):
        folder = write(tmp_path / f"{tensors}-{ranks}", {f"t{n}": torch.ones(8) for n in range(tensors)}, (ranks,))
        return folder.list()[SHARDS]

    assert size(30, 8) - size(30, 2) == size(3, 8) - size(3, 2)


def test_a_save_looks_into_no_earlier_checkpoint(tmp_path):
    """Each has a file for every rank, and a long job keeps hundreds."""
    store, looked_into = CheckpointStore(LocalFolder(str(tmp_path))), set()
    write(tmp_path, {"t": torch.ones(2)}, (1,))

    def spy(original):
        return lambda folder: (looked_into.add(folder.name), original(folder))[1]

    with mock.patch.multiple(LocalFolder, list=spy(LocalFolder.list), names=spy(LocalFolder.names)):
        saver.Committer(store, 0, Channel(0, 1, None))(
            saver.SaveRequest(2, "weights", State({})),
            lambda *at: writer.write_shards(*at, {"t": TensorShard.of(torch.ones(2))}),
        )
    assert store.steps() == [1, 2] and "step-1" not in looked_into


def test_long_work_shows_progress_all_along(tmp_path, monkeypatch):
    tensor, clock = torch.randn(200, 100), mock.Mock(return_value=0.0)
    monkeypatch.setattr(progress, "time", mock.Mock(monotonic=clock))
    monkeypatch.setattr(folders, "PIECE_BYTES", 1000)
    monkeypatch.setattr(folders, "_SYNC_BYTES", 10_000)
    monkeypatch.setattr("torchtitan.checkpoint.format.dcp.PIECE_BYTES", 1000)
    monkeypatch.setattr("torchtitan.checkpoint.format.manifest._CHUNK_BYTES", 1000)

    def advances(work, *arguments):
        clock.reset_mock()
        work(*arguments)
        return clock.call_count

    with mock.patch.object(os, "fsync") as fsync, LocalFolder(str(tmp_path)).writing("export") as file:
        assert advances(file.write, tensor.flatten().view(torch.uint8).numpy().data) == 80
        assert fsync.call_count == 8
    assert advances(write, tmp_path, {"t": tensor}, (4, 1)) >= 80
    folder = LocalFolder(str(tmp_path / "step-1"))
    assert advances(read_whole, opened(folder), "t") >= 80
    assert advances(read_whole, DcpSource(folder), "t") >= 80
    assert advances(survey, str(folder), True) >= 80
    assert advances(folder.remove) >= 4


@pytest.mark.slow
def test_the_writer_process_s_progress_is_relayed_only_while_it_advances(tmp_path):
    parts, failures = {"t": TensorShard.of(torch.zeros(2**22))}, []
    os.mkfifo(tmp_path / "__0_0.distcp")  # a disk that takes only what this test reads
    process = WriterProcess(parts)

    def write_file():
        with pytest.raises(OSError) as raised:
            process.write(LocalFolder(str(tmp_path)), 0)
        failures.append(raised.value)

    thread = threading.Thread(target=write_file)
    thread.start()
    with (tmp_path / "__0_0.distcp").open("rb") as disk:
        for _ in range(2):
            time.sleep(2)
            stuck_since = progress.last_advance()
            time.sleep(1)
            assert progress.last_advance() == stuck_since
            disk.read(2**22)
            deadline = time.monotonic() + 30
            while progress.last_advance() == stuck_since:
                assert time.monotonic() < deadline
                time.sleep(0.01)
    thread.join()
    process.close()
    assert "Broken pipe" in str(failures[0])


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 8])
def test_405b_on_512_ranks_saves_in_little_memory_and_resumes_from_one_file(stages):
    # In a new process: a fork would inherit the allocator's settings from any job that an earlier test has trained.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        saving, resuming = process.submit(scale_state.figures_for, 512, stages, ["save", "resume"]).result().values()
    assert max(saving["memory"].value, resuming["memory"].value) < 100e6
    assert (resuming["files"].value, resuming["read_share"].value) == (1, 1)
