"""A run that an earlier release began opens its files as it did, and no longer trains on held-out ones."""

import bz2
import collections
import json
import lzma
import re
from unittest import mock

import numpy as np
import pytest

from tests.chats import said, save_chats
from tests.data.chat.helpers import BRIEF
from tests.data.corpora import Reader, documents, jsonl, on_text, save_jsonl, sources, tokenizer, whole_documents
from tests.data.server import serving
from tests.helpers import tiny
from torchtitan.config.keys import flatten
from torchtitan.data import loader
from torchtitan.data.accounting import DataReport
from torchtitan.data.files.contents import contents_of
from torchtitan.data.loader import open_mixture
from torchtitan.data.migrate import IN_PIECES, pieces_key, spec_from_checkpoint, spec_in_run
from torchtitan.data.opening import open_corpus
from torchtitan.data.remote.discovery import list_files, listing_for
from torchtitan.data.saved_position import SavedData
from torchtitan.data.spec import held_out_sources, training_sources
from torchtitan.data.stream.loader import alone
from torchtitan.data.tokens.job_rule import for_job
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.schedule import timeline_of


def opened(job, listings=None, saved=None):
    reader, config = Reader.__new__(Reader), tiny(**on_text(**job))
    reader.size = config.training.global_batch_size
    reader.mixture = open_mixture(config, tokenizer(), 2256, timeline_of(config, reader.size), listings, saved)
    if saved:
        reader.mixture.restore(saved.state)
    return reader


def resumed(job, saved):
    remote = {key: each for key, each in saved.state.get("listings", {}).items() if "files" in each}
    return opened(job, remote, saved)


def saved_by(reader, **changes):
    return SavedData(reader.state() | changes, reader.mixture.fingerprint)


def as_version_2(reader):
    saved = saved_by(reader, format_version=2)
    saved.state["listings"] = {key: each for key, each in saved.state.get("listings", {}).items() if "files" in each}
    for source in saved.state["sources"]:
        source.pop("epoch", None)
    return saved


def begun_on_all(folder, job, steps):
    """A run whose files were named so that no filter left any out. `b.*` then becomes `b_val.*`."""
    first = opened(job)
    before = first.steps(steps)
    saved, after = as_version_2(first), first.steps(40)
    (held_out,) = folder.glob("b.*")
    held_out.rename(held_out.with_stem("b_val"))
    return before, saved, after


def through_resumes(job, saved, steps):
    """Each step from a new process, which must give what one process gives."""
    whole, found = resumed(job, saved), []
    for _ in range(steps):
        reader = resumed(job, saved)
        found.append(reader.steps(1)[0])
        saved = saved_by(reader)
    assert (np.array(found) == whole.steps(steps)).all()
    return np.array(found), whole


@pytest.mark.parametrize("shuffle", [True, False])
def test_token_files_keep_their_order_without_the_held_out_windows(tmp_path, log, shuffle):
    for name, ids in {"a": (0, 500), "b": (1000, 1400), "c": (500, 1000)}.items():
        np.save(tmp_path / f"{name}.npy", np.arange(*ids))
    job = {"data": tmp_path, "seq_len": 15, "batch": 4, "local": 4, "data__shuffle": shuffle}
    before, saved, after = begun_on_all(tmp_path, job, 5)
    found, reader = through_resumes(job, saved, 20)
    assert found.reshape(-1, 16).tolist() == [row for row in after.reshape(-1, 16).tolist() if max(row) < 1000][:80]
    assert reader.metrics().lost_tokens == 1000 - 16 * len({row[0] for row in after.reshape(-1, 16) if max(row) < 1000})
    log.clear()
    resumed(job, saved)
    assert log.text.count("b_val.npy. It skips them") == 1

    longer, _ = through_resumes(job | {"seq_len": 22}, saved, 7)
    tokens = [*before[before < 1000], *longer.ravel()]
    assert max(tokens) < 1000 and len(set(tokens)) == len(tokens)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("is_chat", [False, True])
