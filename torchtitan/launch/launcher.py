"""Prepares a node for its ranks, and hands over to the agent. Importing it does not load PyTorch."""

import contextlib
import json
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchtitan.checkpoint.snapshots.folder import node_folder
from torchtitan.launch.plan import LaunchPlan
from torchtitan.launch.ranks import start_fork_server
from torchtitan.runtime.attempt_record import AttemptRecord
from torchtitan.runtime.environment import CACHE_FOLDER, LAUNCHER, WARM_UP_FLAGS
from torchtitan.runtime.machine import raise_descriptor_limit, thread_count
from torchtitan.runtime.processes import handled_stop_signals


def launch(plan: LaunchPlan, run_attempt: Callable[[Any], None]) -> None:
    """Runs this node's part of the job, in which each rank calls `run_attempt` with its `Attempt`.

    It returns if the job has finished, or has stopped on request.
    """
    raise_descriptor_limit()
    os.environ["OMP_NUM_THREADS"] = str(thread_count(plan.nodes.ranks_per_node))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun does
    for number in (*handled_stop_signals(), signal.SIGQUIT):  # by default they would leave the folder behind
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    with contextlib.ExitStack() as stack:
        if plan.keeps_snapshots:
            location = plan.config.fault_tolerance.snapshot_folder
            snapshots = stack.enter_context(node_folder(location, plan.snapshot_bytes))
            folder = snapshots.path
            os.environ[CACHE_FOLDER] = str(snapshots.cache)
            os.environ[WARM_UP_FLAGS] = json.dumps(plan.flags)
        else:
            snapshots = None
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ[LAUNCHER] = str(folder)
        start_fork_server(["torchtitan.launch.warm_up"])
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # a lost store would print a C++ stack for each call
        # It is imported only now, so that this process and the fork server load PyTorch side by side.
        from torchtitan.launch.agent import run_agent

        run_agent(plan, run_attempt, AttemptRecord(folder), snapshots)
