import errno
import os
from unittest import mock

import pytest

from torchtitan.errors import InputError, RunError
from torchtitan.storage.errors import reported_as
from torchtitan.storage.files import write_atomically


@pytest.mark.parametrize("concurrent", [False, True])
def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path, concurrent):
    write_atomically(tmp_path / "file", b"old")
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "full")), pytest.raises(OSError):
        write_atomically(tmp_path / "file", b"new", concurrent=concurrent, durable=True)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_concurrent_writers_do_not_share_a_draft(tmp_path):
    def interrupt(_):
        write_atomically(tmp_path / "file", b"second", concurrent=True)

    with mock.patch.object(os, "fsync", interrupt):
        write_atomically(tmp_path / "file", b"the first", concurrent=True, durable=True)
    assert (tmp_path / "file").read_bytes() == b"the first"


def test_a_private_file_is_closed_to_other_users(tmp_path):
    write_atomically(tmp_path / "key", b"secret", mode=0o600)
    assert (tmp_path / "key").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(("number", "status"), [(errno.EACCES, 2), (errno.ESTALE, 1)])
def test_only_a_permanent_fault_is_reported_as_wrong_input(number, status):
    with pytest.raises(RunError) as raised, reported_as(InputError, "Cannot write it", "Choose another folder."):
        raise OSError(number, "Why")
    assert (str(raised.value), raised.value.status) == ("Cannot write it: Why. Choose another folder.", status)


def test_a_write_through_a_link_is_atomic_too_and_keeps_the_link(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "file")
    write_atomically(link, b"old")
    with mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "full")), pytest.raises(OSError):
        write_atomically(link, b"new", durable=True)
    assert link.is_symlink() and (tmp_path / "file").read_bytes() == b"old"
