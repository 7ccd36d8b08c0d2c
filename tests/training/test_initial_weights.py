"""The digests are of the first release's initial weights. A seed keeps its weights, so they never change."""

from unittest import mock

import pytest
import torch
import xxhash

from tests.helpers import case_id, ranks_of, tiny
from torchtitan import progress
from torchtitan.launch.ranks import run_ranks
from torchtitan.models import init
from torchtitan.models.init import Init, fill
from torchtitan.runtime.shards import local, local_box
from torchtitan.training import initial_weights
from torchtitan.training.job import build_job

# Most matrices have many blocks, and neither blocks nor shards divide them evenly.
WIDE = {"layers": 2, "model__dim": 1030, "model__ffn_hidden_dim": 1500, "model__head_dim": 16, "model__vocab_size": 701}
DIGESTS = {
    "tok_embeddings.weight": "b15ed6eec23c0046",
    "layers.0.attention_norm.weight": "22e108d34d0cfc55",
    "layers.0.attention.wq.weight": "a4d38cc068b01b51",
    "layers.0.attention.wk.weight": "f175c7ab3b1892d5",
    "layers.0.attention.wo.weight": "ba25f5a5bd46d115",
    "layers.0.feed_forward.w1.weight": "96b4ac8f2f7ba148",
    "layers.0.feed_forward.w2.weight": "63b6876a739bbbd5",
    "layers.1.attention.wv.weight": "bbe7482512695af1",
    "layers.1.attention.wo.weight": "eb42ce594d3eb9c0",
    "layers.1.feed_forward.w2.weight": "0126e84de6dc779b",
    "layers.1.feed_forward.w3.weight": "d789ccc1c9189d2c",
    "output.weight": "127660f65e8561dd",
}


def digest(tensor):
    return xxhash.xxh3_64_hexdigest(tensor.numpy().tobytes())


@pytest.mark.parametrize(
    ("shape", "init", "expected"),
    [
        ((8200, 2050), Init(0.02, 0, 2.0), "78406d939967653a"),  # several batches, and a few values of -0.0
        ((3, 70000), Init(0.5, 0.25, 0.4), "17da39480bd07ad8"),
        ((70001,), Init(1.0), "1fccb73c9d9c8ccc"),
        ((40, 50, 60), Init(0.1, 1.0, 0.3), "219d18a30ed8dae8"),
    ],
)
def test_a_seed_keeps_its_values(shape, init, expected):
    before, weight = progress.last_advance(), torch.empty(shape)
    with mock.patch.object(torch, "get_num_threads", lambda: 3):
        fill(weight, "w", init, seed=0)
    assert digest(weight) == expected
    assert progress.last_advance() > before


def shards_and_blocks(world, config):
    """With few blocks to an exchange, so that each weight takes several."""
    with (
        mock.patch.object(initial_weights, "_GATHERED_BLOCKS", 8),
        mock.patch.object(init, "keyed_generator", wraps=init.keyed_generator) as generators,
    ):
        weights = build_job(config, world).model.weights
    shards = {name: (weights[name].shape, local_box(weights[name]), local(weights[name]).numpy()) for name in weights}
    return {name: shards[name] for name in shards.keys() & DIGESTS}, [call.args for call in generators.call_args_list]


LAYOUTS = [{"replicate": 2, "tp": 2}]
SLOW_LAYOUTS = [{}, {"shard": 2, "tp": 3}, {"pp": 2, "tp": 2}, {"replicate": 3, "shard": 2}, {"cp": 2, "tp": 2}]
SLOW_LAYOUTS += [{"tp": 2, "split_mlp": "0", "training__enable_cpu_offload": True}]


@pytest.mark.parametrize(
    "layout", [*LAYOUTS, *(pytest.param(layout, marks=pytest.mark.slow) for layout in SLOW_LAYOUTS)], ids=case_id
)
def test_every_layout_has_the_same_weights_and_generates_each_block_about_once(layout):
    shards, blocks = zip(*run_ranks(ranks_of(layout), "cpu", shards_and_blocks, tiny(**WIDE, **layout)), strict=True)
    for name, expected in DIGESTS.items():
        pieces = [own[name] for own in shards if name in own]
        for order in (pieces, pieces[::-1]):  # the last replica's values, then the first's
            whole = torch.full(pieces[0][0], torch.nan)
            for _, box, values in order:
                whole[tuple(slice(axis.start, axis.stop) for axis in box)] = torch.from_numpy(values)
            assert digest(whole) == expected, name

    # Only a block on the border between two ranks' rows is generated twice.
    generated = [block for own in blocks for block in own if "feed_forward" in block[1]]
    assert len(generated) <= 1.25 * len(set(generated))
