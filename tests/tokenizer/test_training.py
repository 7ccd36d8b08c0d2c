"""`torchtitan tokenizer train`."""

import gzip
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.foreign_models import TEXT, command, refusal, transformers
from tests.data.corpora import documents, save_jsonl
from tests.data.server import serving
from tests.helpers import flags, torchtitan
from torchtitan.data import excerpt
from torchtitan.data.documents.reader import ShardedText
from torchtitan.data.documents.texts import CountingReader
from torchtitan.data.excerpt import Excerpt, open_text
from torchtitan.tokenizer.loading import load_tokenizer
from torchtitan.tokenizer.training import _parts

DOCUMENTS = [f"{text} naïve 日本語" for text in documents(120)]


@pytest.fixture
def corpus(tmp_path):
    (folder := tmp_path / "corpus").mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in DOCUMENTS]
    (folder / "a.jsonl").write_text("".join(lines[:20]))
    (folder / "b.jsonl.gz").write_bytes(gzip.compress("".join(lines[20:]).encode()))
    return folder


def text_of(shards, sizes=None):
    def open_shard(index, start):
        return CountingReader(shards[index][start.records :], start)

    sizes = sizes or [len("".join(shard).encode()) for shard in shards]
    return ShardedText("", sizes, open_shard, [""] * len(shards))


def test_a_trained_tokenizer_has_the_size_and_special_tokens_asked_for(corpus, tmp_path, capsys):
    special = ["--special-token", "<|user|>", "--special-token", "[a tool: x]", "--bos-token", "<begin: text>"]
    words = [corpus, "--vocab-size=330", "--output", tmp_path / "new/out", *special, "--json"]
    assert command("tokenizer", "train", *words) == 0
    report, ours = json.loads(capsys.readouterr().out), load_tokenizer(tmp_path / "new/out")
    assert ours.special_ids == {"<begin: text>": 326, "<|end_of_text|>": 327, "<|user|>": 328, "[a tool: x]": 329}
    assert (report["vocab_size"], ours.vocab_size, ours.bos_id, ours.eos_id) == (330, 330, 326, 327)
    size, tokens = len("".join(DOCUMENTS).encode()), sum(map(len, ours.encode_batch(DOCUMENTS)))
    assert (report["bytes"], report["bytes_per_token"]) == (size, pytest.approx(size / tokens))
    assert len(ours.encode(" 日本語")) == 1 and ours.decode(ours.encode(TEXT)) == TEXT

    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "new/out")
    assert theirs.encode(TEXT + "<|user|>") == [326, *ours.encode(TEXT), 328] and theirs.eos_token_id == 327
    assert "already holds tokenizer.json" in refusal(capsys, "tokenizer", "train", *words)
    assert load_tokenizer(tmp_path / "new/out").fingerprint == ours.fingerprint


@pytest.mark.slow
def test_the_result_repeats_on_any_threads_and_a_job_trains_and_exports_with_it(corpus, tmp_path):
    for threads in ("1", "3"):
        words = ["sample", corpus / "*.gz", "--vocab-size=600", "--max-megabytes=0.3", "--bos-token="]
        result = torchtitan("tokenizer", "train", *words, "--output", tmp_path / threads, RAYON_NUM_THREADS=threads)
        assert result.returncode == 0 and "read 0.3 MB" in result.stderr, result.stderr
    ours = load_tokenizer(tmp_path / "1")
    assert ours.files == load_tokenizer(tmp_path / "3").files and (ours.bos_id, ours.eos_id) == (None, 599)

    job = {"model__tokenizer_path": tmp_path / "1", "model__vocab_size": None, "model__dim": 48, "dataset": None}
    job |= {"data": corpus, "checkpoint__enable": True, "checkpoint__last_save_in_hf": True}
    assert command("train", *flags(**job, steps=1, dump=tmp_path)) == 0
    last = tmp_path / "checkpoint/step-1"
    assert transformers.AutoTokenizer.from_pretrained(last).encode(TEXT) == ours.encode(TEXT)
    config = transformers.AutoModelForCausalLM.from_pretrained(last).config
    assert (config.vocab_size, config.eos_token_id) == (600, 599)


