"""A passing fault of the network or of storage ends a job with status 1, and is never taken for damage."""

import builtins
import contextlib
import dataclasses
import errno
import functools
import http.server
import io
import itertools
import os
import resource
import shutil
import threading
from unittest import mock

import pytest

from tests.checkpoint.foreign_models import command
from tests.checkpoint.interop.writers import write_upstream
from tests.helpers import ROOT, tiny
from tests.jobs import SAVING, attempt, finish, saved, tensors_at
from torchtitan.checkpoint.interop import hub
from torchtitan.checkpoint.open import open_any
from torchtitan.checkpoint.survey import survey
from torchtitan.checkpoint.tensors import read_whole
from torchtitan.config.schema import Config, ModelConfig
from torchtitan.errors import RunError
from torchtitan.launch.ranks import run_ranks
from torchtitan.recipe import from_checkpoint
from torchtitan.runtime.environment import RankInfo
from torchtitan.storage.folders import LocalFolder
from torchtitan.training.start import find_start

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
STORED = ROOT / "tests" / "stored"


@contextlib.contextmanager
def storage_fails(under, call, number=errno.ESTALE):
    """In that call on a path under that folder, counting from 0. The list has an entry once it has."""
    calls, struck = itertools.count(), []

    def failing(original):
        def attempt(path, *arguments, **options):
            if str(path).startswith(str(under)) and next(calls) == call:
                struck.append(str(path))
                raise OSError(number, os.strerror(number), str(path))
            return original(path, *arguments, **options)

        return attempt

    with contextlib.ExitStack() as stack:
        for owner, name in [(io, "open"), (builtins, "open"), (os, "listdir"), (os, "scandir"), (os, "stat")]:
            stack.enter_context(mock.patch.object(owner, name, failing(getattr(owner, name))))
        yield struck


def outcomes_of_each_failure(under, work):
    """Where each fault struck, and what came of it: the error's class, or else the result."""
    outcomes = []
    for call in itertools.count():
        with storage_fails(under, call) as struck:
            try:
                outcome = work()
            except Exception as error:
                outcome = type(error)
        if not struck:
            return outcomes, outcome
        outcomes.append((struck[0], outcome))


def read_a_weight(opened):
    return float(read_whole(opened.tensors, "tok_embeddings.weight").sum())


def fail_everywhere(world, dump, origins):
    config = tiny(**SAVING, dump=dump)
    works = [
        (dump, lambda: read_a_weight(find_start(config, world).checkpoint)),
        (dump, lambda: [found.damage for found in survey(str(dump), check=True)]),
    ]
    for origin in map(str, origins):
        job = Config(model=ModelConfig(rope_scaling="none"))
        works += [(origin, lambda origin=origin, job=job: read_a_weight(open_any(origin, job, world)))]
        works += [(origin, lambda origin=origin: from_checkpoint.checkpoint_sizes(origin))]
    return [outcomes_of_each_failure(*work) for work in works]


def test_a_stale_file_handle_at_any_call_gives_status_1_or_changes_nothing(done, tmp_path):
    ours = [STORED / version / "run" / "checkpoint" / "step-2" for version in ("v1", "v2")]
    assert command("checkpoint", "export", str(ours[1]), str(tmp_path / "hf")) == 0
    upstream = write_upstream(tensors_at(done, 2), "old", tmp_path / "upstream")
    (results,) = run_ranks(1, "cpu", fail_everywhere, done, [*ours, tmp_path / "hf", upstream])
    for outcomes, undisturbed in results:
        assert not isinstance(undisturbed, type) and RunError in [outcome for _, outcome in outcomes]
        assert [(path, outcome) for path, outcome in outcomes if outcome not in (RunError, undisturbed)] == []
    assert saved(done) == ["step-2", "step-4", "step-6"]


@contextlib.contextmanager
def tensors_give_eio(file_system, world):
    mount, ranges = mock.Mock(mountpoint="/", fstype=file_system), LocalFolder.ranges

    def failing(folder, name):
        if folder.name == "step-6":
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return ranges(folder, name)

    with mock.patch("psutil.disk_partitions", return_value=[mount]), mock.patch.object(LocalFolder, "ranges", failing):
        yield


def test_eio_is_damage_on_a_disk_but_not_across_a_network(done):
    ran = attempt(done, functools.partial(tensors_give_eio, "nfs4"))
    assert ran.status == 1 and "step-6/__0_0.distcp: Input/output error" in ran.error
    assert saved(done) == ["step-2", "step-4", "step-6"]
    finish(done, functools.partial(tensors_give_eio, "ext4"))
    assert saved(done) == ["step-2", "step-4", "step-6", "step-6.damaged"]


def test_a_stale_listing_is_no_damage(calm):
    listing = LocalFolder.list

    def stale(folder):
        return {name: size // 2 for name, size in listing(folder).items() if name != "tokenizer.model"}

    with mock.patch.object(LocalFolder, "list", stale):
        assert [found.damage for found in survey(str(calm), check=True)] == [[]] * 3


@contextlib.contextmanager
def small_files_on_the_last_rank(world):
    if world.rank == world.size - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    yield


def test_a_limit_on_file_size_is_named_before_a_job_with_pinned_saves_trains(tmp_path):
    ran = attempt(tmp_path, small_files_on_the_last_rank, checkpoint__async_mode="async_with_pinned_mem", shard=2)
    assert ran.status == 1 and "limited to 50,000" in ran.error and "ulimit -f" in ran.error
    assert "step:" not in ran.log


@pytest.mark.server
@pytest.mark.parametrize(("answer", "status"), [(429, 1), (503, 1), (403, 2)])
def test_a_busy_hub_gives_status_1(tmp_path, monkeypatch, capsys, answer, status):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(answer)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"ENDPOINT": endpoint, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path)}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        found = command("checkpoint", "import", "someone/small", str(tmp_path / "step-0"))
        server.shutdown()
    assert found == status and str(answer) in capsys.readouterr().err


def downloads_of_a_rank(world, model, caches):
    """Ranks 0 and 1 are one node, and ranks 2 and 3 another."""
    cache, downloads = caches[world.rank // 2], []
    snapshot = cache / "models--someone--small" / "snapshots" / ("a" * 40)

    def download(location, patterns):
        downloads.append(location)
        return shutil.copytree(model, snapshot, dirs_exist_ok=True)

    world = dataclasses.replace(world, place=RankInfo(world.rank, 4, world.rank % 2, 2))
    with mock.patch.object(hub, "download", download), mock.patch("huggingface_hub.constants.HF_HUB_CACHE", str(cache)):
        return read_a_weight(open_any("someone/small", Config(), world)), downloads


@pytest.mark.slow
@pytest.mark.parametrize("shared", [True, False])
def test_only_the_first_rank_of_each_cache_asks_the_hub(tmp_path, shared):
    assert command("checkpoint", "export", str(STORED / "v2/run/checkpoint/step-2"), str(tmp_path / "hf")) == 0
    caches = [tmp_path / "a", tmp_path / ("a" if shared else "b")]
    sums, downloads = zip(*run_ranks(4, "cpu", downloads_of_a_rank, tmp_path / "hf", caches), strict=True)
    assert len(set(sums)) == 1
    assert downloads == (["someone/small"] * 2, [], [] if shared else [f"someone/small@{'a' * 40}"], [])
