"""Which of a location's files are read, here and at a URL."""

import json
import lzma

import datasets
import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import Reader, documents, jsonl, open_tokens, save_c4, save_jsonl, sources, tokenizer
from tests.data.server import serving
from tests.helpers import tiny
from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.files.listing import select
from torchtitan.data.files.splits import KEYWORDS, WantedSplit
from torchtitan.data.opening import open_data
from torchtitan.data.spec import SourceSpec, check_datasets, held_out_sources, training_sources
from torchtitan.errors import InputError
from torchtitan.storage import transport

CARD = """---
configs:
- config_name: default
  data_files:
  - split: train
    path: data/*/*
  - split: holdout
    path: extra/*
- config_name: sample-10BT
  data_files:
  - split: train
    path: sample/10BT/*
- config_name: sample-100BT
  data_dir: sample/100BT
---
"""


def texts_of(spec, cache):
    text = open_data(spec, DataConfig(streaming=True, cache_dir=str(cache / ".cache")), tokenizer(), 2256)
    return [piece.text for shard in range(len(text.sizes)) for piece in text.open(shard, FileCursor())]


def save_named(folder, *names):
    """Each file holds its own name."""
    for name in names:
        save_jsonl(folder / name, [name])
    return folder


@pytest.fixture(params=["local", "file", pytest.param("http", marks=pytest.mark.server)])
def address(request, tmp_path, monkeypatch):
    """Gives the location of a folder or file in `tmp_path`."""
    if request.param != "http":
        yield lambda name="": f"{'file://' if request.param == 'file' else ''}{tmp_path / name}"
        return
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(tmp_path) as server:
        yield lambda name="": f"{server.url}/{name}" if (tmp_path / name).is_file() else f"{server.url}/{name}*"


def test_the_keywords_are_those_of_datasets():
    assert {str(split): words for split, words in datasets.data_files.SPLIT_KEYWORDS.items()} == KEYWORDS


def test_every_kind_of_location_has_the_same_files(tmp_path, address, log):
    save_named(tmp_path, "a.jsonl", "train.jsonl", "dev.jsonl", "b-eval_1.jsonl", "contest.jsonl", ".a.jsonl")
    (tmp_path / "c.jsonl.xz").write_bytes(lzma.compress(jsonl(["c"]).encode()))
    for name in ("dataset_info.json", "state.json", "README.md", "notes.pdf"):
        (tmp_path / name).write_text("{}")
    assert texts_of(SourceSpec(path=address()), tmp_path) == ["a.jsonl", "c", "contest.jsonl", "train.jsonl"]
    assert "Leaving out 2 files of other splits" in log.text and "Leaving out 1 file of other types" in log.text
    assert texts_of(SourceSpec(path=address(), held_out=True), tmp_path) == ["dev.jsonl"]
    assert texts_of(SourceSpec(path=address("dev.jsonl")), tmp_path) == ["dev.jsonl"]


def test_a_copy_of_c4_gives_only_the_split_that_is_named(tmp_path, address):
    save_c4(save_c4(tmp_path, ["trained"], 1), ["held"], 1, split="validation")
    assert texts_of(SourceSpec("c4", address("en/")), tmp_path) == ["trained"]
    assert texts_of(SourceSpec("c4_validation", address("en/"), held_out=True), tmp_path) == ["held"]


@pytest.mark.parametrize("enable", [True, False])
def test_a_file_that_a_held_out_set_names_is_not_trained_on(tmp_path, address, enable, log):
    save_named(tmp_path, "a.jsonl", "b.jsonl", "c.jsonl")
    held_out = {"validation__dataset_path": address("b.jsonl"), "validation__enable": enable}
    config = tiny(dataset=None, data=address(), validation__sources=sources({"path": address("c.jsonl")}), **held_out)
    assert texts_of(*training_sources(config), tmp_path) == ["a.jsonl"]
    assert "that validation.sources[0].path holds out" in log.text
    assert [texts_of(spec, tmp_path) for spec in held_out_sources(config).values()] == [["b.jsonl"], ["c.jsonl"]]
    with pytest.raises(InputError, match=r"validation\.dataset_path holds out all of"):
        texts_of(*training_sources(tiny(dataset=None, data=address("b.jsonl"), **held_out)), tmp_path)


def test_a_held_out_file_is_known_through_a_link(tmp_path):
    folder = save_named(tmp_path / "data", "a.jsonl", "b.jsonl")
    (tmp_path / "held.jsonl").symlink_to(folder / "b.jsonl")
    config = tiny(dataset=None, data=folder, validation__dataset_path=tmp_path / "held.jsonl")
    assert texts_of(*training_sources(config), tmp_path) == ["a.jsonl"]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_saved_dataset_gives_one_split_once(tmp_path, scheme):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "validation", "unlabelled")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda row: row)
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert texts_of(SourceSpec(path=f"{scheme}{tmp_path}"), tmp_path) == ["train"]
    assert texts_of(SourceSpec(path=f"{scheme}{tmp_path}", held_out=True), tmp_path) == ["validation"]
    assert texts_of(SourceSpec(path=f"{scheme}{tmp_path}/unlabelled"), tmp_path) == ["unlabelled"]


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_card_says_which_files_a_configuration_has(tmp_path, scheme):
    names = ["data/2024/a.jsonl", "extra/a.jsonl", "sample/10BT/a.jsonl", "sample/100BT/a.jsonl"]
    (save_named(tmp_path, *names, "sample/100BT/test.jsonl") / "README.md").write_text(CARD)

    def read(dataset=None):
        return texts_of(SourceSpec(dataset, f"{scheme}{tmp_path}"), tmp_path)

    named = [None, "owner/web::holdout", "owner/web:sample-10BT", "owner/web:sample-100BT"]
    assert [*map(read, named)] == [[name] for name in names]
    with pytest.raises(InputError, match="add the files of 'absent'"):
        read("owner/web:absent")
    for name in names[:2]:
        (tmp_path / name).unlink()
    with pytest.raises(InputError, match="sample-10BT or sample-100BT, and no default"):
        read()
    (tmp_path / "README.md").write_text("---\nconfigs: 3\n---\n")
    with pytest.raises(InputError, match=r"Cannot read the configurations in .*README\.md"):
        read()
    (tmp_path / "README.md").unlink()
    assert read("owner/web:sample-10BT") == [names[2]]


