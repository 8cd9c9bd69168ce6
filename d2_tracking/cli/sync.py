"""`d2-tracking sync`."""

import argparse

from ..backends import TRACKERS, check_installed
from ..delivery import status
from ..delivery.sync import sync
from .common import DIRECTORY_HELP, Commands, chosen_runs, plain_console


def add_to(commands: Commands) -> None:
    command = commands.add_parser("sync", help="deliver what is pending", allow_abbrev=False)
    command.add_argument("directories", nargs="+", metavar="DIR", help=DIRECTORY_HELP)
    command.add_argument("--run", metavar="ID", help="this run alone")
    command.add_argument(
        "--to", action="append", default=[], choices=TRACKERS, help="this tracker alone, adding it if need be"
    )
    command.add_argument("--new-run", action="store_true", help="send everything to a new run of the tracker")
    command.set_defaults(handle=handle)


def handle(args: argparse.Namespace) -> int:
    folders, is_whole = chosen_runs(args.directories, args.run)
    for tracker in args.to:
        check_installed(tracker)
    if not folders:
        return 2
    console = plain_console()
    try:
        is_complete = sync(folders, args.to, args.new_run, console)
    except KeyboardInterrupt:
        console.print("Interrupted. Run the same command, without --new-run, to go on from here.")
        raise
    for folder in folders:
        status.print_losses(folder, status.survey(folder)[1], console)
    return 0 if is_complete and is_whole else 1
