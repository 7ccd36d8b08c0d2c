"""The real `datasets` and `huggingface_hub` code, against a server on loopback."""

import gzip
import itertools
import json
import math
import multiprocessing
import shutil
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.corpora import Reader, documents, save_c4, save_jsonl, tokenizer
from tests.data.server import Outage, serving
from tests.helpers import ROOT, assert_refused, run
from torchtitan.errors import InputError, RunError
from torchtitan.tokenizer.loading import DEFAULT_PATH, load_tokenizer

pytestmark = pytest.mark.server
DOCS, HELD_OUT = documents(48), documents(8, "held")
IN_FILE_ORDER = [text for shard in range(3) for text in DOCS[shard::3]]
CARD = """---
configs:
- config_name: en
  data_files:
  - split: train
    path: en/c4-train.*.json.gz
  - split: validation
    path: en/c4-validation.*.json.gz
---
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    c4 = save_c4(root / "allenai/c4", DOCS, 3)
    save_c4(c4, HELD_OUT, 1, split="validation")
    (c4 / "README.md").write_text(CARD)
    (root / "owner/tables").mkdir(parents=True)
    pq.write_table(pa.table({"text": DOCS}), root / "owner/tables/train.parquet", row_group_size=8)
    (root / "owner/gated/original").mkdir(parents=True)
    shutil.copy(DEFAULT_PATH, root / "owner/gated/original")
    shutil.copytree(root / "owner/gated/original", root / "owner/mirrored")
    with serving(root) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    """A process of its own, since both libraries read their settings when they are imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            assert pool.submit(endpoints).result() == {server.url}
        yield lambda steps, **settings: pool.submit(read, steps, **settings).result()


def endpoints():
    import datasets
    import huggingface_hub

    return {datasets.config.HF_ENDPOINT, huggingface_hub.constants.ENDPOINT}


def read(steps, state=None, hurried=False, **settings):
    if hurried:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "sleep", lambda seconds: None)
            return read(steps, state, **settings)
    reader = Reader(batch=1, data__shuffle=False, data__shuffle_buffer=4, **settings)
    if state:
        reader.blend.restore(state)
    return reader.by_lane(steps)[0], reader.state(), reader.blend.description


def shards_at(server):
    return f"{server.url}/allenai/c4/en/c4-train.{{00000..00002}}-of-00003.json.gz"


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [("c4", IN_FILE_ORDER), ("c4_validation", HELD_OUT), ("allenai/c4:en:validation", HELD_OUT)],
)
def test_streams_from_the_hub(client, dataset, expected):
    assert client(40, dataset=dataset)[0][: len(expected) + 1] == expected + expected[:1]


def test_parquet_on_the_hub(client):
    texts, _, description = client(40, dataset="owner/tables")
    assert texts[:48] == DOCS
    assert "shards: 1" in description


def test_streams_from_urls_over_connections_that_drop(client, server):
    server.drops["c4-train.00001-of-00003.json.gz"] = 7
    assert client(40, data=shards_at(server))[0][:48] == IN_FILE_ORDER
    assert not any(server.drops.values())


@pytest.mark.slow
def test_a_resume_does_not_fetch_the_shards_it_has_finished(client, server):
    texts, state, _ = client(16, data=shards_at(server))
    assert 32 < len(texts) < 44
    server.fetched.clear()
    assert client(1, state=state, data=shards_at(server))[0][0] == IN_FILE_ORDER[len(texts) + 1]
    assert "c4-train.00002-of-00003.json.gz" in server.fetched
    assert "c4-train.00001-of-00003.json.gz" not in server.fetched


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("owner/gated", "gated.*HF_TOKEN"),
        ("owner/absent", "Check the name"),
        ("allenai/c4:fr", r"\['en'\].*owner/name:configuration:split"),
        ("allenai/c4:en:test", "validation.*owner/name:configuration:split"),
    ],
)
def test_what_cannot_be_had_says_what_to_do(client, dataset, message):
    with pytest.raises(InputError, match=message):
        client(1, dataset=dataset)


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "\r\nOne.\r\n\r\nTwo.\r\n\r\n".encode("utf-16"), {"One.\n\nTwo."}),
        ("a.txt.gz", gzip.compress(b"One.\n"), {"One."}),
        ("a.csv", b"id,text\n1,007\n2,12\n", {"007", "12"}),
        ("a.tsv", b"id\ttext\n1\tNA\n2\tOne, two\n", {"NA", "One, two"}),
    ],
    ids=["txt", "txt.gz", "csv", "tsv"],
)
def test_text_and_tables_at_a_url(client, tmp_path, name, content, texts):
    (tmp_path / name).write_bytes(content)
    with serving(tmp_path) as other:  # not the hub's address, which `datasets` would take for a repository
        assert set(client(1, data=f"{other.url}/{name}")[0]) == texts


