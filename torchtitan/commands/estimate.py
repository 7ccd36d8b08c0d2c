"""`torchtitan estimate`."""

import argparse
import json

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.planning.approximations import load_config_and_device
from torchtitan.planning.assumptions import debug_length_notes
from torchtitan.planning.devices import DEVICE_HELP
from torchtitan.planning.estimate import estimate as estimate_layout


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    parser = add_command(commands, "estimate", estimate)
    parser.add_argument("--ranks", type=at_least(1), required=True, help="on all nodes together")
    parser.add_argument("--device", help=f"{DEVICE_HELP}; default: what would train here")
    parser.add_argument("--json", action="store_true")


def estimate(arguments: argparse.Namespace) -> int:
    """Dry-runs a layout with no real tensors, and prints its worst rank's memory and traffic."""
    config, device = load_config_and_device(arguments.flags, arguments.ranks, arguments.device)
    result = estimate_layout(config, arguments.ranks, device)
    result.notes.extend(debug_length_notes(result.recipe.config, arguments.flags))
    print(json.dumps(result.document()) if arguments.json else result)
    return 0
