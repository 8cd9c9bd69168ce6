"""The commands `run`, `sync` and `status`, and their flags."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

from rich.console import Console

from ..backends import TRACKERS, check_installed
from ..delivery import status
from ..delivery.sync import sync
from ..journal.folder import NewerFormatError, RunFolder, find_runs
from ..journal.progress import Progress
from ..recording.options import OPTIONS, SWITCH


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    args = _parser().parse_args(arguments)
    if args.command == "run":
        return _run(args, flags=arguments[1 : -len(args.script)])
    try:
        code = _inspect(args)
        sys.stdout.flush()
    except BrokenPipeError:  # As from `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (OSError, ImportError) as error:
        return _complain(error)
    return code


def _inspect(args: argparse.Namespace) -> int:
    """`sync` and `status`."""
    folders = find_runs(args.directory, getattr(args, "run", None))
    for tracker in getattr(args, "to", []):
        check_installed(tracker)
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


def _run(args: argparse.Namespace, flags: Sequence[str]) -> int:
    from ..tracking import script  # `sync` and `status` need none of it.

    try:
        run = script.prepare(
            args.script[1:] if args.script[0] == "--" else args.script,
            flags,
            args.coco,
            to=args.to or "tensorboard",
            project=args.project,
            name=args.name,
            tags=args.tags,
            options={name: getattr(args, name) for name in OPTIONS},
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        return _complain(error)
    run()
    return 0


def _readable(folders: list[RunFolder]) -> list[RunFolder]:
    readable = []
    for folder in folders:
        try:
            folder.check_format()
            for tracker in folder.trackers():
                Progress.load(folder, tracker)
            readable.append(folder)
        except OSError as error:
            _complain(OSError(f"Skipping a run that cannot be read: {folder.path} ({error.strerror})."))
        except NewerFormatError as error:
            _complain(error)
    return readable


def _complain(error: Exception) -> int:
    print(f"d2-tracking: {error}", file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="d2-tracking", description="Experiment tracking for detectron2.")
    commands = parser.add_subparsers(dest="command", required=True)
    directory_help = "a job's OUTPUT_DIR, or its journal_dir"

    command = commands.add_parser("run", help="track an unchanged training script", allow_abbrev=False)
    command.add_argument("--to", action="append", choices=TRACKERS, help="repeatable; default: tensorboard")
    command.add_argument("--project", help="where the tracker files the run; default: detectron2")
    command.add_argument("--name", help="the run's name; default: that of the output directory")
    command.add_argument("--tags", action="append", metavar="TAG", help="repeatable")
    command.add_argument(
        "--coco",
        nargs=3,
        action="append",
        default=[],
        metavar=("NAME", "JSON", "IMAGES"),
        help="register a COCO-format data set; repeatable",
    )
    for name, option in OPTIONS.items():
        kind = option.metadata["kind"]
        how: dict[str, Any] = {"type": kind.parse, "metavar": kind.metavar, "choices": kind.choices}
        if kind is SWITCH:
            how = {"action": argparse.BooleanOptionalAction}
        default = "" if option.default is None else f"; default: {option.default}"
        command.add_argument(f"--{name.replace('_', '-')}", help=option.metadata["help"] + default, **how)
    command.add_argument(
        "script", nargs=argparse.PARSER, metavar="SCRIPT", help="a Python file and its arguments"
    )

    command = commands.add_parser("sync", help="deliver what is pending", allow_abbrev=False)
    command.add_argument("directory", metavar="DIR", help=directory_help)
    command.add_argument("--run", metavar="ID", help="this run alone")
    command.add_argument(
        "--to", action="append", default=[], choices=TRACKERS, help="this tracker alone, adding it if need be"
    )
    command.add_argument("--new-run", action="store_true", help="send everything to a new run of the tracker")

    command = commands.add_parser("status", help="list the runs and what is pending", allow_abbrev=False)
    command.add_argument("directory", metavar="DIR", help=directory_help)
    command.add_argument("--json", action="store_true", help="print JSON, oldest run first")
    return parser
