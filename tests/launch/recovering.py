"""Launchers of a job that recovers, and the undisturbed job to compare it with."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import numpy
import psutil
import pytest
import torch

from benchmarks.kills import stored_tensors
from tests.helpers import ROOT, curve, environment, flags, tiny
from torchtitan.launch.ranks import run_ranks
from torchtitan.training.run import train

SETTINGS = {"metrics__log_freq": 1, "checkpoint__enable": True, "checkpoint__interval": 1000, "layers": 2}
RECOVERS = {"fault_tolerance__enable": True, "fault_tolerance__snapshot_interval": 1}


class Trial:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.dump, self.memory, self.struck = folder / "run", folder / "memory", folder / "struck"
        self.struck.mkdir()
        self.launchers, self._mishaps, self._settings, self._variables = [], [], {}, {}
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"

    def plan(self, *mishaps, variables=None, **settings):
        self._mishaps, self._settings, self._variables = mishaps, SETTINGS | settings, variables or {}

    def launch(self, *options, **changes):
        own = {
            "dump": self.dump,
            "plugins": "tests.launch.mishaps",
            "fault_tolerance__snapshot_folder": self.memory,
        }
        job = flags(**RECOVERS | own | self._settings | changes)
        variables = environment(MISHAPS=json.dumps(self._mishaps), STRUCK=str(self.struck), **self._variables)
        log = self._stack.enter_context((self.folder / f"log-{len(self.launchers)}").open("w"))
        command = [sys.executable, "-m", "torchtitan", "train", *map(str, options), *job]
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=subprocess.STDOUT)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        self.launchers.append(process)
        return process

    def node(self, nodes, index=None, **changes):
        numbered = [] if index is None else [f"--node-rank={index}"]
        changes = {"fault_tolerance__node_timeout_seconds": 4} | changes
        self._variables = self._variables | {"OMP_NUM_THREADS": "1"}  # each would take the whole machine for its own
        return self.launch("--ranks=1", f"--nodes={nodes}", f"--rendezvous={self.address}", *numbered, **changes)

    @property
    def log(self):
        return "".join((self.folder / f"log-{index}").read_text() for index in range(len(self.launchers)))

    def wait_for(self, text, count=1):
        deadline = time.monotonic() + 180
        while self.log.count(text) < count:
            assert time.monotonic() < deadline and any(each.poll() is None for each in self.launchers), self.log
            time.sleep(0.1)

    def ends_with(self, *statuses):
        try:
            assert [process.wait(240) for process in self.launchers] == list(statuses), self.log
        except subprocess.TimeoutExpired:
            pytest.fail(self.log)

    @property
    def recoveries(self):
        file = self.dump / "recoveries.jsonl"
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []

    def leftovers(self):
        deadline = time.monotonic() + 5
        while (processes := _processes_of(str(self.struck))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return [*self.memory.iterdir(), *processes]

    def assert_as_undisturbed(self, ranks, exactly=True):
        config = tiny(**self._settings | {"dump": self.folder / "calm"})
        run_ranks(ranks, "cpu", train, config)
        folders = self.dump, self.folder / "calm"
        tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 2e-5}
        curves = (numpy.array(sorted(curve(each)), dtype=float) for each in folders)  # no gradient norm reads as NaN
        torch.testing.assert_close(*curves, equal_nan=True, **tolerance)
        last = f"checkpoint/step-{config.training.steps}"
        torch.testing.assert_close(*(stored_tensors(each / last) for each in folders), **tolerance)


def _processes_of(struck):
    return [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get("STRUCK") == struck]


@pytest.fixture
def trial(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Trial(tmp_path, stack)
