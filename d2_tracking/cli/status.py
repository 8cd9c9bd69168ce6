"""`d2-tracking status`."""

import argparse
import json

from ..delivery import status
from .common import DIRECTORY_HELP, Commands, chosen_runs, plain_console


def add_to(commands: Commands) -> None:
    command = commands.add_parser("status", help="list the runs and what is pending", allow_abbrev=False)
    command.add_argument("directories", nargs="+", metavar="DIR", help=DIRECTORY_HELP)
    command.add_argument("--json", action="store_true", help="print JSON, oldest run first")
    command.set_defaults(handle=handle)


def handle(args: argparse.Namespace) -> int:
    folders, is_whole = chosen_runs(args.directories)
    if not folders:
        return 2
    if args.json:
        print(json.dumps([status.describe(folder) for folder in folders], indent=2))
    else:
        status.print_status(folders, plain_console())
    return 0 if is_whole else 1
