"""Choosing a command, and turning its errors into a line and an exit code."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from . import compare, importing, run, show, status, sync
from .common import complain

# Each module adds its parser, whose `handle` takes the parsed arguments and returns the exit code.
_COMMANDS = (run, show, compare, importing, status, sync)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="d2-tracking", description="Experiment tracking for detectron2.")
    commands = parser.add_subparsers(dest="command", required=True)
    for command in _COMMANDS:
        command.add_to(commands)
    args = parser.parse_args(arguments)
    if args.command == "run":  # What the script raises is its own.
        return run.handle(args, flags=arguments[1 : -len(args.script)])
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack letters of a class's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = args.handle(args)
        sys.stdout.flush()
    except BrokenPipeError:  # As from `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (OSError, ImportError) as error:
        return complain(error)
    return code
