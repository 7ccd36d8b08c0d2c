"""`torchtitan train` checks a job, and starts this node's part of it."""

import argparse

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.loading import load_config, refuse_sweep
from torchtitan.config.schema import Config
from torchtitan.errors import InputError
from torchtitan.launch.launcher import launch
from torchtitan.launch.plan import LaunchPlan, Nodes, plan_with_snapshots
from torchtitan.log import logging_ranks
from torchtitan.planning.snapshots import node_bytes
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.console import ignore_stdout_errors
from torchtitan.runtime.machine import detect_device, gpu_count
from torchtitan.train import print_estimate, run_attempt, run_rank


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "train", train)
    parser.add_argument("--ranks", type=at_least(1), help="on this node; default: the number of GPUs, else 1")
    parser.add_argument(
        "--nodes", "--nnodes", type=_node_counts, help="the number of nodes, or MIN:MAX for an elastic job; default 1"
    )
    parser.add_argument("--node-rank", type=at_least(0), help="this node's index, from 0")
    parser.add_argument("--rendezvous", "--rdzv-endpoint", metavar="HOST:PORT", help="node 0, where the nodes meet")
    parser.add_argument(
        "--max-restarts", type=at_least(0), help="after a rank has failed; default 0, and no limit with fault tolerance"
    )


def _node_counts(text: str) -> int | range:
    least, colon, most = text.partition(":")
    if not colon:
        return at_least(1)(text)
    if not (counts := range(at_least(1)(least), at_least(1)(most) + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} should be MIN:MAX, with MIN no more than MAX")
    return counts


def train(arguments: argparse.Namespace) -> int:
    """Starts this node's ranks, and trains."""
    refuse_sweep(arguments.flags)
    unresolved = load_config(arguments.flags)
    _take_replicas_as_nodes(arguments, unresolved)
    _check_nodes(arguments)
    ranks = arguments.ranks or gpu_count(unresolved.job.device) or 1
    is_elastic = isinstance(arguments.nodes, range)
    least, most = (arguments.nodes[0], arguments.nodes[-1]) if is_elastic else (arguments.nodes, arguments.nodes)
    flags, world_size = arguments.flags, ranks * most
    config = load_config(flags, world_size, detect_device)
    if config.memory_estimation.enable:
        print_estimate(flags, world_size)
        return 0
    ignore_stdout_errors()
    # Wrong input is found here once, before any rank starts. An elastic job is checked as its layouts are planned.
    if not is_elastic:
        runnable_recipe(config, world_size)
    if min(logging_ranks()) >= world_size:
        raise InputError(f"LOG_RANK names none of the ranks 0 to {world_size - 1}.")
    if (is_elastic or config.fault_tolerance.enable) and not config.checkpoint.create_seed_checkpoint:
        # With one node there is nobody to meet, so the store stays on loopback.
        address = arguments.rendezvous if is_elastic or most > 1 else None
        nodes = Nodes(
            ranks_per_node=ranks,
            min_nodes=least,
            max_nodes=most,
            node_rank=arguments.node_rank if address else 0,
            address=address,
            max_restarts=arguments.max_restarts,
        )
        launch(plan_with_snapshots(nodes, flags, node_bytes), run_attempt)
        return 0
    max_restarts = arguments.max_restarts or 0
    if max_restarts and not config.checkpoint.enable:
        print("note: checkpoint.enable is not true, so a restart begins at step 1.", flush=True)
    if world_size == 1 and not max_restarts:
        run_rank(flags, checked=True)
    else:
        address = arguments.rendezvous if most > 1 else None
        nodes = Nodes(
            ranks_per_node=ranks,
            min_nodes=most,
            max_nodes=most,
            node_rank=arguments.node_rank if address else 0,
            address=address,
            max_restarts=max_restarts,
        )
        launch(LaunchPlan(nodes, flags, config), run_attempt)
    return 0


def _take_replicas_as_nodes(arguments: argparse.Namespace, config: Config) -> None:
    """Turns TorchFT's keys into options. In TorchFT each replica has a launcher, and the degrees describe one."""
    settings, given = config.fault_tolerance, arguments.nodes
    arguments.nodes = given or 1
    if not settings.enable or settings.group_size < 2:
        return
    nodes = range(max(1, settings.min_replica_size), settings.group_size + 1)
    group = f"fault_tolerance.group_size = {settings.group_size}"
    if not nodes or settings.replica_id >= settings.group_size:
        raise InputError(f"{group} should be above replica_id, and no less than min_replica_size.")
    has_other_index = settings.replica_id > 0 and arguments.node_rank not in (None, settings.replica_id)
    if given not in (None, 1, nodes) or has_other_index:
        raise InputError(
            f"{group} makes each node a replica, and stands for --nodes {nodes[0]}:{nodes[-1]}. For replicas of "
            "several nodes, leave it out and set parallelism.data_parallel_replicate_degree."
        )
    arguments.nodes = nodes
    if arguments.node_rank is None and settings.replica_id:
        arguments.node_rank = settings.replica_id
    if config.parallelism.data_parallel_replicate_degree == 1:
        arguments.flags = [*arguments.flags, f"--parallelism.data_parallel_replicate_degree={settings.group_size}"]


def _check_nodes(arguments: argparse.Namespace) -> None:
    if isinstance(arguments.nodes, range):
        if arguments.rendezvous is None and arguments.nodes[-1] > 1:
            raise InputError("An elastic job needs --rendezvous HOST:PORT (RDZV_ENDPOINT), where its nodes meet.")
    elif arguments.nodes > 1 and (arguments.rendezvous is None or arguments.node_rank is None):
        raise InputError("Several nodes need --node-rank (NODE_RANK) and --rendezvous HOST:PORT (RDZV_ENDPOINT).")
    elif (arguments.node_rank or 0) >= arguments.nodes:
        raise InputError(f"--node-rank {arguments.node_rank} should be below --nodes, which is {arguments.nodes}.")
    if arguments.rendezvous is not None:
        host, _, port = arguments.rendezvous.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"--rendezvous {arguments.rendezvous!r} should be HOST:PORT, such as node0:29500.")