def test_text_and_conversations_finish_their_epoch_without_the_held_out_files(tmp_path, streamed, is_chat):
    folder = tmp_path / "data"
    for name in "abc":
        texts = [f"{name}{index}." for index in range(40)]
        folder.mkdir(exist_ok=True)
        if is_chat:
            save_chats(folder / f"{name}.jsonl", [said("user", "q", "assistant", text) for text in texts])
        else:
            save_jsonl(folder / f"{name}.jsonl", texts)
    job = {"data": folder, "seq_len": 199 if is_chat else 15, "batch": 2, "local": 2, "data__streaming": streamed}
    job |= {"data__shuffle_buffer": 30, "data__cache_dir": tmp_path / "cache"}
    job |= {"data__chat_template": "chatml"} if is_chat else {}

    def names(tokens):
        return re.findall(r"(?<![a-z])[abc]\d+\.", "\n".join(map(tokenizer().decode, tokens.tolist())))

    before, saved, after = begun_on_all(folder, job, 2)
    found, _ = through_resumes(job, saved, 6)
    later = resumed(job, saved).steps(60)
    whole = streamed and not is_chat  # its samples follow on each other
    before, after, found, later = (
        names(each.reshape((1, -1) if whole else (-1, each.shape[2]))) for each in (before, after, found, later)
    )
    assert any(name[0] == "b" for name in after) and not any(name[0] == "b" for name in later)
    kept, once = [name for name in [*before, *later] if name[0] != "b"], len(set(later))
    assert found and (once == 80 if streamed or is_chat else once > 40)
    counts = collections.Counter(kept[: once - 2])
    assert set(counts.values()) == {1}


def test_a_file_that_a_held_out_set_names_is_passed_over_at_a_url(tmp_path, log):
    for name in "ab":
        save_jsonl(tmp_path / f"data/{name}.jsonl", documents(30, name))
    job = {"data": f"file://{tmp_path}/data", "data__cache_dir": tmp_path / "cache"}
    (spec,) = training_sources(tiny(**on_text(**job)))
    first = opened(job, {spec.address: list_files(spec).model_dump(mode="json") | {"filtered": False}})
    assert {text[0] for text in first.documents(1)} == {"a", "b"}
    reader = resumed(job | {"validation__dataset_path": tmp_path / "data/b.jsonl"}, as_version_2(first))
    assert set(reader.documents(12)) == set(documents(30, "a")) and "skips them" in log.text
    with pytest.raises(InputError, match="Every file that this run reads"):
        resumed(job | {"validation__dataset_path": tmp_path / "data"}, as_version_2(first))


def test_a_signed_url_that_is_listed_again_keeps_the_files_that_the_run_began_with(tmp_path):
    save_jsonl(tmp_path / "data/a.jsonl", documents(3, "a"))
    (spec,) = training_sources(tiny(**on_text(data=f"file://{tmp_path}/data")))
    for filtered in (False, True):
        stored = list_files(spec).model_dump(mode="json") | {"filtered": filtered, "had_queries": True, "files": []}
        listing = listing_for(spec, {spec.address: stored})
        assert len(listing["files"]) == 1 and listing["filtered"] == filtered


def test_a_run_that_trained_on_a_mask_as_tokens_passes_over_it_and_applies_it(tmp_path, log):
    (folder := tmp_path / "data").mkdir()
    np.save(folder / "token_ids.npy", np.arange(2, 502))
    np.save(folder / "labels_mask.npy", np.arange(500) % 2)
    np.save(tmp_path / "all.npy", np.concatenate([np.load(file) for file in sorted(folder.iterdir())]))
    first = Reader(data=tmp_path / "all.npy")
    first.steps(1)
    reader = resumed({"data": folder}, as_version_2(first))
    assert reader.mixture.fingerprint == first.mixture.fingerprint and reader.mixture.sources[0].is_masked
    windows = reader.windows()
    assert (windows.masked == (windows.tokens % 2 == 0)).all()
    assert reader.steps(5).min() >= 2 and "follows the loss masks" in log.text
    config = tiny(**on_text(data=folder), validation__split=0.1)
    (side,) = held_out_sources(config).values()
    assert len(spec_in_run(side, config.data, reader.mixture.listings).overrides.files) == 2
    for saved in (as_version_2(first), saved_by(reader)):
        assert len(spec_from_checkpoint(side, config.data, saved, flatten(config)).overrides.files) == 2
    assert not spec_from_checkpoint(side, config.data, saved_by(first), flatten(config)).overrides.files


