"""Indexed sources: the cache, token files, `sample`, and what a resume makes of changed settings."""

import numpy as np
import pytest

from tests.data.corpora import (
    BOS,
    EOS,
    Reader,
    documents,
    save_jsonl,
    save_megatron,
    sources,
    tokenizer,
    tokens_of,
    whole_documents,
)
from tests.helpers import tiny
from tests.tokenizer.kinds import save_hf
from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ReadOptions
from torchtitan.data.documents.texts import files_text
from torchtitan.data.opening import open_corpus
from torchtitan.data.spec import SourceSpec, check_datasets
from torchtitan.data.tokens import folder_writer
from torchtitan.data.tokens.cache import cached_tokens
from torchtitan.data.tokens.preparation import prepare
from torchtitan.errors import InputError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe.resolve import check_recipe
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.tokenizer.rule import FIRST_RULE

DOCS = documents(60)
IN_ORDER = {"data__shuffle": False}


def everything(path, cache, loaded=None, field="text"):
    corpus = open_corpus(
        SourceSpec(path=str(path), text_field=field), DataConfig(cache_dir=str(cache)), loaded or tokenizer(), 2256
    )
    tokens, opens, _ = corpus.read([0], corpus.size, documents=True)
    # Any stretch sees the same boundaries as the whole.
    for start in range(0, corpus.size - 5, 3):
        assert corpus.read([start], 5, documents=True).opens[0].tolist() == opens[0, start : start + 5].tolist()
    return tokens[0].tolist(), opens[0].nonzero()[0].tolist()


