"""The `torchtitan` command."""

import errno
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

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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


def main() -> None:
    set_defaults()
    sys.exit(run(sys.argv[1:]))