@pytest.mark.parametrize("streamed", [False, True])
def test_a_run_that_began_in_pieces_keeps_them_and_its_held_out_side(tmp_path, streamed):
    (tmp_path / "a.txt").write_text(" ".join(f"word{index}" for index in range(9000)))
    job = {"data": tmp_path / "a.txt", "validation__split": 0.3, "data__streaming": streamed, "seq_len": 999}
    job["data__cache_dir"] = tmp_path / "cache"
    config = tiny(**on_text(**job))
    (side,) = held_out_sources(config).values()
    (in_pieces,) = (spec_in_run(each, config.data, {pieces_key(side): IN_PIECES}) for each in training_sources(config))
    with mock.patch.object(loader, "training_sources", return_value=[in_pieces]):
        first = opened(job)
    first.steps(1)
    assert first.mixture.fingerprint != opened(job).mixture.fingerprint
    saved = as_version_2(first)
    spelled_otherwise = flatten(config) | {"training.dataset_path": f"{tmp_path}/./a.txt"}
    assert spec_from_checkpoint(side, config.data, saved, spelled_otherwise).overrides.piece_size
    for _ in range(2):  # also from a checkpoint that the resumed job saves
        reader = resumed(job, saved)
        assert (reader.steps(1) == first.steps(1)).all()
        for spec in (
            spec_in_run(side, config.data, reader.mixture.listings),
            spec_from_checkpoint(side, config.data, saved, flatten(config)),
        ):
            corpus = open_corpus(spec, config.data, tokenizer(), 2256)
            pieces = whole_documents(corpus.read([0], corpus.size, False).tokens[0])
            assert len(pieces) > 1 and max(map(len, pieces)) <= 8192
        saved = SavedData(json.loads(json.dumps(reader.state())), reader.mixture.fingerprint)


def test_a_run_that_ignored_its_loss_masks_applies_them_in_the_same_order_and_says_so_once(tmp_path, log):
    np.arange(2, 502, dtype="<u2").tofile(tmp_path / "a.ds")
    job = {"data": tmp_path, "data__token_dtype": "uint16", "seq_len": 9, "batch": 2, "local": 2}
    first = opened(job)
    first.steps(2)
    saved, contents = as_version_2(first), contents_of(first.mixture.sources[0].corpus)
    (np.arange(2, 502) % 3 > 0).tofile(tmp_path / "a.ds.loss")
    for _ in range(2):
        reader = resumed(job, saved)
        windows, saved = reader.windows(), saved_by(reader)
        assert contents_of(reader.mixture.sources[0].corpus) == contents
        assert (windows.tokens == first.windows().tokens).all()
        assert (windows.masked == (windows.tokens % 3 == 0)).all() and windows.masked.any()
    assert log.text.count("follows the loss masks of 1 file of") == 1


def unread_files(reader, job):
    report = DataReport(reader.mixture, tiny(**on_text(**job)))
    report.log_sources()
    return [count for name, count in report.metrics().items() if name.endswith("/unread_files")]