def test_a_local_copy_may_have_brackets_in_its_path(client, tmp_path):
    assert client(40, dataset="c4", data=save_c4(tmp_path / "copy[1]", DOCS, 3))[0][:48] == IN_FILE_ORDER


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jsonl.gz", "txt.gz"])
def test_a_file_that_is_cut_on_the_server_is_wrong_input(client, tmp_path, suffix):
    whole = gzip.compress("".join(json.dumps({"text": text}) + "\n" for text in DOCS).encode())
    (tmp_path / f"0.{suffix}").write_bytes(whole)
    (tmp_path / f"1.{suffix}").write_bytes(whole[: len(whole) // 2])
    with serving(tmp_path) as other, pytest.raises(InputError, match="shard 1 is cut short"):
        client(40, data=f"{other.url}/{{0..1}}.{suffix}")


def test_a_url_with_no_file(client, server):
    with pytest.raises(InputError, match="Check the address"):
        client(1, data=f"{server.url}/absent.jsonl")


@pytest.mark.parametrize(
    ("status", "length"),
    [
        (503, math.inf),
        *(pytest.param(*kind, marks=pytest.mark.slow) for kind in [(503, 1), (429, 6), (None, math.inf)]),
    ],
)
@pytest.mark.parametrize(
    "source",
    [
        "c4",
        "0.jsonl.gz",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("owner/tables", "0.parquet", "0.txt")),
    ],
)
def test_an_outage_at_any_request_gives_status_1_or_the_same_data(client, server, tmp_path, source, status, length):
    save_jsonl(tmp_path / "0.jsonl.gz", DOCS)
    shutil.copy(server.root / "owner/tables/train.parquet", tmp_path / "0.parquet")
    (tmp_path / "0.txt").write_text(" ".join(DOCS))
    with serving(tmp_path) as other:
        host, found = other if "." in source else server, []
        for after in itertools.count():
            # Each time by another name, since the libraries remember what they have found.
            name = f"{status}-{length}-{after}-{source.rpartition('/')[2]}"
            if host is server:
                shutil.copytree(server.root / source.replace("c4", "allenai/c4"), server.root / "owner" / name)
                settings = {"dataset": f"owner/{name}" + ":en" * (source == "c4")}
            else:
                settings = {"data": f"{other.url}/{Path(shutil.copy(tmp_path / source, tmp_path / name)).name}"}
            host.requests, host.outage = 0, Outage(after, length, status)
            try:
                found.append(client(1, hurried=True, **settings)[0])
            except RunError as error:
                assert error.status == 1, (after, error)
            finally:
                host.outage = None
            if host.requests <= after:
                break
    assert after > 0 and all(texts == found[-1] for texts in found)


def test_a_server_that_is_down_gives_status_1(client, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))  # ours, and not listening
        with pytest.raises(RunError, match="Connection refused") as caught:
            client(1, hurried=True, data=f"http://127.0.0.1:{unheard.getsockname()[1]}/a.jsonl")
    assert caught.value.status == 1


@pytest.mark.slow
def test_with_no_connection(server, tmp_path):
    offline = server.environment | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    words = ["train.py", "--training.dataset", "c4", "--job.dump_folder", tmp_path / "out"]
    assert_refused(run([sys.executable, *words], **offline), "Check the connection", "training.dataset_path")


def test_downloading_a_tokenizer(server, tmp_path):
    command = [sys.executable, ROOT / "scripts/download_tokenizer.py", "--repo_id", "owner/gated"]
    command += ["--tokenizer_path", "original", "--local_dir", tmp_path]
    assert_refused(run(command, **server.environment), "is gated", "--hf_token")
    result = run([*command, "--hf_token=letmein"], **server.environment)
    assert result.returncode == 0, result.stderr
    assert load_tokenizer(tmp_path).fingerprint == tokenizer().fingerprint


@pytest.mark.slow
def test_downloading_from_a_mirror_that_answers_a_bare_404(server, tmp_path):
    command = [sys.executable, ROOT / "scripts/download_tokenizer.py", "--repo_id=owner/mirrored"]
    result = run([*command, "--local_dir", tmp_path], **server.environment)
    assert result.returncode == 0, result.stderr
    assert load_tokenizer(tmp_path).fingerprint == tokenizer().fingerprint
