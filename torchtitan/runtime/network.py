"""Which network interface gloo listens on."""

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
        family, kind, _, _, first_node = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(first_node)  # sends nothing
            own = route.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == own for address in addresses):
                os.environ["GLOO_SOCKET_IFNAME"] = name
