"""Other trainers' token shards, and token files that change while they are in use."""

import os
import shutil
import struct

import numpy as np
import pytest

from tests.data.corpora import Reader, documents, open_tokens, save_jsonl, save_megatron, sources, tokenizer, tokens_of
from tests.helpers import SHARED, needs_shared
from torchtitan.data.tokens import disk_array
from torchtitan.data.tokens.preparation import prepare
from torchtitan.data.tokens.token_file import Origin
from torchtitan.errors import InputError

DOCS = [tokens_of([text]) for text in documents(12)]
IDS, ENDS = np.concatenate(DOCS), np.cumsum([len(doc) for doc in DOCS])


def save_llmc(path, magic=20240520, version=1, dtype="<u2"):
    path.write_bytes(struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes())
    return path


def save_datatrove(folder, size=2, index=True, metadata=True):
    IDS.astype(f"<u{size}").tofile(path := folder / "00000_shuffled.ds")
    if index:
        ENDS.astype("<u8").tofile(f"{path}.index")
    if metadata:
        path.with_suffix(".ds.metadata").write_text(f"owner/name|{size}\n{len(IDS)}\n{len(IDS)} T")
    return path


def assert_holds_the_documents(corpus):
    tokens, opens, _ = corpus.read([0], corpus.size, documents=True)
    assert tokens[0].tolist() == IDS.tolist()
    assert opens[0].nonzero()[0].tolist() == [0, *ENDS[:-1]]
    assert (corpus.read(range(corpus.size), 1, documents=True).opens[:, 0] == opens[0]).all()


@pytest.mark.parametrize("header", [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
@pytest.mark.parametrize("dtype", [None, "uint16", "uint32"])
def test_an_llmc_header_decides(tmp_path, header, dtype):
    corpus = open_tokens(save_llmc(tmp_path / "train_000001.bin", *header), token_dtype=dtype)
    assert corpus.read([0], corpus.size, documents=False).tokens[0].tolist() == IDS.tolist()


@pytest.mark.parametrize(("name", "dtype"), [("train.bin", "uint16"), ("part-0.npy", "uint32"), ("a.ds", "uint32")])
def test_no_header_needs_the_dtype(tmp_path, name, dtype, log):
    IDS.astype(dtype).tofile(tmp_path / name)
    if name.endswith(".npy"):
        (tmp_path / "part-0.csv.gz").touch()
    with pytest.raises(InputError, match=rf"{name} has .* Set data\.token_dtype"):
        open_tokens(tmp_path)
    assert_holds_the_documents(open_tokens(tmp_path, token_dtype=dtype))
    assert not log.text


def test_a_wrong_dtype_does_not_pass_in_silence(tmp_path, log):
    IDS.astype("<u4").tofile(tmp_path / "wide.bin")
    open_tokens(tmp_path / "wide.bin", token_dtype="uint16")
    assert "uint32 ids are read as uint16" in log.text
    IDS[:101].astype("<u2").tofile(tmp_path / "odd.bin")
    with pytest.raises(InputError, match="no whole number of uint32"):
        open_tokens(tmp_path / "odd.bin", token_dtype="uint32")
    IDS[:100].astype("<u2").tofile(tmp_path / "even.bin")
    with pytest.raises(InputError, match=r"outside the vocabulary .* data\.token_dtype"):
        open_tokens(tmp_path / "even.bin", token_dtype="uint32").read([0], 9, documents=False)


def test_each_source_may_have_its_own_dtype(tmp_path):
    np.arange(100, dtype="<u2").tofile(tmp_path / "a.bin")
    np.arange(100, 200, dtype="<u4").tofile(tmp_path / "b.npy")
    mixed = sources({"path": tmp_path / "a.bin"}, {"path": tmp_path / "b.npy", "token_dtype": "uint32"})
    reader = Reader(data__sources=mixed, data__token_dtype="uint16", data__shuffle=False, seq_len=4, batch=2)
    assert reader.steps(1)[0].tolist() == [[0, 1, 2, 3, 4], [100, 101, 102, 103, 104]]


def test_a_validation_shard_among_the_training_ones_is_left_out(tmp_path, log):
    for name in ("web_train_000001.bin", "web_val_000000.bin"):
        open_tokens(save_llmc(tmp_path / name))
    assert not log.text
    assert [file.tokens.path.name for file in open_tokens(tmp_path).files] == ["web_train_000001.bin"]
    assert "1 file of other splits" in log.text and "web_val_000000.bin" in log.text


@needs_shared
@pytest.mark.parametrize(("name", "dtype"), [("llmc*", None), ("nanogpt*", "uint16"), ("olmo*", "uint32")])
def test_the_shared_shards(name, dtype):
    corpus = open_tokens(SHARED / "token_shards" / name, token_dtype=dtype)
    assert corpus.read([0], corpus.size, documents=False).tokens[0].tolist() == [*range(500)]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("index", "metadata"), [(True, True), (True, False), (False, True)])
def test_datatrove(tmp_path, size, index, metadata, log):
    path = save_datatrove(tmp_path, size, index, metadata)
    assert_holds_the_documents(corpus := open_tokens(tmp_path))
    numbers = [1, 2, 3] if index else [None]
    assert corpus.origins(ENDS[0] - 1, len(DOCS[1]) + 2) == [Origin(str(path), number) for number in numbers]
    assert not log.text
    path.with_suffix(".ds.loss").touch()
    with pytest.raises(InputError, match=r"loss mask .* has 0 entries"):
        open_tokens(tmp_path)
    (counted := np.arange(corpus.size) % 3 > 0).tofile(path.with_suffix(".ds.loss"))
    assert (open_tokens(tmp_path).read([0], corpus.size, False).masked[0] == ~counted).all()


@pytest.mark.parametrize(
    ("save", "suffix", "keep", "message"),
    [
        (lambda folder: save_llmc(folder / "a.bin"), "", 1100, "llm.c header promises"),
        (lambda folder: save_llmc(folder / "a.bin"), "", 0, "is empty"),
        (lambda folder: save_llmc(folder / "a.bin", version=2), "", None, "not of version 1"),
        (lambda folder: save_llmc(folder / "a.bin", magic=20240326), "", None, "a GPT-2 model"),
        (save_datatrove, "", 100, "metadata promises"),
        (save_datatrove, ".index", 16, "does not fit"),
        (save_datatrove, ".metadata", 12, "does not give"),
        (lambda folder: save_datatrove(folder, metadata=False), "", 100, "does not fit"),
    ],
)
def test_damaged_shards(tmp_path, save, suffix, keep, message):
    path = save(tmp_path)
    path = path.with_name(path.name + suffix)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match=message):
        open_tokens(tmp_path, token_dtype="uint16")


