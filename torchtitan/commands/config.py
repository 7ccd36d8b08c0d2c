"""`torchtitan config check`, `show` and `schema`."""

import argparse
import json
from typing import Any, NamedTuple

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.flags import parse_flags
from torchtitan.config.loading import (
    assumed_device,
    build_config,
    layers_of,
    named_device,
    own_sweep,
    settings_for_fewest_ranks,
)
from torchtitan.config.public import public_config, to_annotated_toml
from torchtitan.config.reference import json_schema, markdown_reference
from torchtitan.config.schema import Config
from torchtitan.config.sweep import read_grid
from torchtitan.errors import count_of, shown
from torchtitan.layout.degrees import resolve_batch, resolve_layout
from torchtitan.layout.timeline import Timeline
from torchtitan.recipe.from_checkpoint import with_expected_batch
from torchtitan.recipe.resolve import check_recipe
from torchtitan.recipe.schedule import keys_in_tokens, timeline_of, with_budgets_in_steps
from torchtitan.recipe.summary import describe, describe_timeline, timeline_table


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    actions = commands.add_parser("config", help="Checks and shows configurations.").add_subparsers(
        required=True, metavar="ACTION"
    )
    for name, action in (("check", check), ("show", show)):
        parser = add_command(actions, name, action)
        parser.add_argument("--ranks", type=at_least(1), help="default: the fewest that the degrees need")
        parser.add_argument("--device", metavar="NAME", help="for the file's rules, such as H100; default: cpu")
        parser.add_argument("--json", action="store_true")
    parser.add_argument("--origins", action="store_true", help="with --json, add where each value came from")
    parser = add_command(actions, "schema", schema, takes_flags=False)
    parser.add_argument("--markdown", action="store_true", help="print the key reference instead")


class _Resolved(NamedTuple):
    config: Config
    ranks: int
    origins: dict[str, str]


def _resolve(arguments: argparse.Namespace) -> _Resolved:
    settings, ranks = settings_for_fewest_ranks(arguments.flags, arguments.ranks, named_device(arguments.device))
    return _Resolved(build_config(settings), ranks, {name: setting.origin for name, setting in settings.items()})


def check(arguments: argparse.Namespace) -> int:
    """Validates a job with no device, data or tokenizer."""
    config, ranks, _ = _resolve(arguments)
    recipe = check_recipe(config, ranks)
    notes = [*recipe.notes(), *_sweep_notes(arguments.flags)]
    if arguments.json:
        layout = recipe.layout.degrees()
        batch = {
            "global_size": recipe.batch.global_size,
            "passes": recipe.batch.accumulation_steps,
            "pass_size": recipe.batch.local_batch_size,
        }
        remarks = {"notes": notes, "unsupported": recipe.unsupported(), "reasons": recipe.refusals()}
        print(json.dumps({"ok": True, "ranks": recipe.layout.ranks, "layout": layout, "batch": batch, **remarks}))
        return 0
    print(f"{config.job.config_file or 'The debug job'} is valid with --ranks {recipe.layout.ranks}.")
    for name, text in describe(recipe).items():
        print(f"{name:<9}{text}")
    for note in notes:
        print(f"note: {note}")
    for setting, reason in recipe.refusals().items():
        print(f"warning: this version would refuse to run {setting}: {reason}.")
    return 0


def _sweep_notes(flags: list[str]) -> list[str]:
    """Checks the keys and values of the file's `[sweep]`, if it has one."""
    file = {key: each for key, each in parse_flags(flags).items() if key == "job.config_file"}
    if not own_sweep(layers := layers_of(file)):
        return []
    count = count_of(len(read_grid(layers, file)), "trial")
    return [f"this is the job without its [sweep] of {count}. `torchtitan sweep --check` checks those."]


def show(arguments: argparse.Namespace) -> int:
    """Prints the configuration as TOML, under the keys' main names, with where each value came from."""
    config, ranks, origins = _resolve(arguments)
    timeline = _resolve_timeline(config, ranks) if config.phases or keys_in_tokens(config) else None
    if arguments.json:
        more: dict[str, Any] = {"origins": origins} if arguments.origins else {}
        more |= {"timeline": timeline_table(*timeline)} if timeline else {}
        print(json.dumps(public_config(config).model_dump() | more, indent=2))
    else:
        print(f"# With --ranks {ranks} --device {shown(arguments.device or assumed_device(config.job.device))}")
        for number, line in enumerate(describe_timeline(*timeline) if timeline else [], 1):
            print(f"# Phase {number}: {line}")
        print(to_annotated_toml(config, origins))
    return 0


def _resolve_timeline(config: Config, ranks: int) -> tuple[Config, Timeline]:
    size = with_expected_batch(config).training.global_batch_size
    if size < 1:
        size = resolve_batch(config.training, resolve_layout(config.parallelism, ranks)).global_size
    timeline = timeline_of(config, size)
    parameters = check_recipe(config, ranks).cost.parameters if config.training.tokens_per_parameter else 0
    return with_budgets_in_steps(config, timeline, parameters), timeline


def schema(arguments: argparse.Namespace) -> int:
    """Prints a JSON Schema for editors."""
    print(markdown_reference() if arguments.markdown else json.dumps(json_schema(), indent=2))
    return 0
