"""Where a job listens: on loopback if it has one node, and else on the network of the address that it was given."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

import psutil

from torchtitan.errors import InputError

if TYPE_CHECKING:
    import torch.distributed as dist

LOOPBACK = "127.0.0.1"
_GLOO, _NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def split_endpoint(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def rendezvous_host(host: str) -> str:
    """Returns the host to meet at. A name that maps to loopback stands for gloo's interface, if the user named one."""
    return (_named_address() or host) if _is_own_name_on_loopback(host) else host


def listen(host: str, port: int) -> socket.socket:
    """Listens on one address of `host`. Raises `OSError` if this machine has none of them, or the port is taken."""
    *others, last = _resolved(host, port)
    family, address = next((each for each in others if _is_own(*each)), last)
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def cannot_listen(host: str, port: int, error: OSError) -> InputError:
    return InputError(
        f"Node 0 cannot host the rendezvous at {host}:{port}: {error.strerror}. Give it a free port, and an address "
        "of one of its own interfaces."
    )


def serve_store(listener: socket.socket, timeout: float = 300) -> "dist.TCPStore":
    """Serves a store on this socket. Left to itself, a store listens on every interface, whatever its address."""
    import torch.distributed as dist

    host, port, *_ = listener.getsockname()
    # With `multi_tenant`, the store that torchrun then opens on this port is this one.
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def connect_store(host: str, port: int, timeout: float) -> "dist.TCPStore":
    import torch.distributed as dist

    return dist.TCPStore(host, port, timeout=timedelta(seconds=timeout), wait_for_workers=False)


def note_if_unreachable(host: str) -> None:
    """Prints a note if no other machine could reach a store that this node serves at `host`."""
    if _is_own_name_on_loopback(host):
        print(
            f"note: {host} is a loopback address here, so only launchers on this machine can join. For others, put "
            f"this node's IP address in --rendezvous (RDZV_ENDPOINT), or name its interface in {_GLOO}.",
            flush=True,
        )


def loopback_settings() -> dict[str, str]:
    """Returns the variables that keep gloo and NCCL on loopback. They override a site's, which suit several nodes."""
    return _settings_for(LOOPBACK)


def settings_for_nodes(address: str | None) -> dict[str, str]:
    """Returns the variables that put gloo and NCCL on the interface with `address`, but for those that are set.

    Left to themselves, gloo takes the address of the host name, and NCCL the first interface that it finds.
    """
    settings = _settings_for(address) if address else {}
    return {name: value for name, value in settings.items() if name not in os.environ}


@contextlib.contextmanager
def using_interface(settings: dict[str, str]) -> Iterator[None]:
    """Sets these variables only for the block, since a program that calls the library may make gloo groups later."""
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name in settings:
            os.environ.pop(name, None)
        os.environ.update(before)


def own_address(first_node: str) -> str:
    """Returns the address at which other nodes reach this one. It is on gloo's interface, if the user named one."""
    route = _address_towards(first_node)
    return route if is_loopback(route) else _named_address() or route


def missing_interfaces() -> list[str]:
    """Lists the interfaces that the user has named for gloo, and that this machine does not have."""
    return [name for name in os.environ.get(_GLOO, "").split(",") if name and name not in psutil.net_if_addrs()]


def _settings_for(address: str) -> dict[str, str]:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == address for each in addresses):
            return {_GLOO: name, _NCCL: f"={name}"}  # without the sign, NCCL takes it for a prefix
    return {}


def _named_address() -> str | None:
    named = psutil.net_if_addrs().get(os.environ.get(_GLOO, "").partition(",")[0], [])
    families = socket.AF_INET, socket.AF_INET6
    return next((each.address for family in families for each in named if each.family == family), None)


def _resolved(host: str, port: int) -> list[tuple[socket.AddressFamily, tuple]]:
    """Lists the host's addresses, with IPv4 first and loopback last."""
    found = [(family, address) for family, *_, address in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    return sorted(found, key=lambda each: (is_loopback(str(each[1][0])), each[0] != socket.AF_INET))


def _is_own(family: socket.AddressFamily, address: tuple) -> bool:
    with contextlib.suppress(OSError), socket.socket(family) as trial:
        trial.bind((address[0], 0, *address[2:]))
        return True
    return False


def _is_own_name_on_loopback(host: str) -> bool:
    with contextlib.suppress(OSError):
        address = _resolved(host, 0)[0][1][0]
        return is_loopback(address) and host not in ("localhost", address)
    return False


def _address_towards(host: str) -> str:
    family, address = _resolved(host, 1)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(address)  # sends nothing
        return route.getsockname()[0]
