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

from ..coco import registration
from ..core.options import TrackRequest, make_request
from ..upstream.imports import after_import, needing_detectron2


def prepare(
    command: Sequence[str], flags: Sequence[str], datasets: Sequence[Sequence[str]], **arguments: Any
) -> Callable[[], None]:
    """Check the arguments of `d2-tracking run`, and return a function that runs the script.

    The two steps are apart so that the command can tell its own usage errors from the script's exceptions.
    """
    script = os.path.abspath(command[0])
    if not os.path.isfile(script):
        raise FileNotFoundError(
            f"There is no script {command[0]}. Give the path of a Python file, without `python`."
        )
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # As Python does.
    sys.argv = list(command)
    request = replace(make_request(**arguments), wrapper=("-m", "d2_tracking", "run", *flags))
    return partial(_run, script, request, registration.checked(datasets))


def _run(script: str, request: TrackRequest, datasets: list[registration.CheckedDataset]) -> None:
    """Run the script, and begin tracking at the moment when it imports detectron2.

    Importing detectron2 any earlier would be wrong. The script's first lines may choose which copy is used,
    or set variables that are read only on import, such as DETECTRON2_DATASETS and OMP_NUM_THREADS.
    """

    def begin() -> None:
        from .track import tracking

        try:
            registration.register_everywhere(datasets)
        except ValueError as error:
            print(f"d2-tracking: {error}", file=sys.stderr)
            raise SystemExit(2) from None
        block.enter_context(tracking(request))

    with (
        needing_detectron2("The script", modules=["detectron2"]),
        ExitStack() as block,
        after_import("detectron2", begin),
    ):
        _run_as_main(script)
        if "detectron2" not in sys.modules:
            print("d2-tracking: nothing was recorded: the script never imported detectron2.", file=sys.stderr)


def _run_as_main(script: str) -> None:
    """Run a file. Unlike `runpy`, leave its module in place for exit handlers, and `sys.argv[0]` as typed."""
    loader = SourceFileLoader("__main__", script)
    code = loader.source_to_code(loader.get_data(script), script)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__file__=script, __cached__=None, __loader__=loader, __builtins__=builtins)
    exec(code, vars(main))