@pytest.fixture
def url(tmp_path, monkeypatch):
    """The URL at which `tmp_path` is served."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tmp_path) as server:
        yield server.url


@pytest.mark.parametrize("kind", ["cached", "streamed", "at a URL", "over HTTP"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_files_that_a_run_never_listed_come_from_its_next_epoch_on(tmp_path, url, log, kind, is_chat):
    def content(name):
        texts = [f"{name}{index}." for index in range(30)]
        chats = "".join(json.dumps({"messages": said("user", "q", "assistant", text)}) + "\n" for text in texts)
        return (chats if is_chat else jsonl(texts)).encode()

    (folder := tmp_path / "data").mkdir()
    for name in "bd":
        (folder / f"{name}.jsonl").write_bytes(content(name))
    location = {"at a URL": f"file://{folder}", "over HTTP": f"{url}/data/*"}.get(kind, folder)
    job = {"data": location, "data__streaming": kind == "streamed"}
    job |= {"seq_len": 199 if is_chat else 29, "batch": 1, "local": 1, "data__cache_dir": tmp_path / "cache"}
    job |= {"data__shuffle_buffer": 20} | ({"data__chat_template": "chatml"} if is_chat else {})
    (spec,) = training_sources(tiny(**on_text(**job)))
    first = opened(job, {spec.address: listing_for(spec, {}) | {"filtered": False}} if spec.is_remote else None)
    first.steps(2)
    saved = as_version_2(first)
    (folder / "a.jsonl.xz").write_bytes(lzma.compress(content("a")))
    (folder / "c.jsonl.bz2").write_bytes(bz2.compress(content("c")))

    def resume(saved):
        reader = opened(
            job, {spec.address: listing_for(spec, saved.state["listings"])} if spec.is_remote else {}, saved
        )
        assert reader.mixture.sources[0].is_known_as(saved.fingerprint)
        return reader

    reader, later = resume(saved), []
    assert unread_files(reader, job) == [2] and "began without 2 files" in log.text
    while True:
        rows, expected, reader = reader.steps(1), first.steps(1), resume(saved_by(reader))
        if unread_files(reader, job) == [0]:
            break
        assert (rows == expected).all()
    assert first.metrics().epochs > 1
    while reader.metrics().epochs < 2:
        later, rows = [*later, *rows.ravel()], reader.steps(1)
    names = re.findall(r"(?<![a-z])[a-d]\d+\.", tokenizer().decode([*later, *rows.ravel()]))
    assert {name[0] for name in names} == {*"abcd"}
    if kind == "cached" and not is_chat:  # whose samples cut through names
        assert len(later) + rows.size > reader.metrics().size - 30
    else:
        assert len(set(names)) >= 119  # the first may have begun in the step before


def test_a_late_file_that_another_source_names_stays_with_that_one(tmp_path):
    save_jsonl(tmp_path / "data/a.jsonl", documents(30, "a"))
    job = {"data": tmp_path / "data", "data__cache_dir": tmp_path / "cache"}
    first = opened(job)
    first.steps(1)
    (missed := tmp_path / "data/b.jsonl.xz").write_bytes(lzma.compress(jsonl(documents(30, "b")).encode()))
    both = job | {"data": None, "data__sources": sources({"path": tmp_path / "data"}, {"path": missed})}
    reader = resumed(both, as_version_2(first))
    assert not unread_files(reader, both) and reader.mixture.position.next_sample == (12, 0)
    assert resumed(both, saved_by(resumed(job, as_version_2(first)))).mixture.position.next_sample == (12, 0)


def test_a_template_that_a_resume_adds_takes_its_tokens_from_plain_text_and_the_stream_goes_on(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", [f"{text} <|eot_id|>" for text in documents(200)])
    job, eot = {"data": path, "data__streaming": True, "data__shuffle_buffer": 5}, tokenizer().special_ids["<|eot_id|>"]

    def launch(saved, **changes):
        config = tiny(**on_text(**job | changes))
        recipe = check_recipe(config, 1, 2256)
        loaded = for_job(tokenizer(), config, recipe.shape, saved.tokenizer_files if saved else None)
        mixture = open_mixture(config, loaded, 2256, recipe.timeline, saved=saved)
        if saved:
            assert mixture.fingerprint == saved.fingerprint
            mixture.restore(saved.state)
        mixture.start(alone())
        mixture.advance(step := mixture.read(range(12)))
        return step.batch.tokens, SavedData(json.loads(json.dumps(mixture.state())), mixture.fingerprint, loaded.files)

    tokens, saved = launch(None)
    assert eot in tokens
    for taken in (24, 36):
        tokens, saved = launch(saved, data__chat_template=BRIEF)
        assert eot not in tokens and saved.state["sources"][0]["taken"] == taken
