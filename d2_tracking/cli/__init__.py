"""The `d2-tracking` command: its arguments, and turning errors into a line and an exit code."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from .. import __version__
from ..backends import TRACKERS
from ..core.options import OPTIONS, SWITCH
from .commands import (
    complain,
    handle_compare,
    handle_import,
    handle_run,
    handle_show,
    handle_status,
    handle_sync,
)

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_DIRECTORY_HELP = "a job's OUTPUT_DIR, its journal_dir, or a parent of several"


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments`, by default those of the process, and return its exit code."""
    if arguments is None:
        arguments = sys.argv[1:]
    parser = argparse.ArgumentParser(prog="d2-tracking", description="Experiment tracking for detectron2.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for add_command in (_add_run, _add_show, _add_compare, _add_import, _add_status, _add_sync):
        add_command(commands)
    args = parser.parse_args(arguments)
    if args.command == "run":  # The script's errors must not be caught below.
        return handle_run(args, flags=arguments[1 : -len(args.script)])
    if isinstance(sys.stdout, io.TextIOWrapper):  # Its encoding may lack the letters of a class's name.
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


def _add_naming(command: argparse.ArgumentParser) -> None:
    """Add the flags that say where a new run goes."""
    command.add_argument("--to", action="append", choices=TRACKERS, help="repeatable; default: tensorboard")
    command.add_argument("--project", help="where the tracker files the run; default: detectron2")
    command.add_argument("--name", help="the run's name; default: that of the output directory")
    command.add_argument("--tags", action="append", metavar="TAG", help="repeatable")


def _add_run(commands: Commands) -> None:
    command = commands.add_parser("run", help="track an unchanged training script", allow_abbrev=False)
    _add_naming(command)
    command.add_argument(
        "--coco",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "JSON", "IMAGES"),
        help="register a COCO-format data set; repeatable",
    )
    for name, option in OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        help = option.metadata["help"]
        if option.default is not None:
            help += f"; default: {option.default}"
        kind = option.metadata["kind"]
        if kind is SWITCH:
            command.add_argument(flag, help=help, action=argparse.BooleanOptionalAction)
        else:
            command.add_argument(flag, help=help, type=kind.parse, metavar=kind.metavar, choices=kind.choices)
    command.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file and its arguments"
    )


def _add_show(commands: Commands) -> None:
    command = commands.add_parser("show", help="show one run on one screen", allow_abbrev=False)
    command.add_argument("directory", metavar="DIR", help=_DIRECTORY_HELP)
    command.add_argument("--run", metavar="ID", help="the run with this in its id; default: the latest")
    command.add_argument("--watch", action="store_true", help="follow the run until it ends")
    command.add_argument(
        "--json", action="store_true", help="print JSON; with --watch, a line for each change"
    )
    command.add_argument("--html", type=Path, metavar="FILE", help="write a page that needs no network")
    command.set_defaults(handle=handle_show)


def _add_compare(commands: Commands) -> None:
    command = commands.add_parser("compare", help="compare runs with the first of them", allow_abbrev=False)
    command.add_argument(
        "directories",
        nargs="+",
        metavar="DIR",
        help="a job's OUTPUT_DIR for its latest run, or a parent for all below",
    )
    command.add_argument(
        "--at", choices=("last", "best"), default="last", help="which evaluation; default: last"
    )
    command.add_argument("--sort", metavar="SERIES", help="list the best runs first, such as by bbox/AP")
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print CSV, with a row for each run")
    form.add_argument("--html", type=Path, metavar="FILE", help="write a page with the curves")
    command.set_defaults(handle=handle_compare)


def _add_import(commands: Commands) -> None:
    command = commands.add_parser("import", help="turn untracked jobs into runs", allow_abbrev=False)
    command.add_argument("directories", nargs="+", metavar="DIR", help="a job's OUTPUT_DIR")
    command.add_argument("--follow", action="store_true", help="go on importing until the job ends")
    _add_naming(command)
    command.set_defaults(handle=handle_import)


def _add_status(commands: Commands) -> None:
    command = commands.add_parser("status", help="list the runs and what is pending", allow_abbrev=False)
    command.add_argument("directories", nargs="+", metavar="DIR", help=_DIRECTORY_HELP)
    command.add_argument("--json", action="store_true", help="print JSON, oldest run first")
    command.set_defaults(handle=handle_status)


def _add_sync(commands: Commands) -> None:
    command = commands.add_parser("sync", help="deliver what is pending", allow_abbrev=False)
    command.add_argument("directories", nargs="+", metavar="DIR", help=_DIRECTORY_HELP)
    command.add_argument("--run", metavar="ID", help="only the run with this in its id")
    command.add_argument(
        "--to", action="append", default=[], choices=TRACKERS, help="this tracker alone, adding it if need be"
    )
    command.add_argument("--new-run", action="store_true", help="send everything to a new run of the tracker")
    command.set_defaults(handle=handle_sync)
