"""Serves a node's snapshots to the ranks of other nodes. It runs in the launcher, so a spare node serves too.

A client proves that it knows the job's key, which never travels here. It then asks for ranges of one file.
"""

import contextlib
import os
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from torchtitan.checkpoint.snapshots.folder import FILE, Address, NodeFolder

_NUMBER, _RANGE = struct.Struct("<q"), struct.Struct("<QQ")
_LONGEST_NAME = 256


class PeerFile:
    """Reads one file of a snapshot from the node that has it."""

    def __init__(self, address: Address, key: bytes, name: str, timeout: float) -> None:
        self._socket = socket.create_connection(address, timeout)
        self._socket.settimeout(None)  # the watchdog ends a wait for a node that has frozen
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        try:
            with Connection(os.dup(self._socket.fileno())) as connection:
                answer_challenge(connection, key)
                connection.send_bytes(name.encode())
                (self.size,) = _NUMBER.unpack(connection.recv_bytes(_NUMBER.size))
        except (AuthenticationError, EOFError):
            self.close()
            raise ConnectionError(f"the launcher at {address[0]} did not hand it over") from None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self._socket.sendall(_RANGE.pack(offset, len(buffer)))
        while buffer:
            if not (count := self._socket.recv_into(buffer)):
                raise ConnectionError("its node closed the connection")
            buffer = buffer[count:]

    def close(self) -> None:
        self._socket.close()


def _answer(client: socket.socket, folder: NodeFolder) -> None:
    """A file that is not here has the size 0."""
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    with Connection(os.dup(client.fileno())) as connection:
        deliver_challenge(connection, folder.key.read_bytes())
        name = connection.recv_bytes(_LONGEST_NAME).decode(errors="replace")
        size = (folder.path / name).stat().st_size if FILE.fullmatch(name) and (folder.path / name).exists() else 0
        connection.send_bytes(_NUMBER.pack(size))
    if size:
        with (folder.path / name).open("rb") as file:
            while len(request := client.recv(_RANGE.size, socket.MSG_WAITALL)) == _RANGE.size:
                offset, length = _RANGE.unpack(request)
                if length and client.sendfile(file, offset, length) < length:
                    return


@contextlib.contextmanager
def serving(folder: NodeFolder, host: str) -> Iterator[Address]:
    """Listens on that address of this node alone."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                _answer(self.request, folder)

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        daemon_threads, request_queue_size = True, socket.SOMAXCONN

    with Server((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, name="snapshots", daemon=True).start()
        try:
            yield host, server.server_address[1]
        finally:
            server.shutdown()
