"""The `torchtitan` command."""

import importlib
import pkgutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtitan import __version__
from torchtitan.commands.arguments import Parser
from torchtitan.errors import RunError
from torchtitan.runtime.environment import set_defaults


def run(words: Sequence[str]) -> int:
    parser = Parser(prog="torchtitan", description="Pretrains Llama-style models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    names = {file.name for file in pkgutil.iter_modules([str(Path(__file__).parent)])} - {"arguments", "main"}
    # Only the one that is asked for, so that `doctor` runs where another's imports are broken.
    for name in sorted(names & set(words[:1]) or names):
        importlib.import_module(f"{__package__}.{name}").register(commands)
    try:
        arguments, flags = parser.parse_known_args(words)
        if flags and not arguments.takes_flags:
            parser.error(f"unrecognized arguments: {' '.join(flags)}")
        arguments.flags = flags
        return arguments.run(arguments)
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `torchtitan config show | head`
        sys.stdout = None
        return 128 + signal.SIGPIPE


def main() -> None:
    set_defaults()
    sys.exit(run(sys.argv[1:]))