def test_unshuffled_samples_are_the_packed_documents(tmp_path, log):
    save_jsonl(tmp_path / "a.jsonl", [*DOCS[:30], "", None])
    (tmp_path / "b.txt").write_text(DOCS[30])
    save_jsonl(tmp_path / "c.json.gz", DOCS[31:])
    expected = tokens_of(DOCS)
    epoch = expected[: len(expected) // 37 * 37]
    assert Reader(data=tmp_path, **IN_ORDER).steps(3).ravel().tolist() == (epoch * 2)[: 3 * 12 * 37]
    assert "Skipped 2 records" in log.text


def test_the_cache_is_keyed_by_content_field_and_tokenizer(tmp_path):
    cache, hf = tmp_path / "cache", load_tokenizer(save_hf(tmp_path, {"eos_token": "</s>"}))

    def entries():
        return len(list(cache.glob("*/*/tokens.bin")))

    assert everything(save_jsonl(tmp_path / "a.jsonl", ["one"]), cache)[0] == tokens_of(["one"])
    assert everything(save_jsonl(tmp_path / "b.jsonl", ["one"]), cache)[0] == tokens_of(["one"])
    assert entries() == 1
    assert everything(save_jsonl(tmp_path / "a.jsonl", ["two"]), cache)[0] == tokens_of(["two"])
    assert everything(tmp_path / "a.jsonl", cache, field="url")[0] == tokens_of(["x"])
    assert everything(tmp_path / "a.jsonl", cache, hf)[0] == [*hf.encode("two"), hf.eos_id]
    assert entries() == 4


def race(world, path, cache):
    text, opened, loaded = files_text([path], ReadOptions(), "one identity"), [], tokenizer()
    noting = text._replace(open=lambda *place: opened.append(place) or text.open(*place))
    world.sum([0])
    stored = cached_tokens(noting, loaded, cache).tokens
    return stored.read(0, stored.length).tolist(), len(opened)


def test_racing_ranks_tokenise_once_and_agree(tmp_path):
    texts = documents(10_000)
    results = run_ranks(3, "cpu", race, save_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "cache")
    tokens, reads = zip(*results, strict=True)
    assert tokens == (tokens_of(texts),) * 3
    assert sum(reads) == 1


def test_a_failure_leaves_nothing_that_passes_for_a_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_writer, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(folder_writer, "_BATCH_RECORDS", 2)
    path = save_jsonl(tmp_path / "a.jsonl", DOCS)
    path.write_text(path.read_text() + "{")
    for _ in range(2):
        with pytest.raises(InputError, match="line 61"):
            everything(path, tmp_path / "cache")


def test_a_damaged_cache_is_made_again(tmp_path):
    path, cache = save_jsonl(tmp_path / "a.jsonl", DOCS), tmp_path / "cache"
    for name in ("tokens.bin", "tokens.starts", "tokens.manifest"):
        before = everything(path, cache)
        next(cache.glob(f"*/*/{name}")).write_bytes(b"cut")
        assert everything(path, cache) == before


def test_a_cache_that_cannot_be_written_names_the_key(tmp_path):
    path = save_jsonl(tmp_path / "a.jsonl", DOCS)
    with pytest.raises(InputError, match=r"data\.cache_dir"):
        everything(path, path)


def test_sample_is_english_and_stands_in_for_c4_test(tmp_path, monkeypatch, log):
    monkeypatch.chdir(tmp_path)
    steps = Reader().steps(4)
    assert tokenizer().decode(steps.ravel().tolist()).count(" the ") > 10
    assert (Reader(dataset="c4_test").steps(4) == steps).all()
    assert "uses `sample` instead" in log.text
    with pytest.raises(InputError, match=r'c4_test has no files.*training.dataset = "sample"'):
        Reader(dataset="c4_test", model__flavor="8B")
    save_jsonl(tmp_path / "tests/assets/c4_test/data.json", DOCS)
    assert whole_documents(Reader(dataset="c4_test", **IN_ORDER).steps(1).ravel())[:3] == DOCS[:3]


@pytest.mark.parametrize("kind", ["npy", "folder", "megatron", "megatron.idx", "megatron32.bin", "text"])
def test_token_files_are_used_as_they_are_with_their_documents(tmp_path, kind):
    docs = [tokens_of([text]) for text in DOCS[:9]]
    path = tmp_path / kind
    if kind == "npy":
        np.save(path := path.with_suffix(".npy"), np.concatenate(docs).astype(">i4"))
    elif kind.startswith("megatron"):
        types = ("<i4", 4) if "32" in kind else ()
        save_megatron(path.with_suffix(""), [[doc[:2], doc[2:]] for doc in docs], *types)
    elif kind == "folder":
        prepare([str(save_jsonl(tmp_path / "a.jsonl", DOCS[:9]))], "text", tokenizer(), path)
    else:
        path = save_jsonl(tmp_path / "a.jsonl", DOCS[:9])
    starts = np.cumsum([0, *map(len, docs[:-1])]).tolist()
    assert everything(path, tmp_path / "cache") == (tokens_of(DOCS[:9]), starts)


def test_boundaries_need_no_special_tokens(tmp_path):
    bare = load_tokenizer(save_hf(tmp_path)).with_rule(FIRST_RULE)
    first = len(bare.encode(DOCS[0]))
    assert everything(save_jsonl(tmp_path / "a.jsonl", DOCS[:2]), tmp_path / "cache", bare)[1] == [0, first]


def test_one_token_that_is_both_bos_and_eos(tmp_path):
    both = load_tokenizer(save_hf(tmp_path, {"bos_token": "</s>", "eos_token": "</s>"}))
    np.save(tmp_path / "a.npy", [7, 7, 1, 1, 7, 7, 1, 7, 7])
    assert everything(tmp_path / "a.npy", tmp_path, both)[1] == [0, 3, 7]


def test_windows_run_across_files_and_positions_restart(tmp_path):
    for name, tokens in {"a": [5, 5, EOS, BOS, 5], "b": [], "c": [6, 6, 6, EOS, BOS]}.items():
        np.save(tmp_path / f"{name}.npy", np.array(tokens, np.uint16))
    windows = Reader(data=tmp_path, seq_len=9, batch=1, data__document_masking=True).windows()
    assert windows.tokens.tolist() == [[5, 5, EOS, BOS, 5, 6, 6, 6, EOS, BOS]]
    assert windows.positions().tolist() == [[0, 1, 2, 0, 1, 0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (np.array([1] * 40 + [2256] + [1] * 40), "token 40 has the id 2256, outside the vocabulary of 2256"),
        (np.array([1] * 40 + [-1] * 40, np.int8), "token 40 has the id -1"),
        (np.ones(100), "one-dimensional integers"),
        (np.ones((10, 10), int), "one-dimensional integers"),
        (np.ones(0, int), "is empty"),
        (np.ones(36, int), "one sample needs 37"),
    ],
)
def test_bad_token_files(tmp_path, tokens, message):
    np.save(tmp_path / "a.npy", tokens)
    with pytest.raises(InputError, match=message):
        Reader(data=tmp_path / "a.npy", **IN_ORDER).steps(1)


@pytest.mark.parametrize(
    ("name", "keep", "message"),
    [
        ("a.npy", 200, "cut short"),
        ("m.bin", 100, "m.idx promises 200"),
        ("m.idx", 40, "cut short"),
        ("m.idx", 5, "not a Megatron index"),
        ("m.idx", None, "has no m.idx"),
    ],
)
def test_cut_token_files(tmp_path, name, keep, message):
    np.save(tmp_path / "a.npy", np.ones(100, int))
    save_megatron(tmp_path / "m", [[[1] * 100]])
    path = tmp_path / name
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=message):
        Reader(data=tmp_path)


