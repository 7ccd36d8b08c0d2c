"""`torchtitan checkpoint list`, `verify`, `export`, `import` and `average`."""

import argparse
import functools
import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from torchtitan.commands.arguments import Parser, add_command
from torchtitan.config.flags import parse_flags
from torchtitan.config.loading import load_config
from torchtitan.config.schema import Config
from torchtitan.evaluation.launch import note_idle_flags
from torchtitan.log import start_logging

_DTYPE = "checkpoint.export_dtype"


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    actions = commands.add_parser("checkpoint", help="Lists, checks and converts checkpoints.").add_subparsers(
        required=True, metavar="ACTION"
    )
    for name, run in (("list", list_checkpoints), ("verify", verify)):
        parser = add_command(actions, name, run, takes_flags=name == "verify")
        parser.add_argument("folder", metavar="DIR", help="a dump folder, its checkpoint folder, or one step-N")
        parser.add_argument("--json", action="store_true")
    parser = add_command(actions, "import", import_)
    parser.add_argument("source", metavar="SRC", help="a Hugging Face folder or hub id, or a folder in Meta's format")
    parser.add_argument("destination", metavar="DST", help="a new folder, such as imported/step-0")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in DST")
    parser = add_command(actions, "export", export)
    parser.add_argument("source", metavar="SRC", help="a step-N folder")
    parser.add_argument(
        "destination", metavar="DST", help="a new or empty folder, or an export of the same run or model"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the export of another model")
    parser.add_argument("--adapter", action="store_true", help="write LoRA's adapters for peft, and do not merge them")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: as stored")
    parser = add_command(actions, "average", average)
    parser.add_argument("sources", nargs="+", metavar="SRC", help="checkpoints of one model, of any layout or format")
    parser.add_argument("--output", required=True, metavar="DST", help="a new folder, such as averaged/step-0")
    parser.add_argument("--overwrite", action="store_true", help="replace a checkpoint in DST")
    parser.add_argument("--weights", type=numbers, metavar="W,...", help="their relative shares; default: equal")
    parser.add_argument("--ema", action="store_true", help="take each one's running average in place of its weights")


def numbers(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


def average(arguments: argparse.Namespace) -> int:
    """Writes the mean of checkpoints' weights as a weights-only checkpoint."""
    from torchtitan.checkpoint.average import average_checkpoints
    from torchtitan.runtime.world import single_process_world

    config = load_config(arguments.flags)
    note_idle_flags(arguments.flags, (), "checkpoint average", computes=False)
    start_logging(0)
    average_checkpoints(
        single_process_world(),
        config,
        arguments.sources,
        arguments.output,
        arguments.weights,
        arguments.ema,
        arguments.overwrite,
    )
    print(f"Wrote {arguments.output}.")
    return 0


def import_(arguments: argparse.Namespace) -> int:
    """Converts a Hugging Face or Meta model to a step-0 folder."""
    from torchtitan.checkpoint.interop.conversion import import_checkpoint

    config = load_config(arguments.flags)
    note_idle_flags(arguments.flags, ("data.chat_template",), "checkpoint import", computes=False)
    return _convert(import_checkpoint, config, arguments)


def export(arguments: argparse.Namespace) -> int:
    """Writes a checkpoint's weights, configuration and tokenizer as a Hugging Face folder."""
    from torchtitan.checkpoint.interop.conversion import export_checkpoint

    config, dtype = load_config(arguments.flags), arguments.dtype
    used = ("data.chat_template",) if dtype else ("data.chat_template", _DTYPE)
    note_idle_flags(arguments.flags, used, "checkpoint export", computes=False)
    if not dtype and _DTYPE in parse_flags(arguments.flags):
        dtype = config.checkpoint.export_dtype
    return _convert(functools.partial(export_checkpoint, adapter=arguments.adapter), config, arguments, dtype)


def _convert(convert: Callable[..., None], config: Config, arguments: argparse.Namespace, *options: Any) -> int:
    from torchtitan.runtime.world import join_world

    start_logging(0)
    with join_world("cpu", config.comm) as world:
        convert(world, config, arguments.source, arguments.destination, *options, overwrite=arguments.overwrite)
    print(f"Wrote {arguments.destination}.")
    return 0


def list_checkpoints(arguments: argparse.Namespace) -> int:
    """Shows each checkpoint's step, kind, size, time and digest of the weights."""
    _show(arguments, check=False)
    return 0


def verify(arguments: argparse.Namespace) -> int:
    """Checks every file against its checksum, and the base of any adapters. Exits with 1 on damage."""
    config = load_config(arguments.flags)
    note_idle_flags(arguments.flags, (), "checkpoint verify", computes=False)
    return 0 if _show(arguments, check=True, config=config) else 1


def _show(arguments: argparse.Namespace, check: bool, config: Config | None = None) -> bool:
    from torchtitan.checkpoint.survey import survey

    found = survey(arguments.folder, check, config)
    ok = not any(each.damage for each in found)
    if arguments.json:
        print(json.dumps({**({"ok": ok} if check else {}), "checkpoints": [asdict(each) for each in found]}))
        return ok
    for each in found:
        if each.damage:
            verdict = "DAMAGED"
        elif each.verified:
            verdict = "ok"
        else:
            verdict = "" if not check else "is on the hub" if each.is_on_hub else "has no checksums"
        columns = (each.path, each.kind, f"{each.bytes / 2**20:,.1f} MiB", each.saved_at, each.weights_digest, verdict)
        print("  ".join(filter(None, columns)))
        for fault in each.damage:
            print(f"  {fault}")
    return ok
