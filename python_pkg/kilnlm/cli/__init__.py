"""The `kilnlm` command. Each sub-command is a module, which imports what is heavy only when it runs."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType

from kilnlm.cli.terminal import note, show
from kilnlm.errors import KilnError

COMMANDS = ("compile", "run", "chat", "serve", "inspect", "bench", "eval", "site", "demo")
MODULES = {"eval": "evaluate"}
# Shells report death by a signal as this plus the signal's number.
SIGNALLED = 128
SIGPIPE = 13


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *given: object) -> None:
        from importlib.metadata import version  # It would be a sixth of every command's imports.

        show(f"kilnlm {version('kilnlm')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="kilnlm", description="Compile a Hugging Face chat model, and run it here or in a web page."
    )
    parser.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    argv = sys.argv[1:] if argv is None else argv
    # The others would only slow its start.
    for command in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        import_module(f"kilnlm.cli.{MODULES.get(command, command)}").add_parser(subparsers)
    arguments = parser.parse_args(argv)

    for stream, errors in (sys.stdout, "replace"), (sys.stdin, "surrogateescape"):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)
    earlier_handler = signal.signal(signal.SIGTERM, _terminate)
    try:
        arguments.handler(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return SIGNALLED + SIGPIPE
    except (KilnError, OSError) as error:
        note(f"kilnlm: {error}")
        return 1
    except KeyboardInterrupt:
        note("\nkilnlm: Interrupted.")
        return SIGNALLED + signal.SIGINT
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return 0


def _terminate(number: int, frame: FrameType | None) -> None:
    """Leave through an exception, so that half-written folders are removed on the way."""
    sys.exit(SIGNALLED + number)
