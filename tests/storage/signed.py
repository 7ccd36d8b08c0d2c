"""A server that wants a password and a signature, and commands that run with a console of their own."""

import base64
import contextlib
import multiprocessing
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from tests.data.server import Handler, serving
from torchtitan.launch import ranks

_PLANTED = re.compile(rb"zq(?<=(?:er|pw|ig|rd)zq)\d+x")  # a pattern that starts with a literal is found much sooner


class _Guarded(Handler):
    """`?copy=b` chooses the file of that name in the folder `b`. A refusal repeats the request, as stores do."""

    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        login = base64.b64decode((self.headers["Authorization"] or "").removeprefix("Basic ")).decode()
        signature = query.get("sig", f"sigzq{server.secret}x")
        if (login, signature) != (f"userzq{server.secret}x:pwzq{server.secret}x", f"sigzq{server.secret}x"):
            return self.send_error(403, f"No access to {self.path}")
        if "copy" in query:
            self.path = f"/{query['copy']}{url.path}"
        return super().do_GET()

    do_HEAD = do_GET


@contextlib.contextmanager
def guarded(root):
    """`server.signed(name)` is a file's URL. Raising `server.secret` renews all of its secrets."""

    def signed(name, query="sig=sigzq{0}x&note=wordzq{0}x"):
        login = f"userzq{server.secret}x:pwzq{server.secret}x@"
        return f"{server.url.replace('//', f'//{login}')}/{name}{'?' if query else ''}{query.format(server.secret)}"

    with serving(root) as server:
        server.RequestHandlerClass, server.secret, server.signed = _Guarded, 1, signed
        yield server


def secrets_in(content):
    """The text around each."""
    content = content.encode() if isinstance(content, str) else content
    return [content[max(0, found.start() - 80) : found.end() + 40] for found in _PLANTED.finditer(content)][:3]


def secrets_under(folder):
    """In the names and the bytes of its files."""
    found = {
        str(path): secrets_in(str(path)) + secrets_in(path.read_bytes() if path.is_file() else b"")
        for path in Path(folder).rglob("*")
    }
    return {path: each for path, each in found.items() if each}


class Ran(NamedTuple):
    status: int
    output: str


def command(folder, *words, **variables):
    """Runs `torchtitan` in `folder`, forked from one import of PyTorch."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(ranks.PRELOAD)
    with tempfile.NamedTemporaryFile() as console:
        arguments = str(folder), [*map(str, words)], {**os.environ, **variables}, console.name
        process = context.Process(target=_main, args=arguments)
        process.start()
        process.join(300)
        process.kill()
        return Ran(process.exitcode, console.read().decode(errors="replace"))


def _main(folder, words, environment, console):
    from torchtitan.commands.main import main

    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(console, os.O_WRONLY | os.O_APPEND)
    for standard in (1, 2):
        os.dup2(descriptor, standard)
    sys.argv = ["torchtitan", *words]
    main()
