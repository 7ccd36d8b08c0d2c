"""The `torchtitan` command."""

import argparse
import errno
import importlib
import pkgutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from torchtitan import __version__
from torchtitan.commands.arguments import Parser
from torchtitan.errors import InputError, RunError, shown
from torchtitan.redaction import is_whole_url, remember_secrets
from torchtitan.runtime.console import hide_secrets
from torchtitan.runtime.environment import set_defaults

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TEXT_ARGUMENTS = ("prompt", "system")  # a URL in these is text for the model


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
        _check_locations(words[0], arguments)
        arguments.flags = flags
        status = arguments.run(arguments)
        if sys.stdout:
            sys.stdout.flush()  # at exit, a failure could no longer be explained
        return status
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `torchtitan config show | head`
        sys.stdout = None
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        try:
            print(end="", flush=True)
        except OSError:
            sys.stdout = None
        print(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr)
        return RunError.status


def _check_locations(command: str, arguments: argparse.Namespace) -> None:
    remember_secrets([value for name, value in vars(arguments).items() if name not in _TEXT_ARGUMENTS])
    # A folder would be made with the URL, and any secret in it, as its name.
    if command != "checkpoint" and is_whole_url(output := str(vars(arguments).get("output"))):
        raise InputError(f"--output {shown(output)} must be on a disk. Write there, and copy the result.")


def main() -> None:
    set_defaults()
    hide_secrets()
    sys.exit(run(sys.argv[1:]))
