"""A hand-written loop on `make_train_step`: a small recurrent network learns this file, byte by byte.

python examples/own_loop.py
python -m torchtitan.torchrun --nproc-per-node 2 examples/own_loop.py    # sharded, with the same losses
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan import make_train_step, shard

STEPS, BATCH, LENGTH, WIDTH = 30, 16, 32, 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.gates = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        keep, new = self.gates(self.norm(x)).chunk(2, dim=-1)
        states = [new[:, 0]]
        for time in range(1, x.size(1)):
            states.append(torch.lerp(new[:, time], states[-1], keep[:, time].sigmoid()))
        return x + torch.stack(states, dim=1).tanh()


def loss_fn(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def main() -> None:
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)  # the same weights and batches on every rank
    model = nn.Sequential(nn.Embedding(256, WIDTH), Block(), Block(), nn.Linear(WIDTH, 256))
    if ranks > 1:
        dist.init_process_group("gloo")
        shard(model, blocks=[model[1], model[2]])

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    step = make_train_step(model, loss_fn, optimizer, accumulation=2, max_norm=1.0, recompute="full")

    windows = torch.tensor(list(Path(__file__).read_bytes())).unfold(0, LENGTH + 1, 1)
    for number in range(1, STEPS + 1):
        batch = windows[torch.randint(len(windows), [BATCH])].tensor_split(ranks)[rank]
        result = step(batch[:, :-1], batch[:, 1:])
        schedule.step()
        if rank == 0:
            print(f"step {number:2}  loss {result.loss:.5f}  gradient norm {result.grad_norm:.5f}")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
