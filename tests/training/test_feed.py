"""Each kind of source on several layouts: the same samples, the same saved state, and the same training."""

import collections
import functools
import json
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.data.corpora import (
    BOS,
    documents,
    on_text,
    save_c4,
    save_jsonl,
    save_megatron,
    sources,
    tokenizer,
    tokens_of,
    whole_documents,
)
from tests.helpers import case_id, ranks_of, rows, tiny
from tests.parity import against_one_process, each
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime import compat
from torchtitan.runtime.mesh import Meshes
from torchtitan.training.feed import open_feed
from torchtitan.training.job import build_job
from torchtitan.training.run import train
from torchtitan.verify.trace import trace

DOCS, OTHERS = documents(96), documents(40, "other")
STEPS = 12  # more than two epochs of each
KINDS = ["cached", "megatron", "stream", "datasets", "mixture"]
LAYOUTS = [{"shard": 3}, {"shard": 2, "cp": 2}, {"shard": 5}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    save_jsonl(folder / "docs.jsonl", [*DOCS, None])
    save_c4(folder / "c4", DOCS, 4)
    save_megatron(folder / "others", [[tokens_of([text])] for text in OTHERS])
    save_megatron(folder / "held_out", [[tokens_of([text[::-1]])] for text in OTHERS])
    return folder


def config_of(folder, kind, **changes):
    mixed = sources(
        {"path": folder / "docs.jsonl", "weight": 0.5, "name": "files"},
        {"path": folder / "others", "weight": 0.2, "name": "tokens"},
        {"path": folder / "c4", "weight": 0.3, "name": "c4"},
    )
    settings = {
        "cached": {"data": folder / "docs.jsonl"},
        "megatron": {"data": folder / "others"},
        "stream": {"data": folder / "docs.jsonl", "data__streaming": True},
        "datasets": {"data": folder / "c4", "dataset": "c4"},
        "mixture": {"data__sources": mixed, "data__streaming": True},
    }[kind]
    return tiny(**on_text(data__shuffle_buffer=3, data__document_masking=True, **settings) | changes)


def snapshot(feed):
    """This rank's [tokens, positions, labels] of the next step, and what a save after it would hold."""
    batch = feed.next()
    parts = torch.cat([torch.stack(part) for part in batch.without_blanks()], dim=1).numpy()
    return parts, json.dumps(feed.state()), feed.metrics()


def read(world, config, states=None):
    """With `states`, each step is the first of a new feed that resumes from the state before it."""
    recipe = runnable_recipe(config, world.size, 2256)
    meshes = Meshes(recipe.layout, "cpu")
    feed = open_feed(recipe, tokenizer(), meshes, world)
    if states is None:
        return [snapshot(feed) for _ in range(STEPS)]
    steps = [snapshot(feed)]
    for state in states[:-1]:
        feed = open_feed(recipe, tokenizer(), meshes, world)
        feed.restore(json.loads(state))
        steps.append(snapshot(feed))
    return steps


def read_each(world, jobs):
    return [read(world, *job) for job in jobs]


@functools.cache
def unbroken(folder):
    results = run_ranks(1, "cpu", each, read, [config_of(folder, kind) for kind in KINDS])[0]
    return dict(zip(KINDS, results, strict=True))


@functools.cache
def resumed(folder, index):
    jobs = [(config_of(folder, kind, **LAYOUTS[index]), [step[1] for step in unbroken(folder)[kind]]) for kind in KINDS]
    return dict(zip(KINDS, zip(*run_ranks(ranks_of(LAYOUTS[index]), "cpu", read_each, jobs), strict=True), strict=True))


@pytest.mark.slow(except_first=3)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS, ids=case_id)
def test_a_resume_at_any_step_on_other_ranks_goes_on_alike(folder, layout, kind):
    """The states are equal too, so that any chain of such resumes does."""
    cp = layout.get("cp", 1)
    columns = [np.arange(36)] if cp == 1 else [np.r_[0:9, 27:36], np.r_[9:27]]
    for rank, steps in enumerate(resumed(folder, LAYOUTS.index(layout))[kind]):
        for (share, *saved), (whole, *expected) in zip(steps, unbroken(folder)[kind], strict=True):
            assert saved == expected
            own = np.array_split(whole, layout["shard"], axis=1)[rank // cp]
            assert (share == own[..., columns[rank % cp]]).all()


def test_two_ranks_with_two_workers_each_read_the_samples_of_one_process(folder):
    config = config_of(folder, "datasets", shard=2, training__dataloader__num_workers=2)
    for step, *shares in zip(unbroken(folder)["datasets"], *run_ranks(2, "cpu", read, config), strict=True):
        assert (np.concatenate([share[0] for share in shares], axis=1) == step[0]).all()


def windows_of(steps):
    return np.stack([np.concatenate([tokens, labels[:, -1:]], axis=1) for (tokens, _, labels), _, _ in steps])


@pytest.mark.parametrize(("kind", "texts"), [("cached", DOCS), ("megatron", OTHERS)])
def test_each_epoch_has_every_window_once_in_a_new_order(folder, kind, texts):
    tokens, found = tokens_of(texts), windows_of(unbroken(folder)[kind]).reshape(-1, 37).tolist()
    count = len(tokens) // 37
    first, second = found[:count], found[count : 2 * count]
    assert sorted(first) == sorted(second) == sorted(np.reshape(tokens[: count * 37], (-1, 37)).tolist())
    assert first != second


@pytest.mark.parametrize("kind", ["stream", "datasets"])
def test_each_epoch_of_a_stream_has_every_document_once(folder, kind):
    texts = whole_documents(windows_of(unbroken(folder)[kind]).ravel())
    epochs = [collections.Counter(texts[at : at + len(DOCS)]) for at in (0, len(DOCS))]
    assert epochs == [dict.fromkeys(DOCS, 1)] * 2
    assert min(value for name, value in unbroken(folder)[kind][-1][2].items() if name.endswith("epochs")) >= 2


@pytest.mark.parametrize("kind", KINDS)
def test_positions_restart_at_each_document_and_window(folder, kind):
    for (tokens, positions, _), _, _ in unbroken(folder)[kind]:
        assert (positions[:, 0] == 0).all()
        assert (positions[:, 1:] == np.where(tokens[:, 1:] == BOS, 0, positions[:, :-1] + 1)).all()


def test_the_metrics_count_each_sources_tokens_and_epochs(folder):
    figures = unbroken(folder)["mixture"][4][2]
    assert [figures[f"data/{name}/tokens"] for name in ("files", "tokens", "c4")] == [30 * 36, 12 * 36, 18 * 36]
    assert figures["data/tokens/epochs"] == 12 / (len(tokens_of(OTHERS)) // 37)


TRAINED = [
    ("stream", {"shard": 3, "data__document_masking": False}),
    ("mixture", {"cp": 3, "rotate": "alltoall"}),
    ("cached", {"pp": 3}),
    ("stream", {"tp": 2, "pp": 2, "data__document_masking": False}),
    ("mixture", {"shard": 2, "tp": 2}),
    ("cached", {"pp": 2, "cp": 2}),
]


@functools.cache
def traces(folder, ranks):
    chosen = [index for index, (_, layout) in enumerate(TRAINED) if ranks_of(layout) == ranks]
    configs = [config_of(folder, TRAINED[index][0], steps=3, **TRAINED[index][1]) for index in chosen]
    by_case = zip(*run_ranks(ranks, "cpu", each, trace, configs), strict=True)
    return dict(zip(chosen, zip(configs, by_case, strict=True), strict=True))


@pytest.mark.slow(except_first=2)
@pytest.mark.parametrize("case", TRAINED, ids=lambda case: f"{case[0]}-{case_id(case[1])}")
def test_trains_as_one_process_does(folder, case):
    result = against_one_process(*traces(folder, ranks_of(case[1]))[TRAINED.index(case)])
    assert result.ok, result


def packed_and_alone(world, config):
    job = build_job(config, world)
    for _ in range(2):
        job.step(job.feed.next())
    model, pairs = job.model.stages[0], []
    for tokens, positions, labels in zip(*job.feed.next().local_batches[0], strict=True):
        packed = torch.nn.functional.cross_entropy(model(tokens[None], positions[None])[0], labels, reduction="none")
        split_points = ((tokens[1:] == BOS).nonzero()[:, 0] + 1).tolist()
        for ids, targets, losses in zip(
            *(part.tensor_split(split_points) for part in (tokens, labels, packed)), strict=True
        ):
            pairs.append((losses.mean().item(), model(ids[None], labels=targets[None]).item() / len(ids)))
    return np.array(pairs).T


def test_a_masked_document_has_the_loss_that_it_has_alone(folder):
    configs = [
        config_of(folder, "cached", lr=0.05, lr_scheduler__warmup_steps=0, data__document_masking=masking)
        for masking in (True, False)
    ]
    masked, unmasked = run_ranks(1, "cpu", each, packed_and_alone, configs)[0]
    assert masked.shape[1] > 24
    assert np.abs(masked[0] - masked[1]).max() < 1e-5 < 1e-2 < np.abs(unmasked[0] - unmasked[1]).max()


def until_refused(world, config):
    recipe = runnable_recipe(config, world.size)
    feed = open_feed(recipe, tokenizer(), Meshes(recipe.layout, "cpu"), world)
    feed.next()
    position = feed.state()["sources"][0]["taken"]
    with pytest.raises(InputError, match="token 887 has the id 101"):
        feed.next()
    return position


def slow_to_open(world):
    compat.set_timeout(dist.group.WORLD, timedelta(seconds=0.5))
    began = world.open_in_turn(lambda: (time.monotonic(), time.sleep(1.5 * (world.rank == 0)))[0])
    compat.set_timeout(dist.group.WORLD, timedelta(seconds=300))
    return began


def test_reading_ahead_moves_neither_the_position_nor_an_error(tmp_path):
    np.save(tmp_path / "a.npy", [1] * (24 * 37 - 1) + [101])
    config = tiny(dataset=None, data=tmp_path / "a.npy", data__shuffle=False)
    assert run_ranks(2, "cpu", until_refused, config) == [12, 12]


@pytest.mark.slow
def test_the_other_ranks_wait_for_the_one_that_prepares_beyond_the_timeout():
    first, second = run_ranks(2, "cpu", slow_to_open)
    assert second >= first + 1.5


@pytest.mark.slow
def test_a_whole_job_resumes_on_fewer_ranks(folder, tmp_path):
    def job(name, ranks, steps):
        held_out = {"validation__enable": True, "validation__dataset_path": folder / "held_out", "validation__freq": 2}
        saving = {"checkpoint__enable": True, "lr_scheduler__total_steps": 4, "metrics__log_freq": 1}
        config = config_of(folder, "mixture", dump=tmp_path / name, steps=steps, **held_out, **saving)
        run_ranks(ranks, "cpu", train, config)
        return rows(tmp_path / name)

    job("broken", 3, 2)
    broken, whole = job("broken", 2, 4), job("whole", 1, 4)
    assert [step for step, row in whole.items() if "val_loss" in row] == [2, 4]
    for step, row in whole.items():
        names = [name for name in row if name.startswith(("loss", "val_", "data/"))]
        assert [broken[step][name] for name in names] == pytest.approx([row[name] for name in names], abs=1e-4)
    assert whole[4]["data/files/tokens"] == 24 * 36