def replace_keeping_its_time(path):
    shutil.copy2(path, path.with_name("copy"))
    while path.with_name("copy").stat().st_ctime_ns == path.stat().st_ctime_ns:
        path.with_name("copy").chmod(0o644)
    path.with_name("copy").replace(path)


def overwrite(path):
    before = path.stat()
    path.write_bytes(bytes(before.st_size))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))  # however coarse the clock


CHANGES = {
    "emptied": lambda path: path.write_bytes(b""),
    "removed": os.remove,
    "replaced": replace_keeping_its_time,
    "replaced or changed": overwrite,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["a.npy", "m.bin", "m.idx", "out/tokens.starts", "cache/*/*/tokens.bin"])
def test_a_file_that_changes_is_named(tmp_path, name, change):
    np.save(tmp_path / "a.npy", IDS)
    save_megatron(tmp_path / "m", [[doc] for doc in DOCS])
    text = save_jsonl(tmp_path / "a.jsonl", documents(12))
    if name.startswith("out"):
        prepare([str(text)], "text", tokenizer(), tmp_path / "out")
    corpus = open_tokens(text if "*" in name else tmp_path / name.partition("/")[0], tmp_path / "cache")
    (path,) = tmp_path.glob(name)
    path.chmod(0o640)  # which changes no token
    corpus.read([0], 50, documents=True)
    CHANGES[change](path)
    for _ in ("open", "closed"):
        with pytest.raises(InputError, match=f"{path} was {change}"):
            corpus.read([0], 50, documents=True)
        disk_array._opened.cache_clear()


def test_many_files_keep_few_open(tmp_path):
    for number in range(3 * disk_array.KEPT_OPEN):
        save_megatron(tmp_path / f"{number:03}", [[[number]]])
    before, corpus = len(os.listdir("/dev/fd")), open_tokens(tmp_path)
    assert corpus.read([0], corpus.size, documents=True).tokens[0].tolist() == [*range(3 * disk_array.KEPT_OPEN)]
    assert len(os.listdir("/dev/fd")) <= before + disk_array.KEPT_OPEN
