"""The real `datasets` and `huggingface_hub` code, against a server on loopback."""

import gzip
import itertools
import json
import math
import multiprocessing
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import pytest

from tests.data.corpora import documents, save_c4, tokenizer
from tests.data.remote.repositories import DOCS, HELD_OUT, LATER, fill
from tests.data.server import Outage, commit_of, serving
from tests.helpers import ROOT, assert_refused, run
from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.remote.discovery import list_files
from torchtitan.data.remote.text import dataset_text
from torchtitan.data.spec import SourceSpec
from torchtitan.data.stream.migrate import OldShard, Version1Shards
from torchtitan.errors import InputError, RunError
from torchtitan.storage import retry
from torchtitan.storage.locations import HubName
from torchtitan.tokenizer.loading import load_tokenizer

pytestmark = pytest.mark.server
IN_FILE_ORDER = [text for shard in range(3) for text in DOCS[shard::3]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(fill(tmp_path_factory.mktemp("hub"))) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    """A process of its own, since both libraries read their settings when they are imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in server.environment.items():
                patch.setenv(name, value)
            assert pool.submit(endpoints).result() == {server.url}
        yield lambda *words, **settings: pool.submit(read, *words, **settings).result()


def endpoints():
    import datasets
    import huggingface_hub

    return {datasets.config.HF_ENDPOINT, huggingface_hub.constants.ENDPOINT}


class Read(NamedTuple):
    texts: list
    identity: str
    sizes: list
    listing: dict | None
    pauses: list  # of which the watchdog would be told


def read(dataset, path=None, listing=None, version_1=False, token=""):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache:
        patch.setenv("HF_TOKEN", token)
        patch.setattr(retry, "pause", (pauses := []).append)
        patch.setattr(time, "sleep", lambda seconds: None)
        if not listing and SourceSpec(dataset, path).is_remote:
            listing = json.loads(list_files(SourceSpec(dataset, path)).model_dump_json())
        spec = SourceSpec(dataset, path, listing=listing)
        text = dataset_text(spec, DataConfig(cache_dir=cache), ReadOptions())
        texts = [piece.text for shard in range(len(text.sizes)) for piece in text.open(shard, FileCursor())]
        if version_1:
            old = Version1Shards.of(spec, text)
            return Read(texts, old.identity, old.locate(), listing, pauses)
        return Read(texts, text.identity, text.sizes, listing, pauses)


@pytest.mark.parametrize(
    ("dataset", "path", "expected"),
    [
        ("c4", None, IN_FILE_ORDER),
        ("c4_validation", None, HELD_OUT),
        ("allenai/c4:en:validation", None, HELD_OUT),
        ("allenai/c4@v2:en:train", None, LATER),
        ("allenai/c4:en@v2", None, LATER),
        ("c4", "allenai/c4@v2", LATER),
        ("owner/tables", None, DOCS),
        ("owner/nested", None, DOCS),
        ("owner/lines", None, DOCS),
        ("owner/packed", None, DOCS),
        ("owner/zipped", None, DOCS),
        ("wikipedia", None, [f"Title {number}\n\n{text}" for number, text in enumerate(DOCS)]),
        (None, "hf://datasets/allenai/c4/en/*train*", IN_FILE_ORDER),
        (None, "hf://datasets/allenai/c4/en/*", IN_FILE_ORDER),
        (None, "hf://datasets/allenai/c4/**", IN_FILE_ORDER),
        (None, "hf://datasets/allenai/c4@v2/en/c4-train.00000-of-00001.json.gz", LATER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_reads_from_the_hub(client, dataset, path, expected):
    assert client(dataset, path).texts == expected


def test_names():
    assert HubName.parse("a/b@refs/pr/1::test") == ("a/b", "refs/pr/1", None, "test")
    assert not any(map(HubName.parse, ["a/b@", "a/b@x:c@y", "a@x/b"]))
    with pytest.raises(InputError, match="names a revision on the hub, but"):
        SourceSpec("a/b@v2", "/data").check()


def test_a_listing_spares_the_api_and_outlives_a_new_commit(client, server, monkeypatch):
    first = client("c4")
    assert first.listing["commit"] == commit_of(server.root / "allenai/c4")
    assert first.sizes == [file.stat().st_size for file in sorted(server.root.glob("allenai/c4/en/*train*"))]
    monkeypatch.setitem(server.heads, "allenai/c4", "v2")
    server.log.clear()
    assert client("c4", listing=first.listing) == first
    assert len(server.log) == 3 and not any("/api/" in path for _, path, _ in server.log)
    assert (later := client("c4")).texts == LATER and later.identity != first.identity


def test_a_commit_that_changes_other_files_keeps_the_identity(client):
    assert client("allenai/c4@v2:en:validation").identity == client("c4_validation").identity


def test_the_hub_is_asked_once_for_a_file_and_its_store_gets_no_token(client, server, monkeypatch):
    with serving(server.root) as store:
        monkeypatch.setattr(server, "store", store.url)
        listing = client("owner/listable", token="letmein").listing
        server.log.clear()
        assert client("owner/listable", listing=listing, token="letmein").texts == documents(9000)
    assert not server.log and len(store.fetched) > 3
    assert not any(token for _, _, token in store.log)


def test_one_refusal_by_the_hubs_store_is_retried(client, server, monkeypatch):
    with serving(server.root) as store:
        monkeypatch.setattr(server, "store", store.url)
        listing = client("owner/nested").listing
        store.outage = Outage(store.requests, 2, 403)  # the remembered redirect, and then a new one
        found = client("owner/nested", listing=listing)
    assert found.texts == DOCS and len(found.pauses) == 1


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("owner/gated", "gated.*HF_TOKEN"),
        ("owner/listable@main", "gated.*HF_TOKEN"),
        ("owner/absent", "Check the name"),
        ("allenai/c4@v3:en", "name a branch, tag or commit"),
        ("allenai/c4:fr", r"\['en'\].*owner/name:configuration:split"),
        ("allenai/c4:en:test", "validation.*owner/name:configuration:split"),
    ],
)
def test_what_cannot_be_had_says_what_to_do(client, dataset, message):
    with pytest.raises(InputError, match=message):
        client(dataset)


def test_a_local_copy_may_have_brackets_in_its_path(client, tmp_path):
    copy = str(save_c4(tmp_path / "copy[1]", DOCS, 3))
    found = client("c4", copy, version_1=True)
    assert found.texts == IN_FILE_ORDER and found.sizes == [OldShard(0), OldShard(1), OldShard(2)]


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize(
    ("status", "length", "headers"),
    [
        (429, 1, {"RateLimit": '"api";r=0;t=200'}),
        (503, 3, {"Retry-After": 200}),
        (503, math.inf, {}),
        (None, math.inf, {}),
    ],
    ids=["429", "503", "503 for good", "no answer"],
)
def test_an_outage_at_any_request_is_waited_out_or_gives_status_1(client, server, monkeypatch, status, length, headers):
    for after in itertools.count():
        # Each time by another name, since the libraries remember what they have found.
        name = f"owner/{status}-{length}-{after}"
        shutil.copytree(server.root / "allenai/c4", server.root / name)
        server.requests = 0
        monkeypatch.setattr(server, "outage", Outage(after, length, status, headers))
        try:
            found = client(f"{name}:en")
        except RunError as error:
            assert error.status == 1 and length == math.inf, (after, error)
            continue
        assert found.texts == IN_FILE_ORDER
        if server.requests <= after:
            break
        assert len(found.pauses) == length and all(200 <= seconds <= 220 for seconds in found.pauses), after
    assert after > 8


# The shards, the records and the identity, as the last release to write that version gave them.
VERSION_1 = {
    ("c4", None): (3, 48, "eef222c18e9892a08abe353961024102"),
    ("owner/tables", None): (6, 48, "ad5224b5e5ac867053d42a2dbd1690d0"),
    ("wikipedia", None): (1, 48, "c87534019b351aabcf124e6618beed95"),
    (None, "allenai/c4/en/c4-train.{00000..00002}-of-00003.json.gz"): (3, 48, "279b31553db3fb2c71d4c49f73111f59"),
    (None, "owner/tables/train.parquet"): (6, 48, "8cc0fa30bea3435a4c6cbd9e49acd4a3"),
    (None, "a.txt.gz"): (1, 1, "1ea8ef4437e65c24534240c7b319e5ef"),
}


@pytest.mark.parametrize(("dataset", "path"), VERSION_1)
def test_the_shards_and_the_identity_of_version_1_are_found_again(client, server, dataset, path):
    (server.root / "a.txt.gz").write_bytes(gzip.compress(b"One.\n\nTwo.\n"))
    with serving(server.root) as other:  # not the hub's address, which `datasets` would take for a repository
        found = client(dataset, path and f"{other.url}/{path}", version_1=True)
    assert (len(found.sizes), len(found.texts), found.identity) == VERSION_1[dataset, path]
    places = [(shard.shard, shard.first_record) for shard in found.sizes]
    if len(places) == 6:  # row groups
        assert places == [(0, row) for row in range(0, 48, 8)]
    else:
        assert [shard for shard, _ in places] == [*range(len(places))]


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
