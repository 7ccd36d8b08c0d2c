"""Where a job listens, and what its store holds."""

import contextlib
import os
import socket
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch.distributed as dist

from tests.helpers import assert_refused, flags, started, torchtitan
from torchtitan.errors import InputError
from torchtitan.launch.membership import Membership
from torchtitan.launch.plan import Nodes
from torchtitan.launch.ranks import run_ranks
from torchtitan.runtime import network
from torchtitan.runtime.environment import RankInfo
from torchtitan.runtime.rendezvous import meet_on_interface

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc, and all of 127.0.0.0/8")

TRAIN = ["-m", "torchtitan", "train"]
GIVEN = "127.0.0.2"  # stands for a node's address on the cluster's network
# As a site or an image may set them. A job that heeded them would fail.
OF_A_SITE = {"GLOO_SOCKET_IFNAME": "fabric0", "NCCL_SOCKET_IFNAME": "fabric"}


def free_port(host=network.LOOPBACK):
    with socket.create_server((host, 0)) as free:
        return free.getsockname()[1]


def listening(*processes):
    sockets = (each for process in processes for each in process.net_connections("tcp"))
    return {tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN}


def sockets_of_job(folder, ranks, *launchers):
    """Each launcher is a command's words and its variables. The job must finish."""
    job = flags(dump=folder / "run", layers=1, steps=3, checkpoint__enable=False, plugins="tests.runtime.listening")
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started([sys.executable, *words, *job], HELD=str(folder), **variables))
            for words, variables in launchers
        ]
        deadline = time.monotonic() + 250
        while len(list(folder.glob("held-*"))) < ranks:
            for process in processes:
                assert process.poll() is None, process.stdout.read()
            assert time.monotonic() < deadline
            time.sleep(0.1)
        roots = [psutil.Process(process.pid) for process in processes]
        found = listening(*roots, *(child for root in roots for child in root.children(recursive=True)))
        (folder / "go").touch()
        for process in processes:
            output, _ = process.communicate(timeout=200)
            assert process.returncode == 0 and "warning" not in output and "[W" not in output, output
    return found


ON_ONE_NODE = {
    "plain": [*TRAIN, "--ranks=2"],
    "recovering": [*TRAIN, "--ranks=2", "--fault_tolerance.enable", f"--rendezvous={GIVEN}:29500"],
    "elastic": [*TRAIN, "--ranks=2", "--nodes=1:1"],
    "torchrun": ["-m", "torchtitan.torchrun", "--standalone", "--nproc-per-node=2", "-m", "torchtitan.train"],
}


@pytest.mark.slow(except_first=1)
@pytest.mark.parametrize("kind", ON_ONE_NODE)
def test_a_job_on_one_node_listens_only_on_loopback(tmp_path, kind):
    found = sockets_of_job(tmp_path, 2, (ON_ONE_NODE[kind], OF_A_SITE))
    assert {host for host, _ in found} == {network.LOOPBACK} and len(found) >= 3  # the store, and each rank's gloo


