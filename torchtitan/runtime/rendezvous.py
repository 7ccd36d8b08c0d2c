"""How the ranks of one attempt find each other in a store that earlier attempts may have used."""

import itertools
import secrets
import time

import torch.distributed as dist

from torchtitan.errors import RunError
from torchtitan.runtime.place import Place

_NAMED = 16  # of the ranks that are missing
_POLLS_PER_SECOND = 2000  # of the whole job


def meet(shared: dist.Store, place: Place, timeout: float) -> dist.Store:
    """Waits for all ranks, and returns the part of the store that is this attempt's alone.

    torchrun's store outlives a restart, and its count of restarts differs from node to node (pytorch#108158). So
    rank 0 names each attempt, and opens it once all have signed in. A rank that has signed in to an attempt that is
    over sees the name change.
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
    """None if an earlier process of this rank took part in it."""
    if attempt.add(f"rank-{rank}", 1) > 1:
        return None
    attempt.add("present", 1)
    return attempt
