"""Whole jobs that stream from a server on loopback."""

import math
import signal
import sys

import pytest

from tests.data.corpora import documents, jsonl, save_jsonl
from tests.data.remote.repositories import fill
from tests.data.server import Outage, serving
from tests.helpers import curve, flags, rows, started, torchtitan
from tests.storage.s3 import s3  # noqa: F401
from torchtitan.config.schema import DataConfig
from torchtitan.data.documents.reader import ReadOptions
from torchtitan.data.documents.records import FileCursor
from torchtitan.data.remote.text import dataset_text
from torchtitan.data.spec import SourceSpec
from torchtitan.errors import RunError

pytestmark = [pytest.mark.server, pytest.mark.slow]
JOB = {"dataset": None, "model__vocab_size": None, "layers": 1, "local": 6, "metrics__log_freq": 1}
JOB |= {"checkpoint__enable": True}


def test_only_one_rank_of_the_first_run_calls_the_api(tmp_path):
    job = JOB | {"dataset": "c4", "validation__enable": True, "validation__dataset": "c4_validation"}
    job |= {"lr_scheduler__total_steps": 4}

    def api_calls(*command, **changes):
        """Each with an empty cache, as on a new node."""
        hub.log.clear()
        home = tmp_path / f"home-{hub.requests}"
        words = flags(**job | {"data__cache_dir": home, "dump": tmp_path / "parts"} | changes)
        result = torchtitan(*command, *words, **hub.environment | {"HF_HOME": str(home)})
        assert result.returncode == 0, result.stdout + result.stderr
        return sorted(path for _, path, _ in hub.log if not path.endswith(".json.gz"))

    with serving(fill(tmp_path / "hub")) as hub:
        alone = api_calls("train", steps=4, dump=tmp_path / "whole")
        assert alone and api_calls("train", "--ranks=2", steps=2) == alone
        hub.heads["allenai/c4"] = "v2"
        assert api_calls("doctor", steps=4) == api_calls("train", "--ranks=2", steps=4) == []
    for resumed, whole in zip(curve(tmp_path / "parts"), curve(tmp_path / "whole"), strict=True):
        assert resumed == pytest.approx(whole, rel=1e-4)
    assert rows(tmp_path / "parts")[4]["val_loss"] == pytest.approx(rows(tmp_path / "whole")[4]["val_loss"], rel=1e-4)


def endless(server, tmp_path, ranks, **changes):
    """With no room in its cache, it keeps asking the server."""
    for shard in range(4):
        save_jsonl(tmp_path / f"{shard}.jsonl", documents(12, f"shard{shard}-"))
    job = {"data": f"{server.url}/{{0..3}}.jsonl", "data__download_cache_gb": 1e-9, "data__shuffle_buffer": 8}
    words = flags(**JOB | job | {"steps": 10**5, "dump": tmp_path / "run"} | changes)
    return started([sys.executable, "-m", "torchtitan", "train", f"--ranks={ranks}", *words], **server.environment)


def read_until(job, phrase):
    seen = ""
    while phrase not in (line := job.stdout.readline()):
        assert line, seen
        seen += line


def assert_saved_its_last_step(tmp_path):
    assert (tmp_path / f"run/checkpoint/step-{max(rows(tmp_path / 'run'))}").is_dir()


def test_the_watchdog_allows_a_rate_limit_and_a_stop_does_not_wait_for_one(tmp_path, monkeypatch):
    monkeypatch.setenv("LOG_RANK", "0,1")  # either rank may be the only one to meet the limit
    with serving(tmp_path) as server, endless(server, tmp_path, 2, comm__train_timeout_seconds=3) as job:
        read_until(job, "step: ")
        server.outage = Outage(server.requests, 2, 429, {"Retry-After": 7})
        while server.requests < server.outage.after + 8:
            read_until(job, "step: ")
        server.outage = Outage(server.requests, math.inf, 429, {"Retry-After": 3000})
        read_until(job, "Trying again in 3000 s")
        job.send_signal(signal.SIGTERM)
        output, _ = job.communicate(timeout=200)
    assert job.returncode == 0 and "Stopped on request" in output, output
    assert_saved_its_last_step(tmp_path)


@pytest.mark.parametrize("fault", ["down", "replaced"])
def test_a_job_that_cannot_read_on_saves_and_names_the_file(tmp_path, fault):
    with serving(tmp_path) as server, endless(server, tmp_path, 1 + (fault == "replaced")) as job:
        read_until(job, "step: ")
        if fault == "down":
            server.outage = Outage(server.requests, math.inf, 503, {"Retry-After": 10**5})
        else:
            save_jsonl(tmp_path / "new", documents(12, "other")).replace(tmp_path / "2.jsonl")
        output, _ = job.communicate(timeout=200)
    expected = f"Cannot read {server.url}/" if fault == "down" else f"{server.url}/2.jsonl was replaced"
    assert job.returncode == 1 and expected in output and "Traceback" not in output, output
    assert_saved_its_last_step(tmp_path)


def test_a_folder_in_s3(s3, tmp_path):  # noqa: F811
    docs = documents(20_000)
    s3.pipe({"bucket/text/a.jsonl": jsonl(docs[:9]).encode(), "bucket/text/b.jsonl": jsonl(docs[9:]).encode()})
    first, second = (
        dataset_text(SourceSpec(path="s3://bucket/text"), DataConfig(cache_dir=str(tmp_path / name)), ReadOptions())
        for name in "ab"
    )
    assert [piece.text for shard in range(2) for piece in first.open(shard, FileCursor())] == docs
    for content, fate in [(jsonl(docs[:9]).upper(), "replaced"), ("", "emptied")]:
        s3.pipe("bucket/text/a.jsonl", content.encode())
        with pytest.raises(RunError, match=rf"s3://bucket/text/a\.jsonl was {fate}"):
            list(second.open(0, FileCursor()))