@pytest.mark.slow
def test_ranks_whose_launcher_hosts_no_store_listen_only_on_loopback(tmp_path):
    port = free_port()
    shared = {"MASTER_ADDR": socket.gethostname(), "MASTER_PORT": str(port), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    ranks = [(["-m", "torchtitan.train"], shared | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    found = sockets_of_job(tmp_path, 2, *ranks)
    assert {host for host, _ in found} == {network.LOOPBACK} and (network.LOOPBACK, port) in found


@pytest.mark.slow
@pytest.mark.server
@pytest.mark.parametrize("nodes", ["2", "2:3"])
def test_a_job_on_several_nodes_binds_the_address_that_it_was_given(tmp_path, nodes):
    port = free_port(GIVEN)
    words = [*TRAIN, "--ranks=1", f"--nodes={nodes}", f"--rendezvous={GIVEN}:{port}"]
    found = sockets_of_job(tmp_path, 2, *(([*words, f"--node-rank={index}"], {}) for index in (0, 1)))
    assert (GIVEN, port) in found and {host for host, _ in found - {(GIVEN, port)}} == {network.LOOPBACK}


def where_a_rank_listens(world):
    return listening(psutil.Process(), psutil.Process().parent().parent()), os.environ["NCCL_SOCKET_IFNAME"]


def test_forked_ranks_and_their_caller_listen_only_on_loopback(monkeypatch):
    before = listening(psutil.Process())
    for name, value in OF_A_SITE.items():
        monkeypatch.setenv(name, value)
    for found, for_nccl in run_ranks(2, "cpu", where_a_rank_listens):
        assert {host for host, _ in found - before} == {network.LOOPBACK} and for_nccl == "=lo"


@pytest.fixture
def node(monkeypatch):
    """A machine with two networks, whose own name is mapped to loopback."""
    own = {"lo": "127.0.0.1", "public0": "192.0.2.7", "fabric0": "198.51.100.7"}
    names, resolve = {"this-node": "127.0.1.1"}, socket.getaddrinfo
    interfaces = {name: [SimpleNamespace(family=socket.AF_INET, address=address)] for name, address in own.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *args, **kw: resolve(names.get(host, host), *args, **kw))
    monkeypatch.setattr(network, "_address_towards", lambda host: own["fabric0" if host[:3] == "198" else "lo"])
    monkeypatch.setattr(os, "environ", {})


@pytest.mark.parametrize(
    ("variables", "others_are_remote", "expected"),
    [
        ({"MASTER_ADDR": "198.51.100.1"}, True, {"GLOO_SOCKET_IFNAME": "fabric0", "NCCL_SOCKET_IFNAME": "=fabric0"}),
        ({"MASTER_ADDR": "198.51.100.1", "NCCL_SOCKET_IFNAME": "ib"}, True, {"GLOO_SOCKET_IFNAME": "fabric0"}),
        ({"MASTER_ADDR": "this-node", "GLOO_SOCKET_IFNAME": "fabric0"}, True, {"NCCL_SOCKET_IFNAME": "=fabric0"}),
        ({"MASTER_ADDR": "localhost"}, False, {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}),
        ({"MASTER_ADDR": "localhost"}, True, {}),
    ],
)
def test_on_several_nodes_the_ranks_take_the_interface_that_reaches_the_first(
    node, variables, others_are_remote, expected
):
    os.environ.update(variables)
    store = dist.HashStore()
    store.add("remote ranks", int(others_are_remote))
    store.set("attempt", "a")
    store.set("attempt-a/open", "")
    assert meet_on_interface(store, RankInfo(rank=1, ranks=2), 10)[1] == expected


def test_the_callers_variables_come_back(node, monkeypatch):
    monkeypatch.setattr(os, "environ", {"GLOO_SOCKET_IFNAME": "fabric0"})
    with network.using_interface(network.loopback_settings()):
        assert os.environ == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    assert os.environ == {"GLOO_SOCKET_IFNAME": "fabric0"}


@pytest.mark.slow
def test_a_port_that_is_taken_is_refused(tmp_path):
    with socket.create_server((network.LOOPBACK, 0)) as taken:
        nodes = ["--nodes=2", "--node-rank=0", f"--rendezvous=127.0.0.1:{taken.getsockname()[1]}"]
        assert_refused(torchtitan("train", *nodes, *flags(dump=tmp_path / "run")), "Give it a free port")
    assert not any(tmp_path.iterdir())


def test_the_elastic_store_holds_no_text_of_the_configuration_and_still_tells_jobs_apart():
    port = free_port(GIVEN)
    job = {"training.dataset_path": "private-corpus.jsonl", "optimizer.lr": 0.25}

    def join(index, settings):
        return Membership(Nodes(1, 1, 2, index, f"{GIVEN}:{port}"), settings, 10, 30)

    first = join(0, job)
    assert {host for host, own in listening(psutil.Process()) if own == port} == {GIVEN}
    held = network.connect_store(GIVEN, port, 30).get(f"{first.run_id}/job").decode()
    assert "private" not in held and "dataset_path" not in held
    assert not join(1, job).hosts_store
    with pytest.raises(InputError, match=r"has another training\.dataset_path, but this launcher has 'other'"):
        join(1, job | {"training.dataset_path": "other"})
    with pytest.raises(InputError, match=r"has optimizer\.lr = 0\.25, but this launcher has 0\.5"):
        join(1, job | {"optimizer.lr": 0.5})
