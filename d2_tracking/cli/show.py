"""`d2-tracking show`."""

import argparse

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

    folders, is_whole = chosen_runs([args.directory], args.run)
    if not folders:
        return 2
    show(folders[-1], plain_console(), args.watch, args.json)
    return 0 if is_whole else 1
