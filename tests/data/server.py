"""A web server on loopback that serves a folder, plays the hub for the repositories in it, and drops connections."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40
_API = re.compile(r"/api/(?:datasets|models)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/[^/]+/?(.*))?")
_RESOLVE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/[^/]+/(.*)")


class Outage(NamedTuple):
    after: int  # so many requests
    length: float  # in requests
    status: int | None  # None: the connection is closed with no answer


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, root = unquote(urlsplit(self.path).path), self.server.root
        self.server.requests += 1
        if (outage := self.server.outage) and 0 < self.server.requests - outage.after <= outage.length:
            return self._send(outage.status, b"") if outage.status else None
        found = _API.fullmatch(path) or _RESOLVE.fullmatch(path)
        if not found:
            return self._file(root / path.lstrip("/"))
        if "gated" in found[1] and self.headers["Authorization"] != "Bearer letmein":
            return self._send(401, b"", {"X-Error-Code": "GatedRepo"})
        if not (repository := root / found[1]).is_dir():
            return self._send(404, b"", {"X-Error-Code": "RepoNotFound"})
        if found.re is _RESOLVE:
            return self._file(repository / found[2])
        if found[2] == "tree":
            if not (folder := repository / found[3]).is_dir():
                return self._file(folder / "absent")
            paths = folder.rglob("*") if "recursive=true" in self.path.lower() else folder.iterdir()
        elif found[2] == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            paths = [repository / name for name in asked if (repository / name).exists()]
        else:
            return self._send(200, json.dumps({"id": found[1], "sha": COMMIT}).encode())
        entries = [
            {
                "type": "directory" if path.is_dir() else "file",
                "path": str(path.relative_to(repository)),
                "size": path.stat().st_size,
                "oid": COMMIT,
            }
            for path in sorted(paths)
        ]
        self._send(200, json.dumps(entries).encode())

    do_HEAD = do_POST = do_GET

    def _file(self, path):
        if not path.is_file():
            code = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return self._send(404, b"", {} if "mirrored" in path.parts else code)
        content = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"', "X-Repo-Commit": COMMIT, "Accept-Ranges": "bytes"}
        drop = False
        if self.command == "GET" and self.headers["Range"]:  # without one, fsspec only asks whether the file exists
            self.server.fetched.append(path.name)
            if drop := self.server.drops.get(path.name, 0) > 0:
                self.server.drops[path.name] -= 1
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            part = content[int(asked[1]) : int(asked[2] or len(content)) + 1]
            headers["Content-Range"] = f"bytes {asked[1]}-{int(asked[1]) + len(part) - 1}/{len(content)}"
            return self._send(206, part, headers, drop)
        self._send(200, content, headers, drop)

    def _send(self, status, content, headers=None, drop=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if drop else content)


@contextlib.contextmanager
def serving(root):
    """`drops` says how many downloads of each file to cut off; `fetched` lists all downloads."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.drops, server.fetched = root, {}, []
        server.requests, server.outage = 0, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.environment = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(root / ".home"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_XET": "1",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
