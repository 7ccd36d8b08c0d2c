"""`torchtitan data show`."""

import argparse
import collections
import io
import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torchtitan.commands.arguments import Parser, add_command, at_least
from torchtitan.config.loading import build_config, named_device, settings_for_fewest_ranks
from torchtitan.errors import InputError, count_of
from torchtitan.layout.skipping import as_entry, skipped_steps
from torchtitan.log import start_logging

if TYPE_CHECKING:
    from torchtitan.training.preview import ShownSample

_LAST_STEP = 2**40
_COUNTED = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}{}\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"


def register(commands: "argparse._SubParsersAction[Parser]") -> None:
    actions = commands.add_parser("data", help="Shows what a job trains on.").add_subparsers(
        required=True, metavar="ACTION"
    )
    parser = add_command(actions, "show", show)
    parser.add_argument("--step", type=at_least(1), required=True, metavar="N")
    parser.add_argument(
        "--sample", type=at_least(1), metavar="K", help="only that one, with its documents' other steps"
    )
    parser.add_argument("--ranks", type=at_least(1), help="for the file's rules; default: the fewest that it needs")
    parser.add_argument("--device", metavar="NAME", help="for the file's rules, such as H100; default: cpu")
    parser.add_argument("--json", action="store_true")


def show(arguments: argparse.Namespace) -> int:
    """Prints the samples of one step, with their files and records. It trains nothing."""
    if arguments.step > _LAST_STEP:
        raise InputError(f"--step should be at most {_LAST_STEP:,}.")
    settings, ranks = settings_for_fewest_ranks(arguments.flags, arguments.ranks, named_device(arguments.device))
    config = build_config(settings)

    from torchtitan.training.preview import preview_step

    start_logging(0, sys.stderr)
    step = preview_step(config, ranks, arguments.step, arguments.sample - 1 if arguments.sample else None)
    if arguments.json:
        samples = [_as_json(sample, step.special_names) for sample in step.samples]
        spread = [
            {**each.document._asdict(), "samples": each.samples, "skip_steps": each.steps} for each in step.spread
        ]
        print(json.dumps({"step": arguments.step, "skip_steps": step.skip, "samples": samples, "spread": spread}))
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may lack the marks, or the corpus's letters
        sys.stdout.reconfigure(errors="backslashreplace")
    for number, sample in enumerate(step.samples, arguments.sample or 1):
        print(f"=== Sample {number}, from {_harmless(sample.source)}")
        for document in sample.documents:
            print(f"--- {_named(*document)}")
        if sample.parts is None or sample.counted is None:
            print(_harmless(sample.text))
        else:
            marks, count = _COUNTED.format("..."), sum(sample.counted)
            padding = count_of(sample.padding, "token of padding follows", "tokens of padding follow")
            print(f"--- The loss counts the {count_of(count, 'token')} in {marks}. {padding}.")
            print(_harmless("".join(_COUNTED.format(text) if counts else text for text, counts in sample.parts)))
        # The text alone reads the same whether a name is its special token or ordinary ones.
        listed = (
            f"{_harmless(step.special_names[token])} = {token}" + (f" ({count:,} times)" if count > 1 else "")
            for token, count in collections.Counter(_special_ids(sample, step.special_names)).items()
        )
        print(f"--- Special ids: {', '.join(listed) or 'none'}", end="\n\n")
    for document, count, steps in step.spread:
        where = f", at steps {_entries(steps)}" if steps else ""
        print(f"{_named(*document)} is in {count:,} of this epoch's samples{where}.")
    if step.skip:
        print(f"To pass over this step's samples, add {_entries(step.skip)} to data.skip_steps.")
    else:
        print("data.skip_steps has no number for these samples: a run that skips nothing ends the phase before them.")
    return 0


def _special_ids(sample: "ShownSample", names: Mapping[int, str]) -> list[int]:
    """Returns the sample's special ids in order, without its padding."""
    return [token for token in sample.token_ids[: len(sample.token_ids) - sample.padding] if token in names]


def _as_json(sample: "ShownSample", names: Mapping[int, str]) -> dict[str, Any]:
    fields = {"source": sample.source, "token_ids": sample.token_ids, "text": sample.text}
    fields["special_ids"] = _special_ids(sample, names)
    chat = {} if sample.counted is None else {"counted": sample.counted, "padding": sample.padding}
    return fields | {"documents": [origin._asdict() for origin in sample.documents]} | chat


def _named(file: str, record: int | None) -> str:
    return _harmless(file) + ("" if record is None else f", record {record}")


def _entries(steps: list[int]) -> str:
    return ", ".join(map(as_entry, skipped_steps(steps)))


def _harmless(text: str) -> str:
    """Escapes a terminal's control codes, which a corpus may hold."""
    return "".join(letter if letter.isprintable() or letter in "\n\t" else ascii(letter)[1:-1] for letter in text)
