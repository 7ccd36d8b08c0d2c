"""Starts this node's part of a job that recovers from failures."""

import os
import signal
import sys
from collections.abc import Sequence

from torchtitan.checkpoint.snapshots.folder import node_folder
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.launch.fork_server import Program
from torchtitan.launch.nodes import ElasticNodes
from torchtitan.planning.snapshots import node_bytes
from torchtitan.recipe.elastic import Elastic
from torchtitan.runtime.attempt import CACHE_FOLDER
from torchtitan.runtime.environment import LAUNCHER
from torchtitan.runtime.machine import detect_device, raise_descriptor_limit, thread_count
from torchtitan.runtime.processes import handled_stop_signals
from torchtitan.train import run_attempt


def launch_recovering(nodes: ElasticNodes, flags: Sequence[str]) -> None:
    if not load_config(flags, nodes.most * nodes.ranks_each, detect_device).fault_tolerance.enable:
        print("note: a job with MIN:MAX nodes turns fault_tolerance.enable on.", flush=True)
    # The second differs from node to node, and rank 0 may be on any.
    flags = [*flags, "--fault_tolerance.enable=true", "--fault_tolerance.replica_id=0"]
    elastic = Elastic(flags, nodes.ranks_each, nodes.most, detect_device)
    if not (smallest := elastic.fit(nodes.least)):
        fewest = next(count for count in range(nodes.least, nodes.most + 1) if elastic.fit(count))
        raise InputError(
            f"No layout of this job fits the {nodes.least} nodes of --nodes {nodes.least}:{nodes.most}, at its global "
            f"batch of {elastic.largest.recipe.batch.global_size}. Use {fewest}:{nodes.most}."
        )
    if smallest.nodes < nodes.least:
        print(f"note: of {nodes.least} nodes, only {smallest.nodes} fit this job's batch and degrees.", flush=True)

    # All are read now, since the file may change or go while the job runs.
    config, fits, layouts = load_config(flags, nodes.most * nodes.ranks_each, detect_device), {}, {}
    for count in range(nodes.least, nodes.most + 1):
        fit = elastic.fit(count) or smallest
        if fit.nodes not in layouts:
            own = flags if smallest.nodes == nodes.most else fit.flags
            layouts[fit.nodes] = load_config(own, fit.nodes * nodes.ranks_each, detect_device)
        # Those that train may be fewer than the least that must be present.
        fits[count] = fits[fit.nodes] = fit.nodes, layouts[fit.nodes]

    needed = max(node_bytes(each.recipe, nodes.ranks_each) for each in (smallest, elastic.largest))
    raise_descriptor_limit()
    os.environ["OMP_NUM_THREADS"] = str(thread_count(nodes.ranks_each))
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # as torchrun does
    for number in (*handled_stop_signals(), signal.SIGQUIT):  # by default they would leave the folder behind
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    with node_folder(config.fault_tolerance.snapshot_folder, needed) as folder:
        os.environ |= {LAUNCHER: str(folder.path), CACHE_FOLDER: str(folder.remembered)}
        program = Program(run_attempt, "torchtitan.training.warm_up")
        program.start_warming(flags)
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # a lost store would print a C++ stack for each call
        # Only now, so that this process and that one load torch side by side.
        from torchtitan.launch.agent import Work, run_agent

        run_agent(nodes, Work(config, program, lambda count: fits[min(count, nodes.most)]), folder)
