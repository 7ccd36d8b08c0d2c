"""A folder that is written appears whole or not at all, and what it replaces is never lost."""

import errno
from pathlib import Path

import pytest

from torchtitan.errors import RunError
from torchtitan.storage.folders import open_folder, writing_whole


def write(folder, name, fault=None, **options):
    with writing_whole(folder, **options) as draft, draft.writing(name) as file:
        file.write(name.encode())
        if fault:
            raise fault


@pytest.fixture(params=["disk", "object store"])
def parent(request, tmp_path):
    return open_folder(str(tmp_path / "new") if request.param == "disk" else f"memory://{tmp_path.name}")


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_write_that_fails_changes_nothing(parent, tmp_path, concurrent):
    folder = parent / "weights"
    with pytest.raises(KeyboardInterrupt):
        write(folder, "lost", KeyboardInterrupt(), concurrent=concurrent)
    assert not parent.names() and not any(tmp_path.iterdir())

    for name in ("first", "second"):
        write(folder, name, concurrent=concurrent)
        with pytest.raises(OSError, match="full"):
            write(folder, "lost", OSError("full"), concurrent=concurrent)
        assert (set(parent.names()), set(folder.names()), folder.read(name)) == ({"weights"}, {name}, name.encode())


def test_a_move_that_fails_puts_the_old_folder_back_and_names_the_new_one(tmp_path, monkeypatch):
    folder, rename = open_folder(str(tmp_path / "weights")), Path.rename
    write(folder, "old")

    def failing(path, target):
        if path.name.startswith("weights.new-"):
            raise OSError(errno.EIO, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing)
    with pytest.raises(RunError) as caught:
        write(folder, "new")
    (new,) = set(tmp_path.iterdir()) - {folder.path}
    assert folder.names() == {"old"} and (new / "new").exists() and str(new) in str(caught.value)


def test_concurrent_writers_never_mix_their_files(tmp_path):
    folder = open_folder(str(tmp_path / "weights"))
    with writing_whole(folder, concurrent=True) as draft:
        draft.put("slow", b"")
        write(folder, "quick", concurrent=True)
        assert folder.names() == {"quick"}
    assert folder.names() == {"slow"} and [*tmp_path.iterdir()] == [folder.path]