def test_too_little_text_gives_a_smaller_vocabulary_and_says_so(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("abc")
    assert command("tokenizer", "train", tmp_path / "a.txt", "--vocab-size=1000", "--output", tmp_path / "out") == 0
    assert "only 260 of the 1,000 tokens" in capsys.readouterr().err
    assert load_tokenizer(tmp_path / "out").eos_id == 259


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.txt", "--vocab-size=257"], "need 258"),
        (["a.txt", "--special-token=the"], "ordinary"),
        (["a.txt", "--eos-token="], "ordinary"),
        (["a.txt", "--special-token=<é>"], "would decode as"),
        (["a.txt", "--max-megabytes=nan"], "should be a number"),
        (["a.txt", "--output=a.txt"], "Cannot write to --output"),
        (["a.txt", "--output=a.txt/out"], "Cannot write to --output"),
        (["a.txt", "--output=s3://bucket/out"], "must be on a disk"),
        (["missing/b.txt"], "missing/b.txt"),
        (["empty.txt"], "is empty"),
        (["ids.npy"], "holds tokens"),
        (["a.txt", "broken.jsonl"], "broken.jsonl"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.txt": "some text", "empty.txt": "", "broken.jsonl": '{"text": "a"}\n{"te'}.items():
        (tmp_path / name).write_text(text)
    np.save(tmp_path / "ids.npy", [1, 2])
    assert message in refusal(capsys, "tokenizer", "train", "--vocab-size=300", "--output=out", *words)
    assert len(list(tmp_path.iterdir())) == 4


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.text("aé猫", max_size=9), max_size=4), min_size=1, max_size=7),
    st.integers(4, 200),
    st.booleans(),
)
def test_an_excerpt_fills_its_limit_or_is_the_whole_text(shards, limit, sizes_known):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(excerpt, "MAX_SHARDS", 3)
        taken = Excerpt([text_of(shards, None if sizes_known else [1] * len(shards))], limit)
        read, whole = "".join(taken), "".join(text for shard in shards for text in shard)
    assert taken.bytes == len(read.encode()) <= limit
    assert sorted(read) == sorted(whole) if taken.is_whole else taken.bytes >= limit - 3


def test_an_excerpt_is_spread_over_the_shards_by_their_size():
    shards = [[letter * 100] * count for letter, count in (("a", 100), ("b", 300), ("c", 100))]
    read = "".join(Excerpt([text_of(shards[:2]), text_of(shards[2:])], 1000))
    assert [read.count(letter) for letter in "abc"] == [200, 600, 200]

    opened = []
    many = text_of([[f"{index:05}" * 100] for index in range(10_000)])
    list(Excerpt([many._replace(open=lambda index, start: opened.append(index) or many.open(index, start))], 10_000))
    assert len(opened) == excerpt.MAX_SHARDS and {index // 1000 for index in opened} == set(range(10))


def test_a_compressed_file_goes_on_where_its_first_share_ended(corpus):
    size = len("".join(DOCUMENTS).encode())
    assert sorted("".join(Excerpt([open_text(str(corpus), "text")], size))) == sorted("".join(DOCUMENTS))


def test_a_long_text_is_cut_between_words_and_a_long_word_anywhere():
    parts = list(_parts(text := "word " * 5000 + "x" * 3000))
    assert "".join(parts) == text and parts[1].startswith(" word") and [len(part) for part in parts[2:]] == [1024, 952]


@pytest.mark.slow
def test_a_hub_dataset_and_local_files_give_the_same_tokenizer(tmp_path):
    save_jsonl(file := tmp_path / "hub/owner/name/train.jsonl", DOCUMENTS)
    assert command("tokenizer", "train", file, "--vocab-size=330", "--output", tmp_path / "local") == 0
    with serving(tmp_path / "hub") as server:
        words = ["owner/name", "--vocab-size=330", "--output", tmp_path / "remote"]
        result = torchtitan("tokenizer", "train", *words, **server.environment)
    assert result.returncode == 0, result.stderr
    assert load_tokenizer(tmp_path / "remote").files == load_tokenizer(tmp_path / "local").files
