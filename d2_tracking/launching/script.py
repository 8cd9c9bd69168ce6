"""`d2-tracking run`: `track` around a script that knows nothing of it."""

import builtins
import os
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.machinery import SourceFileLoader
from typing import Any

from ..compat.importing import after_import
from ..compat.installation import needing_detectron2
from ..detection import coco
from .request import Request, make_request

_NOTHING_RECORDED = (
    "d2-tracking: nothing was recorded. It follows trainers, loops that move an EventStorage on, and "
    "inference_on_dataset. In ranks that the script spawns itself, use d2_tracking.track."
)


def prepare(
    command: Sequence[str], flags: Sequence[str], datasets: Sequence[Sequence[str]], **arguments: Any
) -> Callable[[], None]:
    """Checks everything first, to tell a wrong call from a failing script. Call the result to run it."""
    script = os.path.abspath(command[0])
    if not os.path.isfile(script):
        raise FileNotFoundError(
            f"There is no script {command[0]}. Give the path of a Python file, without `python`."
        )
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # As Python does.
    sys.argv = list(command)
    request = replace(make_request(**arguments), wrapper=("-m", "d2_tracking", "run", *flags))
    return partial(_run, script, request, coco.checked(datasets))


def _run(script: str, request: Request, datasets: list[coco.Entry]) -> None:
    """Tracking begins when the script imports detectron2. Its first lines may choose which one, or set
    variables that are read only on import, such as DETECTRON2_DATASETS and OMP_NUM_THREADS."""

    sessions: list[Any] = []

    def begin() -> None:
        from .session import current, tracking

        try:
            coco.register_everywhere(datasets)
        except ValueError as error:
            print(f"d2-tracking: {error}", file=sys.stderr)
            raise SystemExit(2) from None
        block.enter_context(tracking(request))
        sessions.append(current())

    with (
        needing_detectron2("The script", modules=["detectron2"]),
        ExitStack() as block,
        after_import("detectron2", begin),
    ):
        _run_as_main(script)
        if not sessions or sessions[0].has_missed_the_job():
            print(_NOTHING_RECORDED, file=sys.stderr)


def _run_as_main(script: str) -> None:
    """Unlike `runpy`, this leaves the module in place for exit handlers, and `sys.argv[0]` as typed."""
    loader = SourceFileLoader("__main__", script)
    code = loader.source_to_code(loader.get_data(script), script)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=script, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(code, vars(main))
