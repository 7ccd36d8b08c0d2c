"""What a job trains on when its files have masks, change, or are listed otherwise than when it began."""

import os
import shutil
from unittest import mock

import numpy as np
import pytest

from tests.data.corpora import Reader, documents, on_text, save_jsonl, sources, tokenizer, whole_documents
from tests.helpers import curve, tiny
from tests.jobs import SAVING, finish, refusal
from torchtitan import register_dataset
from torchtitan.config.schema import DataConfig
from torchtitan.data.files import contents
from torchtitan.data.opening import open_corpus, open_data
from torchtitan.data.registry import REGISTERED
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.mesh import Meshes
from torchtitan.training.feed import open_feed
from torchtitan.training.preview import preview_step


def save_shards(folder, count=600):
    folder.mkdir()
    for index in range(count):
        np.save(folder / f"{index:03}.npy", np.random.default_rng(index).integers(50, size=5000, dtype="u2"))
    return folder


def test_a_resume_notices_one_replaced_shard_among_many(tmp_path):
    folder = save_shards(tmp_path / "tokens")
    assert "the job takes 0.000" in finish(tmp_path / "run", dataset=None, data=folder, steps=2)
    before = Reader(data=folder).mixture.fingerprint
    os.utime(folder / "000.npy")
    assert "Accepting" not in finish(tmp_path / "run", dataset=None, data=folder, steps=3)
    np.save(folder / "001.npy", np.zeros(5000, "u2"))
    assert Reader(data=folder).mixture.fingerprint == before
    assert "001.npy" in refusal(tmp_path / "run", dataset=None, data=folder, steps=4)
    log = finish(tmp_path / "run", dataset=None, data=folder, steps=4, checkpoint__accept_changes="dataset")
    assert "The data starts from its beginning" in log


@pytest.mark.parametrize("is_large", [False, True])
def test_a_resume_notices_a_small_edit_of_a_streams_only_file(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(contents, "HASHED_BYTES", 0 if is_large else 2**30)
    file = save_jsonl(tmp_path / "a.jsonl", documents(20_000))

    def opened():
        return open_data(SourceSpec(path=str(file)), DataConfig(streaming=True), tokenizer(), 2256)

    before = contents.contents_of(first := opened())
    before = contents.BackgroundHasher(first, before).contents() if is_large else before
    with monkeypatch.context() as patch:
        patch.setattr(contents, "hash_file", None)  # an unchanged file is not read
        patch.setattr(contents, "_hash_group", None)
        assert contents.contents_of(opened(), before) == before
    file.write_text(file.read_text().replace("doc500:", "new500:"))
    text = opened()
    assert text.identity == first.identity
    with pytest.raises(InputError, match=r"has changed .*a\.jsonl"):
        contents.check_contents("a", text, before, contents.contents_of(text, before), accepted=False)


def test_a_large_source_resumes_after_a_copy_and_hashes_only_what_was_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "HASHED_TOKENS", 0)
    monkeypatch.setattr(contents, "MOST_GROUPS", 4)
    folder = save_shards(tmp_path / "tokens", 8)

    def opened(path):
        return open_corpus(SourceSpec(path=str(path)), DataConfig(), tokenizer(), 2256)

    unhashed = contents.contents_of(opened(folder))
    before = contents.BackgroundHasher(opened(folder), unhashed).contents()
    copy = opened(shutil.copytree(folder, tmp_path / "copy", copy_function=shutil.copy))
    contents.check_contents("a", copy, before, contents.contents_of(copy, before), accepted=False)
    with pytest.raises(InputError, match="before the run had hashed them"):
        contents.check_contents("a", copy, unhashed, contents.contents_of(copy, unhashed), accepted=False)

    os.utime(folder / "005.npy", (0, 0))
    monkeypatch.setattr(contents, "_hash_group", hash_group := mock.Mock(wraps=contents._hash_group))
    contents.check_contents("a", opened(folder), before, contents.contents_of(opened(folder), before), accepted=False)
    assert [file.name for call in hash_group.call_args_list for file in call.args[0]] == ["004.npy", "005.npy"]


def test_a_checkpoint_has_the_digests_of_a_large_source(tmp_path):
    config = tiny(**on_text(data=save_shards(tmp_path / "tokens", 3)))
    saved = run_ranks(1, "cpu", state_of_a_large_source, config)[0]
    assert [bool(digest) for _, digest in saved["sources"][0]["contents"]["groups"]] == [True] * 3


