"""A corpus of log-normal shards with a topic each, and a loopback server that limits its rate and drops connections."""

import contextlib
import gzip
import http.server
import json
import re
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from torchtitan.data.documents.sample import read_sample, sample_files

BYTES_PER_SECOND = 50 * 10**6  # of one connection
REFUSE_EVERY, DROP_EVERY = 150, 25  # downloads
DOCUMENT = re.compile(r"<\|begin_of_text\|>topic(\d+) number(\d+) ")
_MEAN_WORDS = 150


def write_corpus(folder: Path, shards: int, documents: int, sigma: float = 1.0) -> int:
    """Writes about so many documents, and returns their exact number."""
    chance = np.random.default_rng(0)
    words = " ".join(text for file in sample_files() for text in read_sample(file)).split()
    sizes, number = chance.lognormal(0, sigma, shards), 0
    folder.mkdir(parents=True)
    for shard, count in enumerate(np.ceil(sizes / sizes.sum() * documents).astype(int).tolist()):
        starts, lengths = chance.integers(len(words), size=count), chance.geometric(1 / _MEAN_WORDS, count)
        lines = [
            json.dumps({"text": f"topic{shard} number{number + index} " + " ".join(words[start : start + length])})
            for index, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True))
        ]
        (folder / f"{shard:05}.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode(), 1, mtime=0))
        number += count
    return number


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Any

    def log_message(self, *_: Any) -> None:
        pass

    def do_HEAD(self) -> None:
        self._answer(200, (self.server.root / self.path[1:]).stat().st_size)

    def do_GET(self) -> None:
        server = self.server
        if self.path == "/sent":
            self._answer(200, len(count := str(server.sent).encode()))
            self.wfile.write(count)
            return
        with server.lock:
            number = server.downloads = server.downloads + 1
        if server.faulty and number % REFUSE_EVERY == 0:
            self._answer(429, 0, {"Retry-After": "1"})
            return
        with (server.root / self.path[1:]).open("rb") as file:
            size, asked = file.seek(0, 2), re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
            start, stop = (int(asked[1]), min(size, int(asked[2] or size) + 1)) if asked else (0, size)
            file.seek(start)
            content = file.read(stop - start)
        part = {"Content-Range": f"bytes {start}-{stop - 1}/{size}"} if asked else {}
        self._answer(206 if asked else 200, len(content), part)
        if server.faulty and number % DROP_EVERY == 0:
            content, self.close_connection = content[: len(content) // 2], True
        with server.lock:
            server.sent += len(content)
        time.sleep(len(content) / BYTES_PER_SECOND)
        with contextlib.suppress(ConnectionError):
            self.wfile.write(content)

    def _answer(self, status: int, length: int, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        fixed = {"Content-Length": str(length), "Accept-Ranges": "bytes", "ETag": '"1"'}
        for name, value in (fixed | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that has what it wanted just goes away."""


@contextlib.contextmanager
def serving(root: Path, faulty: bool = True) -> Iterator[str]:
    """Serves the folder, and yields the server's address. `/sent` gives the bytes of files that it has sent."""
    server: Any
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.root, server.faulty, server.lock, server.downloads, server.sent = root, faulty, threading.Lock(), 0, 0
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
