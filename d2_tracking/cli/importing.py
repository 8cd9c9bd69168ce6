"""`d2-tracking import`."""

import argparse

from ..backends import check_installed
from ..recording.options import Options, check_naming
from .common import Commands, add_naming, complain, plain_console


def add_to(commands: Commands) -> None:
    command = commands.add_parser("import", help="turn untracked jobs into runs", allow_abbrev=False)
    command.add_argument("directories", nargs="+", metavar="DIR", help="a job's OUTPUT_DIR")
    command.add_argument("--follow", action="store_true", help="go on importing until the job ends")
    add_naming(command)
    command.set_defaults(handle=handle)


def handle(args: argparse.Namespace) -> int:
    from ..analysis.importing.command import import_directories  # The other commands need none of it.
    from ..analysis.importing.importer import Request

    try:
        naming, options = check_naming(args.project, args.name, args.tags), Options.resolve({})
    except (ValueError, TypeError) as error:
        return complain(error)
    if args.name and args.directories[1:]:
        return complain(
            ValueError("--name is for one directory. Without it, each run is named after its own.")
        )
    for tracker in args.to or ():
        check_installed(tracker)
    request = Request(tuple(args.to or ()), naming, options.journal_dir, options.checkpoints)
    console = plain_console()
    try:
        return import_directories(args.directories, request, args.follow, console, complain)
    except KeyboardInterrupt:
        console.print("Interrupted. Run the same command to go on from here.")
        raise