def state_of_a_large_source(world, config):
    recipe = runnable_recipe(config, world.size, tokenizer().vocab_size)
    with mock.patch.object(contents, "HASHED_TOKENS", 0):
        return open_feed(recipe, tokenizer(), Meshes(recipe.layout, "cpu"), world).state()


def test_a_plugins_held_out_set_is_never_stale(tmp_path):
    texts = documents(300)
    register_dataset("changing", lambda: texts, lambda text: text)

    def opened():
        return open_corpus(SourceSpec("changing"), DataConfig(cache_dir=str(tmp_path)), tokenizer(), 2256)

    try:
        assert opened().files[0].folder == opened().files[0].folder
        texts[-1] = "Another text."
        corpus = opened()
    finally:
        del REGISTERED["changing"]
    assert whole_documents(corpus.read([0], corpus.size, False).tokens[0]) == texts


def test_held_out_text_of_a_local_copy_is_never_stale(tmp_path):
    file = save_jsonl(tmp_path / "copy/a.jsonl", documents(8000))
    for word in ("doc500:", "new500:"):
        file.write_text(file.read_text().replace("doc500:", word))
        corpus = open_corpus(SourceSpec("c4", str(file)), DataConfig(cache_dir=str(tmp_path)), tokenizer(), 2256)
        assert word in tokenizer().decode(corpus.read([0], 20_000, False).tokens[0].tolist())


def test_the_loss_counts_only_what_a_mask_leaves_in_on_any_layout(tmp_path):
    (folder := tmp_path / "data").mkdir()
    tokens = np.random.default_rng(0).integers(50, size=17 * 64)
    np.save(folder / "input_ids.npy", tokens)
    np.save(folder / "label_mask.npy", np.arange(len(tokens)) % 17 < 5)
    job = {"dataset": None, "data": folder, "steps": 2, "seq_len": 16, "batch": 4, "local": 2}
    finish(tmp_path / "one", **job)
    # Causal attention hides the masked ends of the windows from all that counts.
    np.save(folder / "input_ids.npy", np.where(np.arange(len(tokens)) % 17 < 5, tokens, 0))
    finish(tmp_path / "two", **job, shard=2)
    one, two = (curve(tmp_path / name, "loss", "grad_norm", "loss_tokens") for name in ("one", "two"))
    assert one[0][2] == 16 and np.allclose(one, two, rtol=1e-5)


def test_data_show_gives_a_past_step_as_the_run_had_it(tmp_path):
    for name in "ab":
        np.save(tmp_path / f"{name}.npy", np.random.default_rng(ord(name)).integers(50, size=5000))

    def job(batch, weight, steps):
        mixed = sources({"path": tmp_path / "a.npy", "weight": weight}, {"path": tmp_path / "b.npy"})
        return {"dataset": None, "data__sources": mixed, "batch": batch, "local": 2, "steps": steps}

    def shown(case, step):
        return preview_step(tiny(**SAVING, **case, dump=tmp_path / "run"), 1, step).samples

    before, after = job(4, 1, 4), job(8, 3, 6)
    finish(tmp_path / "run", **before)
    expected = [shown(before, 4), shown(after, 6)]
    finish(tmp_path / "run", **after)
    assert [shown(after, 4), shown(after, 6)] == expected and [*map(len, expected)] == [4, 8]
    (tmp_path / "run/checkpoint/step-4").rename(tmp_path / "gone")
    with pytest.raises(InputError, match="between steps 2 and 6"):
        shown(after, 4)


def test_weights_that_meet_their_own_data_again_get_a_note(tmp_path):
    job = {"data": save_shards(tmp_path / "shards", 2), "dataset": None, "steps": 2}
    finish(tmp_path / "parent", **job)
    job["checkpoint__initial_load_path"] = tmp_path / "parent" / "checkpoint" / "step-2"
    assert "trained on this same data" in finish(tmp_path / "same", **job)
    assert "trained on this same data" not in finish(
        tmp_path / "other", **job | {"data": save_shards(tmp_path / "b", 3)}
    )


@pytest.mark.slow
def test_data_show_follows_a_rewind_past_later_checkpoints(tmp_path):
    np.save(tmp_path / "a.npy", np.random.default_rng(0).integers(50, size=5000))
    job = {"dataset": None, "data": tmp_path / "a.npy", "layers": 1, "checkpoint__interval": 1}
    finish(tmp_path / "run", **job, steps=3)

    def shown(step, **changes):
        return preview_step(tiny(**SAVING | job | changes, steps=9, dump=tmp_path / "run"), 1, step).samples

    assert shown(4, checkpoint__load_step=1, data__skip_steps=2) == shown(5)
