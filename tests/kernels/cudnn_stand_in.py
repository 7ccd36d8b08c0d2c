"""An H100 as the choice of kernels sees it, with a cuDNN that computes on the CPU and notes its calls."""

import contextlib
from unittest import mock

import torch

from torchtitan.kernels.attention import BACKENDS, AttentionBackend, BlockKernels
from torchtitan.kernels.backends import cudnn, reference

GPU = torch.device("cuda")


def takes_heads(device, dtype, head_dim, value_dim):
    """The sizes for which PyTorch 2.14 allows a backward pass."""
    small = max(head_dim, value_dim) <= 128 and head_dim % 8 == value_dim % 8 == 0
    return small or (head_dim, value_dim) in ((192, 128), (256, 256))


@contextlib.contextmanager
def hopper(version=92400):
    """Yields a list that gets the queries, keys, head size and value size of each forward call."""
    calls = []

    def noted(kernel):
        def run(q, k, v, *mask):
            calls.append((q.size(2), k.size(2), q.size(3), v.size(3)))
            return kernel(q, k, v, *mask)

        return run

    blocks = BlockKernels(noted(reference.block), reference.block_backward)
    backend = AttentionBackend("cudnn", noted(reference.attend), noted(reference.attend), blocks)
    with (
        mock.patch.dict(BACKENDS, cudnn=backend),
        mock.patch.object(cudnn, "takes_heads", takes_heads),
        mock.patch.object(torch.backends.cudnn, "version", lambda: version),
        mock.patch.object(torch.cuda, "is_available", lambda: True),
        mock.patch.object(torch.cuda, "get_device_capability", lambda device: (9, 0)),
    ):
        yield calls
