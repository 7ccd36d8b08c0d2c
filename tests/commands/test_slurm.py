"""The Slurm script's own decisions, with stand-ins for Slurm's commands and for the launcher."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time

import pytest

from tests.helpers import ROOT, assert_refused, environment, flags, rows, run

SCRIPT = ROOT / "multinode_trainer.slurm"
# The job's nodes are node0, node1 and so on. The file `nodes` lists those that Slurm has not marked down.
SLURM = {
    "srun": """echo "srun$(for word; do [[ $word == --* ]] || break; printf ' %s' "$word"; done)"
        while [[ $1 == --* ]]; do [[ $1 == --ntasks=* ]] && count=${1#*=}; shift; done
        tasks=() worst=0
        trap 'kill -USR1 "${tasks[@]}" 2>/dev/null' USR1
        for ((task = 0; task < count; task++)); do
          SLURM_PROCID=$task SLURM_NODEID=$task "$@" &
          tasks+=($!)
        done
        for task in "${tasks[@]}"; do
          while kill -0 "$task" 2>/dev/null; do wait "$task"; done
          wait "$task" || worst=$(($? > worst ? $? : worst))
        done
        exit "$worst" """,
    "scontrol": 'if [[ $1 == show ]]; then tr , "\\n" <<<"$3"; else echo "scontrol $*"; fi',
    "squeue": 'echo "squeue asked" >&2; cat "$SLURM_SUBMIT_DIR/nodes"',
    "sleep": "command -p sleep 0.02",
}
# It runs until it is signalled, or a file gives it a status to end with.
LAUNCHER = """trap 'echo "node $NODE_RANK stops"; exit "$STATUS"' USR1
    echo "node $NODE_RANK of $NNODES at ${RDZV_ENDPOINT:-}: $(printf '<%s>' "$@")"
    until [[ -s $SLURM_SUBMIT_DIR/end-$NODE_RANK ]]; do sleep 0.1; done
    exit "$(<"$SLURM_SUBMIT_DIR/end-$NODE_RANK")" """
REQUEUED = "scontrol requeue 12345"


class Job:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        for name, body in (SLURM | {"run_llama_train.sh": LAUNCHER}).items():
            (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
            (folder / name).chmod(0o755)

    def variables(self, nodes):
        self._nodes = nodes
        slurm = {"JOB_ID": 12345, "JOB_NUM_NODES": nodes, "CPUS_ON_NODE": 2, "SUBMIT_DIR": self._folder}
        slurm["JOB_NODELIST"] = self.mark_down()
        variables = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        return variables | {"SLURMD_NODENAME": "node0", "PATH": f"{self._folder}:{environment()['PATH']}"}

    def submit(self, nodes, *words, **variables):
        log = self._stack.enter_context((self._folder / "log").open("a"))
        variables = environment(**self.variables(nodes) | {name: str(value) for name, value in variables.items()})
        pipes = {"stdout": log, "stderr": subprocess.STDOUT}
        self.script = subprocess.Popen(["bash", SCRIPT, *words], env=variables, start_new_session=True, **pipes)
        self._stack.callback(self._release)

    def start(self, nodes, *words, **variables):
        self.submit(nodes, *words, **variables)
        self.wait_for("<--checkpoint.enable=true>", nodes)

    def mark_down(self, *nodes):
        left = ",".join(f"node{node}" for node in range(self._nodes) if node not in nodes)
        (self._folder / "next").write_text(left)
        (self._folder / "next").replace(self._folder / "nodes")
        return left

    def end(self, status, *nodes):
        for node in nodes or range(self._nodes):
            (self._folder / f"end-{node}").write_text(str(status))

    @property
    def log(self):
        return (self._folder / "log").read_text()

    def wait_for(self, text, count=1):
        deadline = time.monotonic() + 60
        while self.log.count(text) < count:
            assert time.monotonic() < deadline, self.log
            time.sleep(0.01)

    def ends_with(self, status, requeued):
        assert (self.script.wait(240), self.log.count(REQUEUED)) == (status, requeued), self.log

    def _release(self):
        """As Slurm ends a job's steps with its script."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.script.pid, signal.SIGKILL)
        self.script.wait()


@pytest.fixture
def job(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Job(tmp_path, stack)


@pytest.mark.parametrize(
    ("nodes", "variables", "told"),
    [
        (1, {}, "1 at "),
        (2, {"SPARES": "", "MIN_NODES": ""}, "2 at node0:22345"),
        (3, {"SPARES": 1}, "2:2 at node0:22345"),
        (3, {"MIN_NODES": 2}, "2:3 at node0:22345"),
        (4, {"SPARES": 1, "MIN_NODES": 2, "RDZV_ENDPOINT": "node0:7"}, "2:3 at node0:7"),
        (1, {"SPARES": 0}, "1:1 at node0:22345"),
    ],
)
def test_each_node_gets_one_launcher_with_its_index_and_the_flags(job, nodes, variables, told):
    job.start(nodes, "--job.description=a b; $c", **variables)
    words = "<--checkpoint.enable=true><--job.description=a b; $c>"
    expected = [f"node {node} of {told}: {words}" for node in range(nodes)]
    assert sorted(re.findall("^node .*", job.log, re.MULTILINE)) == expected


def test_a_job_that_is_not_elastic_is_one_step_that_ends_with_any_of_its_tasks(job):
    job.start(2)
    assert re.findall("srun.*", job.log) == ["srun --ntasks=2 --cpus-per-task=2 --kill-on-bad-exit=1"]
    job.mark_down(1)
    job.end(137)
    job.ends_with(137, requeued=False)


@pytest.mark.parametrize("variables", [{}, {"SPARES": 1}], ids=["fixed", "elastic"])
@pytest.mark.parametrize(
    ("out_of_time", "status", "requeued"), [(True, 0, True), (True, 1, False), (False, 0, False), (False, 2, False)]
)
def test_only_a_job_that_stopped_cleanly_for_the_time_limit_is_requeued(job, variables, out_of_time, status, requeued):
    job.start(3, STATUS=status, **variables)
    if out_of_time:
        job.script.send_signal(signal.SIGUSR1)
        job.wait_for(" stops", 3)
    else:
        job.end(status)
    job.ends_with(status, requeued)


@pytest.mark.parametrize(
    ("down", "status", "restarts", "requeued"),
    [
        ([2], 0, 0, False),
        ([2], 1, 0, False),  # enough nodes were left, so it failed for another reason
        ([1, 2], 1, 0, True),
        ([1, 2], 2, 0, False),
        ([], 137, 19, True),
        ([], 137, 20, False),
    ],
)
def test_an_elastic_job_is_requeued_if_new_nodes_would_help(job, down, status, restarts, requeued):
    job.start(3, MIN_NODES=2, SLURM_RESTART_COUNT=restarts)
    assert "--exclude=node0 --cpus-per-task=2 --no-kill --kill-on-bad-exit=0 --wait=0" in job.log
    job.mark_down(*down)
    job.end(137, 2)
    job.end(status, 0, 1)
    job.ends_with(status, requeued)


def test_the_others_requeue_the_job_once_slurm_has_marked_the_first_node_down(job):
    job.start(2, MIN_NODES=1)
    job.script.kill()
    job.end(1)
    job.wait_for("squeue asked", 2)
    assert REQUEUED not in job.log
    job.mark_down(0)
    job.wait_for(REQUEUED)


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [("SPARES", value, "0 to 3") for value in ("4", "-1", "two", "1.5", "08", "1+1", "9" * 20)]
    + [("MIN_NODES", value, "1 to 3") for value in ("0", "4", "2:3")],
)
def test_a_bad_count_is_refused_before_anything_starts(job, name, value, allowed):
    result = run(["bash", SCRIPT], **job.variables(4) | {"SPARES": "1", name: value})
    assert_refused(result, f"{name}={value}", allowed)
    assert not result.stdout


@pytest.mark.slow
def test_a_real_job_loses_a_node_and_finishes(job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    dump, struck = tmp_path / "run", tmp_path / "struck"
    struck.mkdir()
    (tmp_path / "job.toml").touch()
    (tmp_path / "sleep").unlink()  # the lost node's watch would take a core from the others
    settings = {"snapshot_interval": 1, "snapshot_folder": tmp_path / "memory", "node_timeout_seconds": 4}
    settings = {f"fault_tolerance__{name}": value for name, value in settings.items()}
    words = flags(dump=dump, layers=2, steps=8, metrics__log_freq=1, plugins="tests.launch.mishaps", **settings)
    mishaps = {"MISHAPS": json.dumps([["lose node", "step", 1, 4]]), "STRUCK": struck, "DAWDLES_ON": 2}
    launch = {"TORCHTITAN_ROOT": ROOT, "CONFIG_FILE": tmp_path / "job.toml", "NGPU": 1, "RDZV_ENDPOINT": address}
    job.submit(3, *words, SPARES=1, **launch, **mishaps)
    job.ends_with(0, requeued=False)
    recoveries = map(json.loads, (dump / "recoveries.jsonl").read_text().splitlines())
    lost = [(each["source"], each["ranks"]) for each in recoveries if each["cause"] != "a node joined"]
    assert lost == [("the snapshot of step 3", 2)], job.log
    assert sorted(rows(dump)) == list(range(1, 9)) and (dump / "checkpoint" / "step-8").is_dir()


def test_outside_slurm_it_says_how_to_submit():
    assert_refused(run(["bash", SCRIPT], SLURM_JOB_ID=""), "sbatch")


def test_the_job_asks_for_all_of_a_node_s_cores_and_memory():
    directives = SCRIPT.read_text().partition("\nset -")[0].splitlines()  # sbatch reads none after the first command
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(directives)
