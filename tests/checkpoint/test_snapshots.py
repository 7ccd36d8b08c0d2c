"""A node's folder of snapshots, its server, and the interval."""

from types import SimpleNamespace

import psutil
import pytest

from benchmarks.chaos.storm import LAYOUTS, weather
from torchtitan.checkpoint.snapshots.folder import Snapshot, node_folder
from torchtitan.checkpoint.snapshots.interval import SnapshotCost, SnapshotInterval
from torchtitan.checkpoint.snapshots.server import PeerFile, serving
from torchtitan.checkpoint.staging import can_pin_files


def test_a_launcher_serves_only_snapshots_and_only_to_its_own_job(tmp_path):
    name = Snapshot(3, "ab", 2).file(1)
    with node_folder(str(tmp_path), 0) as folder, serving(folder, "127.0.0.1") as address:
        folder.key.write_bytes(b"secret")
        (folder.path / name).write_bytes(b"0123456789")
        file, part = PeerFile(address, b"secret", name, 10), bytearray(4)
        file.read_into(5, memoryview(part))
        file.close()
        assert (file.size, part) == (10, b"5678")
        for other in ("key", f"../{folder.path.name}/{name}", Snapshot(4, "ab", 2).file(1)):
            file = PeerFile(address, b"secret", other, 10)
            file.close()
            assert file.size == 0
        with pytest.raises(ConnectionError, match="did not hand it over"):
            PeerFile(address, b"another job's", name, 10)


def test_launchers_on_one_machine_leave_each_others_folders_alone(tmp_path):
    with node_folder(str(tmp_path), 0) as first:
        with node_folder(str(tmp_path), 0) as second:
            assert set(tmp_path.iterdir()) == {first.path, second.path}
        assert list(tmp_path.iterdir()) == [first.path]
    assert not list(tmp_path.iterdir())


def test_only_files_in_memory_are_pinned(tmp_path, monkeypatch):
    root = tmp_path.resolve()
    mounts = [("", "ext4"), ("shm", "tmpfs"), ("shm/disk", "xfs"), ("covered", "tmpfs"), ("covered", "nfs")]
    listed = [SimpleNamespace(mountpoint=str(root / place), fstype=kind) for place, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: listed)
    (root / "link").symlink_to(root / "shm")
    folders = ["job", "shm/job", "shm2/job", "shm/disk/job", "covered/job", "link/job"]
    assert [folder for folder in folders if can_pin_files(root / folder)] == ["shm/job", "link/job"]


@pytest.mark.parametrize(
    ("taken", "in_background", "interval"), [(0.002, 0.1, 1), (0.002, 0.9, 2), (0.045, 0.1, 5), (0.995, 3.0, 100)]
)
def test_the_default_interval_follows_the_cost_and_ignores_one_outlier(taken, in_background, interval):
    pace = SnapshotInterval()
    for cost in (
        SnapshotCost(taken, in_background, 1.0),
        SnapshotCost(50.0, 50.0, 1.0),
        SnapshotCost(taken, in_background, 1.0),
    ):
        pace.add(cost)
    assert pace.steps == interval


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_random_kills_and_freezes_leave_the_result_as_it_was(tmp_path, layout):
    storm = weather(layout, 6, tmp_path)
    assert storm.identical and storm.kills + storm.freezes == 6
