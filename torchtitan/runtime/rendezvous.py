"""How the ranks of one attempt find each other in a store that earlier attempts may have used."""

import contextlib
import functools
import itertools
import os
import secrets
import sys
import time
from datetime import timedelta

import psutil
import torch.distributed as dist

from torchtitan.errors import InputError, RunError
from torchtitan.runtime import network
from torchtitan.runtime.environment import RankInfo

_NAMED = 16  # of the ranks that are missing
_POLLS_PER_SECOND = 2000  # of the whole job


def store_from_environment(place: RankInfo, timeout: float) -> dist.Store:
    """Connects to the store at MASTER_ADDR. Under a launcher that hosts none, such as srun, rank 0 does."""
    is_one_node = place.ranks == place.local_ranks
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        if is_one_node and place.rank == 0:
            _warn_of_open_store()
        return next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))[0]
    if not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT", "").isdecimal()):
        raise InputError(f"WORLD_SIZE is {place.ranks}, so MASTER_ADDR and MASTER_PORT must say where rank 0 listens.")
    host = network.LOOPBACK if is_one_node else network.rendezvous_host(os.environ["MASTER_ADDR"])
    port = int(os.environ["MASTER_PORT"])
    if place.rank == 0:
        _host_store(host, port)
    return network.connect_store(host, port, timeout)


@functools.cache  # the store stays for the next job of this process
def _host_store(host: str, port: int) -> dist.Store:
    network.note_if_unreachable(host)
    try:
        return network.serve_store(network.listen(host, port))
    except OSError as error:
        raise network.cannot_listen(host, port, error) from None


def _warn_of_open_store() -> None:
    with contextlib.suppress(psutil.Error):
        sockets = psutil.Process(os.getppid()).net_connections("tcp")
        if any(each.status == psutil.CONN_LISTEN and not network.is_loopback(each.laddr[0]) for each in sockets):
            print(
                "warning: torchrun listens on every interface, with no authentication. To stay on loopback, use "
                "`python -m torchtitan.torchrun` in its place, or `torchtitan train --ranks`.",
                file=sys.stderr,
            )


def meet_on_interface(shared: dist.Store, place: RankInfo, timeout: float) -> tuple[dist.Store, dict[str, str]]:
    """Calls `meet`, and also returns the variables that tell gloo and NCCL where this rank is to listen."""
    if place.ranks == place.local_ranks:
        return meet(shared, place, timeout), network.loopback_settings()
    own = network.own_address(network.rendezvous_host(os.environ.get("MASTER_ADDR", network.LOOPBACK).strip("[]")))
    if not network.is_loopback(own):
        shared.add("remote ranks", 1)
    attempt = meet(shared, place, timeout)
    # Under torchrun, node 0 may call itself localhost while the others come over the network.
    is_misleading = network.is_loopback(own) and shared.add("remote ranks", 0) > 0
    return attempt, network.settings_for_nodes(None if is_misleading else own)


def meet(shared: dist.Store, place: RankInfo, timeout: float) -> dist.Store:
    """Waits for all ranks, and returns the part of the store that is this attempt's alone.

    torchrun's store outlives a restart, and its count of restarts differs from node to node (pytorch#108158). So
    rank 0 names each attempt, and opens it once all have signed in. A rank that has signed in to an attempt that is
    over sees the name change. Our launcher's store is new for each attempt, and there this only names missing ranks.
    """
    if place.rank == 0:
        shared.set("attempt", secrets.token_hex(8))
    deadline, name, attempt = time.monotonic() + timeout, b"", None
    while time.monotonic() < deadline:
        if shared.check(["attempt"]) and (newest := shared.get("attempt")) != name:
            name, attempt = newest, _sign_in(dist.PrefixStore(f"attempt-{newest.decode()}", shared), place.rank)
        if attempt and place.rank == 0 and attempt.add("present", 0) == place.ranks:
            attempt.set("open", "")
        if attempt and attempt.check(["open"]):
            return attempt
        time.sleep(max(0.005, place.ranks / _POLLS_PER_SECOND))
    # PyTorch's own wait would not say which are missing.
    absent = (rank for rank in range(place.ranks) if not (attempt and attempt.check([f"rank-{rank}"])))
    named = ", ".join(map(str, itertools.islice(absent, _NAMED))) if attempt else ""
    raise RunError(
        f"rank {named or 0} did not join within comm.init_timeout_seconds = {timeout:.0f}. Check that it has started, "
        "and can reach the first node."
    )


def _sign_in(attempt: dist.Store, rank: int) -> dist.Store | None:
    """Returns the attempt's store, or None if an earlier process of this rank took part in that attempt."""
    if attempt.add(f"rank-{rank}", 1) > 1:
        return None
    attempt.add("present", 1)
    return attempt
