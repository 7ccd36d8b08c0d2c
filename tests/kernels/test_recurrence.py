"""Chunked recurrent layers on `SequencePieces`, against a loop over the tokens of the whole sequence."""

import itertools
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from torchtitan.kernels.recurrence import SequencePieces, chunk_decays
from torchtitan.launch.ranks import run_ranks

RANKS, HEADS, KEYS, VALUES, WIDTH, CHUNK = 3, 2, 3, 4, 4, 4
CHANNELS = 2 * KEYS + VALUES + 2


class Case(NamedTuple):
    delta_rule: bool  # Gated DeltaNet, whose transition is a matrix; otherwise it is a number, as in Mamba-2
    head_tail: bool
    seq_len: int  # at 6, a piece is shorter than the convolution


CASES = [Case(*each) for each in itertools.product((False, True), (False, True), (6, 60))]


def inputs(seq_len):
    """One row is one document. The others' documents start inside chunks and on pieces' edges, or have one token."""
    generator = torch.Generator().manual_seed(seq_len)
    x, weight, cotangent = (
        torch.randn(shape, dtype=torch.float64, generator=generator)
        for shape in ((3, seq_len, HEADS * CHANNELS), (HEADS * CHANNELS, WIDTH), (3, seq_len, HEADS, VALUES))
    )
    lengths = [[seq_len], [seq_len // 3, 1, 2 * seq_len // 3 - 1], [seq_len // 2 + 1, seq_len // 2 - 1]]
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in lengths])
    return x, weight, positions, cotangent


def split(convolved):
    """The decay is slow, since a state that is lost would not show under a fast one."""
    q, k, v, beta, decay = convolved.unflatten(-1, (HEADS, -1)).split([KEYS, KEYS, VALUES, 1, 1], -1)
    return q, F.normalize(k, dim=-1), v, 0.3 * beta.sigmoid(), -0.05 * decay.sigmoid()


def token_by_token(x, weight, positions, delta_rule):
    rows = []
    for row, counts in zip(x, positions.tolist(), strict=True):
        outputs = []
        for at, position in enumerate(counts):
            if position == 0:
                state = x.new_zeros(HEADS, KEYS, VALUES)
            taps = min(WIDTH, position + 1)
            q, k, v, beta, log_decay = split((row[at + 1 - taps : at + 1] * weight.T[-taps:]).sum(0))
            state = state * log_decay.exp()[..., None]
            if delta_rule:
                v = v - torch.einsum("hkv,hk->hv", state, k)
            state = state + torch.einsum("hk,hv->hkv", k, beta * v)
            outputs.append(torch.einsum("hkv,hk->hv", state, q))
        rows.append(torch.stack(outputs))
    return torch.stack(rows)


def chunked(pieces, x, weight, positions, delta_rule):
    parts = split(pieces.convolve(x, weight, positions))
    q, k, v, beta, log_decay = (pieces.to_chunks(part, CHUNK).transpose(2, 3) for part in parts)
    between, from_start = chunk_decays(log_decay[..., 0], pieces.to_chunks(positions == 0, CHUNK)[:, :, None])
    values, keys_at_end = beta * v, (k * between[..., -1, :, None]).mT
    transitions = from_start[..., -1, None, None]
    if delta_rule:
        system = (beta * k) @ k.mT * between
        values, erased = (
            torch.linalg.solve_triangular(system, side, upper=False, unitriangular=True)
            for side in (values, beta * k * from_start[..., None])
        )
        transitions = transitions * torch.eye(KEYS) - keys_at_end @ erased
    entering = pieces.scan(transitions, keys_at_end @ values).entering
    if delta_rule:
        values = values - erased @ entering
    output = (q * from_start[..., None]) @ entering + (q @ k.mT * between) @ values
    return pieces.from_chunks(output.transpose(2, 3), x.size(1))


def columns_of(rank, case):
    if not case.head_tail:
        return torch.arange(case.seq_len).chunk(RANKS)[rank]
    pieces = torch.arange(case.seq_len).chunk(2 * RANKS)
    return torch.cat([pieces[rank], pieces[-1 - rank]])


def with_gradients(layer, x, weight, positions, cotangent, case):
    x, weight = x.requires_grad_(), weight.requires_grad_()
    output = layer(x, weight, positions, case.delta_rule)
    return output.detach(), *torch.autograd.grad(output, (x, weight), cotangent)


def on_a_rank(world):
    """By case: the output, the two gradients, and the shapes of all that the rank sent."""
    results, gather = {}, SequencePieces._gather
    for case in CASES:
        sent = []
        SequencePieces._gather = lambda self, own, sent=sent: sent.append(own.shape) or gather(self, own)
        pieces, columns = SequencePieces(dist.group.WORLD, case.head_tail), columns_of(world.rank, case)
        x, weight, positions, cotangent = inputs(case.seq_len)
        own = x[:, columns], weight, positions[:, columns], cotangent[:, columns]
        found = with_gradients(lambda *args, pieces=pieces: chunked(pieces, *args), *own, case)
        results[case] = [tensor.numpy() for tensor in found], sent
    return results


@pytest.fixture(scope="module")
def by_rank():
    return run_ranks(RANKS, "cpu", on_a_rank)


@pytest.mark.parametrize("case", [case for case in CASES if not case.head_tail], ids=str)
def test_one_process_matches_the_recurrence(case):
    found = with_gradients(lambda *args: chunked(SequencePieces(), *args), *inputs(case.seq_len), case)
    torch.testing.assert_close(found, with_gradients(token_by_token, *inputs(case.seq_len), case))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_context_parallel_ranks_match_the_recurrence(by_rank, case):
    output, grad_x, grad_weight = with_gradients(token_by_token, *inputs(case.seq_len), case)
    found = [[torch.from_numpy(array) for array in results[case][0]] for results in by_rank]
    for rank, own in enumerate(found):
        columns = columns_of(rank, case)
        torch.testing.assert_close(own[:2], [output[:, columns], grad_x[:, columns]])
    torch.testing.assert_close(sum(own[2] for own in found), grad_weight)


def test_traffic_does_not_grow_with_the_length(by_rank):
    for case in CASES:
        assert by_rank[0][case][1] == by_rank[0][case._replace(seq_len=6)][1] != []


def test_a_factor_for_each_row_is_a_diagonal_matrix():
    generator = torch.Generator().manual_seed(0)
    factors, additions = (torch.rand(2, 5, KEYS, size, generator=generator) for size in (1, VALUES))
    scan = SequencePieces().scan
    torch.testing.assert_close(scan(factors, additions), scan(factors[..., 0].diag_embed(), additions))
