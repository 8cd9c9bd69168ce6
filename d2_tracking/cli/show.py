"""`d2-tracking show`."""

import argparse
import os
import sys
import time

from ..journal.finding import runs_below
from ..plumbing.text import printable
from .common import DIRECTORY_HELP, Commands, chosen_runs, plain_console


def add_to(commands: Commands) -> None:
    command = commands.add_parser("show", help="show one run on one screen", allow_abbrev=False)
    command.add_argument("directory", metavar="DIR", help=DIRECTORY_HELP)
    command.add_argument("--run", metavar="ID", help="this run; default: the latest")
    command.add_argument("--watch", action="store_true", help="follow the run until it ends")
    command.add_argument(
        "--json", action="store_true", help="print JSON; with --watch, a line for each change"
    )
    command.set_defaults(handle=handle)


def handle(args: argparse.Namespace) -> int:
    from ..analysis.showing.watching import show  # A job that `run` starts needs none of it.

    if args.watch:
        _wait_for_a_run(args.directory)
    folders, is_whole = chosen_runs([args.directory], args.run)
    if not folders:
        return 2
    show(folders[-1], plain_console(), args.watch, args.json)
    return 0 if is_whole else 1


def _wait_for_a_run(directory: str) -> None:
    """A job that is queued or starting has no run yet, and may have no directory."""

    def is_to_come() -> bool:
        return not runs_below(directory) if os.path.isdir(directory) else not os.path.exists(directory)

    if is_to_come():
        print(f"Waiting for a run in {printable(directory)}.", file=sys.stderr)
    while is_to_come():
        time.sleep(1)
