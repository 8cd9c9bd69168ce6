"""The `d2-tracking` command."""

import argparse
import json
import sys
from collections.abc import Sequence

from rich.console import Console

from .backends import TRACKERS, check_installed
from .delivery import status
from .delivery.sync import sync
from .journal.folder import NewerFormatError, RunFolder, find_runs


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        folders = find_runs(args.directory, getattr(args, "run", None))
        for tracker in getattr(args, "to", []):
            check_installed(tracker)
    except (OSError, ImportError) as error:
        return _complain(error)
    readable = _readable(folders)
    if not readable:
        return 2
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    complete = len(readable) == len(folders)
    if args.command == "sync":
        try:
            complete &= sync(readable, args.to, args.new_run, console)
        except KeyboardInterrupt:
            console.print("Interrupted. Run the same command, without --new-run, to go on from here.")
            return 130
        for folder in readable:
            status.print_losses(folder, status.survey(folder)[1], console)
    elif args.json:
        print(json.dumps([status.describe(folder) for folder in readable], indent=2))
    else:
        status.print_status(readable, console)
    return 0 if complete else 1


def _readable(folders: list[RunFolder]) -> list[RunFolder]:
    readable = []
    for folder in folders:
        try:
            folder.check_format()
            readable.append(folder)
        except NewerFormatError as error:
            _complain(error)
    return readable


def _complain(error: Exception) -> int:
    print(f"d2-tracking: {error}", file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="d2-tracking", description="Experiment tracking for detectron2.")
    commands = parser.add_subparsers(dest="command", required=True)
    directory = {"metavar": "DIR", "help": "a job's OUTPUT_DIR, or its journal_dir"}

    command = commands.add_parser("sync", help="deliver what is pending", allow_abbrev=False)
    command.add_argument("directory", metavar=directory["metavar"], help=directory["help"])
    command.add_argument("--run", metavar="ID", help="this run alone")
    command.add_argument(
        "--to", action="append", default=[], choices=TRACKERS, help="this tracker alone, adding it if need be"
    )
    command.add_argument("--new-run", action="store_true", help="send everything to a new run of the tracker")

    command = commands.add_parser("status", help="list the runs and what is pending", allow_abbrev=False)
    command.add_argument("directory", metavar=directory["metavar"], help=directory["help"])
    command.add_argument("--json", action="store_true", help="print JSON, oldest run first")
    return parser