@pytest.mark.parametrize("streaming", [False, True])
def test_text_with_no_documents_or_too_small_a_model(tmp_path, streaming):
    with pytest.raises(InputError, match="no documents"):
        Reader(data=save_jsonl(tmp_path / "a.jsonl", ["", None]), data__streaming=streaming)
    with pytest.raises(InputError, match="smaller than the tokenizer's 2256"):
        Reader(data=save_jsonl(tmp_path / "a.jsonl", DOCS), model__vocab_size=2000, data__streaming=streaming)


def test_the_fingerprint_follows_the_tokens_alone(tmp_path):
    def fingerprint(name, tokens):
        np.save(tmp_path / name, tokens)
        return Reader(data=tmp_path / name).mixture.fingerprint

    tokens = np.arange(100)
    assert (
        fingerprint("a.npy", tokens) == fingerprint("b.npy", tokens.astype("u2")) != fingerprint("c.npy", tokens[::-1])
    )


def test_a_longer_sequence_goes_on_from_the_same_token(tmp_path, log):
    np.save(tmp_path / "a.npy", np.arange(2000))
    first, second = (Reader(data=tmp_path / "a.npy", seq_len=length, **IN_ORDER) for length in (9, 19))
    first.steps(3)
    second.mixture.restore(first.state())
    assert second.steps(1).ravel()[0] == 360
    assert "training.seq_len was 9" in log.text


def test_new_weights_apply_from_where_each_source_was(tmp_path, log):
    np.save(tmp_path / "a.npy", np.arange(1000))
    np.save(tmp_path / "b.npy", np.arange(1000, 2000))

    def mixture(weight):
        mixed = sources({"path": tmp_path / "a.npy", "weight": weight}, {"path": tmp_path / "b.npy"})
        return Reader(data__sources=mixed, seq_len=9, batch=4, **IN_ORDER)

    first, second = mixture(1), mixture(3)
    assert first.steps(2)[..., 0].ravel().tolist() == [0, 1000, 10, 1010, 20, 1020, 30, 1030]
    second.mixture.restore(first.state())
    assert sorted(second.steps(1)[0, :, 0]) == [40, 50, 60, 1040]
    assert "weights of data.sources have changed" in log.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": "c5"}, "training.dataset = 'c5' is unknown"),
        ({"data": "a.txt"}, "reads no files"),
        ({"data__sources": sources({"weight": 2})}, r"data.sources\[0\] names no data"),
        ({"data__sources": sources({"path": "a"}, {"dataset": "b"})}, r"data.sources\[1\].dataset = 'b'"),
        ({"validation__enable": True, "validation__dataset": "c5"}, "validation.dataset = 'c5'"),
        ({"validation__enable": True, "validation__steps": 0}, "would score nothing"),
    ],
)
def test_names_are_checked_without_opening_anything(changes, message):
    with pytest.raises(InputError, match=message):
        check_datasets(tiny(**changes))


def test_a_plugins_name_is_checked_when_it_is_opened():
    for name in ("C4", "wikipedia", "owner/name", "owner/name:en:test", "owner/name::test"):
        check_datasets(tiny(dataset=name))
    check_datasets(tiny(dataset="mine", plugins="mine.py"))
    with pytest.raises(InputError, match="'mine' is unknown"):
        Reader(dataset="mine", plugins="mine.py")


def test_loader_settings_say_when_they_do_nothing():
    assert "nothing is streamed" in check_recipe(tiny(training__dataloader__num_workers=2), 1).notes()[0]
    assert not check_recipe(tiny(training__dataloader__num_workers=2, dataset="c4"), 1).notes()
