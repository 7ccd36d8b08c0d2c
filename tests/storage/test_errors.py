import errno
import http.server
import re
import socket
import ssl
import threading
import urllib.request

import fsspec
import pytest
from huggingface_hub import errors, snapshot_download

from torchtitan.errors import InputError
from torchtitan.storage.errors import is_transient


class Answers(http.server.BaseHTTPRequestHandler):
    """The path holds the status to answer with, or `drop`, or `short` for a body that stops early."""

    def do_GET(self):
        if "drop" in self.path:
            return
        short = "short" in self.path
        self.send_response(200 if short else int(re.search(r"\d{3}", self.path)[0]))
        self.send_header("Content-Length", "100" if short else "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def url():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answers) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("NO_PROXY", "127.0.0.1")
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def with_urllib(url, answer, folder):
    urllib.request.urlopen(f"{url}/{answer}").read()


def with_fsspec(url, answer, folder):
    pytest.importorskip("aiohttp")
    with fsspec.open(f"{url}/{answer}") as file:
        file.read()


def with_s3fs(url, answer, folder):
    options = {"endpoint_url": url, "anon": True, "config_kwargs": {"retries": {"total_max_attempts": 1}}}
    files = pytest.importorskip("s3fs").S3FileSystem(**options, skip_instance_cache=True)
    files.retries = 1
    files.cat_file(f"bucket/{answer}", start=0, end=100)


def with_the_hub(url, answer, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        patch.setattr("time.sleep", lambda seconds: None)
        snapshot_download(f"owner/{answer}", endpoint=url, cache_dir=folder, token=False)


@pytest.mark.server
@pytest.mark.parametrize(
    "client", [with_urllib, with_fsspec, with_the_hub, pytest.param(with_s3fs, marks=pytest.mark.slow)]
)
def test_each_client_s_errors_are_told_apart(url, tmp_path, client):
    expected = dict.fromkeys([429, 500, 502, 503, 504, "drop", "short"], True) | dict.fromkeys([400, 403, 404], False)
    found = {}
    for answer in expected:
        try:
            client(url, answer, tmp_path)
        except Exception as error:
            found[answer] = is_transient(error)
    assert found == expected


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ESTALE, "Stale file handle"),
        OSError(errno.EIO, "Input/output error"),
        OSError(f"Stale file handle (os error {errno.ESTALE})"),
        ConnectionResetError(),
        TimeoutError(),
        socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution"),
        caused(FileNotFoundError(), ConnectionRefusedError()),
    ],
    ids=repr,
)
def test_these_pass(error):
    assert is_transient(error)


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(errno.ENOENT, "No such file"),
        PermissionError(errno.EACCES, "Permission denied"),
        OSError("no number"),
        EOFError(),
        InputError("wrong"),
        caused(FileNotFoundError(), errors.OfflineModeIsEnabled()),
        caused(ConnectionError(), ssl.SSLCertVerificationError()),
    ],
    ids=repr,
)
def test_these_would_come_again(error):
    assert not is_transient(error)


def test_a_fault_that_was_dealt_with_does_not_count():
    with pytest.raises(ValueError) as raised:
        try:
            raise TimeoutError
        except TimeoutError:
            raise ValueError from None
    assert not is_transient(raised.value)
