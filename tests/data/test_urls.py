"""Files at a URL: what is read, what is fetched for it, and what happens when the server fails or a file changes."""

import email.utils
import gzip
import itertools
import math
import random
import socket
import time

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.corpora import documents, jsonl, on_text, save_jsonl, tokenizer
from tests.data.documents.formats import BAD, SAME, saved
from tests.data.server import Outage, serving
from tests.helpers import tiny
from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import DocumentReader, ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.loader import open_mixture
from torchtitan.data.remote.discovery import list_files
from torchtitan.data.remote.text import dataset_text
from torchtitan.data.saved_position import FORMAT_VERSION, SavedData
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import InputError, RunError
from torchtitan.recipe.schedule import timeline_of
from torchtitan.storage import remote_file, retry
from torchtitan.storage.block_cache import BlockCache
from torchtitan.storage.transport import describe

pytestmark = pytest.mark.server
DOCS = documents(1500)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote_file, "FIRST_BLOCK_BYTES", 2**11)
    monkeypatch.setattr(remote_file, "BLOCK_BYTES", 2**13)
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Those of which the watchdog would be told. None is taken."""
    monkeypatch.setattr(retry, "pause", (asked := []).append)
    return asked


def opened(server, name, cache="cache", bound=10**9, listing=None):
    spec = SourceSpec(path=name if "://" in name else f"{server.url}/{name}", listing=listing)
    return dataset_text(
        spec, DataConfig(cache_dir=str(server.root / cache), download_cache_gb=bound / 10**9), ReadOptions()
    )


def texts(text):
    return [piece.text for shard in range(len(text.sizes)) for piece in text.open(shard, FileCursor())]


def test_every_format_reads_as_the_local_file_does(server):
    for name, content in (SAME | {"a.txt": "\r\nOne.\r\n\r\nTwo.\r\n".encode("utf-16")}).items():
        path = saved(server.root, name, content)
        text = opened(server, name)
        assert list(text.open(0, FileCursor())) == list(DocumentReader(path, ReadOptions(), FileCursor())), name
        assert (text.names, text.sizes) == ([f"{server.url}/{name}"], [path.stat().st_size])


@pytest.mark.parametrize("name", ["cut.jsonl.gz", "cut.jsonl.zst", "cut.parquet", "middle.jsonl"])
def test_a_file_that_is_malformed_on_the_server_is_wrong_input(server, name):
    saved(server.root, name, BAD[name][0])
    with pytest.raises(InputError, match=f"{server.url}/{name}.*{BAD[name][1]}"):
        texts(opened(server, name))


def save(path, docs=DOCS):
    if path.suffix != ".parquet":
        return save_jsonl(path, docs)
    pq.write_table(pa.table({"text": docs}), path, row_group_size=400, compression="none")
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.parquet"])
def test_each_byte_is_fetched_once_through_drops_and_reopening(server, name):
    size, server.drops[name] = save(server.root / name).stat().st_size, 12
    found, cursor = [], FileCursor()
    while len(found) < len(DOCS):
        shard = opened(server, name).open(0, cursor)
        pieces = iter(shard)
        found += [piece.text for piece in itertools.islice(pieces, 333)]
        cursor = shard.tell()
        pieces.close()
    assert found == DOCS
    assert server.sent == size and not server.drops[name]


def test_a_resume_on_a_new_node_fetches_little_before_its_cursor(server):
    size = save(server.root / "a.jsonl", documents(15_000)).stat().st_size
    shard = opened(server, "a.jsonl").open(0, FileCursor())
    cursor = next(shard.tell() for piece in shard if piece.record == 14_990)
    server.sent = 0
    assert [piece.record for piece in opened(server, "a.jsonl", "other").open(0, cursor)] == [*range(14_991, 15_001)]
    assert server.sent < size / 10


def test_a_resume_opens_its_source_without_a_request(server):
    save(server.root / "a.jsonl")
    config = tiny(**on_text(data=(url := f"{server.url}/a.jsonl")))
    listings = {url: list_files(SourceSpec(path=url)).model_dump(mode="json")}
    for position, requests in [(SavedData({"format_version": FORMAT_VERSION, "listings": listings}, ""), 0), (None, 1)]:
        server.requests = 0
        open_mixture(config, tokenizer(), 2256, timeline_of(config, 12), listings, position)
        assert min(server.requests, 1) == requests


def test_the_cache_keeps_to_its_bound_and_keeps_what_was_used_last(server):
    for shard in range(4):
        size = save(server.root / f"{shard}.jsonl").stat().st_size
    text = opened(server, "{0..3}.jsonl", bound=int(1.5 * size))
    for shard in range(4):
        assert [piece.text for piece in text.open(shard, FileCursor())] == DOCS
        assert sum(file.stat().st_size for file in server.root.glob("cache/*/*/*")) <= 1.5 * size
    server.fetched.clear()
    for shard in (3, 0):
        list(text.open(shard, FileCursor()))
    assert set(server.fetched) == {"0.jsonl"}


def test_a_smaller_bound_drops_what_a_larger_one_kept(tmp_path):
    for key in range(8):
        BlockCache(tmp_path, 2**32).keep(f"{key:x}", b"x" * 100)
    BlockCache(tmp_path, 250).keep("ff", b"x" * 100)
    assert len(list(tmp_path.glob("*/*"))) == 2


@pytest.mark.parametrize("cache", ["tiny", "unwritable", "damaged"])
def test_a_cache_that_is_of_no_use_changes_no_text(server, cache, log):
    save(server.root / "a.jsonl")
    (server.root / "unwritable").touch()
    text = opened(server, "a.jsonl", cache, 10 if cache == "tiny" else 10**9)
    assert texts(text) == DOCS
    for block in server.root.glob("damaged/*/*/*"):
        block.write_bytes(b"cut")
    assert texts(text) == DOCS
    assert log.text.count("Cannot write the download cache") == (cache == "unwritable")


@pytest.mark.parametrize("lacks", [("Range",), ("HEAD",), ("ETag",), ("Range", "ETag", "Content-Length")], ids=str)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_simple_server(server, name, lacks):
    size, server.lacks = save(server.root / name).stat().st_size, lacks
    text = opened(server, name)
    server.sent, server.drops[name] = 0, 1
    assert texts(text) == DOCS
    assert server.sent <= 1.5 * size


def test_a_server_with_no_versions_is_not_answered_from_the_cache_of_another_run(server):
    server.lacks, found = ("ETag",), []
    for word in ("one", "two"):
        save(server.root / "a.jsonl", [word])
        found.append((texts(text := opened(server, "a.jsonl")), text.identity))
    assert [each for each, _ in found] == [["one"], ["two"]] and found[0][1] != found[1][1]


def test_any_reads_give_the_bytes_of_the_file(server):
    (server.root / "a.txt").write_bytes(content := random.Random(0).randbytes(30_000))
    file = remote_file.RemoteFile(describe(f"{server.url}/a.txt"), BlockCache(server.root / "cache", 10**6), "")

    @given(st.lists(st.tuples(st.integers(0, 31_000), st.integers(0, 31_000))))
    def check(reads):
        with file.open() as raw:
            for start, count in reads:
                raw.seek(start)
                assert raw.read(count) == content[start : start + count]

    check()


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.zst", "a.parquet"])
@pytest.mark.parametrize("fate", ["replaced", "emptied", "deleted"])
def test_a_file_that_changes_after_it_was_listed_is_named(server, name, fate):
    path = save(server.root / name)
    if name.endswith(".zst"):
        path.write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    listing = list_files(SourceSpec(path=f"{server.url}/{name}")).model_dump(mode="json")
    path.write_bytes(path.read_bytes()[::-1] if fate == "replaced" else b"")
    if fate == "deleted":
        path.unlink()
    with pytest.raises(RunError, match=f"{server.url}/{name} was {fate}.*accept_changes") as caught:
        texts(opened(server, name, listing=listing))
    assert caught.value.status == 1


def test_the_identity_follows_the_content_and_not_the_host(server):
    save(server.root / "a.jsonl", ["one"])
    with serving(server.root) as mirror:
        assert (before := opened(server, "a.jsonl").identity) == opened(mirror, "a.jsonl?signature=1").identity
    save(server.root / "a.jsonl", ["two"])
    assert opened(server, "a.jsonl").identity != before


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "290"}, 290),
        (503, {"Retry-After": "7"}, 7),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}, 55),
        (503, {"RateLimit": '"resolvers";r=40;t=55'}, 0.1),
        (500, {"Retry-After": "soon"}, 0.1),
    ],
)
@pytest.mark.parametrize("after", [0, 2])
def test_a_busy_server_is_waited_out_as_it_asks(server, pauses, after, status, headers, seconds):
    save(server.root / "a.jsonl")
    server.outage = Outage(
        after, 1 + (status == 500 and not after), status, headers
    )  # a failed HEAD is followed by GET
    assert texts(opened(server, "a.jsonl")) == DOCS
    assert len(pauses) == 1 and seconds <= pauses[0] <= 1.1 * seconds


def test_a_wait_until_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 10**9)
    assert retry.retry_after({"Retry-After": email.utils.formatdate(10**9 + 90, usegmt=True)}) == 90


@pytest.mark.parametrize(
    ("status", "asked", "least", "most"),
    [(503, None, 120, 132), (None, None, 120, 132), (429, 1, 120, 122), (429, 300, 2400, 2640), (429, 10**5, 0, 0)],
)
def test_a_server_that_stays_down_gives_status_1(server, pauses, status, asked, least, most):
    save(server.root / "a.jsonl")
    server.outage = Outage(2, math.inf, status, asked and {"Retry-After": asked})
    with pytest.raises(RunError, match=f"Cannot read {server.url}/a.jsonl") as caught:
        texts(opened(server, "a.jsonl"))
    assert caught.value.status == 1 and least <= sum(pauses) <= most


def test_an_address_that_never_answers_is_given_up_soon(server, pauses):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))  # ours, and not listening
        with pytest.raises(RunError, match="3 attempts: Connection refused") as caught:
            opened(server, f"http://127.0.0.1:{unheard.getsockname()[1]}/a.jsonl")
    assert caught.value.status == 1 and sum(pauses) < 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.jsonl", "404.*Check the address"),
        ("{0..20}.jsonl", "404.*/1.jsonl"),
        ("{0..99999}.jsonl", "from 1 to 65,536 files"),
        ("a.npy", "should name files of text"),
        ("unheard://host/a.jsonl", "Protocol not known"),
        ("memory://absent/a.jsonl", "there is no"),
    ],
)
def test_a_wrong_url(server, name, message):
    save(server.root / "0.jsonl")
    with pytest.raises(InputError, match=message):
        opened(server, name)


def test_many_files_keep_their_order_and_an_empty_one_has_no_text(server):
    for shard in range(20):
        save_jsonl(server.root / f"in/{shard:02}.jsonl", DOCS[shard : shard + (shard != 7)])
    for pattern in ("in/{00..19}.jsonl", "in/*.jsonl"):
        assert texts(opened(server, pattern)) == DOCS[:7] + DOCS[8:20]


def test_another_scheme_of_fsspec(server):
    memory = fsspec.filesystem("memory")
    memory.pipe({"/in/b.jsonl.gz": gzip.compress(jsonl(DOCS[9:]).encode()), "/in/a.jsonl": jsonl(DOCS[:9]).encode()})
    try:
        assert texts(opened(server, "memory://in")) == texts(opened(server, "memory://in/*.json*")) == DOCS
        text = opened(server, "memory://in/a.jsonl", "other")
        memory.pipe("/in/a.jsonl", jsonl(DOCS[:9]).upper().encode())
        with pytest.raises(RunError, match=r"in/a\.jsonl was replaced"):
            texts(text)
    finally:
        memory.rm("/in", recursive=True)
