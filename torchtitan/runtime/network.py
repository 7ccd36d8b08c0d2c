"""Which network interface a node listens on."""

import contextlib
import ipaddress
import os
import socket

import psutil


def choose_interface() -> None:
    """gloo takes the address of the host name. Many systems map that to loopback, which no other node can reach."""
    if "GLOO_SOCKET_IFNAME" in os.environ or "MASTER_ADDR" not in os.environ:
        return
    with contextlib.suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return
    with contextlib.suppress(OSError):
        own = _address_towards(os.environ["MASTER_ADDR"])
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == own for address in addresses):
                os.environ["GLOO_SOCKET_IFNAME"] = name


def own_address(first_node: str) -> str:
    """At which the other nodes reach this one: on gloo's interface if the user has named it."""
    named = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0], [])
    addresses = [
        each.address for family in (socket.AF_INET, socket.AF_INET6) for each in named if each.family == family
    ]
    return addresses[0] if addresses else _address_towards(first_node)


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(address)  # sends nothing
        return route.getsockname()[0]
