"""`d2-tracking run`."""

import argparse
from collections.abc import Sequence
from typing import Any

from ..recording.options import OPTIONS, SWITCH
from .common import Commands, add_naming, complain


def add_to(commands: Commands) -> None:
    command = commands.add_parser("run", help="track an unchanged training script", allow_abbrev=False)
    add_naming(command)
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


def handle(args: argparse.Namespace, flags: Sequence[str]) -> int:
    from ..tracking import script  # The other commands need none of it.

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
        return complain(error)
    run()
    return 0
