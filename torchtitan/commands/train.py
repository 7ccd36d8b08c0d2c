"""`torchtitan train`."""

import argparse

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.loading import load_config
from torchtitan.errors import InputError
from torchtitan.recipe.resolve import runnable_recipe
from torchtitan.runtime.console import forgive_console
from torchtitan.runtime.launch import Nodes, launch
from torchtitan.runtime.log import logging_ranks
from torchtitan.runtime.machine import device_at_hand
from torchtitan.train import print_estimate, run_rank


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "train", train)
    parser.add_argument("--ranks", type=at_least(1), help="on this node; default: the number of GPUs, else 1")
    parser.add_argument("--nodes", "--nnodes", type=at_least(1), default=1, help="the number of nodes")
    parser.add_argument("--node-rank", type=at_least(0), help="this node's index, from 0")
    parser.add_argument("--rendezvous", "--rdzv-endpoint", metavar="HOST:PORT", help="node 0, where the nodes meet")
    parser.add_argument("--max-restarts", type=at_least(0), default=0, help="after a rank has failed")


def train(arguments: argparse.Namespace) -> int:
    """Starts this node's ranks, and trains."""
    _check_nodes(arguments)
    ranks = arguments.ranks or _gpu_count(load_config(arguments.flags).job.device) or 1
    config = load_config(arguments.flags, ranks * arguments.nodes, device_at_hand)
    if config.memory_estimation.enable:
        print_estimate(arguments.flags, ranks * arguments.nodes)
        return 0
    forgive_console()
    # Wrong input is found here once, before any rank starts.
    runnable_recipe(config, ranks * arguments.nodes)
    if min(logging_ranks()) >= ranks * arguments.nodes:
        raise InputError(f"LOG_RANK names none of the ranks 0 to {ranks * arguments.nodes - 1}.")
    if arguments.max_restarts and not config.checkpoint.enable:
        print("note: checkpoint.enable is off, so a restart begins at step 1.", flush=True)
    if ranks * arguments.nodes == 1 and not arguments.max_restarts:
        run_rank(arguments.flags, checked=True)
    else:
        nodes = Nodes(ranks, arguments.nodes, arguments.node_rank or 0, arguments.rendezvous, arguments.max_restarts)
        launch(nodes, arguments.flags, config.comm.train_timeout_seconds, config.comm.init_timeout_seconds)
    return 0


def _gpu_count(device: str) -> int:
    if device == "cpu":
        return 0
    import torch

    return torch.cuda.device_count()


def _check_nodes(arguments: argparse.Namespace) -> None:
    if arguments.nodes > 1 and (arguments.rendezvous is None or arguments.node_rank is None):
        raise InputError("Several nodes need --node-rank (NODE_RANK) and --rendezvous HOST:PORT (RDZV_ENDPOINT).")
    if (arguments.node_rank or 0) >= arguments.nodes:
        raise InputError(f"--node-rank {arguments.node_rank} should be below --nodes, which is {arguments.nodes}.")
    if arguments.rendezvous is not None:
        host, _, port = arguments.rendezvous.rpartition(":")
        if not (host and port.isdecimal() and 0 < int(port) < 2**16):
            raise InputError(f"--rendezvous {arguments.rendezvous!r} should be HOST:PORT, such as node0:29500.")
