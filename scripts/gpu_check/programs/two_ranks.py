"""Whether two ranks can connect, and get right answers from the collectives that the layouts use."""

import argparse
from typing import TYPE_CHECKING

from torchtitan.errors import RunError
from torchtitan.launch.ranks import run_ranks

if TYPE_CHECKING:
    from torchtitan.runtime.world import World

_ELEMENTS = 2**18


def wrong_collectives(world: "World") -> list[str]:
    import torch  # only in the ranks, since the probe has little time
    import torch.distributed as dist

    values = [torch.arange(_ELEMENTS, dtype=torch.float32, device=world.device) * (rank + 1) for rank in range(2)]
    own, peer, total = values[world.rank], 1 - world.rank, values[0] + values[1]
    reduced, exchanged, received = own.clone(), torch.zeros_like(own), torch.zeros_like(own)
    gathered, scattered = own.new_zeros(2 * _ELEMENTS), own.new_zeros(_ELEMENTS // 2)
    dist.all_reduce(reduced)
    dist.all_gather(list(gathered.chunk(2)), own)
    dist.reduce_scatter(scattered, list(own.chunk(2)))
    dist.all_to_all_single(exchanged, own)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, received, peer)]):
        work.wait()
    pairs = {
        "all-reduce": (reduced, total),
        "all-gather": (gathered, torch.cat(values)),
        "reduce-scatter": (scattered, total.chunk(2)[world.rank]),
        "all-to-all": (exchanged, torch.cat([each.chunk(2)[world.rank] for each in values])),
        "send and receive": (received, values[peer]),
    }
    return [f"{name} on rank {world.rank}" for name, pair in pairs.items() if not torch.equal(*pair)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cuda", "cpu"])
    try:
        wrong = [name for rank in run_ranks(2, parser.parse_args().device, wrong_collectives) for name in rank]
    except RunError as error:
        print(f"error: {error}")
        return error.status
    print(f"MISMATCH: {', '.join(wrong)}." if wrong else "OK: two ranks exchange the right values.")
    return 1 if wrong else 0


if __name__ == "__main__":
    raise SystemExit(main())
