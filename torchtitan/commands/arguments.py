"""What the subcommands' parsers share."""

import argparse
from collections.abc import Callable
from typing import NoReturn

from torchtitan.errors import InputError

FLAGS_HELP = "Also takes --job.config_file FILE and any --section.key value; `torchtitan config show` lists the keys."


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def add_command(
    commands: "argparse._SubParsersAction[Parser]", name: str, run: Callable[..., int], takes_flags: bool = True
) -> Parser:
    """Adds a subcommand. `run` takes its arguments, with the configuration's in `flags`, and returns a status."""
    epilog = FLAGS_HELP if takes_flags else None
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__, epilog=epilog, allow_abbrev=False)
    parser.set_defaults(run=run, takes_flags=takes_flags)
    return parser


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= 2**24:
            raise argparse.ArgumentTypeError(f"{text!r} should be a whole number from {least} to {2**24}")
        return int(text)

    return whole_number
