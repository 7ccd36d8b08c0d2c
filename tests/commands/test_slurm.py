"""The Slurm script's own decisions, with stand-ins for Slurm's commands and for the launcher."""

import signal

import pytest

from tests.helpers import ROOT, assert_refused, environment, run, started

SCRIPT = ROOT / "multinode_trainer.slurm"
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done\nSLURM_NODEID=1 exec "$@"',
    "scontrol": 'if [[ $1 == show ]]; then printf "node3\\nnode4\\n"; else echo "scontrol $*"; fi',
    "run_llama_train.sh": """trap 'exit "$STATUS"' USR1
        echo "node $NODE_RANK of $NNODES at $RDZV_ENDPOINT: $(printf '<%s>' "$@")"
        while $LONG; do sleep 0.1; done
        exit "$STATUS" """,
}


@pytest.mark.parametrize(
    ("out_of_time", "status", "requeued"), [(True, 0, True), (True, 1, False), (False, 0, False), (False, 2, False)]
)
def test_only_a_job_that_stopped_cleanly_for_the_time_limit_is_requeued(tmp_path, out_of_time, status, requeued):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"JOB_ID": "12345", "JOB_NUM_NODES": "2", "JOB_NODELIST": "node[3-4]", "CPUS_ON_NODE": "2"}
    variables = {f"SLURM_{name}": value for name, value in (slurm | {"SUBMIT_DIR": str(tmp_path)}).items()}
    variables |= {
        "PATH": f"{tmp_path}:{environment()['PATH']}",
        "STATUS": str(status),
        "LONG": str(out_of_time).lower(),
    }
    with started(["bash", SCRIPT, "--job.description=a b; $c"], **variables) as job:
        flags = "<--checkpoint.enable=true><--job.description=a b; $c>"
        assert job.stdout.readline() == f"node 1 of 2 at node3:22345: {flags}\n"
        if out_of_time:
            job.send_signal(signal.SIGUSR1)
        output = job.stdout.read()
        assert job.wait() == status
    assert ("scontrol requeue 12345" in output) == requeued


def test_outside_slurm_it_says_how_to_submit():
    assert_refused(run(["bash", SCRIPT], SLURM_JOB_ID=""), "sbatch")


def test_the_job_asks_for_all_of_a_node_s_cores_and_memory():
    directives = SCRIPT.read_text().partition("\nset -")[0].splitlines()  # sbatch reads none after the first command
    assert {"#SBATCH --exclusive", "#SBATCH --mem=0"} <= set(directives)
