"""The handlers of the commands. Each takes the parsed arguments and returns the exit code.

The code is 0 for success, 1 if a run was left out or not fully delivered, and 2 for an error. A slow module
that only one command needs is imported in its handler, so that the others start quickly and without NumPy.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence

from rich.console import Console

from ..backends import check_installed
from ..core.options import OPTIONS, Options, check_naming
from ..delivery import status
from ..delivery.sync import sync
from ..journal.folder import NewerFormatError, RunFolder, oldest_first
from ..journal.output_dir import runs_below, runs_meant_by, with_id
from ..journal.progress import Progress
from ..util import printable


def handle_run(args: argparse.Namespace, flags: Sequence[str]) -> int:
    """Run a script under `track`. `flags` are the words of the command line between `run` and the script."""
    from ..tracking import script

    command = args.script[1:] if args.script[0] == "--" else args.script
    try:
        run = script.prepare(
            command,
            flags,
            args.coco,
            to=args.to or "tensorboard",
            project=args.project,
            name=args.name,
            tags=args.tags,
            options={name: getattr(args, name) for name in OPTIONS},
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        return complain(error)
    run()
    return 0


def handle_show(args: argparse.Namespace) -> int:
    from ..analysis.show import show

    if args.html and (args.watch or args.json):
        return complain("--html writes the page once, so it goes with neither --watch nor --json.")
    if args.watch:
        _wait_for_a_run(args.directory)
    folders, has_all = _chosen_runs([args.directory], args.run)
    if not folders:
        return 2
    if args.html:
        from ..analysis.run_page import run_page

        run_page(folders[-1]).write(args.html)
        _plain_console().print(f"Wrote {args.html}.")
    else:
        show(folders[-1], _plain_console(), args.watch, args.json)
    return 0 if has_all else 1


def _wait_for_a_run(directory: str) -> None:
    """Wait until the directory holds a run. A job that is queued or starting may have no directory yet."""

    def must_wait() -> bool:
        if os.path.isdir(directory):
            return not runs_below(directory)
        return not os.path.exists(directory)

    if must_wait():
        print(f"Waiting for a run in {printable(directory)}.", file=sys.stderr)
    while must_wait():
        time.sleep(1)


def handle_compare(args: argparse.Namespace) -> int:
    from ..analysis.comparison import Comparison, page_of, print_comparison, write_csv
    from ..analysis.comparison_data import UnknownSeries

    directories = args.directories
    if len(directories) > 1:  # A single path is not from a shell's pattern, and need not be searched twice.
        directories = [directory for directory in directories if _has_runs(directory)]
    if not directories:
        return 2
    try:
        comparison = Comparison(directories, args.at, args.sort)
    except (NewerFormatError, UnknownSeries) as error:
        return complain(error)
    if args.json:
        print(json.dumps(comparison.to_dict(), indent=2))
    elif args.csv:
        write_csv(comparison, sys.stdout)
    elif args.html:
        page_of(comparison).write(args.html)
        _plain_console().print(f"Wrote {args.html}.")
    else:
        print_comparison(comparison, _plain_console())
    return 0 if directories == args.directories else 1


def _has_runs(directory: str) -> bool:
    """Return whether a path holds runs, and print a message if it does not.

    That is no error, since a shell's pattern also matches other paths. A path that does not exist raises.
    """
    try:
        return bool(runs_meant_by(directory))
    except FileNotFoundError as error:
        if not os.path.exists(directory):
            raise
        complain(error)
        return False


def handle_import(args: argparse.Namespace) -> int:
    from ..importing.command import import_directories
    from ..importing.importer import ImportRequest

    try:
        naming = check_naming(args.project, args.name, args.tags)
        options = Options.resolve({})
    except (ValueError, TypeError) as error:
        return complain(error)
    if args.name and len(args.directories) > 1:
        return complain("--name is for one directory. Without it, each run is named after its own.")
    trackers = tuple(args.to or ())
    for tracker in trackers:
        check_installed(tracker)
    request = ImportRequest(trackers, naming, options.journal_dir, options.checkpoints)
    console = _plain_console()
    try:
        return import_directories(args.directories, request, args.follow, console, complain)
    except KeyboardInterrupt:
        console.print("Interrupted. Run the same command to go on from here.")
        raise


def handle_status(args: argparse.Namespace) -> int:
    folders, has_all = _chosen_runs(args.directories)
    if not folders:
        return 2
    if args.json:
        print(json.dumps([status.describe(folder) for folder in folders], indent=2))
    else:
        status.print_status(folders, _plain_console())
    return 0 if has_all else 1


def handle_sync(args: argparse.Namespace) -> int:
    folders, has_all = _chosen_runs(args.directories, args.run)
    for tracker in args.to:
        check_installed(tracker)
    if not folders:
        return 2
    console = _plain_console()
    try:
        is_delivered = sync(folders, args.to, args.new_run, console)
    except KeyboardInterrupt:
        console.print("Interrupted. Run the same command, without --new-run, to go on from here.")
        raise
    for folder in folders:
        status.print_losses(folder, status.survey(folder)[1], console)
    return 0 if is_delivered and has_all else 1


def _plain_console() -> Console:
    """Return a console that prints users' text as it is."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def complain(error: Exception | str) -> int:
    """Print an error as one line, and return the exit code for errors."""
    print(f"d2-tracking: {error}", file=sys.stderr)
    return 2


def _chosen_runs(directories: Sequence[str], id: str | None = None) -> tuple[list[RunFolder], bool]:
    """Return the readable runs in the directories, oldest first, or only the run with this id.

    The second value is False if a directory or a run had to be left out. Each of those gets a message.
    """
    found: list[RunFolder] = []
    has_all = True
    for directory in directories:
        try:
            found += runs_meant_by(directory)
        except FileNotFoundError as error:  # A shell's pattern also matches paths that hold no run.
            complain(error)
            has_all = False
    if not found:
        return [], False
    found = with_id(oldest_first(found), id, directories)
    usable = _readable(found)
    return usable, has_all and len(usable) == len(found)


def _readable(folders: list[RunFolder]) -> list[RunFolder]:
    """Return the runs that can be read, and print a message for each of the others."""
    found = []
    for folder in folders:
        try:
            folder.check_format()
            for tracker in folder.trackers():
                Progress.load(folder, tracker)
            found.append(folder)
        except OSError as error:
            complain(f"Skipping a run that cannot be read: {folder.path} ({error.strerror}).")
        except NewerFormatError as error:
            complain(error)
    return found