def kept(*names, **wanted):
    return select(names, WantedSplit(**wanted), lambda name: b"", "the path").kept


def test_a_title_is_no_split_and_neither_is_a_folder_above_the_data():
    assert kept("a.txt", "the-test-of-time.txt", "wiki.test.raw.txt", "b-val-1-of-2.txt") == [
        "a.txt",
        "the-test-of-time.txt",
    ]
    assert kept("/test/a.jsonl", "/test/train.jsonl") == ["/test/a.jsonl", "/test/train.jsonl"]
    with pytest.raises(InputError, match="no training split, only test or validation"):
        kept("dev.jsonl", "test.jsonl")


WORDS = st.sampled_from(["train", "dev", "val", "test", "eval", "web", "cache-1", "x"])


@given(st.sets(st.tuples(WORDS, WORDS, st.sampled_from(["jsonl", "arrow", "txt", "pdf"]))))
def test_each_file_is_kept_or_counted_and_none_is_both_trained_on_and_held_out(parts):
    names = ["train/train.jsonl", "dev/dev.jsonl"]
    names = sorted({*names, *("{}/{}.{}".format(*each) for each in parts)})
    selection = select(names, WantedSplit(), lambda name: b"", "the path")
    assert sorted([*selection.kept, *(name for each in selection.left_out.values() for name in each)]) == names
    assert not {*selection.kept} & {*kept(*names, held_out=True)}


def test_olmos_masks_are_applied_and_are_no_tokens(tmp_path):
    np.arange(100, dtype="<u4").tofile(tmp_path / "token_ids_part_0000.npy")
    (np.arange(100) % 2 == 0).tofile(tmp_path / "labels_mask_part_0000.npy")
    save_named(tmp_path, "dataset_statistics.json", "tokenizer/tokenizer.json")
    corpus = open_tokens(tmp_path, token_dtype="uint32")
    tokens, _, masked = corpus.read([0], 100, False)
    assert corpus.size == 100 and (masked == (tokens % 2 == 1)).all()
    with pytest.raises(InputError, match="is a loss mask"):
        open_tokens(tmp_path / "labels_mask_part_0000.npy", token_dtype="uint32")


class Hosted(LocalFileSystem):
    """Keeps the host to itself, as FTP's and HDFS's do, and gives versions as GCS does."""

    protocol, cachable, etag = "hosted", False, "first"

    def __init__(self, host):
        super().__init__()

    @staticmethod
    def _get_kwargs_from_urls(url):
        return {"host": host} if (host := url.partition("://")[2].partition("/")[0]) else {}

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.partition("://")[2].partition("/")[2] if "://" in path else path

    def unstrip_protocol(self, name):
        return f"hosted://{name}"

    def info(self, path, **options):
        return super().info(path, **options) | {"etag": Hosted.etag, "generation": "7"}


def test_a_listed_url_keeps_its_host_and_its_generation(tmp_path, monkeypatch):
    fsspec.register_implementation("hosted", Hosted, clobber=True)
    save_named(tmp_path, "a.jsonl")
    assert texts_of(SourceSpec(path=f"hosted://server:21{tmp_path}"), tmp_path) == ["a.jsonl"]
    entry = transport.describe(f"hosted://server:21{tmp_path}/a.jsonl")
    assert list(transport.fetch(entry._replace(version="first"), 0, 1)) == [(0, b"{")]  # as older checkpoints have it
    monkeypatch.setattr(Hosted, "etag", "after a change of metadata")
    assert list(transport.fetch(entry, 0, 1)) == [(0, b"{")]


@pytest.mark.server
def test_a_range_with_no_total_is_not_the_size(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_jsonl(tmp_path / "a.jsonl", texts := documents(9))
    with serving(tmp_path) as server:
        server.lacks = ("HEAD", "total")
        assert texts_of(SourceSpec(path=f"{server.url}/a.jsonl"), tmp_path) == texts


def test_two_sources_may_not_have_one_name():

    with pytest.raises(InputError, match="Two sources are called 'web'"):
        check_datasets(tiny(dataset=None, data__sources=sources(*({"path": p, "name": "web"} for p in "ab"))))


def test_a_source_that_is_dropped_keeps_its_place(tmp_path):
    for number, name in enumerate("ab"):
        np.save(tmp_path / f"{name}.npy", np.arange(1000) + 1000 * number)

    def reader(names, state=None, seq_len=9):
        mixed = sources(*({"path": tmp_path / f"{name}.npy"} for name in names))
        opened = Reader(data__sources=mixed, seq_len=seq_len, batch=2, data__shuffle=False)
        opened.mixture.restore(json.loads(json.dumps(state)))
        return opened, opened.steps(2)[0, :, 0].tolist()

    both, _ = reader("ab")
    alone, _ = reader("a", reader("a", both.state())[0].state(), seq_len=19)
    assert reader("ab", alone.state(), seq_len=19)[1] == [140, 1020]
