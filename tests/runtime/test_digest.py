import itertools

import pytest
import torch

from torchtitan.runtime import digest
from torchtitan.runtime.digest import tensor_digest

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool]


def drawn(*shape, dtype=torch.float32):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(0)) * 100).to(dtype)


def of(values, starts=None):
    return int(tensor_digest(values, starts)) % 2**64


def key(dim, index):
    mixed = ((dim << 48) + index + 1) * 0x9E3779B97F4A7C15 % 2**64
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
    return mixed ^ mixed >> 31 | 1


def test_it_is_the_sum_that_plain_integers_give():
    """Stored runs hold digests, so the definition must not change."""
    values = drawn(3, 5)
    bits = values.view(torch.int32).tolist()
    assert key(0, 0) == 0xE220A8397B1DCDAF  # SplitMix64's first output
    assert of(values) == sum(bits[i][j] * key(0, i) * key(1, j) for i in range(3) for j in range(5)) % 2**64


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (37,), (7, 13), (3, 5, 7)])
def test_shards_and_chunks_of_any_size_add_up_to_the_whole(shape, dtype, monkeypatch):
    values = drawn(*shape, dtype=dtype)
    whole = of(values)
    monkeypatch.setattr(digest, "_CPU_CHUNK", 6)
    cuts = [[slice(0, 2), slice(2, size), slice(size, size)] for size in shape]
    assert sum(of(values[box], [axis.start for axis in box]) for box in itertools.product(*cuts)) % 2**64 == whole != 0


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_every_flipped_bit_pair_of_signs_and_swap_gives_another_digest(dtype):
    values = drawn(4, 4, dtype=dtype)
    changed = [values, values.T, values[[1, 0, 2, 3]], values[:, [0, 1, 3, 2]], -values]
    for byte, bit in itertools.product(range(values.nbytes), range(8)):
        changed.append(values.clone())
        changed[-1].view(-1).view(torch.uint8)[byte] ^= 1 << bit
    for pair in itertools.combinations(range(16), 2):
        changed.append(values.clone())
        changed[-1].view(-1)[list(pair)] *= -1
    assert len({of(each) for each in changed}) == len(changed)


def test_it_reads_no_value_on_the_host():
    assert tensor_digest(torch.empty(300, 5, device="meta")).device.type == "meta"
