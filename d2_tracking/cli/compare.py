"""`d2-tracking compare`."""

import argparse
import json
import os
import sys
from pathlib import Path

from ..journal.finding import runs_meant_by
from ..journal.folder import NewerFormatError
from .common import Commands, complain, plain_console


def add_to(commands: Commands) -> None:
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
    form = command.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON")
    form.add_argument("--csv", action="store_true", help="print CSV, with a row for each run")
    form.add_argument("--html", type=Path, metavar="FILE", help="write a page with the curves")
    command.set_defaults(handle=handle)


def handle(args: argparse.Namespace) -> int:
    from ..analysis.comparing import page, sheet, terminal  # The other commands start without NumPy.
    from ..analysis.comparing.comparison import compare

    # A single path is no pattern, and need not be searched twice.
    directories = list(filter(_has_runs, args.directories)) if args.directories[1:] else args.directories
    if not directories:
        return 2
    try:
        comparison = compare(*directories, at=args.at)
    except NewerFormatError as error:
        return complain(error)
    if args.json:
        print(json.dumps(comparison.to_dict(), indent=2))
    elif args.csv:
        sheet.write(comparison, sys.stdout)
    elif args.html:
        args.html.parent.mkdir(parents=True, exist_ok=True)
        args.html.write_text(page.document(comparison), encoding="utf-8", errors="replace")
        plain_console().print(f"Wrote {args.html}.")
    else:
        terminal.show(comparison, plain_console())
    return 0 if directories == args.directories else 1


def _has_runs(directory: str) -> bool:
    """Complain of a path that has no run, since a shell's pattern matches those too. A missing one raises."""
    try:
        return bool(runs_meant_by(directory))
    except FileNotFoundError as error:
        if not os.path.exists(directory):
            raise
        complain(error)
        return False
